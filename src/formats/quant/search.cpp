// A K-quant block has two levels of scales: a small integer step and offset for each group, times
// two 16-bit floats for the block. The search goes down that ladder:
//
// 1. For each group, round to several grids and refit each by least squares; keep the best.
// 2. Choose the block's scales so that the largest step and offset just fit.
// 3. For each group, try the integers around its ideal step and offset, rounding afresh for each.
//
// The weights are transposed so that a vector lane is a group. Every sum then stays in its lane,
// and the loops vectorise without reordering any addition: each machine writes the same bytes.

#include "formats/quant/search.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "formats/quant/all.h"

namespace kamerton::quant {
namespace {

/// Ties go to even. Unlike std::nearbyint, this vectorises on every x86-64.
float round_within(float value, float lowest, float highest) {
  constexpr float shift = 0x1.8p23F;
  return (std::min(std::max(value, lowest), highest) + shift) - shift;
}

float inverse_of(float step) {
  return std::abs(step) > 0x1p-64F ? 1 / step : 0;
}

/// Rounds away from zero, so that the largest integer still reaches the value it was made for.
Half covering_half(float value) {
  Half half = Half::from_float(value);
  if (std::abs(half.to_float()) < std::abs(value)) {
    ++half.bits;
  }
  return half;
}

template <typename Block>
class BlockSearch {
 public:
  explicit BlockSearch(std::span<const float, Block::block_weights> weights) {
    for (int i = 0; i < Block::group_weights; ++i) {
      for (int group = 0; group < groups; ++group) {
        const float weight = weights[group * Block::group_weights + i];
        weights_[i][group] = weight;
        lowest_[group] = std::min(lowest_[group], weight);
        highest_[group] = std::max(highest_[group], weight);
      }
    }
  }

  [[nodiscard]] typename Block::Unpacked run() const {
    const Grids ideal = fit_groups();
    const float largest_step =
        std::ranges::max(ideal.step, {}, [](float step) { return std::abs(step); });
    typename Block::Unpacked block{};
    block.scale = covering_half(largest_step / (Block::has_offset ? highest_scale : lowest_scale));
    block.offset_scale = covering_half(std::abs(std::ranges::min(ideal.offset)) / highest_scale);
    if (std::isfinite(block.scale.to_float() + block.offset_scale.to_float())) {
      choose_group_scales(ideal, block);
      choose_values(block);
    }
    return block;
  }

 private:
  static constexpr int groups = Block::groups;
  static constexpr float lowest_value = -Block::zero;
  static constexpr float highest_value = (1 << Block::bits) - 1 - Block::zero;
  static constexpr float lowest_scale = Block::has_offset ? 0 : -128;
  static constexpr float highest_scale = Block::has_offset ? 63 : 127;

  using Lanes = std::array<float, groups>;

  /// For each group, the weights `step * value + offset`.
  struct Grids {
    Lanes step{};
    Lanes offset{};
  };

  /// Sums over each group rounded to its grid, of values `v` and residuals `r`.
  struct Sums {
    Lanes v{};
    Lanes vv{};
    Lanes r{};
    Lanes rv{};
    Lanes rr{};
  };

  static constexpr Lanes unbeaten = [] {
    Lanes errors{};
    errors.fill(std::numeric_limits<float>::infinity());
    return errors;
  }();

  [[nodiscard]] Sums round_to(const Grids& grids) const {
    Lanes inverse;
    std::ranges::transform(grids.step, inverse.begin(), inverse_of);
    Sums sums;
    for (const Lanes& row : weights_) {
      // Unrolled first, this loop would no longer be seen as one vector operation.
#pragma GCC unroll 1
      for (int group = 0; group < groups; ++group) {
        const float weight = Block::has_offset ? row[group] - grids.offset[group] : row[group];
        const float value = round_within(weight * inverse[group], lowest_value, highest_value);
        const float residual = weight - value * grids.step[group];
        sums.vv[group] += value * value;
        sums.rv[group] += residual * value;
        sums.rr[group] += residual * residual;
        if constexpr (Block::has_offset) {
          sums.v[group] += value;
          sums.r[group] += residual;
        }
      }
    }
    return sums;
  }

  /// Refits `trial` to the values that it rounds to, and keeps it for the groups that it improves.
  void try_grids(const Grids& trial, Grids& best, Lanes& least_error) const {
    constexpr float count = Block::group_weights;
    const Sums sums = round_to(trial);
    for (int group = 0; group < groups; ++group) {
      const float v = sums.v[group];
      const float vv = sums.vv[group];
      const float r = sums.r[group];
      const float rv = sums.rv[group];
      // The format has no positive offsets.
      const float free_shift = (vv * r - v * rv) * inverse_of(count * vv - v * v);
      const float shift = std::min(free_shift, -trial.offset[group]);
      const float stretch = (rv - shift * v) * inverse_of(vv);
      const float error = sums.rr[group] + shift * (shift * count - 2 * r) - stretch * stretch * vv;
      if (error < least_error[group]) {
        least_error[group] = error;
        best.step[group] = trial.step[group] + stretch;
        best.offset[group] = trial.offset[group] + shift;
      }
    }
  }

