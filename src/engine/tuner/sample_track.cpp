#include "engine/tuner/sample_track.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <set>
#include <utility>

#include "base/error.h"
#include "engine/placement.h"
#include "engine/tuner/trial.h"

namespace kamerton::tuner {
namespace {

using Clock = std::chrono::steady_clock;

/// Several times the last-level cache of most devices.
constexpr std::size_t sample_bytes = std::size_t{192} << 20U;
/// A GPU reads that so quickly that starting and ending the step would decide a decode race.
constexpr std::size_t gpu_decode_bytes = std::size_t{2} << 30U;
constexpr int long_context = 4096;
/// Shorter laps would mostly time waking up.
constexpr std::chrono::milliseconds shortest_lap(4);
/// Rounding to 8 bits, through a whole layer, stays well under this.
constexpr double largest_disagreement = 0.2;

std::vector<WeightFormat> formats_in(const Program& program) {
  std::set<WeightFormat> formats;
  for (const Op& op : program.ops) {
    const TensorUse use = traits_of(op).tensor_use;
    if (use != TensorUse::routing && use != TensorUse::unloaded) {
      for (const Tensor* tensor : traits_of(op).tensors) {
        formats.insert(tensor->format);
      }
    }
  }
  return {formats.begin(), formats.end()};
}

/// Consecutive tokens, to be cut into steps.
struct Run {
  int position;
  int tokens;
};

std::vector<Run> runs_of(Course course, int usual_chunk, bool gpu) {
  switch (course) {
    case Course::long_decode:
      return {{long_context / 8, 1}, {long_context - 1, 1}};
    case Course::small_batches:
      return {{0, 8}, {0, 24}, {0, 48}, {0, 96}};
    case Course::prompt:
      return {{0, usual_chunk}};
    case Course::long_prompt:
      return {{0, 2 * usual_chunk}};
    default:
      // A GPU fetches weights while it attends, so that must take its usual time.
      return {{gpu ? long_context / 32 : 0, 1}};
  }
}

class SampleBenchmark final : public Benchmark {
 public:
  /// `inputs` has a row of the activation `stream` for each position.
  SampleBenchmark(std::unique_ptr<Stage> stage, ActivationId stream, int width,
                  std::span<const float> inputs, int chunk)
      : stage_(std::move(stage)), stream_(stream), width_(width), inputs_(inputs), chunk_(chunk) {}

  /// Makes these runs the lap. Returns what `checked`, the first ops, make of them.
  std::vector<float> rehearse(std::span<const Run> runs, OpRange checked) {
    std::vector<float> outputs;
    steps_.clear();
    for (const auto& [position, tokens] : runs) {
      for (int done = 0; done < tokens; done += chunk_) {
        const int rows = std::min(chunk_, tokens - done);
        const Batch& batch = steps_.emplace_back(position + done, rows).get();
        stage_->write(stream_, inputs_.subspan((position + done) * width_, rows * width_));
        stage_->run(batch, checked);
        outputs.resize(outputs.size() + rows * width_);
        stage_->read(stream_, std::span(outputs).last(rows * width_));
        if (checked.end < stage_->ops().end) {
          stage_->run(batch, {checked.end, stage_->ops().end});
        }
      }
    }
    return outputs;
  }

  /// Each pass starts from what the last one left, which the norms keep in range.
  double lap() override {
    const Clock::time_point start = Clock::now();
    for (int passes = 1;; ++passes) {
      for (const LoneBatch& step : steps_) {
        stage_->run(step.get());
      }
      if (const std::chrono::duration<double> elapsed = Clock::now() - start;
          elapsed >= shortest_lap) {
        return elapsed.count() / passes;
      }
    }
  }

