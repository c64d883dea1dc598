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
// Lane r + 16q multiplies quad q of row r with dp4a. Tokens with experts of their own share
// nothing, so each has its own row of the grid.

#include "backends/cuda/kernels/adapter.cuh"
#include "backends/cuda/kernels/matvec.cuh"

namespace kamerton::cuda {
namespace matvec {
namespace {

/// The input as the block sees it.
struct SharedInput {
  std::byte* bytes;
  float2* scales;  ///< The scale and the sum of each block of 32.
};

/// The multipliers have time to spare, so they take the signs off the hands of the logic units.
template <typename Block>
__device__ int dot_mirrored(const Quad<Block>& quad, int block, int half, const uint4& x) {
  int positive = 0;
  int negative = 0;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const uint2 parts = quad.signed_parts(block, half * 4 + word);
    positive = dot_bytes<true>(parts.x, word_of(x, word), positive);
    negative = dot_bytes<true>(parts.y, word_of(x, word), negative);
  }
  return positive - negative;
}

/// `bytes` and `scales` are the input's, at this lane's quad.
template <typename Block>
__device__ QuadSum<Block> dot_quad(const Quad<Block>& quad, const std::byte* bytes,
                                   const float4* scales) {
  using Layout = Tile<Block>;
  QuadSum<Block> total;
#pragma unroll
  for (int block = 0; block < quad_blocks; ++block) {
    int sums[2] = {};
    int first_inputs = 0;  // The sum of the first half of the input's bytes.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 x = at<uint4>(bytes, block * 32 + half * 16);
      if constexpr (Mirrored<Block>) {
        sums[half] = dot_mirrored(quad, block, half, x);
        continue;
      }
      uint4 weights = quad.values(block, half);
      if constexpr (Layout::plain_nibbles) {
        weights = half == 0 ? quad.low_nibbles(block) : weights;
      }
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        sums[half] =
            dot_bytes<Layout::is_signed>(word_of(weights, word), word_of(x, word), sums[half]);
        if (half == 0 && Block::has_offset && Layout::groups_per_block == 2) {
          first_inputs = dot_bytes<true>(byte_ones, word_of(x, word), first_inputs);
        }
      }
    }
    if constexpr (Layout::groups_per_block == 1) {
      sums[0] = sums[0] * (Layout::plain_nibbles ? 16 : 1) + sums[1];
    }
    const float4 pair = scales[block / 2];
    total.add(quad, block, {sums[0], sums[1], first_inputs},
              block % 2 == 0 ? float2{pair.x, pair.y} : float2{pair.z, pair.w});
  }
  return total;
}

/// What an expert's sums start from.
struct WeightedBias {
  const float* values = nullptr;  ///< Null, or from the first row of a warp's run.
  float weight = 0;
};

template <typename Block, typename Tiles>
__device__ void multiply_run(const Arguments& arguments, Run run, Tiles& tiles,
                             const SharedInput& input, WeightedBias bias, float* partials) {
  constexpr int tile_bytes = Tile<Block>::bytes;
  const int quad_index = lane_index() / tile_rows;
  const int row = lane_index() % tile_rows;
  while (run.count > 0) {
    const int row_count = run.tiles_in_row(arguments);
    const int first_block = run.first_column_tile * tile_blocks + quad_index * quad_blocks;
    const std::byte* bytes = input.bytes + first_block * 32;
    const auto* scales = reinterpret_cast<const float4*>(input.scales + first_block);
    float sum = 0;
    if (bias.values != nullptr) {
      sum = first_block == 0 ? __fmul_rn(bias.values[row], bias.weight) : 0;
      bias.values += tile_rows;
    }
#pragma unroll 1
    for (int tile = 0; tile < row_count; ++tile) {
      const Quad<Block> quad(tiles.template open<tile_bytes>(), row, quad_index);
      sum = dot_quad(quad, bytes, scales).added_to(sum);
      tiles.template close<tile_bytes>();
      bytes += tile_columns;
      scales += tile_blocks / 2;
    }
    partials[run.partials + row] = sum + __shfl_xor_sync(all_lanes, sum, tile_rows);
    run.end_row(row_count);
  }
}

