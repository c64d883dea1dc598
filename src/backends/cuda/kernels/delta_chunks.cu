// The gated delta rule over prompts, in chunks of 64 tokens, on tensor cores.
//
// Let S be the matrix at the start of a chunk, G(t, s) the decay from token s to token t, and
// `kept` and `lasting` the decay up to each token and from each token to the end. Then
//
//     A(t, s) = beta(t) G(t, s) k(t).k(s) for s < t      T = inverse(I + A) diag(beta)
//     P(t, s) = G(t, s) q(t).k(s) for s <= t
//     updates U = T (V - diag(kept) K S)
//     outputs   = diag(kept) Q S + P U
//     next S    = kept(last) S + K' diag(lasting) U
//
// Four kernels convolve, solve for T and P, scan, and normalise. Only the scan takes chunks in
// order. It works on the transposes, so each product's sums are the next one's left operand as they
// lie, and a warp's 16 columns of S never leave its registers. S and every sum are floats.

#include <algorithm>

#include "backends/cuda/kernels/delta_chunks.cuh"

namespace kamerton::cuda {
namespace {

constexpr int warps = 4;
constexpr int threads = warps * warp_size;
constexpr int token_blocks = chunk_tokens / 16;
constexpr int key_blocks = delta_width / 16;
static_assert(warps * run_tokens == chunk_tokens && warps == token_blocks &&
              warps * 16 == scan_columns);

/// A block takes one chunk of a query, key or value head; a warp a run; and a lane four channels.
__global__ void __launch_bounds__(threads)
    convolve_kernel(const __grid_constant__ ChunkArguments arguments) {
  const DeltaLayer& layer = arguments.layer;
  const ConvLayer& conv = layer.conv;
  const PackedSegment segment = arguments.segments[blockIdx.z];
  start_next_kernel();
  if (blockIdx.y * chunk_tokens >= segment.rows) {
    return;
  }
  const Chunk chunk(arguments, segment, blockIdx.y);
  const int column = 4 * lane_index();
  const int value_head = static_cast<int>(blockIdx.x) - 2 * layer.key_heads;
  ChunkKeys& keys = chunk.keys()[blockIdx.x % layer.key_heads];
  const auto store = [&](int token, uint2 halves) {
    if (value_head >= 0) {
      chunk.values()[value_head * Chunk::value_tiles + column / scan_columns].set(
          token % chunk_tokens, column % scan_columns, halves);
    } else {
      (blockIdx.x < layer.key_heads ? keys.queries : keys.keys)
          .set(token % chunk_tokens, column, halves);
    }
  };

  const int channel = blockIdx.x * delta_width + column;
  const int first = blockIdx.y * chunk_tokens + warp_index() * run_tokens;
  Window<> windows[] = {
      {conv, channel}, {conv, channel + 1}, {conv, channel + 2}, {conv, channel + 3}};
  convolve_run(
      conv, segment, first, windows,
      [&](int token) {
        const float4 input = __ldcs(&four_at(conv.input_row(segment.first_row + token), channel));
        return std::array{input.x, input.y, input.z, input.w};
      },
      [&](int token, const std::array<float, 4>& sums) {
        const float4 values = {fast_silu(sums[0]), fast_silu(sums[1]), fast_silu(sums[2]),
                               fast_silu(sums[3])};
        const float factor =
            value_head >= 0 ? 1 : rsqrtf(lanes_sum(dot(values, values)) + layer.l2_epsilon);
        store(token, {pack_halves(values.x * factor, values.y * factor),
                      pack_halves(values.z * factor, values.w * factor)});
      });
  for (int token = max(first, segment.rows); token < first + run_tokens; ++token) {
    store(token, {});
  }
}

struct SolveShared {
  union {
    ChunkKeys heads;
    /// A, transposed. The spare columns spread the rows over the banks.
    float coupling[chunk_tokens][chunk_tokens + 8];
  };
  float logs[chunk_tokens];  ///< Of `kept`.
  float strengths[chunk_tokens];
};

/// One warp finds the gates of a chunk of `tokens` tokens, two in each lane.
__device__ void find_gates(const DeltaLayer& layer, int head, int first_row, int tokens,
                           SolveShared& shared, ChunkWeights& weights) {
  // Nothing outlives such a decay, and the bound keeps differences of the sums precise.
  constexpr float least_log = -30;
  const DecayGate gate(layer, head);
  float logs[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_index() + i;
    float strength = 0;
    if (token < tokens) {
      const float* input = layer.conv.input_row(first_row + token);
      const float log = gate.log_decay(input[layer.alpha_column(head)]);
      logs[i] = log < least_log ? least_log : log;
      strength = fast_sigmoid(input[layer.beta_column(head)]);
    }
    shared.strengths[token] = strength;
  }
  float sum = logs[0] + logs[1];
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const float earlier = __shfl_up_sync(all_lanes, sum, distance);
    sum += lane_index() >= distance ? earlier : 0;
  }
  const float total = __shfl_sync(all_lanes, sum, warp_size - 1);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_index() + i;
    const float log = i == 0 ? sum - logs[1] : sum;
    shared.logs[token] = log;
    weights.kept[token] = __expf(log);
    weights.lasting[token] = __expf(total - log);
  }
}

