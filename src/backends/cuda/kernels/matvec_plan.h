#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <span>

#include "backends/cuda/kernels/limits.h"
#include "base/arithmetic.h"
#include "program/ops.h"

/// How matvec.cu shares a product among blocks, and lays out a block's shared memory: a header, the
/// quantised input, its scales, the partial sums, and a ring of tiles for each warp. It needs no
/// CUDA, so it is tested for cards that are not here.
namespace kamerton::cuda {

inline constexpr int matvec_warps = 16;  ///< The most in a block.
inline constexpr int matvec_header_bytes = matvec_warps * (max_copy_stages * 8 + 4);

struct MatvecProblem {
  struct Part {
    int row_tiles = 0;
    int tile_bytes = 0;
  };

  std::span<const Part> parts;  ///< The two matrices of a gate count as one.
  int column_tiles = 0;
  int input_width = 0;
  /// A team of warps shares a block's rows of one matrix: a gate has two, and a sum one per expert.
  int teams = 1;
  int team_warps = 1;
  bool adapted = false;  ///< The partial sums are followed by as much room for addends.

  [[nodiscard]] int largest_tile_bytes() const {
    return std::ranges::max(parts, {}, &Part::tile_bytes).tile_bytes;
  }
};

/// What a card has for a launch.
struct MatvecRoom {
  int blocks = 0;        ///< That run at once.
  int shared_bytes = 0;  ///< The most that one can have.
  int ring_limit = 0;    ///< Its rings must end within this much of that.
};

struct MatvecPlan {
  struct Share {
    int first_block = INT_MAX;
    int band_tiles = 0;  ///< Rows of tiles for each block.
    int run_tiles = 0;   ///< Tiles for each warp.
    int stages = 0;
  };

  std::array<Share, LinearOp::max_projections> shares;  ///< One for each part.
  int blocks = 0;
  int team_partials = 0;
  int scales_offset = 0;
  int partials_offset = 0;
  int rings_offset = 0;
  int ring_bytes = 0;  ///< Per warp. 0 if there is no room for a tile in each ring.
  int shared_bytes = 0;
};

/// What decides the order of a row's floats. A band's tiles are numbered row by row, and each warp
/// sums a run of them. The warps' sums for a row are then added in turn.
struct SumOrder {
  int band_tiles = 1;  ///< Rows of tiles in a band.
  int run_tiles = 1;
};

namespace matvec {

/// Places all that comes before the rings, for bands of up to `band_tiles`.
constexpr void place_sums(const MatvecProblem& problem, int band_tiles, MatvecPlan& plan) {
  constexpr int scale_bytes = 8;  // For each 32 columns.
  const int columns = round_up(problem.input_width, tile_columns);
  plan.team_partials = (band_tiles + problem.team_warps) * tile_rows;
  plan.scales_offset = matvec_header_bytes + columns;
  plan.partials_offset = plan.scales_offset + columns / 32 * scale_bytes;
  plan.rings_offset =
      round_up<int>(plan.partials_offset + (problem.adapted ? 2 : 1) * problem.teams *
                                               plan.team_partials * sizeof(float),
                    128);
}

/// Shares the rows among at most `limit` blocks, each reading about as many bytes.
inline MatvecPlan share_rows(const MatvecProblem& problem, int limit) {
  long total = 0;
  for (const auto& [row_tiles, tile_bytes] : problem.parts) {
    total += long{row_tiles} * tile_bytes;
  }
  for (long bytes = total / limit;; bytes += 256) {
    MatvecPlan plan;
    int tallest = 0;
    for (int part = 0; const auto& [row_tiles, tile_bytes] : problem.parts) {
      const int band_tiles = std::max(1, static_cast<int>(bytes / tile_bytes));
      plan.shares[part++] = {plan.blocks, band_tiles,
                             divide_up(band_tiles * problem.column_tiles, problem.team_warps)};
      plan.blocks += divide_up(row_tiles, band_tiles);
      tallest = std::max(tallest, band_tiles);
    }
    if (plan.blocks <= std::max<int>(limit, problem.parts.size())) {
      place_sums(problem, tallest, plan);
      return plan;
    }
  }
}

/// Gives each warp as deep a ring, of up to `stages`, as ends within `limit`.
inline void place_rings(const MatvecProblem& problem, int limit, int stages, MatvecPlan& plan) {
  const int warps = problem.teams * problem.team_warps;
  const int room = (limit - plan.rings_offset) / warps;
  plan.ring_bytes = 0;
  if (room >= problem.largest_tile_bytes()) {
    for (int part = 0; const auto& [row_tiles, tile_bytes] : problem.parts) {
      MatvecPlan::Share& share = plan.shares[part++];
      share.stages = std::min({room / tile_bytes, share.run_tiles, stages});
      plan.ring_bytes = std::max(plan.ring_bytes, share.stages * tile_bytes);
    }
  }
  plan.shared_bytes = plan.rings_offset + warps * plan.ring_bytes;
}

}  // namespace matvec

/// Whether a block can hold an input this wide, with the sums of one row of tiles.
constexpr bool matvec_holds(int input_width, int shared_bytes) {
  MatvecPlan plan;
  matvec::place_sums({.input_width = input_width, .teams = matvec_warps}, 1, plan);
  return plan.rings_offset <= shared_bytes;
}

/// The plan with the fewest waves of blocks that fits, as one does if a block holds the input.
inline MatvecPlan plan_matvec(const MatvecProblem& problem, const MatvecRoom& room) {
  const bool can_fit = matvec_holds(problem.input_width, room.shared_bytes);
  MatvecPlan plan = matvec::share_rows(problem, room.blocks);
  for (int waves = 2; can_fit && plan.rings_offset > room.shared_bytes; ++waves) {
    plan = matvec::share_rows(problem, waves * room.blocks);
  }
  matvec::place_rings(problem, room.ring_limit, max_copy_stages, plan);
  return plan;
}

/// Two tokens' bytes, scales and sums for a tile of columns, and some padding.
inline constexpr int pair_tile_bytes = 2 * (tile_columns + tile_columns / 32 * 8) + 16;

struct FewRowsRoom {
  int shared_bytes = 0;
  int stages = 0;  ///< The deepest ring that is wanted.
};

struct FewRowsPlaces {
  int shared_input_bytes = 0;  ///< 0 if it stays in global memory.
  bool shared_partials = false;
};

/// Lays out shared memory for several tokens, and leaves the plan's shares of the rows as they are.
/// Rings of two tiles come first. The input and then the partial sums get what room is left.
inline FewRowsPlaces replan_for_rows(const MatvecProblem& problem, int tokens, FewRowsRoom room,
                                     MatvecPlan& plan) {
  const int least_rings =
      std::min(room.stages, 2) * problem.teams * problem.team_warps * problem.largest_tile_bytes();
  int used = matvec_header_bytes;
  const auto take = [&](int bytes) {
    const bool fits = round_up(used + bytes, 128) + least_rings <= room.shared_bytes;
    used += fits ? bytes : 0;
    return fits;
  };
  const int input_bytes = problem.column_tiles * divide_up(tokens, 2) * pair_tile_bytes;
  FewRowsPlaces places{.shared_input_bytes = take(input_bytes) ? input_bytes : 0};
  plan.partials_offset = used;
  places.shared_partials = take(tokens * problem.teams * plan.team_partials * int{sizeof(float)});
  plan.rings_offset = round_up(used, 128);
  matvec::place_rings(problem, room.shared_bytes, room.stages, plan);
  return places;
}

}  // namespace kamerton::cuda