  /// Grids on which each group's range spans `extra` more steps than there are. The part that does
  /// not fit hangs over the low end by the fraction `anchor`.
  [[nodiscard]] Grids spanning_grids(float extra, float anchor) const {
    Grids grids;
    for (int group = 0; group < groups; ++group) {
      if constexpr (Block::has_offset) {
        grids.step[group] = (highest_[group] - lowest_[group]) / (highest_value + extra);
        grids.offset[group] = lowest_[group] + anchor * extra * grids.step[group];
      } else {
        // The largest weight goes to the side of zero that has one more value.
        const float extreme = -lowest_[group] > highest_[group] ? lowest_[group] : highest_[group];
        grids.step[group] = extreme / (lowest_value - extra);
      }
    }
    return grids;
  }

  [[nodiscard]] Grids fit_groups() const {
    Grids best;
    Lanes least_error = unbeaten;
    try_grids(spanning_grids(0, 0), best, least_error);
    if constexpr (Block::has_offset) {
      for (const float extra : {-1.0F, -0.5F, 0.4F, 0.8F}) {
        for (const float anchor : {0.0F, 0.5F, 1.0F}) {
          try_grids(spanning_grids(extra, anchor), best, least_error);
        }
      }
    } else {
      // With 16 weights on 64 levels, a coarser grid often happens to pass closer to them.
      for (const float extra :
           {-5.0F, -4.0F, -3.5F, -3.0F, -2.5F, -2.0F, -1.5F, -1.0F, -0.5F, 0.5F}) {
        try_grids(spanning_grids(extra, 0), best, least_error);
      }
    }
    try_grids(Grids(best), best, least_error);
    return best;
  }

  void choose_group_scales(const Grids& ideal, typename Block::Unpacked& block) const {
    constexpr int offset_reach = Block::has_offset ? 1 : 0;
    const float scale = block.scale.to_float();
    const float offset_scale = block.offset_scale.to_float();
    Lanes least_error = unbeaten;
    for (int step_move = -1; step_move <= 1; ++step_move) {
      for (int offset_move = -offset_reach; offset_move <= offset_reach; ++offset_move) {
        Grids integers;
        Grids trial;
        for (int group = 0; group < groups; ++group) {
          const float step = ideal.step[group] * inverse_of(scale) + static_cast<float>(step_move);
          const float offset =
              ideal.offset[group] * inverse_of(offset_scale) + static_cast<float>(offset_move);
          integers.step[group] = round_within(step, lowest_scale, highest_scale);
          integers.offset[group] = round_within(offset, -highest_scale, 0);
          trial.step[group] = scale * integers.step[group];
          trial.offset[group] = offset_scale * integers.offset[group];
        }
        const Lanes errors = round_to(trial).rr;
        for (int group = 0; group < groups; ++group) {
          if (errors[group] < least_error[group]) {
            least_error[group] = errors[group];
            block.group_scales[group] = static_cast<std::int8_t>(integers.step[group]);
            block.group_offsets[group] = static_cast<std::int8_t>(integers.offset[group]);
          }
        }
      }
    }
  }

  void choose_values(typename Block::Unpacked& block) const {
    for (int group = 0; group < groups; ++group) {
      const float inverse = inverse_of(block.step(group));
      const float offset = block.offset(group);
      for (int i = 0; i < Block::group_weights; ++i) {
        const float value = (weights_[i][group] - offset) * inverse;
        block.values[group * Block::group_weights + i] =
            static_cast<std::int8_t>(round_within(value, lowest_value, highest_value));
      }
    }
  }

  std::array<Lanes, Block::group_weights> weights_;
  Lanes lowest_{};  ///< Each group's range, widened to take in zero.
  Lanes highest_{};
};

}  // namespace

template <typename Block>
typename Block::Unpacked search_block(std::span<const float, Block::block_weights> weights) {
  return BlockSearch<Block>(weights).run();
}

template Q4_K::Unpacked search_block<Q4_K>(std::span<const float, Q4_K::block_weights>);
template Q5_K::Unpacked search_block<Q5_K>(std::span<const float, Q5_K::block_weights>);
template Q6_K::Unpacked search_block<Q6_K>(std::span<const float, Q6_K::block_weights>);

}  // namespace kamerton::quant