/// A thread finds one column of T by forward substitution.
__device__ void substitute(const SolveShared& shared, int column, ChunkWeights& weights) {
  const float strength = shared.strengths[column];
  float solution[chunk_tokens];
#pragma unroll
  for (int token = 0; token < chunk_tokens; ++token) {
    solution[token] = token == column ? strength : 0;
  }
#pragma unroll
  for (int source = 0; source < chunk_tokens; ++source) {
    weights.solution.set(source, column, __float2half(solution[source]));
#pragma unroll
    for (int token = source + 1; token < chunk_tokens; ++token) {
      solution[token] -= shared.coupling[source][token] * solution[source];
    }
  }
}

/// A block takes one chunk of one value head, and a warp 16 rows of its products.
__global__ void __launch_bounds__(threads, 4)
    solve_kernel(const __grid_constant__ ChunkArguments arguments) {
  __shared__ SolveShared shared;
  const DeltaLayer& layer = arguments.layer;
  const PackedSegment segment = arguments.segments[blockIdx.z];
  const int first = blockIdx.y * chunk_tokens;
  start_next_kernel();
  if (first >= segment.rows) {
    return;
  }
  const Chunk chunk(arguments, segment, blockIdx.y);
  ChunkWeights& weights = chunk.weights()[blockIdx.x];
  const int warp = warp_index();
  await_inputs();
  request_copy<threads>(shared.heads, chunk.keys()[layer.key_head_of(blockIdx.x)]);
  commit_copies();
  if (warp == 0) {
    find_gates(layer, blockIdx.x, segment.first_row + first, segment.rows - first, shared, weights);
  }
  await_copies<0>();
  __syncthreads();

  Square query_products[token_blocks];
  Square key_products[token_blocks];
#pragma unroll
  for (int key = 0; key < key_blocks; ++key) {
    const uint4 queries = load_matrices(shared.heads.queries.down(warp, key));
    const uint4 keys = load_matrices(shared.heads.keys.down(warp, key));
#pragma unroll
    for (int block = 0; block < token_blocks; ++block) {
      const uint4 others = load_matrices(shared.heads.keys.across(block, key));
      query_products[block].add_product(queries, others);
      key_products[block].add_product(keys, others);
    }
  }
  __syncthreads();

  // P is below the diagonal and the transpose of A above it, so each place needs one decay.
#pragma unroll
  for (int block = 0; block < token_blocks; ++block) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = warp * 16 + Square::row(i);
      const int column = block * 16 + Square::column(i);
      const float decay = __expf(-fabsf(shared.logs[row] - shared.logs[column]));
      Square& overlaps = query_products[block];
      overlaps[i] = column <= row ? overlaps[i] * decay : 0;
      shared.coupling[row][column] = key_products[block][i] * decay * shared.strengths[column];
      if (i % 2 == 1) {
        weights.overlaps.set(row, column - 1, pack_halves(overlaps[i - 1], overlaps[i]));
      }
    }
  }
  __syncthreads();
  if (threadIdx.x < chunk_tokens) {
    substitute(shared, threadIdx.x, weights);
  }
}

