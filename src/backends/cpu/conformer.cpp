#include "backends/cpu/conformer.h"

#include <algorithm>
#include <array>

namespace kamerton::cpu {
namespace {

/// A task is one row. Planes are [frame][bin][channel], and only three frames of each level exist
/// at a time, so they stay in the second-level cache.
class SubsampleOperation final : public Operation {
 public:
  SubsampleOperation(const SubsampleOp& op, const Settings& settings)
      : op_(op),
        kernels_(settings.kernels.conformer),
        channels_(op.channels()),
        patches_(per_thread().add<float>(std::size_t{SubsampleOp::taps} * bins_after(0))),
        filtered_(per_thread().add<float>(frame_floats(1))),
        planes_{per_thread().add<float>(3 * frame_floats(0)),
                per_thread().add<float>(3 * frame_floats(1))},
        result_(per_thread().add<float>(frame_floats(2))) {}

  void run(const Context& context) override {
    context.for_each(context.rows, [&](int row, std::byte* scratch) {
      const Rows result{result_.in(scratch), channels_};
      const int bins = bins_after(2);
      make_frame<2>(context.activations[op_.input][row], SubsampleOp::frames / 2, scratch,
                    result.first);
      float* output = context.activations[op_.output][row];
      for (int index = 0; index < channels_ * bins; ++index) {
        output[index] = result[index % bins][index / bins];
      }
    });
  }

 private:
  [[nodiscard]] int bins_after(int level) const { return op_.bins >> (level + 1); }
  [[nodiscard]] std::size_t frame_floats(int level) const { return channels_ * bins_after(level); }

  /// The result of convolution number `Level` that is centred on the spectrogram's frame `middle`.
  template <int Level>
  void make_frame(const float* input, int middle, std::byte* scratch, float* output) const {
    if (input[SubsampleOp::frames * op_.bins + middle] == 0) {
      std::fill_n(output, frame_floats(Level), 0.0F);
    } else if constexpr (Level == 0) {
      gather_patches(input + std::ptrdiff_t{middle - 1} * op_.bins, patches_.in(scratch));
      rectified_product({patches_.in(scratch), SubsampleOp::taps}, bins_after(0), op_.filters[0],
                        output);
    } else {
      float* below = planes_[Level - 1].in(scratch);
      for (int frame = 0; frame < 3; ++frame) {
        make_frame<Level - 1>(input, middle + (frame - 1) * (1 << Level), scratch,
                              below + frame * frame_floats(Level - 1));
      }
      filter(Level, {below, channels_}, {filtered_.in(scratch), channels_});
      rectified_product({filtered_.in(scratch), static_cast<std::size_t>(channels_)},
                        bins_after(Level), op_.mixers[Level - 1], output);
    }
  }

  /// Each bin's taps of three frames, which makes the first convolution a product.
  void gather_patches(const float* frames, float* patches) const {
    for (int bin = 0; bin < bins_after(0); ++bin) {
      for (int tap = 0; tap < SubsampleOp::taps; ++tap) {
        const int source = 2 * bin - 1 + tap % 3;
        *patches++ = source < 0 ? 0 : frames[tap / 3 * op_.bins + source];
      }
    }
  }

  void filter(int level, Rows below, Rows output) const {
    const auto& [weights, bias] = op_.filters.at(level);
    std::array<const float*, SubsampleOp::taps> inputs{};
    for (int bin = 0; bin < bins_after(level); ++bin) {
      for (int tap = 0; tap < SubsampleOp::taps; ++tap) {
        const int source = 2 * bin - 1 + tap % 3;
        inputs.at(tap) = source < 0 ? nullptr : below[tap / 3 * bins_after(level - 1) + source];
      }
      kernels_.filter_channels(
          {inputs.data(), SubsampleOp::taps, channels_, weights.data(), bias.data(), output[bin]});
    }
  }

  void rectified_product(StridedRows left, int rows, const auto& right, float* output) const {
    const std::size_t channels = channels_;
    kernels_.multiply_plain({.left = left,
                             .right = {right.weights.data(), channels},
                             .rows = rows,
                             .depth = static_cast<int>(left.stride),
                             .columns = channels_,
                             .bias = right.bias.data(),
                             .rectifies = true,
                             .output = output,
                             .output_stride = channels});
  }

  const SubsampleOp& op_;
  const ConformerKernels& kernels_;
  int channels_;
  ScratchArray<float> patches_;
  ScratchArray<float> filtered_;
  std::array<ScratchArray<float>, 2> planes_;
  ScratchArray<float> result_;
};

/// Keys and distances are first transposed, the distances from the furthest behind to the furthest
/// ahead. A task is a block of one head's queries, and takes three products. A query's distances
/// are then a run of its row of the second, which starts one column earlier for each later query.
class RelativeAttentionOperation final : public Operation {
 public:
  RelativeAttentionOperation(const RelativeAttentionOp& op, const Settings& settings)
      : op_(op),
        kernels_(settings.kernels.conformer),
        all_(op.heads * op.width),
        pitch_(pitch_for(settings.limits.rows + block)),
        distance_pitch_(pitch_for(2 * settings.limits.rows)),
        keys_(shared().add<float>(all_ * pitch_)),
        distances_(shared().add<float>(all_ * distance_pitch_)),
        queries_(per_thread().add<float>(std::size_t{block} * op.width)),
        scores_(per_thread().add<float>(block * pitch_)),
        distance_scores_(per_thread().add<float>(block * pitch_)) {}

  void run(const Context& context) override {
    for (const Segment& segment : context.batch.segments) {
      context.for_each(op_.heads, [&](int head, std::byte*) { transpose(context, segment, head); });
      const int blocks = divide_up(segment.rows, block);
      context.for_each(op_.heads * blocks, [&](int task, std::byte* scratch) {
        attend(context, segment, task / blocks * op_.width, task % blocks * block, scratch);
      });
    }
  }

