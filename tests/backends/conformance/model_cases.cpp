#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backends/conformance/compare.h"
#include "backends/conformance/models.h"
#include "backends/conformance/predictions.h"
#include "backends/conformance/sequences.h"
#include "backends/conformance/suite.h"

namespace kamerton::conformance {
namespace {

using enum WeightFormat;
using Transcript = std::vector<std::vector<SavedPrediction>>;

/// Each batch size comes back, with other sequences and positions, so that whatever a device
/// captured for it is replayed.
std::vector<Step> make_steps(Size size) {
  const Step mixed{{1, 1}, {3, 20}, {0, 1}, {4, 2}};
  std::vector<Step> steps{{{0, 61}}, {{0, 1}},       {{0, 1}},         {{1, 5}, {2, 3}},
                          {{0, 1}},  decode_step(3), {{0, 1}},         {{2, 1}},
                          mixed,     decode_step(4), {{4, 1}, {2, 1}}, decode_step(3),
                          {{5, 3}},  decode_step(9), {{3, 1}, {0, 1}}, mixed};
  if (size == Size::full) {
    steps.insert(steps.end(), {{{1, 130}}, {{1, 130}}, {{1, 1}}, decode_step(9), {{6, 1}}});
  }
  return steps;
}

/// A whole model over many steps.
class ModelTrial {
 public:
  explicit ModelTrial(const ModelShape& shape)
      : program_(make_model(shape, random_)),
        products_(shape.hybrid ? 16 : 9),
        schedule_(random_, std::vector<int>(9), make_steps(shape.size)),
        options_{schedule_.limits(), shape.cache, {shape.threads}} {
    for (int step = 0; step < schedule_.steps(); ++step) {
      const Batch batch = schedule_.batch(step);
      std::ranges::generate(tokens_.emplace_back(batch.rows()),
                            [&] { return random_.below(model_vocabulary); });
      std::vector<OutputRequest>& outputs = outputs_.emplace_back();
      for (const Segment& segment : batch.segments) {
        add_outputs(outputs, segment);
      }
      options_.limits.outputs = std::max(options_.limits.outputs, static_cast<int>(outputs.size()));
    }
    expected_ = play(*reference_variant().compile(program_, options_));
  }

  void check(const Variant& variant) const {
    if (variant.leaves_to_cpu(program_)) {
      return;
    }
    const auto stage = variant.compile(program_, options_);
    const Transcript first = play(*stage);
    expect_near_reference("", first);

    // The sequences start again, on pages and states that hold leftovers.
    const std::vector<std::byte> stale =
        stale_page(CacheLayout(program_, options_.cache).slot_bytes(CacheGroup::full));
    for (PageId page = 0; page < options_.limits.pages; ++page) {
      stage->import_slot({CacheGroup::full, page}, stale);
    }
    for (StateId state = 0; state < options_.limits.states; ++state) {
      stage->import_slot({CacheGroup::recurrent, state},
                         stale_page(CacheLayout(program_, {}).slot_bytes(CacheGroup::recurrent)));
    }
    expect_identical("repeat", play(*stage), first);

    std::vector<double> seconds(program_.ops.size(), 1);
    const auto profile = [&](const Batch& batch) { return stage->profile(batch, seconds); };
    expect_identical("profile", play(profile), first);
    const double added =
        std::accumulate(seconds.begin(), seconds.end(), 0.0) - static_cast<double>(seconds.size());
    if (std::ranges::min(seconds) < 1 || std::isnan(added) || added <= 0) {
      throw Mismatch("profile must add each op's time to its element");
    }

    expect_near_reference("two stages, ", play_in_two_stages(variant));
    expect_near_reference("ops dealt out, ", play_dealt_out(variant));
    if (variant.device->info().streams_weights) {
      expect_near_reference("streamed, ", play_streamed(variant));
    }
    if (variant.device->info().caches_experts) {
      const Transcript all_kept = play(*variant.compile(program_, with_cached_experts(1000)));
      expect_near_reference("cached experts, ", all_kept);
      for (const int slots : {0, 1, 3}) {
        const auto cached = variant.compile(program_, with_cached_experts(slots));
        expect_identical(fmt::format("{} slots of experts", slots), play(*cached), all_kept);
        expect_identical(fmt::format("{} warm slots of experts", slots), play(*cached), all_kept);
      }
    }
    check_estimate(variant);
  }