struct ScanStage {
  ChunkKeys heads;
  ChunkWeights weights;
  ChunkValues values;
};
static_assert(sizeof(ScanStage) <= least_block_shared_bytes);

/// sums += left * the transpose of a lower triangle.
__device__ void add_triangle_product(Square (&sums)[token_blocks],
                                     const Square (&left)[token_blocks],
                                     const ChunkTile<chunk_tokens>& triangle) {
#pragma unroll
  for (int source = 0; source < token_blocks; ++source) {
    const uint4 operand = left[source].operand();
#pragma unroll
    for (int block = source; block < token_blocks; ++block) {
      sums[block].add_product(operand, load_matrices(triangle.across(block, source)));
    }
  }
}

/// Takes a warp's part of the transposed matrix through a chunk, and adds its outputs to `answers`.
__device__ void scan_chunk(const ScanStage& stage, int warp, Square (&state)[key_blocks],
                           Square (&answers)[token_blocks]) {
  Square errors[token_blocks];
#pragma unroll
  for (int key = 0; key < key_blocks; ++key) {
    const uint4 operand = state[key].operand();
#pragma unroll
    for (int block = 0; block < token_blocks; ++block) {
      errors[block].add_product(operand, load_matrices(stage.heads.keys.across(block, key)));
      answers[block].add_product(operand, load_matrices(stage.heads.queries.across(block, key)));
    }
  }
#pragma unroll
  for (int block = 0; block < token_blocks; ++block) {
    answers[block].scale_columns(stage.weights.kept + block * 16);
    errors[block].scale_columns(stage.weights.kept + block * 16);
    const uint4 values = load_matrices_transposed(stage.values.across(block, warp));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const __half2 pair = as_halves(word_of(values, i / 2));
      errors[block][i] = (i % 2 == 0 ? __low2float(pair) : __high2float(pair)) - errors[block][i];
    }
  }
  Square updates[token_blocks];
  add_triangle_product(updates, errors, stage.weights.solution);
  add_triangle_product(answers, updates, stage.weights.overlaps);

  const float kept = stage.weights.kept[chunk_tokens - 1];
#pragma unroll
  for (int i = 0; i < key_blocks * 8; ++i) {
    state[i / 8][i % 8] *= kept;
  }
#pragma unroll
  for (int block = 0; block < token_blocks; ++block) {
    updates[block].scale_columns(stage.weights.lasting + block * 16);
    const uint4 operand = updates[block].operand();
#pragma unroll
    for (int key = 0; key < key_blocks; ++key) {
      state[key].add_product(operand, load_matrices_transposed(stage.heads.keys.down(block, key)));
    }
  }
}

