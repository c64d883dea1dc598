// A conformer's ops, in 32-bit floats. Together they are a tenth of its arithmetic, so what matters
// is that no plane of channels and no matrix of scores ever reaches global memory.

#include "backends/cuda/kernels/conformer.h"
#include "backends/cuda/kernels/primitives.cuh"
#include "program/ops/conformer.h"

namespace kamerton::cuda {
namespace {

constexpr int threads = 256;
constexpr int taps = SubsampleOp::taps;
constexpr int patch_side = SubsampleOp::frames;
static_assert(threads == SubsampleLayer::most_channels && threads >= patch_side * patch_side);

/// The square of the spectrogram that one bin of a row depends on.
struct Patch {
  float values[patch_side][patch_side];
  float present[patch_side][patch_side];  ///< 0 outside the spectrogram, and otherwise 1.
};

/// A channel of the second filter's result around the patch's element (frame, bin).
__device__ float filter_twice(const SubsampleLayer& layer, const Patch& patch, int channel,
                              int frame, int bin) {
  float first[taps];
#pragma unroll
  for (int tap = 0; tap < taps; ++tap) {
    first[tap] = layer.filters[0].weights[tap * layer.channels + channel];
  }
  float sum = layer.filters[1].bias[channel];
  for (int outer = 0; outer < taps; ++outer) {
    const int y = frame + 2 * (outer / 3 - 1);
    const int x = bin + 2 * (outer % 3 - 1);
    float value = layer.filters[0].bias[channel];
#pragma unroll
    for (int tap = 0; tap < taps; ++tap) {
      value += first[tap] * patch.values[y + tap / 3 - 1][x + tap % 3 - 1];
    }
    sum += layer.filters[1].weights[outer * layer.channels + channel] * patch.present[y][x] *
           fmaxf(value, 0);
  }
  return sum;
}

/// A block makes one bin of one row, and a thread one channel. The first mixer is most of the work:
/// each of its weights is read once, beside its neighbours', and serves the last filter's nine
/// taps.
__global__ void __launch_bounds__(threads) subsample_kernel(const SubsampleLayer layer) {
  __shared__ Patch patch;
  __shared__ float filtered[taps][threads];
  __shared__ float last[threads];
  const int channel = threadIdx.x;
  const bool works = channel < layer.channels;
  const std::size_t row = blockIdx.x;
  const float* input = layer.input + row * (patch_side * layer.bins + SubsampleOp::flags);
  start_next_kernel();
  await_inputs();
  if (const int y = threadIdx.x / patch_side, x = threadIdx.x % patch_side; y < patch_side) {
    const int bin = static_cast<int>(blockIdx.y) * SubsampleOp::factor + x - patch_side / 2;
    patch.values[y][x] = bin < 0 ? 0 : input[y * layer.bins + bin];
    patch.present[y][x] = bin < 0 ? 0 : input[patch_side * layer.bins + y];
  }
  __syncthreads();
  const auto middle = [](int index) { return 4 * index + 3; };
  for (int tap = 0; tap < taps && works; ++tap) {
    filtered[tap][channel] = filter_twice(layer, patch, channel, middle(tap / 3), middle(tap % 3));
  }
  __syncthreads();
  if (works) {
    float sums[taps] = {};
    for (int from = 0; from < layer.channels; ++from) {
      const float weight = layer.mixers[0].weights[from * layer.channels + channel];
#pragma unroll
      for (int tap = 0; tap < taps; ++tap) {
        sums[tap] += weight * filtered[tap][from];
      }
    }
    float sum = layer.filters[2].bias[channel];
#pragma unroll
    for (int tap = 0; tap < taps; ++tap) {
      sum += layer.filters[2].weights[tap * layer.channels + channel] *
             patch.present[middle(tap / 3)][middle(tap % 3)] *
             fmaxf(sums[tap] + layer.mixers[0].bias[channel], 0);
    }
    last[channel] = sum;
  }
  __syncthreads();
  if (works) {
    float sum = layer.mixers[1].bias[channel];
    for (int from = 0; from < layer.channels; ++from) {
      sum += layer.mixers[1].weights[from * layer.channels + channel] * last[from];
    }
    layer.output[(row * layer.channels + channel) * gridDim.y + blockIdx.y] =
        patch.present[middle(1)][middle(1)] * fmaxf(sum, 0);
  }
}

constexpr int head_floats = RelativeAttentionLayer::widest_head;
constexpr int warp_queries = 2;
constexpr int block_queries = warp_queries * threads / warp_size;
constexpr int block_distances = block_queries + warp_size - 1;

/// Rows of one head, filled up with zeros. The pitch spreads neighbouring rows over the banks.
template <int Count>
struct alignas(float4) HeadRows {
  float values[Count][head_floats + 4];

