#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/gpu/settings.h"
#include "formats/quant/weight_format.h"

namespace kamerton::gpu {

/// How a row of one format lies on the device. Every format is an instance of one scheme, which
/// kernels/weights.cl reads, so a new format needs no kernel. It is lossless.
///
/// A row is cut into *runs* of 32 weights, and a run into *quads* of 4. Its words are each run's
/// codes and signs, then each run's *details*, then each block's scales. No field straddles words.
struct Layout {
  /// Codes lie in a low and a high plane. A word holds the same bits of one quad in each of its
  /// bytes, and the next quad above them. 16 or 32 low bits are floats, as in the file.
  int low_bits = 0;
  int high_bits = 0;
  bool brain_floats = false;
  /// A weight's level is its code less `zero`, unless `levels` has a signed byte for each code.
  /// Codes of one bit are -1 and 1.
  int zero = 0;
  std::array<std::int8_t, 16> levels{};

  /// If not 0, the low plane is a codebook's, whose entries are this long. The run holds a byte of
  /// each index instead, and a sign is a code's next bit.
  int entry_quads = 0;
  int index_bits = 0;  ///< Beyond that byte.
  int sign_bits = 0;   ///< In a run: a word of 32, or else details.

  /// Details are the steps and the minima of a run's groups, then index bits, then signs.
  int groups = 1;
  int step_bits = 0;
  int minimum_bits = 0;
  /// A group's step is the block's scale times (first + code * stride) / divisor.
  int step_first = 1;
  int step_stride = 1;
  int step_divisor = 1;
  /// Or it is the code as an E4M3 number, times a float that ends the row, over the divisor.
  bool floating_steps = false;

  int block_runs = 1;
  int scale_bits = 0;  ///< 8 for a power of two, 16 for a half, 32 with a half for the minima.

  [[nodiscard]] constexpr int entries() const { return entry_quads > 0 ? 8 / entry_quads : 0; }
  [[nodiscard]] constexpr int code_words() const {
    return entry_quads > 0 ? entries() / 4 : low_bits + high_bits;
  }
  [[nodiscard]] constexpr int run_words() const { return code_words() + (sign_bits == 32 ? 1 : 0); }
  [[nodiscard]] constexpr int minima_at() const { return groups * step_bits; }
  [[nodiscard]] constexpr int indices_at() const { return minima_at() + groups * minimum_bits; }
  [[nodiscard]] constexpr int signs_at() const { return indices_at() + entries() * index_bits; }
  [[nodiscard]] constexpr int detail_bits() const {
    const unsigned used = signs_at() + sign_bits % 32;
    return used == 0 ? 0 : static_cast<int>(std::bit_ceil(used));
  }

  [[nodiscard]] int row_words(int width) const;
  /// How many of a run's words a work-item fetches at a time.
  [[nodiscard]] int load_words(const Settings& settings) const;
};

Layout layout_of(WeightFormat format);

/// What precedes the rows in a matrix's buffer: for each quad of each entry, four codes.
std::vector<std::uint32_t> codebook_of(WeightFormat format);

/// Fills `words`, which are `row_words` long, from a row as a file holds it and its matrix's scale.
void repack_row(WeightFormat format, std::span<const std::byte> row, float scale,
                std::span<std::uint32_t> words);

/// A recipe for kernels/weights.cl, to which the caller adds its own files.
Recipe weights_recipe(WeightFormat format, const Settings& settings);

}  // namespace kamerton::gpu