 private:
  /// Short prompts want every row, as when scoring; long ones, as chunks, want none.
  static void add_outputs(std::vector<OutputRequest>& outputs, const Segment& segment) {
    const int wanted = segment.rows <= 5 ? segment.rows : (segment.rows < 100 ? 1 : 0);
    const int end = segment.first_row + segment.rows;
    for (int row = end - wanted; row < end; ++row) {
      outputs.push_back({row, {.candidates = 1 + row % 5, .logits_from = 0}});
    }
  }

  Transcript play(const std::function<std::span<const Prediction>(const Batch&)>& run) const {
    Transcript transcript;
    for (int step = 0; step < schedule_.steps(); ++step) {
      transcript.push_back(
          save(run({tokens_[step], schedule_.batch(step).segments, outputs_[step]})));
    }
    return transcript;
  }

  Transcript play(Stage& stage) const {
    return play([&](const Batch& batch) { return stage.run(batch); });
  }

  [[nodiscard]] Transcript play_in_two_stages(const Variant& variant) const {
    const int cut = program_.layers.back().begin;
    StageOptions options = options_;
    options.copy_weights = true;
    const auto front = variant.compile(program_, {0, cut}, options);
    const auto back = variant.compile(program_, {cut, program_.all().end}, options);
    return play([&](const Batch& batch) {
      if (!front->run(batch).empty()) {
        throw Mismatch("a stage without Select returned predictions");
      }
      for (const ActivationId id : program_.live_at(cut)) {
        back->write(id, read_rows(*front, id, batch.rows(), program_.activations[id].width));
      }
      return back->run({{}, batch.segments, batch.outputs});
    });
  }

  /// The ops whose weights placement may leave in host memory.
  [[nodiscard]] bool is_movable(int index) const {
    const Op& op = program_.ops[index];
    return index < program_.layers.back().end &&
           (std::holds_alternative<LinearOp>(op) || std::holds_alternative<ExpertsOp>(op));
  }

  /// Two stages span the model, and each op is absent from one of them.
  [[nodiscard]] Transcript play_dealt_out(const Variant& variant) const {
    std::array options{options_, options_};
    for (int index = 0; index < program_.all().end; ++index) {
      options[is_movable(index) ? 0 : 1].absent.push_back(index);
    }
    const std::array stages{variant.compile(program_, options[0]),
                            variant.compile(program_, options[1])};
    std::vector<Stage*> writers(program_.activations.size());
    return play([&](const Batch& batch) {
      std::span<const Prediction> predictions;
      for (int index = 0; index < program_.all().end; ++index) {
        Stage& stage = *stages[is_movable(index) ? 1 : 0];
        const int rows =
            program_.runs_on_outputs(index) ? static_cast<int>(batch.outputs.size()) : batch.rows();
        if (rows == 0) {
          break;
        }
        const OpTraits traits = traits_of(program_.ops[index]);
        for (const ActivationId id : traits.reads) {
          stage.write(id, read_rows(*writers[id], id, rows, program_.activations[id].width));
        }
        predictions = stage.run(batch, {index, index + 1});
        for (const ActivationId id : traits.writes) {
          writers[id] = &stage;
        }
      }
      return predictions;
    });
  }

  [[nodiscard]] Transcript play_streamed(const Variant& variant) const {
    StageOptions options = options_;
    for (int index = 0; index < program_.all().end; ++index) {
      if (is_movable(index)) {
        options.streamed.push_back(index);
      }
    }
    return play(*variant.compile(program_, options));
  }

  [[nodiscard]] StageOptions with_cached_experts(int slots) const {
    StageOptions options = options_;
    options.expert_slots = slots;
    for (int index = 0; index < program_.all().end; ++index) {
      if (std::holds_alternative<ExpertsOp>(program_.ops[index])) {
        options.cached.push_back(index);
      }
    }
    return options;
  }

