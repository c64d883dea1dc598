// The gated delta rule, a token at a time.
//
// In decode, the whole op is one kernel. A block takes one value head of one sequence, and has its
// matrix in registers before the previous kernel has ended: warp w holds rows 16w onwards, and lane
// l columns 4l onwards. One pass gives both S'k and S'q, from which the output follows without the
// updated matrix. Queries and keys are scaled afterwards, so their norms cost no barrier.
//
// Value heads that share a key head all read its history. The last to have done so replaces it.

#include "backends/cuda/kernels/mixers.cuh"

namespace kamerton::cuda {
namespace {

constexpr int width = DeltaLayer::usual_width;
constexpr int warps = 8;
constexpr int threads = warps * warp_size;
constexpr int warp_rows = width / warps;

struct Arguments {
  DeltaLayer layer;
  SegmentList list;
  Lookahead lookahead;
};

struct alignas(16) Shared {
  float query_and_key[2 * width];
  float value[width];
  /// Each warp's part of S'k and of S'q.
  float4 recalled[warps][warp_size];
  float4 answers[warps][warp_size];
  bool arrived_last;
};

/// left * factor + right
__device__ float4 scale_and_add(const float4& left, float factor, const float4& right = {}) {
  return {fmaf(left.x, factor, right.x), fmaf(left.y, factor, right.y),
          fmaf(left.z, factor, right.z), fmaf(left.w, factor, right.w)};
}

__device__ float4 sum_over_warps(const float4 (&parts)[warps][warp_size]) {
  float4 sum = parts[0][lane_index()];
#pragma unroll
  for (int warp = 1; warp < warps; ++warp) {
    sum = scale_and_add(parts[warp][lane_index()], 1, sum);
  }
  return sum;
}

/// Whether all `blocks` have now called it. The loads that came before it are then complete.
__device__ bool arrive(uint32_t* arrivals, uint32_t blocks, Shared& shared) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    shared.arrived_last = atomicInc(arrivals, blocks - 1) == blocks - 1;
    __threadfence();
  }
  __syncthreads();
  return shared.arrived_last;
}

__global__ void __launch_bounds__(threads, 2)
    single_row_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ Shared shared;
  const DeltaLayer& layer = arguments.layer;
  const ConvLayer& conv = layer.conv;
  start_next_kernel();
  const int index = blockIdx.x / layer.value_heads;
  if (index >= arguments.list.count) {
    await_inputs();
    look_ahead(arguments.lookahead);
    return;
  }
  const PackedSegment segment = arguments.list.segments[index];
  const int head = blockIdx.x % layer.value_heads;
  const int key_head = head % layer.key_heads;
  const int warp = warp_index();
  const int column = 4 * lane_index();

  // Each thread convolves a channel of the query or the key, and the first half one of the value.
  const bool has_value = threadIdx.x < width;
  const int element = threadIdx.x % width;
  const int channel =
      (has_value ? layer.query_column(key_head) : layer.key_column(key_head)) + element;
  const int value_channel = layer.value_column(head) + element;
  Window window(conv, channel);
  Window value_window(conv, value_channel);
  window.load(conv, segment);
  if (has_value) {
    value_window.load(conv, segment);
  }
  const DecayGate gate(layer, head);
  const float4 norm_weights = four_at(layer.norm_weight, column);
  float* matrix = layer.matrix(segment.state, head) + warp * warp_rows * width + column;
  float4 rows[warp_rows];
#pragma unroll
  for (int i = 0; i < warp_rows; ++i) {
    rows[i] = segment.position > 0 ? __ldcs(&four_at(matrix, i * width)) : float4{};
  }
  const bool arrived_last = arrive(&layer.arrivals[index * layer.key_heads + key_head],
                                   layer.value_heads / layer.key_heads, shared);

  await_inputs();
  const float* input = conv.input_row(segment.first_row);
  const float own_input = input[channel];
  const float value_input = input[value_channel];
  const float alpha = input[layer.alpha_column(head)];
  const float beta = input[layer.beta_column(head)];
  const float4 gates = four_at(input, layer.gate_column(head) + column);
  look_ahead(arguments.lookahead);
  shared.query_and_key[threadIdx.x] = fast_silu(window.advance(own_input));
  if (has_value) {
    shared.value[element] = fast_silu(value_window.advance(value_input));
    value_window.store(conv, segment);
  }
  if (arrived_last) {
    window.store(conv, segment);
  }
  __syncthreads();

  const float* query = shared.query_and_key;
  const float* key = query + width;
  float4 recalled{};
  float4 answer{};
#pragma unroll
  for (int i = 0; i < warp_rows; ++i) {
    recalled = scale_and_add(rows[i], key[warp * warp_rows + i], recalled);
    answer = scale_and_add(rows[i], query[warp * warp_rows + i], answer);
  }
  shared.recalled[warp][lane_index()] = recalled;
  shared.answers[warp][lane_index()] = answer;
  const auto product = [&](const float* left, const float* right) {
    return lanes_sum(dot(four_at(left, column), four_at(right, column)));
  };
  const float key_scale = rsqrtf(product(key, key) + layer.l2_epsilon);
  const float query_scale = rsqrtf(product(query, query) + layer.l2_epsilon) * usual_query_scale;
  const float overlap = product(query, key);
  const float decay = __expf(gate.log_decay(alpha));
  __syncthreads();

  const float4 error = scale_and_add(sum_over_warps(shared.recalled), -decay * key_scale,
                                     four_at(shared.value, column));
  const float4 update = scale_and_add(error, fast_sigmoid(beta) * key_scale);
  if (warp == 0) {
    answer = scale_and_add(update, overlap, scale_and_add(sum_over_warps(shared.answers), decay));
    four_at(conv.output_row(segment.first_row), head * width + column) = normalize_and_gate(
        scale_and_add(answer, query_scale), norm_weights, gates, layer.norm_epsilon);
  }
