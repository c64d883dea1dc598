#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backends/xdna/design.h"

/// Between floats and a design's types. A *line* is one token's inputs to a tile, or one row of a
/// tile's weights.
namespace kamerton::xdna {

/// Turns floats into lines. One thread at a time may use it.
///
/// An int8 design sums a whole line before anything can be rescaled, so a line has one scale, and
/// one large value would round the others to nothing. Inputs and weights therefore pass through
/// the same rotation, random signs and then a Hadamard transform, which spreads such a value out
/// and leaves dot products as they were.
class LineEncoder {
 public:
  explicit LineEncoder(const Design& design);

  /// Pads `values` with zeros. Returns what the line's elements must be multiplied by.
  float encode(std::span<const float> values, std::byte* line);

 private:
  /// Returns the part of the line that is not padding.
  std::span<float> rotate(std::span<const float> values);

  const Design& design_;
  std::size_t block_;  ///< The size of a transform.
  std::vector<float> signs_;
  std::vector<float> rotated_;
};

/// Rounds values that are within the type's range.
void store_elements(Element element, std::span<const float> values, std::byte* elements);

double sum_at(Element element, const std::byte* sums, int index);

/// Adds sums[i] * scale * row_scales[i] to totals[i].
void add_sums(Element element, const std::byte* sums, float scale, const float* row_scales,
              std::span<float> totals);

/// Whether `sum` is the dot product of two lines, as nearly as a design can compute it.
bool is_dot_product(const Design& design, const std::byte* inputs, const std::byte* weights,
                    double sum);

}  // namespace kamerton::xdna