  /// The whole block calls it. `read(row, column)` is asked only for columns below `width`.
  template <typename Read>
  __device__ void fill(int width, const Read& read) {
    for (int index = threadIdx.x; index < Count * head_floats; index += threads) {
      const int column = index % head_floats;
      values[index / head_floats][column] = column < width ? read(index / head_floats, column) : 0;
    }
  }
};

__device__ float dot_heads(const float* left, const float* right) {
  float sum = 0;
#pragma unroll
  for (int quad = 0; quad < head_floats / 4; ++quad) {
    const float4 a = reinterpret_cast<const float4*>(left)[quad];
    const float4 b = reinterpret_cast<const float4*>(right)[quad];
    sum += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
  }
  return sum;
}

/// One query's softmax so far. A lane has a part of the total, and two columns of the sums.
struct RunningSoftmax {
  float highest = -INFINITY;
  float total = 0;
  float low = 0;
  float high = 0;

  /// Each lane gives its own key's score, and at least one of them is finite.
  __device__ void add(float score, const HeadRows<warp_size>& values) {
    const float next = fmaxf(highest, lanes_max(score));
    const float kept = __expf(highest - next);
    const float weight = __expf(score - next);
    highest = next;
    total = total * kept + weight;
    low *= kept;
    high *= kept;
#pragma unroll
    for (int key = 0; key < warp_size; ++key) {
      const float share = __shfl_sync(all_lanes, weight, key);
      low += share * values.values[key][lane_index()];
      high += share * values.values[key][warp_size + lane_index()];
    }
  }
};

struct RelativeAttentionArguments {
  RelativeAttentionLayer layer;
  const PackedSegment* segments;
};

/// A block takes 16 queries of one head through their segment, 32 keys at a time, which lie at only
/// 47 distances from them. A warp has two of the queries, and a lane scores one key.
__global__ void __launch_bounds__(threads)
    relative_attention_kernel(const RelativeAttentionArguments arguments) {
  __shared__ HeadRows<block_queries> for_keys;
  __shared__ HeadRows<block_queries> for_distances;
  __shared__ HeadRows<warp_size> keys;
  __shared__ HeadRows<warp_size> values;
  __shared__ HeadRows<block_distances> distances;
  const RelativeAttentionLayer& layer = arguments.layer;
  start_next_kernel();
  await_inputs();
  const PackedSegment segment = arguments.segments[blockIdx.z];
  const int first_query = blockIdx.x * block_queries;
  if (first_query >= segment.rows) {
    return;
  }
  const int all = layer.heads * layer.width;
  const int head = blockIdx.y * layer.width;
  // The last token stands in for those past the end.
  const auto row_of = [&](int token) -> std::size_t {
    return segment.first_row + min(token, segment.rows - 1);
  };
  const auto input = [&](int token, int part, int column) {
    return layer.input[(3 * row_of(token) + part) * all + head + column];
  };
  for_keys.fill(layer.width, [&](int row, int column) {
    return layer.scale * (input(first_query + row, 0, column) + layer.content_bias[head + column]);
  });
  for_distances.fill(layer.width, [&](int row, int column) {
    return layer.scale * (input(first_query + row, 0, column) + layer.distance_bias[head + column]);
  });

  const int lane = lane_index();
  const int first_own = warp_index() * warp_queries;
  RunningSoftmax results[warp_queries];
  for (int first = 0; first < segment.rows; first += warp_size) {
    __syncthreads();
    keys.fill(layer.width, [&](int row, int column) { return input(first + row, 1, column); });
    values.fill(layer.width, [&](int row, int column) { return input(first + row, 2, column); });
    distances.fill(layer.width, [&](int row, int column) {
      const int distance = first_query - first + row - (warp_size - 1);
      return (distance < 0 ? layer.ahead
                           : layer.behind)[row_of(abs(distance)) * all + head + column];
    });
    __syncthreads();
#pragma unroll
    for (int index = 0; index < warp_queries; ++index) {
      const int own = first_own + index;
      const float score =
          dot_heads(for_keys.values[own], keys.values[lane]) +
          dot_heads(for_distances.values[own], distances.values[own - lane + warp_size - 1]);
      results[index].add(first + lane < segment.rows ? score : -INFINITY, values);
    }
  }
#pragma unroll
  for (int index = 0; index < warp_queries; ++index) {
    const int token = first_query + first_own + index;
    const float factor = 1 / lanes_sum(results[index].total);
    float* output = layer.output + row_of(token) * all + head + lane;
    store_if(token < segment.rows && lane < layer.width, output, results[index].low * factor);
    store_if(token < segment.rows && warp_size + lane < layer.width, output + warp_size,
             results[index].high * factor);
  }
}

struct GluConvArguments {
  GluConvLayer layer;
  const std::int32_t* positions;
};

/// A thread takes one channel of one row. A neighbour is in the same sequence if its position says
/// so, since every sequence starts at 0.
__global__ void glu_conv_kernel(const GluConvArguments arguments) {
  const GluConvLayer& layer = arguments.layer;
  const int row = blockIdx.x;
  const int channel = blockIdx.y * threads + threadIdx.x;
  start_next_kernel();
  await_inputs();
  if (channel >= layer.channels) {
    return;
  }
  float sum = layer.bias[channel];
  for (int tap = 0; tap < layer.taps; ++tap) {
    const int source = row + tap - layer.taps / 2;
    if (source >= 0 && source < static_cast<int>(gridDim.x) &&
        arguments.positions[source] - arguments.positions[row] == source - row) {
      const float* input = layer.input + std::size_t{2} * source * layer.channels + channel;
      sum += layer.weights[tap * layer.channels + channel] * input[0] *
             fast_sigmoid(input[layer.channels]);
    }
  }
  layer.output[static_cast<std::size_t>(row) * layer.channels + channel] = sum * fast_sigmoid(sum);
}

}  // namespace

void subsample_rows(Stream& stream, const SubsampleLayer& layer, int rows) {
  stream.launch(subsample_kernel, {dim3(rows, layer.bins / SubsampleOp::factor), threads}, layer);
}

void attend_by_distance(Stream& stream, const DeviceBatch& batch,
                        const RelativeAttentionLayer& layer) {
  for (const SegmentList& list : {batch.single_rows, batch.prompts}) {
    if (list.count > 0) {
      const dim3 blocks(divide_up(list.most_rows, block_queries), layer.heads, list.count);
      stream.launch(relative_attention_kernel, {blocks, threads}, {layer, list.segments});
    }
  }
}

void convolve_glu(Stream& stream, const DeviceBatch& batch, const GluConvLayer& layer) {
  stream.launch(glu_conv_kernel, {dim3(batch.rows, divide_up(layer.channels, threads)), threads},
                {layer, batch.positions});
}

}  // namespace kamerton::cuda
