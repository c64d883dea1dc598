// Mamba's selective scan, token after token in f32.
//
// A block takes a band of 32 channels of one sequence, and keeps their state in registers from
// before the previous kernel has ended. For a state 128 wide, a warp holds four channels and a lane
// four columns of each, so four 16-byte loads from shared memory feed 48 multiplications.
//
// Tokens come in chunks, and the next chunk is on its way to registers during this one. Before and
// after the scan of a chunk, a lane stands for a channel and a warp for a token, so a step's
// softplus and decay are not repeated for each column. The dot products of several tokens are
// summed over the lanes together, at about one shuffle each.
//
// In decode a chunk is one token, and a thread can convolve its inputs itself. The bands of a group
// then all read the history of its selections, and the last to have done so replaces it. The last
// to finish can also normalise the group's output.
//
// A tentative segment's rows pass over the state in turn, and it is never stored. Their inputs are
// kept instead, and accepting some runs the same code on them, for all layers in one launch.

#include <algorithm>
#include <type_traits>

#include "backends/cuda/kernels/norm.cuh"
#include "backends/cuda/kernels/selective_scan.h"

namespace kamerton::cuda {
namespace {

constexpr int band_channels = ScanLayer::band_channels;
static_assert(band_channels == warp_size);

enum class Job { prompt, decode, convolve_and_decode, accept };

template <int Width, bool ByHead, Job Task>
struct Config {
  static constexpr int width = Width;
  static constexpr bool by_head = ByHead;
  static constexpr Job job = Task;
  /// A thread holds `quads` times four columns of `rows` channels, and `lanes` share a channel.
  static constexpr int lanes = std::min(Width / 4, warp_size);
  static constexpr int quads = Width / 4 / lanes;
  static constexpr int rows = lanes == warp_size ? 4 : 1;
  static constexpr int threads = band_channels / rows * lanes;
  static constexpr int warps = threads / warp_size;
  static constexpr int chunk_tokens = Task != Job::prompt              ? 1
                                      : Width > ScanLayer::usual_state ? 16
                                                                       : 32;
  static constexpr int summed_tokens = std::min(chunk_tokens, lanes / rows);
  /// A thread's share of a chunk.
  static constexpr int own_selections = divide_up(chunk_tokens * 2 * Width, threads);
  static constexpr int own_tokens = divide_up(chunk_tokens, warps);
};

template <typename Shape>
struct alignas(16) Shared {
  float selections[Shape::chunk_tokens * 2 * Shape::width];  ///< [token][b, then c]
  float impulses[Shape::chunk_tokens][band_channels];        ///< step * x
  /// The factor on the state, or the step if that differs by column.
  float decays[Shape::chunk_tokens][band_channels];
  float answers[Shape::chunk_tokens][band_channels + 4];  ///< S . c
};

/// A block's channels.
struct Band {
  __device__ Band(const ScanLayer& layer, int index) : group(index / layer.group_bands()) {
    const int skipped = index % layer.group_bands() * band_channels;
    first = group * layer.group_channels() + skipped;
    count = min(band_channels, layer.group_channels() - skipped);
  }

  /// Those past the end repeat the last.
  __device__ int channel(int index) const { return first + min(index, count - 1); }

  int group;
  int first;
  int count;
};

/// Columns from `width` on read as zero, and are left alone.
__device__ float4 load_quad(const float* row, int column, int width) {
  if (width % 4 == 0) {
    return column < width ? __ldcs(&four_at(row, column)) : float4{};
  }
  const auto load = [&](int i) { return column + i < width ? row[column + i] : 0; };
  return {load(0), load(1), load(2), load(3)};
}

__device__ void store_quad(float* row, int column, int width, const float4& quad) {
  if (width % 4 == 0 && column < width) {
    __stcs(&four_at(row, column), quad);
    return;
  }
  const float values[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    store_if(column + i < width, row + column + i, values[i]);
  }
}

template <int Count>
struct alignas(Count * sizeof(float)) Floats {
  float values[Count];
};

/// A thread's part of a band's state.
template <typename Shape>
class State {
 public:
  __device__ State(const ScanLayer& layer, const Band& band, const PackedSegment& segment) {
    const int width = layer.state_width;
    for_each_quad([&](int row, int quad) {
      const int channel = band.channel(first_row() + row);
      values_[row][quad] =
          segment.position > 0
              ? load_quad(layer.states[segment.state] + channel * width, column(quad), width)
              : float4{};
      if constexpr (!Shape::by_head) {
        rates_[row][quad] =
            load_quad(layer.decay_rate + channel / layer.head_width * width, column(quad), width);
      }
    });
  }

