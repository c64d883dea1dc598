// Quantised matrices times one token: the kernel that decode spends its time in.
//
// It is bound by memory bandwidth, and a step is a chain of some hundred such kernels, each a few
// microseconds long. So what matters is that memory never idles between them:
//
//  - A block takes at most half a multiprocessor, so the next kernel's block starts beside it and
//    has its first weights on the way before its input exists. See `take_half_of_each`.
//  - As it runs out of weights to request, it asks L2 for some of the kernel after that.
//  - A block owns whole rows, and each warp streams one contiguous run of their tiles, with no
//    barrier until the end.
//  - Every block normalises and quantises the input for itself, and the epilogue is fused, so a
//    Linear is one launch. The RMS factor is applied last, off the critical path.
//
// Lane r + 16q multiplies quad q of row r with dp4a.

#include <algorithm>
#include <climits>

#include "backends/cuda/kernels/coded_tile.cuh"
#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/matvec_plan.h"
#include "backends/cuda/kernels/operand.cuh"
#include "backends/cuda/kernels/tile_stream.cuh"

namespace kamerton::cuda {
namespace {

constexpr int max_warps = matvec_warps;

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

/// A MatvecPlan::Share, as the kernel wants it.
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
  /// A gate's experts each have their own blocks. Without experts, these are all the blocks.
  Divisor expert_blocks;
  int teams;  ///< See MatvecProblem.
  Divisor team_warps;
  int team_partials;
  int team_columns;    ///< From one team's input to the next one's.
  int working_blocks;  ///< Any others only hold their multiprocessor's place.
  bool paced;
  int ring_bytes;  ///< Per warp.
  // Shared memory holds a Header, the quantised input, and then these.
  int scales_offset;
  int partials_offset;
  int rings_offset;
};

struct Header {
  Barrier barriers[max_warps][max_copy_stages];
  float squares[max_warps];  ///< Each warp's sum of the input's squares.
};
static_assert(sizeof(Header) == matvec_header_bytes);

/// The input as the block sees it.
struct SharedInput {
  std::byte* bytes;
  float2* scales;  ///< The scale and the sum of each block of 32.
};

/// Each thread requests `Batch` pieces before it converts any. Returns its sum of squares.
template <int Batch, bool Normalized>
__device__ float quantize_input(const Input& input, const SharedInput& shared) {
  const int pieces = round_up(input.width, tile_columns) / 8;
  float squares = 0;
  int first = warp_index() * warp_size;
  do {
    const auto index = [&](int i) {
      return first + i * static_cast<int>(blockDim.x) + lane_index();
    };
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
    for (int i = 0; i < Batch && first + i * blockDim.x < pieces; ++i) {
      if constexpr (Normalized) {
        squares += batch[i].sum_of_squares();
        batch[i].multiply(weights[i]);
      }
      const QuantizedPiece quantized = quantize(batch[i]);
      at<uint2>(shared.bytes, index(i) * 8) = quantized.bytes;
      shared.scales[index(i) / 4] = {quantized.scale, quantized.sum};
    }
    first += Batch * blockDim.x;
  } while (first < pieces);
  return squares;
}

/// `bytes` and `scales` are the input's, at this lane's quad.
template <typename Block>
__device__ float dot_quad(const Quad<Block>& quad, const std::byte* bytes, const float4* scales) {
  using Layout = Tile<Block>;
  float scaled = 0;
  float offsets = 0;
#pragma unroll
  for (int block = 0; block < quad_blocks; ++block) {
    int sums[2] = {};
    int first_inputs = 0;  // The sum of the first half of the input's bytes.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4 weights = quad.values(block, half);
      if constexpr (Layout::plain_nibbles) {
        weights = half == 0 ? quad.low_nibbles(block) : weights;
      }
      const uint4 x = at<uint4>(bytes, block * 32 + half * 16);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        sums[half] =
            dot_bytes<Layout::is_signed>(word_of(weights, word), word_of(x, word), sums[half]);
        if (half == 0 && Block::has_offset && Layout::groups_per_block == 2) {
          first_inputs = dot_bytes<true>(byte_ones, word_of(x, word), first_inputs);
        }
      }
    }
    float sum = 0;
    if constexpr (Layout::groups_per_block == 2) {
      sum = quad.step(2 * block) * static_cast<float>(sums[0]) +
            quad.step(2 * block + 1) * static_cast<float>(sums[1]);
    } else {
      sum = quad.step(block) *
            static_cast<float>(sums[0] * (Layout::plain_nibbles ? 16 : 1) + sums[1]);
    }
    const float4 pair = scales[block / 2];
    if constexpr (Block::has_offset) {
      // The last group's offset goes to the whole block, and is corrected for any group before it.
      const float last = quad.offset(quad.group_of(block, 1));
      offsets += last * (block % 2 == 0 ? pair.y : pair.w);
      if constexpr (Layout::groups_per_block == 2) {
        sum += (quad.offset(2 * block) - last) * static_cast<float>(first_inputs);
      }
    }
    scaled += sum * (block % 2 == 0 ? pair.x : pair.z);
  }
  return scaled * Layout::unit + offsets;
}