__device__ void skip_run(const Arguments& arguments, Run run, float* partials) {
  for (; run.count > 0; run.end_row(run.tiles_in_row(arguments))) {
    partials[run.partials + lane_index() % tile_rows] = 0;
  }
}

__device__ void await_answer(const HostResults& host) {
  RequestCounts& counts = *host.counts;
  const uint32_t asked = __ldcg(&counts.asked);
  if (atomicExch(&counts.watched, asked) != asked) {
    while (load_flag<Scope::system>(host.answered) != asked) {
    }
    store_flag<Scope::device>(&counts.answered, asked);
  }
  while (load_flag<Scope::device>(&counts.answered) != asked) {
  }
}

/// The whole block waits for the CPU. A team that has skipped its expert for that then takes the
/// CPU's sums as its first partial ones.
__device__ void collect_from_host(const Arguments& arguments, const Assignment& work, int token,
                                  int team, bool wanted, float* partials) {
  const HostResults& host = arguments.choice.host;
  if (threadIdx.x == 0) {
    await_answer(host);
  }
  __syncthreads();
  const int team_threads = arguments.team_warps.value() * warp_size;
  const float* results = host.results + work.first_tile * tile_rows +
                         (token * arguments.teams + team) * work.part.matrix.rows;
#pragma unroll 4
  for (int row = threadIdx.x - team * team_threads; wanted && row < work.rows;
       row += team_threads) {
    partials[team * arguments.team_partials + first_partial(arguments, work, row)] =
        __ldcv(results + row);
  }
  __syncthreads();
}

/// Brings a row, unless it is null, into L1. Behind a burst of weights it would take microseconds.
__device__ void request_row(const float* row, int width) {
  for (int column = threadIdx.x * 8; row != nullptr && column < width; column += blockDim.x * 8) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(row + column));
  }
}

/// A spare block of a kernel that lets the next one start late keeps its place until that has
/// happened. See `take_half_of_each`.
__device__ void linger() {
  constexpr int cycles = 6000;
  for (const long long start = clock64(); clock64() - start < cycles;) {
    __nanosleep(200);
  }
}

/// What a kernel can do beside a plain product. A small model's step is mostly the kernels' first
/// and last instructions, so each leaves the rest out.
enum class Extras {
  none,
  experts,   ///< A choice, a rider, several tokens, and for coded formats Product::addends.
  adapters,  ///< One more warp, which applies them.
};

__device__ void apply_adapters(const Arguments& arguments, const Assignment& work, float* addends) {
  const AdapterWarp warp(arguments.adaptation, arguments.input, arguments.mailbox);
  const RowRange rows{work.first_tile * tile_rows, work.rows};
#pragma unroll 1
  for (int team = 0; team < arguments.teams; ++team) {
    warp.prefetch(work.part_index + team, rows);
  }
  warp.post_own(blockIdx.x, arguments.posting_blocks);
#pragma unroll 1
  for (int team = 0; team < arguments.teams; ++team) {
    warp.collect(work.part_index + team, rows, addends + team * arguments.team_partials);
  }
}

