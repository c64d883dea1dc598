#pragma once

#include <algorithm>
#include <climits>

#include "backends/cuda/kernels/adapter.h"
#include "backends/cuda/kernels/coded_tile.cuh"
#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/matvec_plan.h"
#include "backends/cuda/kernels/operand.cuh"
#include "backends/cuda/kernels/route.cuh"
#include "backends/cuda/kernels/tile_stream.cuh"
#include "program/batch.h"

/// What the products of decode share: matvec.cu for one token, and matvec_rows.cu for a few.
///
/// The two must give the same bits, and so must host/tile_product.cpp for experts. Sums of bytes
/// are exact however they are made, so it is enough that both share out the tiles alike, and that
/// all their float arithmetic is here. It uses intrinsics, which the compiler never contracts.
namespace kamerton::cuda::matvec {

/// Divides numbers below a million in three instructions.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value), inverse_(1.0F / static_cast<float>(value)) {}

  __host__ __device__ int value() const { return value_; }
  __device__ int divide(int number) const {
    return static_cast<int>((static_cast<float>(number) + 0.5F) * inverse_);
  }

 private:
  int value_ = 0;
  float inverse_ = 0;
};

/// A MatvecPlan::Share, as the kernels want it.
struct Sharing {
  int first_block = INT_MAX;
  int band_tiles = 0;
  Divisor run_tiles;
  int stages = 0;
};

struct Arguments {
  Input input;
  Product product;
  std::array<Sharing, LinearOp::max_projections> sharing;
  Divisor column_tiles;
  Lookahead lookahead;
  ExpertChoice choice;
  /// A nonlinear product's experts each have their own blocks. Without experts, these are all the
  /// blocks.
  Divisor expert_blocks;
  int teams;  ///< See MatvecProblem.
  Divisor team_warps;
  int team_partials;
  int team_columns;    ///< From one team's input to the next one's.
  int token_outputs;   ///< From one token's output to the next one's.
  int working_blocks;  ///< Any others are the rider's, or hold their multiprocessor's place.
  bool paced;
  int ring_bytes;  ///< Per warp.
  // Shared memory holds a Header, the quantised input, and then these.
  int scales_offset;
  int partials_offset;
  int rings_offset;
  Rider rider;
  Adaptation adaptation;
  float* mailbox;
  int posting_blocks;
};

struct Header {
  Barrier barriers[matvec_warps][max_copy_stages];
  float squares[matvec_warps];  ///< Each warp's sum of the input's squares.
};
static_assert(sizeof(Header) == matvec_header_bytes);

/// A product's problem, and the plan that one token gets.
class Division {
 public:
  Division(const Hardware& hardware, const MatvecTuning& tuning, const Input& input,
           const Product& product, const ExpertChoice& choice = {}, bool adapted = false);
  Division(const Division&) = delete;
  Division& operator=(const Division&) = delete;

  [[nodiscard]] int threads() const { return problem.teams * problem.team_warps * warp_size; }
  /// For the plan as it then stands.
  [[nodiscard]] Arguments arguments(Lookahead lookahead, const Rider& rider) const;

  MatvecProblem problem;
  MatvecPlan plan;

 private:
  std::array<MatvecProblem::Part, LinearOp::max_projections> parts_;
  Arguments fixed_;
  int ranks_;
};

/// The block's first `threads` await a row, and call `store(index, piece)` for each piece, times
/// the norm's weights. Each thread requests `Batch` pieces before it uses any. Returns its sum of
/// squares.
template <int Batch, bool Normalized, typename Store>
__device__ float read_input(const Input& input, int threads, const Store& store) {
  const int pieces = round_up(input.width, tile_columns) / 8;
  float squares = 0;
  int first = warp_index() * warp_size;
  do {
    const auto index = [&](int i) { return first + i * threads + lane_index(); };
    Piece weights[Batch];
    Piece batch[Batch];
#pragma unroll
    for (int i = 0; Normalized && i < Batch; ++i) {
      weights[i] = Piece::load_aligned(input.norm_weight, index(i) * 8, input.width);
    }
    await_inputs();
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      batch[i] = Piece::load_aligned(input.rows, index(i) * 8, input.width);
    }
#pragma unroll
    for (int i = 0; i < Batch && first + i * threads < pieces; ++i) {
      if constexpr (Normalized) {
        squares += batch[i].sum_of_squares();
        batch[i].multiply(weights[i]);
      }
      store(index(i), batch[i]);
    }
    first += Batch * threads;
  } while (first < pieces);
  return squares;
}