  __device__ void store(const ScanLayer& layer, const Band& band,
                        const PackedSegment& segment) const {
    for_each_quad([&](int row, int quad) {
      if (first_row() + row < band.count) {
        const int channel = band.first + first_row() + row;
        store_quad(layer.states[segment.state] + channel * layer.state_width, column(quad),
                   layer.state_width, values_[row][quad]);
      }
    });
  }

  /// Takes `summed_tokens` of the chunk, and leaves their answers.
  __device__ void advance(Shared<Shape>& shared, int first_token) {
    constexpr int count = Shape::summed_tokens * rows;
    float answers[count];
#pragma unroll
    for (int i = 0; i < Shape::summed_tokens; ++i) {
      advance_once(shared, first_token + i, answers + i * rows);
    }
    if constexpr (Shape::job != Job::accept) {
      const int own = threadIdx.x % Shape::lanes / (Shape::lanes / count);
      shared.answers[first_token + own / rows][first_row() + own % rows] =
          lanes_sum_each<Shape::lanes>(answers);
    }
  }

 private:
  static constexpr int rows = Shape::rows;

  __device__ static int first_row() {
    return threadIdx.x / Shape::lanes * rows;
  }
  __device__ static int column(int quad) {
    return 4 * (quad * Shape::lanes + threadIdx.x % Shape::lanes);
  }

  template <typename Function>
  __device__ static void for_each_quad(const Function& function) {
#pragma unroll
    for (int i = 0; i < rows * Shape::quads; ++i) {
      function(i % rows, i / rows);
    }
  }

  __device__ void advance_once(const Shared<Shape>& shared, int token, float* answers) {
    const auto own_rows = [](const float* all) {
      return *reinterpret_cast<const Floats<rows>*>(all + first_row());
    };
    const Floats<rows> impulses = own_rows(shared.impulses[token]);
    const Floats<rows> decays = own_rows(shared.decays[token]);
    const float* selections = shared.selections + token * 2 * Shape::width;
    for_each_quad([&](int row, int quad) {
      const float4 b = four_at(selections, column(quad));
      const float4 c = four_at(selections, Shape::width + column(quad));
      const auto advanced = [&](float value, float rate, float selection) {
        const float decay =
            Shape::by_head ? decays.values[row] : fast_exp2(__fmul_rn(decays.values[row], rate));
        return fmaf(value, decay, __fmul_rn(impulses.values[row], selection));
      };
      float4& own = values_[row][quad];
      const float4& rates = rates_[row][quad];
      own = {advanced(own.x, rates.x, b.x), advanced(own.y, rates.y, b.y),
             advanced(own.z, rates.z, b.z), advanced(own.w, rates.w, b.w)};
      const float first = quad == 0 ? __fmul_rn(own.x, c.x) : fmaf(own.x, c.x, answers[row]);
      answers[row] = fmaf(own.w, c.w, fmaf(own.z, c.z, fmaf(own.y, c.y, first)));
    });
  }

  float4 values_[rows][Shape::quads];
  float4 rates_[rows][Shape::quads] = {};
};

/// What a thread reads of a chunk.
template <typename Shape>
struct Chunk {
  float selections[Shape::own_selections];
  float values[Shape::own_tokens];
  float steps[Shape::own_tokens];
  float gates[Shape::own_tokens];
};

/// A thread's share of the work before and after the scan of a chunk. Tokens past the segment's end
/// repeat its last with a step of zero, which leaves the state as it is.
template <typename Shape>
class Feeder {
 public:
  __device__ Feeder(const ScanLayer& layer, const Band& band, const PackedSegment& segment)
      : layer_(layer),
        band_(band),
        end_(segment.first_row + segment.rows),
        channel_(band.channel(lane_index())),
        head_(channel_ / layer.head_width),
        rate_(layer.decay_rate[head_]),
        time_bias_(layer.time_bias[head_]),
        skip_(layer.skip[head_]) {}