/// The bounds leave half of the registers to a neighbour: beside 16 warps, or with adapters 14.
template <typename Formats, MatvecLoads Loads, Extras Kind>
__global__ void __launch_bounds__((Kind == Extras::adapters ? 2 * 14 : matvec_warps) * warp_size,
                                  Kind == Extras::adapters ? 1 : 2)
    multiply_vector_kernel(const __grid_constant__ Arguments arguments) {
  constexpr bool experts = Kind == Extras::experts;
  constexpr bool adapted = Kind == Extras::adapters;
  extern __shared__ __align__(128) std::byte shared[];
  const bool gated = arguments.product.gated();
  const bool nonlinear = arguments.product.nonlinear();
  const bool routed = experts && arguments.choice.route != nullptr;
  if (routed && nonlinear) {
    // Only the choice says which weights to load. The sum that follows may then read it at once.
    request_row(arguments.input.norm_weight, arguments.input.width);
    await_inputs();
    request_row(arguments.input.rows + blockIdx.y * arguments.input.width, arguments.input.width);
  }
  start_next_kernel();
  if (blockIdx.x >= arguments.working_blocks) {
    if constexpr (experts) {
      ride(arguments.rider, blockIdx.x - arguments.working_blocks);
      if (routed && nonlinear) {
        linger();
      }
    } else {
      await_inputs();
    }
    return;
  }
  Header& header = at<Header>(shared, 0);
  const SharedInput input{shared + sizeof(Header), &at<float2>(shared, arguments.scales_offset)};
  float* partials = &at<float>(shared, arguments.partials_offset);

  const Assignment work(arguments, experts);
  const int token = experts ? blockIdx.y : 0;
  const int warp = warp_index();
  const int threads = blockDim.x - (adapted ? warp_size : 0);
  const int warps = threads / warp_size;
  float* addends = partials + arguments.teams * arguments.team_partials;
  if (adapted && warp == warps) {
    apply_adapters(arguments, work, addends);
    asm volatile("bar.sync 0;" ::: "memory");
    return;
  }
  const Run run(arguments, work, warp);
  int expert = 0;
  bool awaits_host = false;
  WeightedBias bias;
  if (routed) {
    // Past L1, which can hold an earlier layer's choice until this kernel has awaited its input.
    const ExpertChoice& choice = arguments.choice;
    const float* route = choice.row(token);
    const auto chosen = static_cast<int>(__ldcg(route + min(lane_index(), choice.used - 1)));
    expert = __shfl_sync(all_lanes, chosen, nonlinear ? work.rank : run.team);
    awaits_host = !nonlinear && __any_sync(all_lanes, chosen == ExpertChoice::on_host);
    if (nonlinear ? expert < 0 : __all_sync(all_lanes, chosen == ExpertChoice::left_out)) {
      await_inputs();
      return;
    }
    if (!nonlinear && work.part.bias != nullptr && expert >= 0) {
      const int first_tile = work.first_tile + arguments.column_tiles.divide(run.start);
      bias = {work.part.bias + expert * work.part.expert_biases + first_tile * tile_rows,
              __ldcg(route + choice.used + run.team)};
    }
  }
  TileStream<Loads> tiles(find_tiles(arguments, work, run, expert, shared, warp));

  if (threadIdx.x < matvec_warps) {
    header.squares[threadIdx.x] = 0;
  }
  Input source = arguments.input;
  source.rows += token * source.width;
  const auto store = [&](int index, const Piece& values) {
    const QuantizedPiece piece = quantize(values);
    at<uint2>(input.bytes, index * 8) = piece.bytes;
    input.scales[index / 4] = {piece.scale, piece.sum};
  };
  const bool normalized = source.norm_weight != nullptr;
  const float squares = normalized ? read_input<2, true>(source, threads, store)
                                   : read_input<4, false>(source, threads, store);
  if constexpr (adapted) {
    asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
  } else {
    __syncthreads();
  }
  if (normalized) {
    header.squares[warp] = lanes_sum(squares);
  }
  const bool finishes = warp * warp_size < work.rows;
  const Output<experts> first_output =
      finishes ? Output<experts>(arguments, work, token, threadIdx.x, expert)
               : Output<experts>(arguments);
  const int first_column = experts ? run.team * arguments.team_columns : 0;
  if (expert < 0) {
    skip_run(arguments, run, partials);
  } else {
    with_format(Formats{}, work.part.matrix.format, [&]<typename Block>(Block) {
      multiply_run<Block>(arguments, run, tiles,
                          {input.bytes + first_column, input.scales + first_column / 32}, bias,
                          partials);
    });
  }
  if (!experts || token + 1 == gridDim.y) {
    prefetch_share(arguments.lookahead, blockIdx.x * warps + warp,
                   arguments.working_blocks * warps);
  }
  __syncthreads();
  if (awaits_host) {
    collect_from_host(arguments, work, token, run.team, expert == ExpertChoice::on_host, partials);
  }

  if (threadIdx.x < work.rows) {
    const float factor = input_factor(source, header.squares);
    const auto addends_of = [&](int row) {
      if constexpr (adapted) {
        return float2{addends[row], gated ? addends[arguments.team_partials + row] : 0};
      }
      return std::is_same_v<Formats, quant::CodedFormats>
                 ? load_addends(arguments.product, work, token, row)
                 : float2{};
    };
    first_output.finish(partials, factor, addends_of(threadIdx.x));
#pragma unroll 1
    for (int row = threadIdx.x + threads; row < work.rows; row += threads) {
      Output<experts>(arguments, work, token, row, expert)
          .finish(partials, factor, addends_of(row));
    }
  }
}

