// ShortConv, SiluConv, Carry and Norm. Each is a single pass, bound by latency in decode and by
// memory in prefill.

#include "backends/cuda/kernels/mixers.cuh"
#include "backends/cuda/kernels/norm.cuh"

namespace kamerton::cuda {
namespace {

constexpr int warps = 8;
constexpr int threads = warps * warp_size;

struct ConvArguments {
  ConvLayer layer;
  SegmentList list;
  int bands;  ///< Of channels, one for each thread of a block.
  int runs;
  Lookahead lookahead;
};

/// `convolve_run` for a centred window, which is a causal one that has read half its taps ahead.
template <int Taps, typename Read, typename Emit>
__device__ void convolve_centered_run(const ConvLayer& layer, const PackedSegment& segment,
                                      int first, Window<Taps>& window, const Read& read,
                                      const Emit& emit) {
  const int lead = layer.taps / 2;
  const int end = min(first + run_tokens, segment.rows);
  await_inputs();
  for (int token = first - 2 * lead; token < end; ++token) {
    const int newest = token + lead;
    const float sum = window.advance(newest >= 0 && newest < segment.rows ? read(newest)[0] : 0.0F);
    if (token >= first) {
      auto values = read(token);
      values[0] = sum;
      emit(token, values);
    }
  }
}

template <ConvKind Kind, int Taps = usual_taps>
__global__ void __launch_bounds__(threads)
    convolve_kernel(const __grid_constant__ ConvArguments arguments) {
  const ConvLayer& layer = arguments.layer;
  start_next_kernel();
  const int channel = blockIdx.x % arguments.bands * threads + threadIdx.x;
  const int first = blockIdx.x / arguments.bands % arguments.runs * run_tokens;
  const int index = blockIdx.x / arguments.bands / arguments.runs;
  const PackedSegment segment =
      index < arguments.list.count ? gather_rows(arguments.list.segments[index]) : PackedSegment{};
  if (first < segment.rows && channel < layer.channels) {
    const bool has_input = layer.input != nullptr;
    const bool tentative = segment.later > 0 && has_input;
    const auto part = [&](int token, int which) {
      return layer.input_row(segment.first_row + token)[which * layer.channels + channel];
    };
    const float bias = Kind == ConvKind::silu && layer.bias != nullptr ? layer.bias[channel] : 0;
    // The convolution's input, its output's factor or addend, and that input again.
    const auto read = [&](int token) {
      if constexpr (Kind == ConvKind::plain) {
        const float input = has_input ? part(token, 0) : 0;
        return std::array{input, 1.0F, input};
      } else if constexpr (Kind == ConvKind::silu) {
        const float input = part(token, 0);
        const float* output = layer.output_row(segment.first_row + token);
        return std::array{input, layer.accumulates ? output[channel] : 0, input};
      } else {
        const float input = part(token, 0) * part(token, 2);
        return std::array{input, part(token, 1), input};
      }
    };
    const auto emit = [&](int token, const std::array<float, 3>& values) {
      layer.output_row(segment.first_row + token)[channel] =
          Kind == ConvKind::silu ? add_silu(values[0] + bias, values[1]) : values[0] * values[1];
      if (tentative) {
        layer.draft_row(segment.first_row + token)[channel] = values[2];
      }
    };
    Window<Taps> windows[] = {{layer, channel}};
    if constexpr (Kind == ConvKind::centered) {
      convolve_centered_run(layer, segment, first, windows[0], read, emit);
    } else {
      convolve_run(layer, segment, first, windows, read, emit, has_input && !tentative);
    }
  }
  await_inputs();
  look_ahead(arguments.lookahead);
}

struct AcceptArguments {
  const ConvLayer* layers;
  PackedSegment kept;
};

template <int Taps>
__device__ void accept_channel(const ConvLayer& layer, const PackedSegment& kept, int channel) {
  Window<Taps> window(layer, channel);
  window.load(layer, kept);
  for (int token = max(0, kept.rows - Window<Taps>::memory); token < kept.rows; ++token) {
    window.advance(layer.draft_row(kept.first_row + token)[channel]);
  }
  window.store(layer, kept);
}

__global__ void accept_kernel(const __grid_constant__ AcceptArguments arguments) {
  const ConvLayer layer = arguments.layers[blockIdx.y];
  const int channel = blockIdx.x * threads + threadIdx.x;
  await_inputs();
  if (channel >= layer.channels) {
    return;
  }
  switch (padded_taps(layer.taps)) {
    case usual_taps:
      return accept_channel<usual_taps>(layer, arguments.kept, channel);
    case ChannelConv::max_taps:
      return accept_channel<ChannelConv::max_taps>(layer, arguments.kept, channel);
    default:
      return accept_channel<dilated_taps>(layer, arguments.kept, channel);
  }
}

template <ConvKind Kind>
auto convolve_kernel_for(int taps) {
  return taps <= usual_taps ? convolve_kernel<Kind> : convolve_kernel<Kind, ChannelConv::max_taps>;
}

auto convolve_kernel_for(ConvKind kind, int taps) {
  switch (kind) {
    case ConvKind::gated:
      return convolve_kernel_for<ConvKind::gated>(taps);
    case ConvKind::centered:
      return convolve_kernel_for<ConvKind::centered>(taps);
    case ConvKind::silu:
      return taps <= ChannelConv::max_taps ? convolve_kernel_for<ConvKind::silu>(taps)
                                           : convolve_kernel<ConvKind::silu, dilated_taps>;
    default:
      return convolve_kernel<ConvKind::plain>;
  }
}

struct NormArguments {
  NormLayer layer;
  int rows;
};

/// A block takes a row, or a stretch of one. It does not look ahead: the next product is filling
/// its rings meanwhile, and more requests would only delay the row.
template <int Warps>
__global__ void __launch_bounds__(Warps* warp_size, Warps > usual_norm_warps ? 2 : 24 / Warps)
    normalize_kernel(const __grid_constant__ NormArguments arguments) {
  __shared__ float sums[Warps];
  start_next_kernel();
  if (blockIdx.x < arguments.rows) {
    Normalizer<Warps> normalizer(arguments.layer, blockIdx.x);
    await_inputs();
    normalizer.load_input();
    normalizer.store_output(sums);
  } else {
    await_inputs();
  }
}

}  // namespace

void convolve(Stream& stream, const ConvLayer& layer, ConvKind kind, const SegmentList& list,
              const ChainLink& link) {
  const int bands = divide_up(layer.channels, threads);
  const int runs = divide_up(list.most_rows, run_tokens);
  stream.launch(convolve_kernel_for(kind, layer.taps),
                link.pad({dim3(bands * runs * list.count), threads}),
                {layer, list, bands, runs, link.lookahead});
}

void accept_convolved(Stream& stream, const LayerTable<ConvLayer>& table,
                      const PackedSegment& kept) {
  stream.launch(accept_kernel, {dim3(divide_up(table.most, threads), table.count), threads},
                {table.layers, kept});
}

void normalize_rows(Stream& stream, const NormLayer& layer, int rows, const ChainLink& link) {
  const int stretches = rows * layer.stretches;
  // Small blocks let a multiprocessor hold enough short stretches to keep memory busy. They have
  // one piece for each thread, so they add in the same order as the usual ones.
  const auto [kernel, own_warps] =
      layer.width <= 2 * warp_size * 8 ? std::pair(&normalize_kernel<2>, 2)
      : layer.width <= max_fused_norm_width
          ? std::pair(&normalize_kernel<usual_norm_warps>, usual_norm_warps)
          : std::pair(&normalize_kernel<16>, 16);
  stream.launch(kernel,
                link.pad({dim3(stretches), own_warps * warp_size}, own_warps * sizeof(float)),
                {layer, stretches});
}

}  // namespace kamerton::cuda