  __device__ int channel() const { return channel_; }
  /// Among the op's selections. Padding repeats the last real one.
  __device__ int selection_column(int index) const {
    const int matrix = place(index) / Shape::width % 2 * layer_.groups + band_.group;
    return matrix * layer_.state_width + min(state_column(index), layer_.state_width - 1);
  }

  __device__ Chunk<Shape> read(int first_row) const {
    const ScanInputs& inputs = Shape::job == Job::accept ? layer_.drafts : layer_.inputs;
    Chunk<Shape> chunk;
#pragma unroll
    for (int i = 0; i < Shape::own_selections; ++i) {
      const int token = Shape::chunk_tokens > 1 ? place(i) / (2 * Shape::width) : 0;
      chunk.selections[i] =
          inputs.selections.at(min(first_row + token, end_ - 1), selection_column(i));
    }
#pragma unroll
    for (int i = 0; i < Shape::own_tokens; ++i) {
      const int row = min(first_row + own_token(i), end_ - 1);
      chunk.values[i] = inputs.values.at(row, channel_);
      chunk.steps[i] = inputs.steps.at(row, head_);
      chunk.gates[i] = Shape::job == Job::accept ? 0 : layer_.gates.at(row, channel_);
    }
    return chunk;
  }

  /// For a chunk of one token.
  __device__ void keep(const Chunk<Shape>& chunk, int row) const {
#pragma unroll
    for (int i = 0; i < Shape::own_selections; ++i) {
      layer_.drafts.selections.at(row, selection_column(i)) = chunk.selections[i];
    }
    layer_.drafts.values.at(row, channel_) = chunk.values[0];
    layer_.drafts.steps.at(row, head_) = chunk.steps[0];
  }

  __device__ void stage(const Chunk<Shape>& chunk, int first_row, Shared<Shape>& shared) const {
#pragma unroll
    for (int i = 0; i < Shape::own_selections; ++i) {
      if (place(i) < Shape::chunk_tokens * 2 * Shape::width) {
        shared.selections[place(i)] =
            state_column(i) < layer_.state_width ? chunk.selections[i] : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < Shape::own_tokens; ++i) {
      const int token = own_token(i);
      const float step =
          softplus(first_row + token < end_ ? chunk.steps[i] + time_bias_ : -INFINITY);
      if (takes_tokens()) {
        shared.impulses[token][lane_index()] = step * chunk.values[i];
        shared.decays[token][lane_index()] = Shape::by_head ? fast_exp2(step * rate_) : step;
      }
    }
  }

  __device__ void write(const Chunk<Shape>& chunk, int first_row,
                        const Shared<Shape>& shared) const {
#pragma unroll
    for (int i = 0; i < Shape::own_tokens; ++i) {
      const int row = first_row + own_token(i);
      const float sum = fmaf(skip_, chunk.values[i], shared.answers[own_token(i)][lane_index()]);
      store_if(takes_tokens() && row < end_ && lane_index() < band_.count,
               &layer_.output.at(row, channel_), sum * fast_silu(chunk.gates[i]));
    }
  }

 private:
  /// In Shared::selections.
  __device__ static unsigned place(int index) {
    return index * Shape::threads + threadIdx.x % Shape::threads;
  }
  __device__ static int state_column(int index) {
    return place(index) % Shape::width;
  }
  /// With one token, every warp reads it and the first uses it.
  __device__ static int own_token(int index) {
    return Shape::chunk_tokens > 1 ? index * Shape::warps + threadIdx.x / warp_size : 0;
  }
  __device__ static bool takes_tokens() {
    return Shape::chunk_tokens > 1 || threadIdx.x < warp_size;
  }

  const ScanLayer& layer_;
  const Band& band_;
  int end_;
  int channel_;
  int head_;
  float rate_;
  float time_bias_;
  float skip_;
};

/// Runs a SiluConv op on a thread's inputs: one value, and its selections.
template <typename Shape>
class Convolver {
 public:
  __device__ Convolver(const ConvLayer& conv, const ScanLayer& layer, const Feeder<Shape>& feeder,
                       const PackedSegment& segment)
      : conv_(conv) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int channel =
          i == 0 ? feeder.channel() : layer.channels() + feeder.selection_column(i - 1);
      windows_[i] = Window<>(conv, channel);
      windows_[i].load(conv, segment);
      biases_[i] = conv.bias != nullptr ? conv.bias[channel] : 0;
    }
  }