/// One warp's tiles, which may come from several rows.
struct Run {
  int count;
  int first_column_tile;
  /// Sixteen sums for each row of tiles that the run touches.
  float* partials;
};

template <typename Block, typename Tiles>
__device__ void multiply_run(const Arguments& arguments, Run run, Tiles& tiles,
                             const SharedInput& input) {
  constexpr int tile_bytes = Tile<Block>::bytes;
  const int quad_index = lane_index() / tile_rows;
  const int row = lane_index() % tile_rows;
  while (run.count > 0) {
    const int row_count = min(run.count, arguments.column_tiles.value() - run.first_column_tile);
    const int first_block = run.first_column_tile * tile_blocks + quad_index * quad_blocks;
    const std::byte* bytes = input.bytes + first_block * 32;
    const auto* scales = reinterpret_cast<const float4*>(input.scales + first_block);
    float sum = 0;
#pragma unroll 1
    for (int tile = 0; tile < row_count; ++tile) {
      sum +=
          dot_quad(Quad<Block>(tiles.template open<tile_bytes>(), row, quad_index), bytes, scales);
      tiles.template close<tile_bytes>();
      bytes += tile_columns;
      scales += tile_blocks / 2;
    }
    run.partials[row] = sum + __shfl_xor_sync(all_lanes, sum, tile_rows);
    run = {run.count - row_count, 0, run.partials + tile_rows};
  }
}

/// A block's rows.
struct Assignment {
  __device__ explicit Assignment(const Arguments& arguments)
      : rank(arguments.expert_blocks.divide(blockIdx.x)),
        block(blockIdx.x - rank * arguments.expert_blocks.value()),
        part_index(static_cast<int>(block >= arguments.sharing[1].first_block) +
                   static_cast<int>(block >= arguments.sharing[2].first_block) +
                   static_cast<int>(block >= arguments.sharing[3].first_block)),
        part(arguments.product.parts[part_index]),
        sharing(arguments.sharing[part_index]),
        first_tile((block - sharing.first_block) * sharing.band_tiles),
        rows(min(sharing.band_tiles * tile_rows, part.matrix.rows - first_tile * tile_rows)) {}

  int rank;  ///< Of a gate's expert.
  int block;
  int part_index;
  const Part& part;
  const Sharing& sharing;
  int first_tile;
  int rows;
};

/// One output. All that does not depend on the partial sums is fetched when it is made.
class Output {
 public:
  __device__ explicit Output(const Arguments& arguments) : arguments_(arguments) {}
  __device__ Output(const Arguments& arguments, const Assignment& work, int row)
      : arguments_(arguments) {
    const Product& product = arguments.product;
    const ExpertChoice& choice = arguments.choice;
    const int matrix_row = work.first_tile * tile_rows + min(row, work.rows - 1);
    const int first = row / tile_rows * arguments.column_tiles.value();
    const int first_warp = work.sharing.run_tiles.divide(first);
    first_partial_ = row + first_warp * tile_rows;
    last_partial_ =
        work.sharing.run_tiles.divide(first + arguments.column_tiles.value() - 1) - first_warp;
    index_ = work.rank * product.output_width + work.part.first_output + matrix_row;
    bias_ = bias_of(work.part, matrix_row);
    if (product.gated()) {
      other_ = bias_of(product.parts[1], matrix_row);
      weight_ = choice.route != nullptr ? choice.weight(0, work.rank) : 1;
    } else if (product.epilogue == Epilogue::add && row < work.rows) {
      other_ = product.output[index_];
      if (choice.shared != nullptr) {
        bias_ = choice.shared[index_];
        weight_ = choice.weight(0, choice.used);
      }
    }
  }