template <typename Formats, Extras Kind>
auto kernel_for(MatvecLoads loads) {
  using enum MatvecLoads;
  return loads == bulk     ? multiply_vector_kernel<Formats, bulk, Kind>
         : loads == staged ? multiply_vector_kernel<Formats, staged, Kind>
                           : multiply_vector_kernel<Formats, direct, Kind>;
}

/// Coded formats take far longer to decode than those instructions do.
auto kernel_for(const Arguments& arguments, MatvecLoads loads) {
  using enum Extras;
  const bool routes = arguments.choice.route != nullptr || arguments.rider.job != Rider::Job::none;
  return arguments.product.coded()        ? kernel_for<quant::CodedFormats, experts>(loads)
         : routes                         ? kernel_for<quant::QuantizedFormats, experts>(loads)
         : arguments.adaptation.count > 0 ? kernel_for<quant::QuantizedFormats, adapters>(loads)
                                          : kernel_for<quant::QuantizedFormats, none>(loads);
}

/// More warps finish a small product sooner. Fewer have deeper rings and leave shorter queues.
int choose_warps(const Product& product) {
  if (product.coded()) {
    return matvec_warps;  // Decoding them takes longer than reading them.
  }
  const int row_tile_bytes = product.largest_tile_bytes() * product.parts[0].matrix.column_tiles();
  const bool long_rows = product.parts[0].matrix.columns >= 4096;
  return long_rows && product.rows() / tile_rows >= (8 << 20) / row_tile_bytes ? 8 : 12;
}

}  // namespace

Division::Division(const Hardware& hardware, const MatvecTuning& tuning, const Input& input,
                   const Product& product, const ExpertChoice& choice, bool adapted) {
  const bool routed_hidden = choice.route != nullptr && product.nonlinear();
  const bool routed_sum = choice.route != nullptr && !product.nonlinear();
  const int column_tiles = product.parts[0].matrix.column_tiles();
  const int teams = product.gated() ? 2 : routed_sum ? choice.used : 1;
  const int team_warps =
      std::max(1, (tuning.warps > 0 ? tuning.warps : choose_warps(product)) / teams);
  const int part_count = product.gated() ? 1 : product.part_count;
  for (int part = 0; part < part_count; ++part) {
    parts_[part] = {product.parts[part].matrix.row_tiles(), product.parts[part].matrix.tile_bytes};
  }
  problem = {
      std::span(parts_).first(part_count), column_tiles, input.width, teams, team_warps, adapted};

  const bool direct = tuning.loads == MatvecLoads::direct;
  ranks_ = routed_hidden ? choice.used : 1;
  plan = plan_matvec(problem,
                     {.blocks = std::max(1, hardware.multiprocessors * (direct ? 2 : 1) / ranks_),
                      .shared_bytes = hardware.block_shared_bytes,
                      .ring_limit = direct                        ? 0
                                    : tuning.share_multiprocessor ? hardware.half_shared_bytes()
                                                                  : hardware.block_shared_bytes});
  fixed_ = {.input = input,
            .product = product,
            .column_tiles = Divisor(column_tiles),
            .choice = choice,
            .teams = teams,
            .team_warps = Divisor(team_warps),
            .team_columns = routed_sum ? column_tiles * tile_columns : 0,
            .token_outputs = ranks_ * product.output_width,
            .paced = tuning.share_multiprocessor && !routed_hidden};
}

