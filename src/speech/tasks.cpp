#include "speech/tasks.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace kamerton::speech {

SequenceId create_listener(Engine& engine, SequenceId window) {
  const SequenceId id = engine.create();
  engine.set_memory(id, window);
  return id;
}

const Prediction* find_prediction(const Engine& engine, std::span<const Output> outputs,
                                  SequenceId sequence) {
  const auto found = std::ranges::find(outputs, sequence, &Output::sequence);
  if (found == outputs.end()) {
    return nullptr;
  }
  if (!std::isfinite(found->prediction.log_denominator)) {
    throw DeviceError(
        "the speech model's logits are not finite on {}; download it again, or try -dev CPU",
        engine.placement().describe(engine.model().program));
  }
  return &found->prediction;
}

void Encoding::start(Engine& engine) {
  engine.truncate(window_, 0);
  engine.submit_memory(window_, model_.encoder(), features_);
}

void Encoding::advance(Engine& engine, std::span<const Output> /*outputs*/) {
  done_ = engine.sequences().uncached(window_) == 0;
}

void Encoding::release(Engine& engine) {
  if (!done_) {
    engine.truncate(window_, 0);
  }
}

LanguageQuery::LanguageQuery(const SpecialTokens& specials, SequenceId window)
    : specials_(specials), window_(window), languages_(specials.size) {
  languages_.set(specials.first_language, specials.translate, true);
}

void LanguageQuery::start(Engine& engine) {
  sequence_ = create_listener(engine, window_);
  engine.submit(*sequence_, {&specials_.start, 1}, {.allowed = languages_.words()});
}

void LanguageQuery::advance(Engine& engine, std::span<const Output> outputs) {
  if (const Prediction* prediction = find_prediction(engine, outputs, sequence_.value())) {
    const auto [token, logit] = prediction->candidates.front();
    guess_ = {token - specials_.first_language, std::exp(logit - prediction->log_denominator)};
  }
}

void LanguageQuery::release(Engine& engine) {
  if (const std::optional<SequenceId> id = std::exchange(sequence_, std::nullopt)) {
    engine.release(*id);
  }
}

}  // namespace kamerton::speech