  __device__ void finish(const float* partials, float factor) const {
    const Product& product = arguments_.product;
    float sum = sum_team(partials, 0);
    if (product.gated()) {
      const float up = sum_team(partials, 1) * factor + other_;
      product.output[index_] = apply(product.nonlinearity, sum * factor + bias_) * up * weight_;
      return;
    }
#pragma unroll 1
    for (int team = 1; team < arguments_.teams; ++team) {
      sum += sum_team(partials, team);
    }
    product.output[index_] = sum * factor + bias_ * weight_ + other_;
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
  float weight_ = 1;  ///< Of a gate's expert, or of the shared one.
  float other_ = 0;   ///< A gate's second bias, or what the output is added to.
};

template <typename Formats, MatvecLoads Loads>
__global__ void __launch_bounds__(max_warps* warp_size, 2)
    multiply_vector_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  const bool gated = arguments.product.gated();
  const bool routed = arguments.choice.route != nullptr;
  if (routed && gated) {
    // Only the choice says which weights to load. The sum that follows may then read it at once.
    await_inputs();
  }
  start_next_kernel();
  if (blockIdx.x >= arguments.working_blocks) {
    await_inputs();
    return;
  }
  Header& header = at<Header>(shared, 0);
  const SharedInput input{shared + sizeof(Header), &at<float2>(shared, arguments.scales_offset)};
  float* partials = &at<float>(shared, arguments.partials_offset);

  // Rows of tiles and a team's warps both ascend along the band, so the sum of their indices gives
  // each overlap of the two its own partial sums.
  const Assignment work(arguments);
  const int warp = warp_index();
  const int warps = blockDim.x / warp_size;
  const int team = arguments.team_warps.divide(warp);
  const int member = warp - team * arguments.team_warps.value();
  const int column_tiles = arguments.column_tiles.value();
  const int start = member * work.sharing.run_tiles.value();
  const int skipped_rows = arguments.column_tiles.divide(start);
  const Run run{
      min(work.sharing.run_tiles.value(), divide_up(work.rows, tile_rows) * column_tiles - start),
      start - skipped_rows * column_tiles,
      partials + team * arguments.team_partials + (skipped_rows + member) * tile_rows,
  };
  const Part& part = arguments.product.parts[gated ? team : work.part_index];
  int expert = 0;
  if (routed) {
    // Past L1, which can hold an earlier layer's choice until this kernel has awaited its input.
    const float index = __ldcg(arguments.choice.route + (gated ? work.rank : team));
    expert = __shfl_sync(all_lanes, static_cast<int>(index), 0);
  }
  TileStream<Loads> tiles({part.matrix.tile(work.first_tile, start) + expert * part.expert_bytes,
                           run.count, part.matrix.tile_bytes,
                           shared + arguments.rings_offset + warp * arguments.ring_bytes,
                           header.barriers[warp], work.sharing.stages, arguments.paced});

  if (threadIdx.x < max_warps) {
    header.squares[threadIdx.x] = 0;
  }
  const bool normalized = arguments.input.norm_weight != nullptr;
  const float squares = normalized ? quantize_input<2, true>(arguments.input, input)
                                   : quantize_input<4, false>(arguments.input, input);
  __syncthreads();
  if (normalized) {
    header.squares[warp] = lanes_sum(squares);
  }
  const bool finishes = warp * warp_size < work.rows;
  const Output first_output = finishes ? Output(arguments, work, threadIdx.x) : Output(arguments);
  const int first_column = team * arguments.team_columns;
  with_format(Formats{}, part.matrix.format, [&]<typename Block>(Block) {
    multiply_run<Block>(arguments, run, tiles,
                        {input.bytes + first_column, input.scales + first_column / 32});
  });
  prefetch_share(arguments.lookahead, blockIdx.x * warps + warp, arguments.working_blocks * warps);
  __syncthreads();

