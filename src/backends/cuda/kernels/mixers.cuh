#pragma once

#include <array>

#include "backends/cuda/kernels/mixers.h"
#include "backends/cuda/kernels/primitives.cuh"

/// What the kernels of the recurrent ops share.
namespace kamerton::cuda {

__device__ inline float fast_silu(float x) {
  return x * fast_sigmoid(x);
}

/// silu(x) + addend, which every kernel rounds alike.
__device__ inline float add_silu(float x, float addend) {
  return fmaf(x, fast_sigmoid(x), addend);
}

__device__ inline float softplus(float x) {
  return fmaxf(x, 0) + log1pf(__expf(-fabsf(x)));
}

__device__ inline float dot(const float4& left, const float4& right) {
  // Written out, so that every kernel rounds it alike.
  return fmaf(left.x, right.x, __fmul_rn(left.y, right.y)) +
         fmaf(left.z, right.z, __fmul_rn(left.w, right.w));
}

__device__ inline const float4& four_at(const float* floats, int index) {
  return *reinterpret_cast<const float4*>(floats + index);
}

__device__ inline float4& four_at(float* floats, int index) {
  return *reinterpret_cast<float4*>(floats + index);
}

/// The whole block must call it, and every thread gets the result. `sums` has one for each warp.
template <int Warps>
__device__ inline float sum_over_block(float value, float (&sums)[Warps]) {
  value = lanes_sum(value);
  __syncthreads();
  if (lane_index() == 0) {
    sums[threadIdx.x / warp_size] = value;
  }
  __syncthreads();
  return lanes_sum<Warps>(sums[lane_index() % Warps]);
}

/// Sums each value over aligned runs of `Lanes` lanes, with the bits of `lanes_sum`. Lane l of a
/// run gets the sum of value number l * Count / Lanes.
template <int Lanes, int Count>
__device__ float lanes_sum_each(const float (&values)[Count]) {
  if constexpr (Count == 1) {
    return lanes_sum<Lanes>(values[0]);
  } else {
    const bool upper = (lane_index() & Lanes / 2) != 0;
    float kept[Count / 2];
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const float low = values[i];
      const float high = values[Count / 2 + i];
      kept[i] = (upper ? high : low) + __shfl_xor_sync(all_lanes, upper ? low : high, Lanes / 2);
    }
    return lanes_sum_each<Lanes / 2>(kept);
  }
}

/// Each warp of the grid asks for its share.
__device__ inline void look_ahead(const Lookahead& lookahead) {
  const int warps = blockDim.x / warp_size;
  prefetch_share(lookahead, blockIdx.x * warps + warp_index(), gridDim.x * warps);
}

/// A list has a tentative segment row by row. This gives its first entry all the rows, and the
/// others none.
__device__ inline PackedSegment gather_rows(PackedSegment entry) {
  entry.rows = entry.earlier > 0 ? 0 : entry.rows + entry.later;
  return entry;
}

/// One channel of a convolution, as it slides along a sequence.
template <int Taps = usual_taps>
class Window {
 public:
  static constexpr int memory = Taps - 1;

  Window() = default;
  /// It starts with nothing behind it.
  __device__ Window(const ConvLayer& layer, int channel) : channel_(channel) {
#pragma unroll
    for (int quad = 0; quad < Taps / 4; ++quad) {
      weights_[quad] = four_at(layer.weights, channel * Taps + 4 * quad);
    }
  }

  __device__ int channel() const {
    return channel_;
  }

  __device__ void load(const ConvLayer& layer, const PackedSegment& segment) {
    if (segment.position > 0) {
      for_each_age(layer, segment, [](float& own, const float& stored) { own = stored; });
    }
  }

  __device__ void store(const ConvLayer& layer, const PackedSegment& segment) {
    for_each_age(layer, segment, [](const float& own, float& stored) { stored = own; });
  }

  /// Takes the next input, and returns the convolution there.
  __device__ float advance(float input) {
    const auto quad_sum = [&](int quad) {
      const int age = 4 * quad;
      const float newest = age + 3 < memory ? older_[(age + 3) % memory] : input;
      return dot(weights_[quad], {older_[age], older_[age + 1], older_[age + 2], newest});
    };
    float sum = quad_sum(0);
#pragma unroll
    for (int quad = 1; quad < Taps / 4; ++quad) {
      sum += quad_sum(quad);
    }
#pragma unroll
    for (int age = 1; age < memory; ++age) {
      older_[age - 1] = older_[age];
    }
    older_[memory - 1] = input;
    return sum;
  }