  [[nodiscard]] std::string describe(std::string_view what, int step) const {
    return fmt::format("{}step {} ({} rows)", what, step, tokens_[step].size());
  }

  void expect_near_reference(std::string_view what, const Transcript& actual) const {
    // Each of the products in a row adds up to the noise of a Linear case, about 0.9% of its
    // output. Independent errors add as squares.
    const float noise = std::sqrt(products_) * 4 * eight_bit_noise;
    for (int step = 0; step < schedule_.steps(); ++step) {
      const std::vector<float> expected = all_logits(expected_[step]);
      expect_close(describe(what, step), all_logits(actual[step]),
                   {model_vocabulary, expected, relative_noise(expected, model_vocabulary, noise)});
      for (const auto& [candidates, log_denominator, values] : actual[step]) {
        if (candidates.empty() || candidates.front().logit != std::ranges::max(values)) {
          throw Mismatch("{}: the first candidate is not the best logit", describe(what, step));
        }
      }
    }
  }

  void expect_identical(std::string_view what, const Transcript& actual,
                        const Transcript& expected) const {
    for (int step = 0; step < schedule_.steps(); ++step) {
      expect_predictions(describe(fmt::format("{}, ", what), step), actual[step], expected[step],
                         0);
    }
  }

  static std::vector<float> all_logits(std::span<const SavedPrediction> predictions) {
    std::vector<float> values;
    for (const SavedPrediction& prediction : predictions) {
      values.insert(values.end(), prediction.logits.begin(), prediction.logits.end());
    }
    return values;
  }

  /// Weights stay packed, and a cache is about as large as its format says.
  void check_estimate(const Variant& variant) const {
    StageOptions options = options_;
    options.picks = variant.picks;
    options.limits.pages = 1000;
    const MemoryUse use = variant.device->estimate(program_, program_.all(), options);
    const MemoryUse least = reference_variant().device->estimate(program_, program_.all(), options);
    if (use.weights < least.weights * 3 / 4 || use.weights > least.weights * 2 ||
        use.cache < least.cache || use.cache > least.cache * 3 / 2 || use.scratch == 0 ||
        use.scratch > 1U << 30U) {
      throw Mismatch("estimate: weights {} for {}, cache {} for {}, scratch {}", use.weights,
                     least.weights, use.cache, least.cache, use.scratch);
    }
  }

  Random random_;
  Program program_;
  float products_;  ///< In a row, counting each factor of a gate or a mixer.
  Schedule schedule_;
  StageOptions options_;
  std::vector<std::vector<Token>> tokens_;
  std::vector<std::vector<OutputRequest>> outputs_;
  Transcript expected_;
};

}  // namespace

void add_model_cases(std::vector<Case>& cases, Size size) {
  const auto add = [&](std::string name, ModelShape shape) {
    shape.size = size;
    cases.push_back(make_case<ModelTrial>("Model", std::move(name), shape));
  };
  add("Q4_K_M", {256, q4_k, q6_k});
  add("Q4_0_tied_Q8_0_cache", {192, q4_0, q8_0, {q8_0, q8_0}, true, 3});
  add("F16_tied", {128, f16, f16, {}, true, 1});
  add("hybrid_Q4_K_M", {.width = 256, .common = q4_k, .precise = q6_k, .hybrid = true});
  add("hybrid_Q8_0", {.width = 192,
                      .common = q8_0,
                      .precise = q8_0,
                      .threads = 3,
                      .hybrid = true,
                      .carries = true,
                      .recalls = true});
  add("latent_Q4_K_M",
      {.width = 256, .common = q4_k, .precise = q6_k, .hybrid = true, .layers = Layers::latent});
  add("state_space_Q8_0", {.width = 192,
                           .common = q8_0,
                           .precise = q8_0,
                           .threads = 3,
                           .hybrid = true,
                           .layers = Layers::state_space});
  add("streams_F16", {.width = 128, .hybrid = true, .layers = Layers::streams});
  add("ngrams_F16", {.width = 128, .hybrid = true, .ngrams = true});
}

}  // namespace kamerton::conformance