  if (threadIdx.x < work.rows) {
    const Piece low = Piece::load_aligned(header.squares, 0, max_warps);
    const Piece high = Piece::load_aligned(header.squares, 8, max_warps);
    const float factor = rms_factor(arguments.input, low.sum() + high.sum());
    first_output.finish(partials, factor);
#pragma unroll 1
    for (int row = threadIdx.x + blockDim.x; row < work.rows; row += blockDim.x) {
      Output(arguments, work, row).finish(partials, factor);
    }
  }
}

template <typename Formats>
auto kernel_for(MatvecLoads loads) {
  return loads == MatvecLoads::bulk     ? multiply_vector_kernel<Formats, MatvecLoads::bulk>
         : loads == MatvecLoads::staged ? multiply_vector_kernel<Formats, MatvecLoads::staged>
                                        : multiply_vector_kernel<Formats, MatvecLoads::direct>;
}

/// More warps finish a small product sooner. Fewer have deeper rings and leave shorter queues.
int choose_warps(const Product& product) {
  if (product.coded()) {
    return max_warps;  // Decoding them takes longer than reading them.
  }
  const int row_tile_bytes = product.largest_tile_bytes() * product.parts[0].matrix.column_tiles();
  const bool long_rows = product.parts[0].matrix.columns >= 4096;
  return long_rows && product.rows() / tile_rows >= (8 << 20) / row_tile_bytes ? 8 : 12;
}

}  // namespace

void multiply_vector(Stream& stream, const Hardware& hardware, const MatvecTuning& tuning,
                     const Input& input, const Product& product, Lookahead lookahead,
                     const ExpertChoice& choice) {
  const bool routed_gate = choice.route != nullptr && product.gated();
  const bool routed_sum = choice.route != nullptr && !product.gated();
  const int column_tiles = product.parts[0].matrix.column_tiles();
  const int teams = product.gated() ? 2 : routed_sum ? choice.used : 1;
  const int team_warps =
      std::max(1, (tuning.warps > 0 ? tuning.warps : choose_warps(product)) / teams);
  const int part_count = product.gated() ? 1 : product.part_count;
  std::array<MatvecProblem::Part, LinearOp::max_projections> parts;
  for (int part = 0; part < part_count; ++part) {
    parts[part] = {product.parts[part].matrix.row_tiles(), product.parts[part].matrix.tile_bytes};
  }

  const bool direct = tuning.loads == MatvecLoads::direct;
  const int ranks = routed_gate ? choice.used : 1;
  const MatvecPlan plan = plan_matvec(
      {std::span(parts).first(part_count), column_tiles, input.width, teams, team_warps},
      {.blocks = std::max(1, hardware.multiprocessors * (direct ? 2 : 1) / ranks),
       .shared_bytes = hardware.block_shared_bytes,
       .ring_limit = direct                        ? 0
                     : tuning.share_multiprocessor ? hardware.half_shared_bytes()
                                                   : hardware.block_shared_bytes});
  Arguments arguments{.input = input,
                      .product = product,
                      .column_tiles = Divisor(column_tiles),
                      .lookahead = lookahead,
                      .choice = choice,
                      .expert_blocks = Divisor(plan.blocks),
                      .teams = teams,
                      .team_warps = Divisor(team_warps),
                      .team_partials = plan.team_partials,
                      .team_columns = routed_sum ? column_tiles * tile_columns : 0,
                      .working_blocks = plan.blocks * ranks,
                      .paced = tuning.share_multiprocessor && !routed_gate,
                      .ring_bytes = plan.ring_bytes,
                      .scales_offset = plan.scales_offset,
                      .partials_offset = plan.partials_offset,
                      .rings_offset = plan.rings_offset};
  for (int part = 0; part < part_count; ++part) {
    const MatvecPlan::Share& share = plan.shares[part];
    arguments.sharing[part] = {share.first_block, share.band_tiles, Divisor(share.run_tiles),
                               share.stages};
  }

  const MatvecLoads loads = plan.ring_bytes > 0 ? tuning.loads : MatvecLoads::direct;
  const auto kernel = product.coded() ? kernel_for<quant::CodedFormats>(loads)
                                      : kernel_for<quant::QuantizedFormats>(loads);
  LaunchShape shape{dim3(arguments.working_blocks), teams * team_warps * warp_size,
                    plan.shared_bytes};
  if (tuning.share_multiprocessor && !direct) {
    take_half_of_each(hardware, shape);
  }
  stream.launch(kernel, shape, arguments);
}

}  // namespace kamerton::cuda