__global__ void __launch_bounds__(threads)
    scan_kernel(const __grid_constant__ ChunkArguments arguments) {
  extern __shared__ ScanStage stages[];
  const DeltaLayer& layer = arguments.layer;
  const PackedSegment segment = arguments.segments[blockIdx.z];
  const int head = blockIdx.x / Chunk::value_tiles;
  const int warp = warp_index();
  const int first_column = blockIdx.x % Chunk::value_tiles * scan_columns + warp * 16;
  start_next_kernel();

  Square state[key_blocks];
  const auto for_each_element = [&](const auto& function) {
    float* matrix = layer.matrix(segment.state, head) + first_column;
#pragma unroll
    for (int i = 0; i < key_blocks * 8; ++i) {
      const int key = i / 8 * 16 + Square::column(i % 8);
      function(state[i / 8][i % 8], matrix[key * delta_width + Square::row(i % 8)]);
    }
  };
  if (segment.position > 0) {
    for_each_element([](float& own, const float& stored) { own = stored; });
  }

  const int chunks = divide_up(segment.rows, chunk_tokens);
  const bool double_buffered = arguments.stages == 2;
  const auto stage_of = [&](int index) -> ScanStage& {
    return stages[double_buffered ? index % 2 : 0];
  };
  const auto request = [&](int index) {
    if (index < chunks) {
      const Chunk chunk(arguments, segment, index);
      request_copy<threads>(stage_of(index).heads, chunk.keys()[layer.key_head_of(head)]);
      request_copy<threads>(stage_of(index).weights, chunk.weights()[head]);
      request_copy<threads>(stage_of(index).values, chunk.values()[blockIdx.x]);
      commit_copies();
    }
  };
  await_inputs();
  request(0);
  for (int index = 0; index < chunks; ++index) {
    await_copies<0>();
    __syncthreads();
    if (double_buffered) {
      request(index + 1);
    }
    Square answers[token_blocks];
    scan_chunk(stage_of(index), warp, state, answers);
    if (!double_buffered) {
      __syncthreads();
      request(index + 1);
    }
#pragma unroll
    for (int i = 0; i < token_blocks * 8; ++i) {
      const int token = index * chunk_tokens + i / 8 * 16 + Square::column(i % 8);
      float* output = layer.conv.output_row(segment.first_row + token);
      if (token < segment.rows) {
        output[head * delta_width + first_column + Square::row(i % 8)] =
            answers[i / 8][i % 8] * usual_query_scale;
      }
    }
  }
  for_each_element([](const float& own, float& stored) { stored = own; });
}

/// A block takes one row, in place.
__global__ void __launch_bounds__(threads)
    gate_kernel(const __grid_constant__ ChunkArguments arguments) {
  constexpr int batch = 4;
  const DeltaLayer& layer = arguments.layer;
  const PackedSegment segment = arguments.segments[blockIdx.z];
  start_next_kernel();
  if (blockIdx.x >= segment.rows) {
    return;
  }
  const int column = 4 * lane_index();
  const float4 weights = four_at(layer.norm_weight, column);
  const float* gates = layer.conv.input_row(segment.first_row + blockIdx.x) + layer.gate_column(0);
  float* output = layer.conv.output_row(segment.first_row + blockIdx.x);
  await_inputs();
  for (int first = warp_index() * batch; first < layer.value_heads; first += warps * batch) {
    float4 results[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int index = min(first + i, layer.value_heads - 1) * delta_width + column;
      results[i] = normalize_and_gate(layer, four_at(output, index), weights,
                                      __ldcs(&four_at(gates, index)));
    }
#pragma unroll
    for (int i = 0; i < batch && first + i < layer.value_heads; ++i) {
      four_at(output, (first + i) * delta_width + column) = results[i];
    }
  }
}

}  // namespace

std::size_t chunk_scratch_bytes(const DeltaLayer& layer, int rows, int segments) {
  const int prompts = std::min(segments, rows / 2);
  return (rows / chunk_tokens + prompts) * Chunk::bytes(layer);
}

void advance_prompts(Stream& stream, const Hardware& hardware, const DeltaLayer& layer,
                     const SegmentList& list, std::byte* scratch) {
  constexpr int stage_bytes = sizeof(ScanStage);
  const int chunks = divide_up(list.most_rows, chunk_tokens);
  const int stages = chunks > 1 && 2 * stage_bytes <= hardware.block_shared_bytes ? 2 : 1;
  const auto launch = [&](auto kernel, int columns, int rows, int shared_bytes = 0) {
    stream.launch(kernel, {dim3(columns, rows, list.count), threads, shared_bytes},
                  ChunkArguments{layer, list.segments, scratch, stages});
  };
  launch(convolve_kernel, layer.conv.channels / delta_width, chunks);
  launch(solve_kernel, layer.value_heads, chunks);
  launch(scan_kernel, layer.value_heads * Chunk::value_tiles, 1, stages * stage_bytes);
  launch(gate_kernel, list.most_rows, 1);
}

}  // namespace kamerton::cuda
