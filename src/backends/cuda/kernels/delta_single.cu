// The gated delta rule, a token at a time.
//
// In decode, the whole op is one kernel. A block takes one value head of one sequence, and has its
// matrix in registers before the previous kernel has ended: warp w holds rows 16w onwards, and lane
// l columns 4l onwards. One pass gives both S'k and S'q, from which the output follows without the
// updated matrix. Queries and keys are scaled afterwards, so their norms cost no barrier.
//
// Value heads that share a key head all read its history. The last to have done so replaces it.
//
// A tentative segment's rows pass over the matrix in turn, and it is never stored. Their inputs are
// kept instead, and accepting some runs the same code on them, for all layers in one launch.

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

struct AcceptArguments {
  const DeltaLayer* layers;
  PackedSegment kept;
};

struct alignas(16) Shared {
  /// Tokens take turns at these two, so that one is written while the last is still read.
  float query_and_key[2][2 * width];
  float value[2][width];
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

/// What a thread reads of a row, but for the gates.
struct RowInputs {
  float own;
  float value;
  float alpha;
  float beta;
};

/// Takes one value head through a segment's rows. With `Accepts` those are kept ones, and there is
/// no output.
template <bool Accepts>
__device__ void advance_head(const DeltaLayer& layer, const PackedSegment& segment, int head,
                             uint32_t* arrivals, const Lookahead& lookahead) {
  __shared__ Shared shared;
  const ConvLayer& conv = layer.conv;
  const bool tentative = !Accepts && segment.rows > 1;
  const int key_head = layer.key_head_of(head);
  const int warp = warp_index();
  const int column = 4 * lane_index();

  // Each thread convolves a channel of the query or the key, and the first half one of the value.
  const bool has_value = threadIdx.x < width;
  const int element = threadIdx.x % width;
  const int channel =
      (has_value ? layer.query_column(key_head) : layer.key_column(key_head)) + element;
  const int value_channel = layer.value_column(head) + element;
  Window<> window(conv, channel);
  Window<> value_window(conv, value_channel);
  window.load(conv, segment);
  if (has_value) {
    value_window.load(conv, segment);
  }
  const DecayGate gate(layer, head);
  float* matrix = layer.matrix(segment.state, head) + warp * warp_rows * width + column;
  float4 rows[warp_rows];
#pragma unroll
  for (int i = 0; i < warp_rows; ++i) {
    rows[i] = segment.position > 0 ? __ldcs(&four_at(matrix, i * width)) : float4{};
  }
  const bool arrived_last = !tentative && arrive(&arrivals[key_head], layer.group(), shared);

  await_inputs();
  const auto read = [&](int row) {
    const float* input = Accepts ? conv.draft_row(row) : conv.input_row(row);
    return RowInputs{input[channel], input[value_channel], input[layer.alpha_column(head)],
                     input[layer.beta_column(head)]};
  };
  RowInputs next = read(segment.first_row);
  look_ahead(lookahead);
  const int end = segment.first_row + segment.rows;
#pragma unroll 1
  for (int row = segment.first_row; row < end; ++row) {
    const RowInputs inputs = next;
    next = read(min(row + 1, end - 1));
    float4 gates{};
    float4 norm_weights{};
    if (!Accepts && warp == 0) {
      gates = four_at(conv.input_row(row), layer.gate_column(head) + column);
      norm_weights = four_at(layer.norm_weight, column);
    }
    float* query = shared.query_and_key[row % 2];
    const float* key = query + width;
    query[threadIdx.x] = fast_silu(window.advance(inputs.own));
    if (has_value) {
      shared.value[row % 2][element] = fast_silu(value_window.advance(inputs.value));
    }
    if (tentative) {
      float* draft = conv.draft_row(row);
      draft[channel] = inputs.own;
      draft[value_channel] = inputs.value;
      draft[layer.alpha_column(head)] = inputs.alpha;
      draft[layer.beta_column(head)] = inputs.beta;
    }
    const float decay = __expf(gate.log_decay(inputs.alpha));
    const float strength = fast_sigmoid(inputs.beta);
    __syncthreads();

    float4 recalled{};
    float4 answer{};
#pragma unroll
    for (int i = 0; i < warp_rows; ++i) {
      recalled = scale_and_add(rows[i], key[warp * warp_rows + i], recalled);
      answer = scale_and_add(rows[i], query[warp * warp_rows + i], answer);
    }
    shared.recalled[warp][lane_index()] = recalled;
    if constexpr (!Accepts) {
      shared.answers[warp][lane_index()] = answer;
    }
    const auto product = [&](const float* left, const float* right) {
      return lanes_sum(dot(four_at(left, column), four_at(right, column)));
    };
    const float key_scale = rsqrtf(product(key, key) + layer.l2_epsilon);
    const float query_scale = rsqrtf(product(query, query) + layer.l2_epsilon) * usual_query_scale;
    const float overlap = product(query, key);
    __syncthreads();

    const float4 error = scale_and_add(sum_over_warps(shared.recalled), -decay * key_scale,
                                       four_at(shared.value[row % 2], column));
    const float4 update = scale_and_add(error, strength * key_scale);
    if (!Accepts && warp == 0) {
      answer = scale_and_add(update, overlap, scale_and_add(sum_over_warps(shared.answers), decay));
      four_at(conv.output_row(row), head * width + column) =
          normalize_and_gate(layer, scale_and_add(answer, query_scale), norm_weights, gates);
    }
#pragma unroll
    for (int i = 0; i < warp_rows; ++i) {
      rows[i] = scale_and_add(update, key[warp * warp_rows + i], scale_and_add(rows[i], decay));
    }
  }

  if (tentative) {
    return;
  }
#pragma unroll
  for (int i = 0; i < warp_rows; ++i) {
    __stcs(&four_at(matrix, i * width), rows[i]);
  }
  if (has_value) {
    value_window.store(conv, segment);
  }
  if (arrived_last) {
    window.store(conv, segment);
  }
}

__global__ void __launch_bounds__(threads, 2)
    single_row_kernel(const __grid_constant__ Arguments arguments) {
  const DeltaLayer& layer = arguments.layer;
  start_next_kernel();
  const int index = blockIdx.x / layer.value_heads;
  if (index >= arguments.list.count) {
    await_inputs();
    look_ahead(arguments.lookahead);
    return;
  }
  const PackedSegment segment = gather_rows(arguments.list.segments[index]);
  if (segment.rows == 0) {
    look_ahead(arguments.lookahead);
    return;
  }
  advance_head<false>(layer, segment, blockIdx.x % layer.value_heads,
                      layer.arrivals + index * layer.key_heads, arguments.lookahead);
}

__global__ void __launch_bounds__(threads, 2)
    accept_rows_kernel(const __grid_constant__ AcceptArguments arguments) {
  const DeltaLayer layer = arguments.layers[blockIdx.y];
  if (blockIdx.x < layer.value_heads) {
    advance_head<true>(layer, arguments.kept, blockIdx.x, layer.arrivals, {});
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
    for (int index = 0; index < layer_.group(); ++index) {
      advance(layer_.value_head_of(key_head, index));
    }
  }

 private:
  __device__ float convolve(int channel) const {
    Window<> window(layer_.conv, channel);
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
      output_[head * columns + column] =
          answers_[column] * factor * layer_.norm_weight[column] *
          open_gate(layer_, input_[layer_.gate_column(head) + column]);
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

struct AnyShapeArguments {
  DeltaLayer layer;
  SegmentList list;
  PackedSegment lone;  ///< The only segment, if there is no list.
  StateSlots spares;
};

/// Keeps tentative rows' inputs, and gives their segments copies of their states.
__global__ void set_aside_kernel(const __grid_constant__ AnyShapeArguments arguments) {
  const ConvLayer& conv = arguments.layer.conv;
  const PackedSegment segment = gather_rows(arguments.list.segments[blockIdx.y]);
  start_next_kernel();
  await_inputs();
  const auto copy = [](const float* from, std::size_t count, float* to) {
    for (std::size_t i = blockIdx.x * threads + threadIdx.x; i < count; i += gridDim.x * threads) {
      to[i] = from[i];
    }
  };
  if (segment.rows > 1) {
    copy(conv.input_row(segment.first_row), segment.rows * conv.input_width,
         conv.draft_row(segment.first_row));
    copy(conv.states[segment.state], conv.states.floats, arguments.spares[blockIdx.y]);
  }
}

__global__ void __launch_bounds__(threads)
    any_shape_kernel(const __grid_constant__ AnyShapeArguments arguments) {
  extern __shared__ float vectors[];
  __shared__ float sums[warps];
  DeltaLayer layer = arguments.layer;
  PackedSegment segment =
      arguments.list.count > 0 ? gather_rows(arguments.list.segments[blockIdx.y]) : arguments.lone;
  if (segment.later > 0) {
    layer.conv.states = arguments.spares;
    segment.state = blockIdx.y;
  }
  start_next_kernel();
  await_inputs();
  for (int token = 0; token < segment.rows; ++token) {
    AnyShapeToken(layer, segment, token, vectors, sums).run(blockIdx.x);
  }
}

LaunchShape any_shape_launch(const DeltaLayer& layer, int segments) {
  return {dim3(layer.key_heads, segments), threads, static_cast<int>(token_by_token_bytes(layer))};
}

}  // namespace

void advance_single_rows(Stream& stream, const DeltaLayer& layer, const SegmentList& list,
                         const ChainLink& link) {
  stream.launch(single_row_kernel,
                link.pad({dim3(list.count * layer.value_heads), threads}, sizeof(Shared)),
                {layer, list, link.lookahead});
}

void accept_single_rows(Stream& stream, const LayerTable<DeltaLayer>& table,
                        const PackedSegment& kept) {
  stream.launch(accept_rows_kernel, {dim3(table.most, table.count), threads}, {table.layers, kept});
}

void advance_token_by_token(Stream& stream, const DeltaLayer& layer, const SegmentList& list,
                            float* spare_states) {
  const AnyShapeArguments arguments{layer, list, {}, {spare_states, layer.conv.states.floats}};
  if (spare_states != nullptr) {
    stream.launch(set_aside_kernel, {dim3(layer.value_heads, list.count), threads}, arguments);
  }
  stream.launch(any_shape_kernel, any_shape_launch(layer, list.count), arguments);
}

void accept_token_by_token(Stream& stream, const DeltaLayer& layer, const PackedSegment& kept) {
  AnyShapeArguments arguments{.layer = layer, .lone = kept};
  arguments.layer.conv.input = layer.conv.drafts;
  stream.launch(any_shape_kernel, any_shape_launch(layer, 1), arguments);
}

}  // namespace kamerton::cuda