/// `squares` has each warp's sum, and then zeros.
__device__ inline float input_factor(const Input& input, const float (&squares)[matvec_warps]) {
  const Piece low = Piece::load_aligned(squares, 0, matvec_warps);
  const Piece high = Piece::load_aligned(squares, 8, matvec_warps);
  return rms_factor(input, low.sum() + high.sum());
}

/// The sums of bytes for one block of a row and a token.
struct BlockProducts {
  int first = 0;         ///< Over the block's first group of weights, which may be all of it.
  int second = 0;        ///< Over the other.
  int first_inputs = 0;  ///< The first group's inputs, if two groups have offsets.
};

/// One row's quad times one token.
template <typename Block>
class QuadSum {
 public:
  /// `input` is the scale and the sum of the token's block.
  __device__ void add(const Quad<Block>& quad, int block, BlockProducts products, float2 input) {
    constexpr bool two_groups = Tile<Block>::groups_per_block == 2;
    const int first_group = quad.group_of(block, 0);
    float sum = __fmul_rn(quad.step(first_group), static_cast<float>(products.first));
    if constexpr (two_groups) {
      sum = __fmaf_rn(quad.step(first_group + 1), static_cast<float>(products.second), sum);
    }
    if constexpr (Block::has_offset) {
      // The last group's offset goes to the whole block, and is corrected for any group before it.
      const float last = quad.offset(quad.group_of(block, 1));
      offsets_ = __fmaf_rn(last, input.y, offsets_);
      if constexpr (two_groups) {
        sum = __fmaf_rn(__fsub_rn(quad.offset(first_group), last),
                        static_cast<float>(products.first_inputs), sum);
      }
    }
    scaled_ = __fmaf_rn(sum, input.x, scaled_);
  }

  __device__ float added_to(float sum) const {
    return __fadd_rn(sum, __fmaf_rn(scaled_, Tile<Block>::unit, offsets_));
  }

 private:
  float scaled_ = 0;
  float offsets_ = 0;
};

/// A block's rows.
struct Assignment {
  __device__ Assignment(const Arguments& arguments, bool routed)
      : rank(routed ? arguments.expert_blocks.divide(blockIdx.x) : 0),
        block(blockIdx.x - rank * arguments.expert_blocks.value()),
        part_index(static_cast<int>(block >= arguments.sharing[1].first_block) +
                   static_cast<int>(block >= arguments.sharing[2].first_block) +
                   static_cast<int>(block >= arguments.sharing[3].first_block)),
        part(arguments.product.parts[part_index]),
        sharing(arguments.sharing[part_index]),
        first_tile((block - sharing.first_block) * sharing.band_tiles),
        rows(min(sharing.band_tiles * tile_rows, part.matrix.rows - first_tile * tile_rows)) {}

  int rank;  ///< Of a nonlinear product's expert.
  int block;
  int part_index;
  const Part& part;
  const Sharing& sharing;
  int first_tile;
  int rows;
};

/// One warp's tiles, which may come from several rows.
struct Run {
  __device__ Run(const Arguments& arguments, const Assignment& work, int warp)
      : team(arguments.team_warps.divide(warp)) {
    const int member = warp - team * arguments.team_warps.value();
    const int column_tiles = arguments.column_tiles.value();
    start = member * work.sharing.run_tiles.value();
    count =
        min(work.sharing.run_tiles.value(), divide_up(work.rows, tile_rows) * column_tiles - start);
    const int skipped_rows = arguments.column_tiles.divide(start);
    first_column_tile = start - skipped_rows * column_tiles;
    // Rows of tiles and a team's warps both ascend along the band, so the sum of their indices
    // gives each overlap of the two its own partial sums.
    partials = team * arguments.team_partials + (skipped_rows + member) * tile_rows;
  }

  __device__ int tiles_in_row(const Arguments& arguments) const {
    return min(count, arguments.column_tiles.value() - first_column_tile);
  }
  __device__ void end_row(int tiles) {
    count -= tiles;
    first_column_tile = 0;
    partials += tile_rows;
  }

  int team;
  int start;  ///< Among the block's tiles.
  int count;
  int first_column_tile;
  int partials;  ///< Where the sixteen sums for its current row of tiles go.
};