 private:
  static constexpr int block = 24;

  /// An odd number of cache lines, so that a column does not crowd into a few of the cache's sets.
  static std::size_t pitch_for(int floats) {
    constexpr int line = cache_line_bytes / sizeof(float);
    return round_up(floats, 2 * line) + line;
  }

  void transpose(const Context& context, const Segment& segment, int head) const {
    const auto copy = [&](const float* row, float* column, std::size_t pitch) {
      for (int i = head * op_.width; i < (head + 1) * op_.width; ++i) {
        column[i * pitch] = row[i];
      }
    };
    float* own_distance = distances_.in(context.shared_scratch) + segment.rows - 1;
    for (int token = 0; token < segment.rows; ++token) {
      const auto row = [&](ActivationId id) {
        return context.activations[id][segment.first_row + token];
      };
      copy(row(op_.input) + all_, keys_.in(context.shared_scratch) + token, pitch_);
      copy(row(op_.ahead), own_distance + token, distance_pitch_);
      copy(row(op_.behind), own_distance - token, distance_pitch_);
    }
  }

  /// The head's columns start at `column`, and the block's tokens at `first`.
  void attend(const Context& context, const Segment& segment, int column, int first,
              std::byte* scratch) const {
    const int count = std::min(block, segment.rows - first);
    const Rows input = context.activations[op_.input];
    const auto score = [&](const std::vector<float>& bias, StridedRows right, int columns,
                           float* scores) {
      const Rows queries{queries_.in(scratch), op_.width};
      for (int index = 0; index < count; ++index) {
        const float* query = input[segment.first_row + first + index] + column;
        std::transform(query, query + op_.width, &bias[column], queries[index],
                       [&](float value, float shift) { return (value + shift) * op_.scale; });
      }
      kernels_.multiply_plain({.left = {queries.first, static_cast<std::size_t>(op_.width)},
                               .right = {right.first + column * right.stride, right.stride},
                               .rows = count,
                               .depth = op_.width,
                               .columns = columns,
                               .output = scores,
                               .output_stride = pitch_});
    };
    float* scores = scores_.in(scratch);
    float* addends = distance_scores_.in(scratch);
    score(op_.content_bias, {keys_.in(context.shared_scratch), pitch_}, segment.rows, scores);
    score(op_.distance_bias,
          {distances_.in(context.shared_scratch) + (segment.rows - first - count), distance_pitch_},
          segment.rows + count - 1, addends);
    for (int index = 0; index < count; ++index) {
      kernels_.soften_sums(scores + index * pitch_, addends + index * pitch_ + (count - 1 - index),
                           segment.rows);
    }
    kernels_.multiply_plain(
        {.left = {scores, pitch_},
         .right = {input[segment.first_row] + 2 * all_ + column, 3 * all_},
         .rows = count,
         .depth = segment.rows,
         .columns = op_.width,
         .output = context.activations[op_.output][segment.first_row + first] + column,
         .output_stride = all_});
  }

  const RelativeAttentionOp& op_;
  const ConformerKernels& kernels_;
  std::size_t all_;  ///< The width of all the heads.
  std::size_t pitch_;
  std::size_t distance_pitch_;
  ScratchArray<float> keys_;
  ScratchArray<float> distances_;
  ScratchArray<float> queries_;
  ScratchArray<float> scores_;
  ScratchArray<float> distance_scores_;
};

/// All the rows are gated first, so that each sigmoid is taken once.
class GluConvOperation final : public Operation {
 public:
  GluConvOperation(const GluConvOp& op, const Settings& settings)
      : op_(op),
        kernels_(settings.kernels),
        gated_(shared().add<float>(op.bias.size() * settings.limits.rows)),
        inputs_(per_thread().add<const float*>(op.taps)) {}

  void run(const Context& given) override {
    const Rows input = given.activations[op_.input];
    const Rows output = given.activations[op_.output];
    const Rows gated{gated_.in(given.shared_scratch), output.width};
    const Context context = with_threads_for(given, input.width);
    context.for_each(context.rows, [&](int row, std::byte*) {
      kernels_.rows.mix_row(input[row], input[row] + gated.width, 1, gated.width, gated[row]);
    });
    context.for_each(context.rows, [&](int row, std::byte* scratch) {
      const Segment& segment = context.batch.segment_of(row);
      const float** inputs = inputs_.in(scratch);
      for (int tap = 0; tap < op_.taps; ++tap) {
        const int token = row - segment.first_row + tap - op_.taps / 2;
        inputs[tap] =
            token >= 0 && token < segment.rows ? gated[segment.first_row + token] : nullptr;
      }
      kernels_.conformer.filter_channels(
          {inputs, op_.taps, output.width, op_.weights.data(), op_.bias.data(), output[row]});
      kernels_.scale_by_sigmoids(output[row], output.width, output[row]);
    });
  }

 private:
  const GluConvOp& op_;
  const Kernels& kernels_;
  ScratchArray<float> gated_;
  ScratchArray<const float*> inputs_;
};

}  // namespace

std::unique_ptr<Operation> make_subsample(const SubsampleOp& op, const Settings& settings) {
  return std::make_unique<SubsampleOperation>(op, settings);
}

std::unique_ptr<Operation> make_relative_attention(const RelativeAttentionOp& op,
                                                   const Settings& settings) {
  return std::make_unique<RelativeAttentionOperation>(op, settings);
}

std::unique_ptr<Operation> make_glu_conv(const GluConvOp& op, const Settings& settings) {
  return std::make_unique<GluConvOperation>(op, settings);
}

}  // namespace kamerton::cpu