  __device__ void advance(Chunk<Shape>& chunk, int row, bool tentative) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      float& value = i == 0 ? chunk.values[0] : chunk.selections[i - 1];
      store_if(tentative, conv_.draft_row(row) + windows_[i].channel(), value);
      value = add_silu(windows_[i].advance(value) + biases_[i], 0);
      conv_.output_row(row)[windows_[i].channel()] = value;
    }
  }

  __device__ void store(const PackedSegment& segment, bool with_selections) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (i == 0 ? threadIdx.x < warp_size : with_selections) {
        windows_[i].store(conv_, segment);
      }
    }
  }

 private:
  static constexpr int count = 1 + Shape::own_selections;

  const ConvLayer& conv_;
  Window<> windows_[count];
  float biases_[count];
};

/// Awaits the inputs, and takes a band through a segment's rows. `prepare(chunk, first_row)` sees
/// each chunk before the scan does.
template <typename Shape, typename Prepare>
__device__ void scan_rows(State<Shape>& state, const Feeder<Shape>& feeder,
                          const PackedSegment& segment, const Prepare& prepare) {
  __shared__ Shared<Shape> shared;
  const int end = segment.first_row + segment.rows;
  await_inputs();
  Chunk<Shape> next = feeder.read(segment.first_row);
#pragma unroll 1
  for (int row = segment.first_row; row < end; row += Shape::chunk_tokens) {
    Chunk<Shape> chunk = next;
    prepare(chunk, row);
    feeder.stage(chunk, row, shared);
    if (row + Shape::chunk_tokens < end) {
      next = feeder.read(row + Shape::chunk_tokens);
    }
    __syncthreads();
#pragma unroll 1
    for (int token = 0; token < min(Shape::chunk_tokens, end - row);
         token += Shape::summed_tokens) {
      state.advance(shared, token);
    }
    __syncthreads();
    if constexpr (Shape::job != Job::accept) {
      feeder.write(chunk, row, shared);
    }
  }
}

/// For rows that are final, and have their inputs as they are.
template <typename Shape>
__device__ void advance_band(const ScanLayer& layer, const PackedSegment& segment) {
  const Band band(layer, blockIdx.x);
  const Feeder<Shape> feeder(layer, band, segment);
  State<Shape> state(layer, band, segment);
  scan_rows(state, feeder, segment, [](const Chunk<Shape>& /*chunk*/, int /*row*/) {});
  state.store(layer, band, segment);
}

struct Arguments {
  ScanLayer layer;
  SegmentList list;
  ScanNeighbours neighbours;
  Lookahead lookahead;
};

template <typename Shape>
__global__ void __launch_bounds__(Shape::threads)
    scan_prompts_kernel(const __grid_constant__ Arguments arguments) {
  start_next_kernel();
  advance_band<Shape>(arguments.layer, arguments.list.segments[blockIdx.y]);
}

/// Awaits the inputs, and takes a band through a decode segment with the op's neighbours.
template <typename Shape, typename Prepare>
__device__ void scan_with_neighbours(const Arguments& arguments, int index, const Band& band,
                                     State<Shape>& state, const Feeder<Shape>& feeder,
                                     const PackedSegment& segment, const Prepare& prepare) {
  const ScanLayer& layer = arguments.layer;
  const auto& [conv, norm] = arguments.neighbours;
  const bool tentative = segment.rows > 1;
  Convolver<Shape> convolver(conv, layer, feeder, segment);
  // With no norm its width is 0, so this loads nothing.
  Normalizer<> normalizer(norm, band.group);
  const bool last = !tentative && arrived_last(layer.arrivals[index * layer.groups + band.group],
                                               layer.group_bands());
  scan_rows(state, feeder, segment, [&](Chunk<Shape>& chunk, int row) {
    convolver.advance(chunk, row, tentative);
    prepare(chunk, row);
  });
  if constexpr (Shape::warps == usual_norm_warps) {
    __shared__ float sums[Shape::warps];
    if (norm.width > 0 && arrived_last(layer.finishers[band.group], layer.group_bands())) {
      normalizer.load_input();
      normalizer.store_output(sums);
    }
  }
  if (!tentative) {
    convolver.store(segment, last);
  }
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::threads, 2)
    scan_single_rows_kernel(const __grid_constant__ Arguments arguments) {
  const ScanLayer& layer = arguments.layer;
  start_next_kernel();
  const int index = blockIdx.x / layer.bands();
  const PackedSegment segment =
      index < arguments.list.count ? gather_rows(arguments.list.segments[index]) : PackedSegment{};
  if (segment.rows == 0) {
    if (index >= arguments.list.count) {
      await_inputs();
    }
    look_ahead(arguments.lookahead);
    return;
  }
  const bool tentative = segment.rows > 1;
  const Band band(layer, blockIdx.x % layer.bands());
  const Feeder<Shape> feeder(layer, band, segment);
  State<Shape> state(layer, band, segment);
  const auto prepare = [&](const Chunk<Shape>& chunk, int row) {
    if (tentative) {
      feeder.keep(chunk, row);
    }
    if (row == segment.first_row) {
      look_ahead(arguments.lookahead);  // Memory is idle from here on.
    }
  };
  if constexpr (Shape::job == Job::convolve_and_decode) {
    scan_with_neighbours(arguments, index, band, state, feeder, segment, prepare);
  } else {
    scan_rows(state, feeder, segment, prepare);
  }
  if (!tentative) {
    state.store(layer, band, segment);
  }
}