__device__ inline TileRun find_tiles(const Arguments& arguments, const Assignment& work,
                                     const Run& run, int expert, std::byte* shared, int warp) {
  const Part& part =
      arguments.product.parts[arguments.product.gated() ? run.team : work.part_index];
  return {part.matrix.tile(work.first_tile, run.start) + expert * part.expert_bytes,
          expert >= 0 ? run.count : 0,
          part.matrix.tile_bytes,
          shared + arguments.rings_offset + warp * arguments.ring_bytes,
          at<Header>(shared, 0).barriers[warp],
          work.sharing.stages,
          arguments.paced};
}

/// A block's row of Product::addends.
__device__ inline float2 load_addends(const Product& product, const Assignment& work, int token,
                                      int row) {
  if (product.addends == nullptr) {
    return {};
  }
  const int second = product.gated() ? product.output_width : 0;
  const float* first = product.addends + token * (product.output_width + second) +
                       work.part.first_output + work.first_tile * tile_rows + row;
  return {first[0], first[second]};
}

/// Where a team's first partial sum for a row of the block lies. Those of later warps follow, a
/// tile's rows apart.
__device__ inline int first_partial(const Arguments& arguments, const Assignment& work, int row) {
  return row + work.sharing.run_tiles.divide(row / tile_rows * arguments.column_tiles.value()) *
                   tile_rows;
}

/// One output. All that does not depend on the partial sums is fetched when it is made. Without
/// `Routed`, there must be no choice of experts. `expert` is a nonlinear product's.
template <bool Routed>
class Output {
 public:
  __device__ explicit Output(const Arguments& arguments) : arguments_(arguments) {}
  __device__ Output(const Arguments& arguments, const Assignment& work, int token, int row,
                    int expert = 0)
      : arguments_(arguments) {
    const Product& product = arguments.product;
    const ExpertChoice& choice = arguments.choice;
    const int matrix_row = work.first_tile * tile_rows + min(row, work.rows - 1);
    const bool routed = Routed && choice.route != nullptr;
    const int last_tile = (row / tile_rows + 1) * arguments.column_tiles.value() - 1;
    first_partial_ = first_partial(arguments, work, row);
    last_partial_ = work.sharing.run_tiles.divide(last_tile) - (first_partial_ - row) / tile_rows;
    index_ = token * arguments.token_outputs + (Routed ? work.rank * product.output_width : 0) +
             work.part.first_output + matrix_row;
    // In a sum of experts, each team has started from its own bias.
    bias_ = routed && !product.nonlinear() ? 0 : bias_of(work.part, matrix_row, expert);
    if (product.nonlinear()) {
      other_ = bias_of(product.parts[1], matrix_row, expert);
      weight_ = routed ? choice.weight(token, work.rank) : 1;
    } else if (row < work.rows) {
      other_ = product.epilogue == Epilogue::add ? product.output[index_] : 0;
      if (Routed && choice.shared != nullptr) {
        bias_ = choice.shared[index_];
        weight_ = choice.weight(token, choice.used);
      }
    }
  }

  /// `addends` are for the first team's sum, and for a gate's second.
  __device__ void finish(const float* partials, float factor, float2 addends) const {
    const Product& product = arguments_.product;
    float sum = sum_team(partials, 0) + addends.x;
    if (product.gated()) {
      const float up = __fmaf_rn(sum_team(partials, 1) + addends.y, factor, other_);
      const float gate = __fmaf_rn(sum, factor, bias_);
      product.output[index_] = Routed && arguments_.choice.route != nullptr
                                   ? product.gating.join_exactly(gate, up) * weight_
                                   : join(product.gating, gate, up);
      return;
    }
    if (product.activates()) {
      product.output[index_] = squared_relu(__fmaf_rn(sum, factor, bias_)) * weight_;
      return;
    }
#pragma unroll 1
    for (int team = 1; Routed && team < arguments_.teams; ++team) {
      sum += sum_team(partials, team);
    }
    product.output[index_] = __fmaf_rn(sum, factor, __fmaf_rn(bias_, weight_, other_));
  }

 private:
  __device__ float sum_team(const float* partials, int team) const {
    const float* own = partials + team * arguments_.team_partials + first_partial_;
    float sum = 0;
#pragma unroll 1
    for (int rest = last_partial_; rest >= 0; rest -= 4, own += 4 * tile_rows) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sum += i <= rest ? own[i * tile_rows] : 0;
      }
    }
    return sum;
  }

  const Arguments& arguments_;
  int index_;
  int first_partial_;
  int last_partial_;
  float bias_;        ///< Or the shared expert's result.
  float weight_ = 1;  ///< Of a hidden row's expert, or of the shared one.
  float other_ = 0;   ///< A gate's second bias, or what the output is added to.
};

}  // namespace kamerton::cuda::matvec
