#include "engine/tuner/self_check.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "backends/reference/device.h"
#include "base/error.h"
#include "engine/tuner/miniature.h"
#include "engine/tuner/trial.h"

namespace kamerton::tuner {
namespace {

/// More than a cache page or a chunk of the delta rule, and enough for most large-batch kernels.
constexpr int prompt_rows = 67;

/// A token follows the prompt, and then these tentative rows: one for each kernel that takes a few.
constexpr std::array tentative_rows{3, 9};

constexpr std::array miniature_scales{0.75F};

StageOptions with_limits(StageOptions options) {
  options.limits = LoneBatch::limits(prompt_rows, prompt_rows + 1 + max_decode_rows);
  options.limits.drafts = true;
  options.limits.adapters = miniature_scales.size();
  return options;
}

Phase phase_at(int position, const OpTraits& traits) {
  return position > prompt_rows || traits.blocks ? Phase::decode : Phase::prompt;
}

bool takes_media(const Op& op) {
  const auto* attention = std::get_if<AttentionOp>(&op);
  return attention != nullptr ? attention->sees_media_both_ways()
                              : std::holds_alternative<SpliceOp>(op);
}

std::string label_of(const OpTraits& traits) {
  const std::string_view variant = traits.terms.empty() ? traits.variant : "adapted";
  return fmt::format("{}{}{}", traits.name, variant.empty() ? "" : " ", variant);
}

}  // namespace

SelfCheck::SelfCheck(std::span<const WeightFormat> formats) : program_(make_miniature(formats)) {
  const std::unique_ptr<Device> device = reference::make_device();
  const std::unique_ptr<Stage> stage = device->compile(program_, program_.all(), with_limits({}));
  for (const auto& [position, rows] : {std::pair(0, prompt_rows), std::pair(prompt_rows, 1),
                                       std::pair(prompt_rows + 1, tentative_rows[0]),
                                       std::pair(prompt_rows + 1, tentative_rows[1])}) {
    for (int op = 0; op < program_.all().end; ++op) {
      const OpTraits traits = traits_of(program_.ops[op]);
      if (position > 0 && traits.writes_memory) {
        continue;  // The token attends to the memory that the prompt stored.
      }
      if (phase_at(position, traits) == Phase::decode &&
          (rows > max_decode_rows || traits.whole_sequences || traits.reads_memory)) {
        continue;
      }
      const auto* fold = std::get_if<FoldOp>(&program_.ops[op]);
      if (fold != nullptr && position > 0) {
        continue;
      }
      const int count = fold != nullptr ? fold->rows : rows;  // A batch has one output.
      Example example{op, traits.whole_sequences ? 0 : position, count,
                      read(*stage, op, count, traits.reads)};
      work_through(*stage, example);
      examples_.push_back(std::move(example));
    }
  }
}

SelfCheck::Rows SelfCheck::read(Stage& stage, int op, int rows,
                                std::span<const ActivationId> ids) const {
  Rows values;
  for (const ActivationId id : ids) {
    const Activation& activation = program_.activations[id];
    const std::size_t count = program_.runs_on_outputs(op) || activation.outputs_only ? 1 : rows;
    values[id].resize(count * activation.width);
    stage.read(id, values[id]);
  }
  return values;
}

void SelfCheck::work_through(Stage& stage, Example& example) const {
  for (const auto& [id, values] : example.inputs) {
    stage.write(id, values);
  }
  std::vector<Token> tokens(example.rows);
  std::iota(tokens.begin(), tokens.end(), example.position);
  const int op = example.op;
  LoneBatch batch(example.position, example.rows, tokens,
                  traits_of(program_.ops[op]).reads_memory ? prompt_rows : 0,
                  phase_at(example.position, traits_of(program_.ops[op])));
  if (!traits_of(program_.ops[op]).terms.empty()) {
    batch.set_adapter_scales(miniature_scales);
  }
  if (takes_media(program_.ops[op])) {
    batch.add_image();
  }
  for (const Prediction& prediction : stage.run(batch.get(), {op, op + 1})) {
    const Candidate best = prediction.candidates.empty() ? Candidate{-1} : prediction.candidates[0];
    example.prediction = {static_cast<float>(best.token), best.logit, prediction.log_denominator};
  }
  const int next = std::min(op + 1, program_.all().end - 1);
  example.outputs = read(stage, next, example.rows, traits_of(program_.ops[op]).writes);
}

std::vector<Verdict> SelfCheck::run(
    const Device& device, const StageOptions& options,
    const std::function<void(const std::string&, int, int)>& progress) const {
  StageOptions own = with_limits({.threads = options.threads, .picks = options.picks});
  // Placement gives the CPU what a device cannot run.
  for (int op = 0; op < program_.all().end; ++op) {
    if (device.why_unsupported(program_, program_.ops[op])) {
      own.absent.push_back(op);
    }
  }
  const std::unique_ptr<Stage> stage = device.compile(program_, program_.all(), own);
  std::vector<Verdict> verdicts;
  for (int done = 0; const Example& expected : examples_) {
    if (own.is_absent(expected.op)) {
      ++done;
      continue;
    }
    const std::string label = label_of(traits_of(program_.ops[expected.op]));
    if (progress) {
      progress(label, done++, static_cast<int>(examples_.size()));
    }
    Example answer{expected.op, expected.position, expected.rows, expected.inputs};
    answer.prediction.resize(expected.prediction.size());
    work_through(*stage, answer);
    double error = worst_row_error(answer.prediction, expected.prediction, 1);
    for (const auto& [id, values] : expected.outputs) {
      const int width = program_.activations[id].width;
      error = std::max(error, worst_row_error(answer.outputs[id], values, width));
    }
    if (const auto same = std::ranges::find(verdicts, label, &Verdict::op);
        same != verdicts.end()) {
      same->error = std::max(same->error, error);
    } else {
      verdicts.push_back({label, error});
    }
  }
  return verdicts;
}

void SelfCheck::require(const Device& device, const StageOptions& options) const {
  for (const Verdict& verdict : run(device, options)) {
    if (!verdict.passed()) {
      throw DeviceError("{} gives a wrong answer in {}; see `kamerton doctor`, or use another -dev",
                        device.info().name, verdict.op);
    }
  }
}

}  // namespace kamerton::tuner