Arguments Division::arguments(Lookahead lookahead, const Rider& rider) const {
  Arguments all = fixed_;
  all.lookahead = lookahead;
  all.rider = rider;
  all.expert_blocks = Divisor(plan.blocks);
  all.team_partials = plan.team_partials;
  all.working_blocks = plan.blocks * ranks_;
  all.ring_bytes = plan.ring_bytes;
  all.scales_offset = plan.scales_offset;
  all.partials_offset = plan.partials_offset;
  all.rings_offset = plan.rings_offset;
  for (std::size_t part = 0; part < problem.parts.size(); ++part) {
    const MatvecPlan::Share& share = plan.shares[part];
    all.sharing[part] = {share.first_block, share.band_tiles, Divisor(share.run_tiles),
                         share.stages};
  }
  return all;
}

namespace {

void launch(Stream& stream, const Hardware& hardware, const MatvecTuning& tuning,
            const Division& division, Arguments arguments, int tokens) {
  const MatvecLoads loads = division.plan.ring_bytes > 0 ? tuning.loads : MatvecLoads::direct;
  const int threads = division.threads() + (division.problem.adapted ? warp_size : 0);
  LaunchShape shape{
      dim3(arguments.working_blocks + divide_up(arguments.rider.warps() * warp_size, threads),
           tokens),
      threads, division.plan.shared_bytes};
  if (tokens > 1) {
    arguments.paced = false;
  } else if (tuning.share_multiprocessor && tuning.loads != MatvecLoads::direct) {
    take_half_of_each(hardware, shape);
  }
  stream.launch(kernel_for(arguments, loads), shape, arguments);
}

}  // namespace
}  // namespace matvec

void multiply_vector(Stream& stream, const Hardware& hardware, const MatvecTuning& tuning,
                     const Input& input, const Product& product, Lookahead lookahead,
                     const Rider& rider, const ExpertChoice& choice, int tokens) {
  const matvec::Division division(hardware, tuning, input, product, choice);
  matvec::launch(stream, hardware, tuning, division, division.arguments(lookahead, rider), tokens);
}

MatvecShares find_shares(const Hardware& hardware, const MatvecTuning& tuning, const Input& input,
                         const Product& product, const ExpertChoice& choice) {
  const matvec::Division division(hardware, tuning, input, product, choice);
  const MatvecPlan::Share& share = division.plan.shares.front();
  return {division.threads(), {share.band_tiles, share.run_tiles}};
}

void multiply_adapted_vector(Stream& stream, const Hardware& hardware, const MatvecTuning& tuning,
                             const Input& input, const Product& product, Lookahead lookahead,
                             const Adaptation& adaptation, float* mailbox) {
  const matvec::Division division(hardware, tuning, input, product, {}, true);
  matvec::Arguments arguments = division.arguments(lookahead, {});
  arguments.adaptation = adaptation;
  arguments.mailbox = mailbox;
  // These are the first to run.
  arguments.posting_blocks = std::min(arguments.working_blocks, hardware.multiprocessors);
  matvec::launch(stream, hardware, tuning, division, arguments, 1);
}

}  // namespace kamerton::cuda
