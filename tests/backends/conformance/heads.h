#pragma once

#include <map>
#include <optional>
#include <vector>

#include "backends/conformance/sequences.h"
#include "backends/conformance/suite.h"

/// What the cases of the ops with paged caches share.
namespace kamerton::conformance {

using Head = std::vector<float>;

/// The root mean square of the scores: sharp enough that a few positions decide each output.
inline constexpr float score_spread = 2;

/// A head whose values lie off `format`'s grid but well clear of its rounding ties, so that every
/// sound way to compute it leaves the same levels in the cache.
Head head_clear_of_ties(Random& random, WeightFormat format, int width);

/// An input that the norm and RoPE turn into a multiple of `head`.
Head undo_position(Head head, const Rope& rope, const std::optional<RmsNorm>& norm, int position);
Head undo_place(Head head, const Rope& rope, const std::optional<RmsNorm>& norm,
                const Place& place);

/// Queries and probabilities may be rounded to 8 bits beside a quantised cache, and otherwise to
/// 16.
float query_noise(CacheFormats cache);

/// A float holds a RoPE angle to about 2^-24 of its size, which is up to the position.
float angle_noise(const Schedule& schedule);

/// A position where kernels tend to slip: in the view [first, last], or just out of it.
int slippery_position(Random& random, int first, int last, int length);

/// Prompts and generation, alone and mixed, starting and ending on both sides of page edges.
Traffic mixed_traffic(Size size);
Traffic deep_traffic(Size size);

/// A step's batch, which is a decode batch every other time that its size allows.
Batch batch_of_either_phase(const Schedule& schedule, int step);

/// The pages of a program's only cache.
class PagedHeads {
 public:
  enum Half { key, value };

  /// The schedule must outlive it.
  PagedHeads(const Program& program, CacheFormats formats, const Schedule& schedule);

  [[nodiscard]] WeightFormat format(Half half) const {
    return half == key ? formats_.keys : formats_.values;
  }

  /// Keeps a head if its position is in its sequence's history.
  void put(Half half, int sequence, int position, int kv_head, const Head& head);
  /// Gives a stage the histories, half of them by way of a copy, and NaN everywhere else.
  void install(Stage& stage) const;

  /// One row per head, by position and KV head, from the start of page `first_page`.
  [[nodiscard]] std::vector<float> read(Stage& stage, Half half, int sequence,
                                        int first_page = 0) const;
  /// The same for each sequence in turn, from the pages that the steps wrote.
  [[nodiscard]] std::vector<float> read_written(Stage& stage, Half half) const;

 private:
  [[nodiscard]] std::span<std::byte> slot(std::span<std::byte> page, Half half, int kv_head,
                                          int position) const;

  CacheLayout::Part part_;
  CacheFormats formats_;
  const Schedule& schedule_;
  std::map<PageId, std::vector<std::byte>> history_;
};

}  // namespace kamerton::conformance