struct AcceptArguments {
  const ScanLayer* layers;
  PackedSegment kept;
};

template <typename Shape>
__global__ void __launch_bounds__(Shape::threads)
    accept_scanned_kernel(const __grid_constant__ AcceptArguments arguments) {
  const ScanLayer layer = arguments.layers[blockIdx.y];
  advance_band<Shape>(layer, arguments.kept);
}

/// Calls `function.operator()<Shape>()` with the layer's Config.
template <Job Task, typename Function>
void with_config(const ScanLayer& layer, const Function& function) {
  const auto with_width = [&]<int Width>(std::integral_constant<int, Width>) {
    if (layer.decays_by_head) {
      function.template operator()<Config<Width, true, Task>>();
    } else if constexpr (Task != Job::convolve_and_decode) {
      function.template operator()<Config<Width, false, Task>>();
    }
  };
  if (layer.state_width <= ScanLayer::narrow_state) {
    with_width(std::integral_constant<int, ScanLayer::narrow_state>{});
  } else if (layer.state_width <= ScanLayer::usual_state) {
    with_width(std::integral_constant<int, ScanLayer::usual_state>{});
  } else {
    with_width(std::integral_constant<int, ScanLayer::widest_state>{});
  }
}

}  // namespace

void scan_single_rows(Stream& stream, const ScanLayer& layer, const ScanNeighbours& neighbours,
                      const SegmentList& list, const ChainLink& link) {
  Arguments arguments{layer, list, neighbours, link.lookahead};
  const ConvLayer& conv = neighbours.conv;
  const auto launch = [&]<typename Shape>() {
    stream.launch(scan_single_rows_kernel<Shape>,
                  link.pad({dim3(list.count * layer.bands()), Shape::threads},
                           sizeof(Shared<Shape>) + Shape::warps * sizeof(float)),
                  arguments);
  };
  if (conv.channels == 0) {
    with_config<Job::decode>(layer, launch);
    return;
  }
  auto* unconvolved = const_cast<float*>(conv.input);
  const auto pitch = static_cast<std::uint32_t>(conv.input_width);
  arguments.layer.inputs.values = {unconvolved, pitch};
  arguments.layer.inputs.selections = {unconvolved + layer.channels(), pitch};
  with_config<Job::convolve_and_decode>(layer, launch);
}

void scan_prompts(Stream& stream, const ScanLayer& layer, const SegmentList& list) {
  with_config<Job::prompt>(layer, [&]<typename Shape>() {
    stream.launch(scan_prompts_kernel<Shape>, {dim3(layer.bands(), list.count), Shape::threads},
                  {layer, list});
  });
}

void accept_scanned(Stream& stream, const ScanLayer& sample, const LayerTable<ScanLayer>& table,
                    const PackedSegment& kept) {
  with_config<Job::accept>(sample, [&]<typename Shape>() {
    stream.launch(accept_scanned_kernel<Shape>, {dim3(sample.bands(), table.count), Shape::threads},
                  {table.layers, kept});
  });
}

}  // namespace kamerton::cuda