#pragma unroll
  for (int i = 0; i < warp_rows; ++i) {
    __stcs(&four_at(matrix, i * width),
           scale_and_add(update, key[warp * warp_rows + i], scale_and_add(rows[i], decay)));
  }
}

/// One token of one key head and its value heads, of any widths, on the state where it lies.
class AnyShapeToken {
 public:
  __device__ AnyShapeToken(const DeltaLayer& layer, PackedSegment segment, int token, float* shared,
                           float (&sums)[warps])
      : layer_(layer),
        segment_(segment),
        input_(layer.conv.input_row(segment.first_row + token)),
        output_(layer.conv.output_row(segment.first_row + token)),
        query_(shared),
        key_(query_ + layer.key_width),
        answers_(key_ + layer.key_width),
        sums_(sums) {
    segment_.position += token;
  }

  __device__ void run(int key_head) const {
    prepare(layer_.query_column(key_head), rsqrtf(static_cast<float>(layer_.key_width)), query_);
    prepare(layer_.key_column(key_head), 1, key_);
    __syncthreads();
    for (int head = key_head; head < layer_.value_heads; head += layer_.key_heads) {
      advance(head);
    }
  }

 private:
  __device__ float convolve(int channel) const {
    Window window(layer_.conv, channel);
    window.load(layer_.conv, segment_);
    const float sum = window.advance(input_[channel]);
    window.store(layer_.conv, segment_);
    return fast_silu(sum);
  }

  __device__ void prepare(int first_channel, float length, float* values) const {
    float squares = 0;
    for (int i = threadIdx.x; i < layer_.key_width; i += threads) {
      values[i] = convolve(first_channel + i);
      squares += values[i] * values[i];
    }
    const float factor = length * rsqrtf(sum_over_block(squares, sums_) + layer_.l2_epsilon);
    for (int i = threadIdx.x; i < layer_.key_width; i += threads) {
      values[i] *= factor;
    }
  }

  /// A thread takes whole columns of the matrix.
  __device__ void advance(int head) const {
    const int columns = layer_.value_width;
    const float decay =
        __expf(DecayGate(layer_, head).log_decay(input_[layer_.alpha_column(head)]));
    const float strength = fast_sigmoid(input_[layer_.beta_column(head)]);
    float squares = 0;
    for (int column = threadIdx.x; column < columns; column += threads) {
      float* matrix = layer_.matrix(segment_.state, head) + column;
      const auto decayed = [&](int i) {
        return segment_.position > 0 ? matrix[i * columns] * decay : 0;
      };
      float error = convolve(layer_.value_column(head) + column);
      for (int i = 0; i < layer_.key_width; ++i) {
        error -= decayed(i) * key_[i];
      }
      float answer = 0;
      for (int i = 0; i < layer_.key_width; ++i) {
        matrix[i * columns] = decayed(i) + key_[i] * strength * error;
        answer += matrix[i * columns] * query_[i];
      }
      answers_[column] = answer;
      squares += answer * answer;
    }
    const float factor =
        rsqrtf(sum_over_block(squares, sums_) / static_cast<float>(columns) + layer_.norm_epsilon);
    for (int column = threadIdx.x; column < columns; column += threads) {
      output_[head * columns + column] = answers_[column] * factor * layer_.norm_weight[column] *
                                         fast_silu(input_[layer_.gate_column(head) + column]);
    }
  }

  const DeltaLayer& layer_;
  PackedSegment segment_;  ///< With this token's position.
  const float* input_;
  float* output_;
  float* query_;
  float* key_;
  float* answers_;
  float (&sums_)[warps];
};

__global__ void __launch_bounds__(threads)
    any_shape_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ float vectors[];
  __shared__ float sums[warps];
  const PackedSegment segment = arguments.list.segments[blockIdx.y];
  start_next_kernel();
  await_inputs();
  for (int token = 0; token < segment.rows; ++token) {
    AnyShapeToken(arguments.layer, segment, token, vectors, sums).run(blockIdx.x);
  }
}

}  // namespace

void advance_single_rows(Stream& stream, const DeltaLayer& layer, const SegmentList& list,
                         const ChainLink& link) {
  stream.launch(single_row_kernel,
                link.pad({dim3(list.count * layer.value_heads), threads}, sizeof(Shared)),
                {layer, list, link.lookahead});
}

void advance_token_by_token(Stream& stream, const DeltaLayer& layer, const SegmentList& list) {
  const LaunchShape shape{dim3(layer.key_heads, list.count), threads,
                          static_cast<int>(token_by_token_bytes(layer))};
  stream.launch(any_shape_kernel, shape, {layer, list, {}});
}

}  // namespace kamerton::cuda