 private:
  template <typename Function>
  __device__ void for_each_age(const ConvLayer& layer, const PackedSegment& segment,
                               const Function& function) {
#pragma unroll
    for (int age = 0; age < memory; ++age) {
      if (const int row = age + layer.taps - Taps; row >= 0) {
        function(older_[age], layer.states[segment.state][row * layer.channels + channel_]);
      }
    }
  }

  float4 weights_[Taps / 4];
  int channel_;
  float older_[memory] = {};
};

/// Convolutions are shared out in runs of this many tokens.
inline constexpr int run_tokens = 16;
static_assert(run_tokens >= max_decode_rows && run_tokens >= SiluConvOp::max_history);

/// Awaits the input, and slides windows over the run of a sequence from token `first`, calling
/// `emit(token, values)` for each of its tokens. `read(token)` returns an array that starts with an
/// input for each window, and `values` is that array with those replaced by their convolutions.
/// Only the first run touches the history. With `advances` it also replaces it, from the
/// sequence's last inputs.
template <int Taps, std::size_t Count, typename Read, typename Emit>
__device__ void convolve_run(const ConvLayer& layer, const PackedSegment& segment, int first,
                             Window<Taps> (&windows)[Count], const Read& read, const Emit& emit,
                             bool advances = true) {
  constexpr int memory = Window<Taps>::memory;
  using Values = decltype(read(0));
  const auto advance = [&](Values values) {
#pragma unroll
    for (std::size_t i = 0; i < Count; ++i) {
      values[i] = windows[i].advance(values[i]);
    }
    return values;
  };
  if (first == 0) {
#pragma unroll
    for (Window<Taps>& window : windows) {
      window.load(layer, segment);
    }
  }
  await_inputs();

  // Every load is under way before the first store.
  Values inputs[memory + run_tokens] = {};
#pragma unroll
  for (int i = 0; i < memory + run_tokens; ++i) {
    if (const int token = first - memory + i; token >= 0 && token < segment.rows) {
      inputs[i] = read(token);
    }
  }
#pragma unroll
  for (int i = 0; i < memory + run_tokens; ++i) {
    const int token = first - memory + i;
    if (token >= segment.rows) {
      break;
    }
    if (i >= memory) {
      emit(token, advance(inputs[i]));
    } else if (first > 0) {
      advance(inputs[i]);
    }
  }

  if (first == 0 && advances) {
    for (int token = max(run_tokens, segment.rows - memory); token < segment.rows; ++token) {
      advance(read(token));
    }
#pragma unroll
    for (Window<Taps>& window : windows) {
      window.store(layer, segment);
    }
  }
}

/// What turns a value head's alpha into the logarithm of its decay.
class DecayGate {
 public:
  __device__ DecayGate(const DeltaLayer& layer, int head)
      : rate_(layer.decay_rate[head]), bias_(layer.time_bias[head]) {}

  __device__ float log_decay(float alpha) const { return rate_ * softplus(alpha + bias_); }

 private:
  float rate_;
  float bias_;
};

__device__ inline float open_gate(const DeltaLayer& layer, float gate) {
  return (layer.sigmoid_gates ? 1 : gate) * fast_sigmoid(gate);
}

/// A warp turns one head of the usual width into its output, four values in each lane.
__device__ inline float4 normalize_and_gate(const DeltaLayer& layer, const float4& values,
                                            const float4& weights, const float4& gates) {
  const float factor =
      rsqrtf(lanes_sum(dot(values, values)) / DeltaLayer::usual_width + layer.norm_epsilon);
  return {values.x * factor * weights.x * open_gate(layer, gates.x),
          values.y * factor * weights.y * open_gate(layer, gates.y),
          values.z * factor * weights.z * open_gate(layer, gates.z),
          values.w * factor * weights.w * open_gate(layer, gates.w)};
}

/// 1 / sqrt(usual_width)
inline constexpr float usual_query_scale = 0.0883883476F;

}  // namespace kamerton::cuda