 private:
  std::unique_ptr<Stage> stage_;
  ActivationId stream_;
  std::size_t width_;
  std::span<const float> inputs_;
  int chunk_;
  std::deque<LoneBatch> steps_;
};

}  // namespace

Choice chunk_choice(const DeviceInfo& device) {
  const int usual = step_rows({}, device);
  return {"chunk",
          "Tokens in one step of a prompt, which -ub forces",
          {std::to_string(usual), std::to_string(usual / 2), std::to_string(usual * 2)},
          Course::long_prompt};
}

int small_batch_tokens() {
  int tokens = 0;
  for (const Run& run : runs_of(Course::small_batches, 0, false)) {
    tokens += run.tokens;
  }
  return tokens;
}

std::size_t weight_bytes(const Program& program, OpRange ops) {
  std::size_t bytes = 0;
  for (const Op& op : program.slice(ops)) {
    for (const Tensor* tensor : traits_of(op).tensors) {
      bytes += tensor->size_bytes();
    }
  }
  return bytes;
}

std::vector<OpRange> sample_layers(const Program& program, OpRange ops) {
  // A sample has no tokens, and no gaps, so it starts after any n-gram table.
  for (int index = ops.begin; index < ops.end; ++index) {
    if (traits_of(program.ops[index]).tensor_use == TensorUse::unloaded) {
      ops.begin = index + 1;
    }
  }
  std::vector<OpRange> layers;
  std::ranges::copy_if(program.layers, std::back_inserter(layers), [&](OpRange layer) {
    return ops.begin <= layer.begin && layer.end <= ops.end &&
           !program.runs_on_outputs(layer.end - 1) && program.inputs_of(layer).size() == 1;
  });
  return layers;
}

bool attends(const Program& program, OpRange ops) {
  return std::ranges::any_of(program.slice(ops),
                             [](const Op& op) { return traits_of(op).kv.has_value(); });
}

bool is_encoder_layer(const Program& program, OpRange layer) {
  return program.needs_whole_sequences(layer);
}

SampleTrack::SampleTrack(const Device& device, const Program& program,
                         std::span<const OpRange> layers, StageOptions options, int chunk)
    : device_(device),
      program_(program),
      layers_(layers),
      options_{.cache = options.cache, .threads = std::move(options.threads)},
      chunk_(chunk),
      free_bytes_(device.memory().free),
      self_check_(formats_in(program)) {}

OpRange SampleTrack::sample_for(Course course) const {
  const bool gpu = device_.info().kind == DeviceKind::gpu;
  // On a CPU, one layer takes long enough over a batch, and where its weights lie hardly matters.
  std::size_t wanted = gpu || course == Course::decode ? sample_bytes : 0;
  if (gpu && course == Course::decode) {
    wanted = std::min<std::size_t>(gpu_decode_bytes, free_bytes_ / 4);
  }
  OpRange sample{layers_.front().begin};
  std::size_t bytes = 0;
  for (const OpRange layer : layers_) {
    sample.end = layer.end;
    bytes += weight_bytes(program_, layer);
    if (bytes >= wanted && (course != Course::long_decode || attends(program_, sample))) {
      break;
    }
  }
  return sample;
}

std::unique_ptr<Benchmark> SampleTrack::operator()(const Picks& picks, Course course) {
  const Choice chunks = chunk_choice(device_.info());
  const int chunk = picks.all().contains(chunks.name) ? picks.get_number(chunks) : chunk_;
  const int usual_chunk = Picks().get_number(chunks);
  const std::vector<Run> runs =
      is_encoder_layer(program_, layers_.front())
          ? std::vector{Run{0, std::min(chunk, usual_chunk)}}
          : runs_of(course, usual_chunk, device_.info().kind == DeviceKind::gpu);
  const int context = runs.back().position + runs.back().tokens;
  StageOptions options = options_;
  options.picks = picks;
  options.limits = LoneBatch::limits(std::min(chunk, context), context);
  self_check_.require(device_, options);

  const ActivationId stream = program_.inputs_of(layers_.front()).front();
  const int width = program_.activations[stream].width;
  if (const auto needed = static_cast<std::size_t>(context) * width; inputs_.size() < needed) {
    std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): it must repeat.
    inputs_ = random_values(needed, random);
  }
  auto benchmark = std::make_unique<SampleBenchmark>(
      device_.compile(program_, sample_for(course), options), stream, width, inputs_, chunk);

  // Rounding can change which experts are chosen, so only the self-check covers those.
  OpRange checked = layers_.front();
  const std::span<const Op> ops = program_.slice(checked);
  const auto routes = [](const Op& op) { return traits_of(op).tensor_use == TensorUse::routing; };
  checked.end = checked.begin + static_cast<int>(std::ranges::find_if(ops, routes) - ops.begin());
  if (runs.back().position > 0) {
    benchmark->rehearse({{{0, context}}}, checked);
  }
  std::vector<float> outputs = benchmark->rehearse(runs, checked);
  const std::vector<float>& first = first_outputs_.try_emplace(course, outputs).first->second;
  if (worst_row_error(outputs, first, width) > largest_disagreement) {
    throw DeviceError("{} gives a wrong answer in this model's first layer; see `kamerton doctor`",
                      device_.info().name);
  }
  if (runs.back().tokens == 1) {
    benchmark->lap();  // A device may prepare a step that it sees repeated.
  }
  return benchmark;
}

}  // namespace kamerton::tuner
