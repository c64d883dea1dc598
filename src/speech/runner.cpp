#include "speech/runner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton::speech {
namespace {

constexpr int audio_context = WhisperModel::audio_context;
constexpr int slot_pages = divide_up(audio_context, page_tokens);

}  // namespace

EngineOptions with_whole_windows(EngineOptions options) {
  if (options.step_rows > 0 || options.batch_rows > 0) {
    log::info("-b and -ub change nothing: a speech model takes a whole window in each step");
  }
  options.step_rows = options.batch_rows = audio_context;
  return options;
}

Capacity capacity_for(const WhisperModel& model, SpeechCapacity capacity) {
  const auto [decoders, windows] = capacity;
  if (decoders < 1 || decoders > max_candidates || windows < 1 ||
      windows > audio_context / decoders) {
    throw ArgumentError(
        "cannot hold {} windows of {} decoders each; use 1 to {} decoders, and up to {} in all",
        windows, decoders, max_candidates, audio_context);
  }
  const int text_pages = divide_up(model.text_context, page_tokens);
  return {.context = audio_context,
          .sequences = windows * decoders,
          .pages = windows * (slot_pages + decoders * text_pages),
          .context_flags = ""};
}

Runner::Runner(const WhisperModel& model, DeviceRegistry& registry, const EngineOptions& options,
               SpeechCapacity capacity)
    : model_(model),
      placement_(place(model.program, registry, with_whole_windows(options),
                       capacity_for(model, capacity))),
      pipeline_(model.program, placement_),
      sequences_(placement_.options.limits.segments, model.text_context,
                 placement_.options.limits.pages),
      slots_(capacity.windows, std::vector<PageId>(slot_pages)) {
  for (std::vector<PageId>& pages : slots_) {
    std::ranges::generate(pages, [&] { return sequences_.pool().take(); });
  }
}

void Runner::encode(int slot, std::span<const float> features) {
  tokens_.resize(audio_context);
  std::iota(tokens_.begin(), tokens_.end(), 0);
  const Segment segment{.rows = audio_context, .pages = slots_.at(slot)};
  pipeline_.write(model_.features, features);
  pipeline_.run({.tokens = tokens_, .segments = {&segment, 1}}, model_.encode);
}

std::span<const Prediction> Runner::decode(std::span<const Turn> turns) {
  tokens_.clear();
  segments_.clear();
  memories_.clear();
  outputs_.clear();
  copies_.clear();
  for (const auto& [id, slot, tokens, selection] : turns) {
    const auto first_row = static_cast<int>(tokens_.size());
    const auto rows = static_cast<int>(tokens.size());
    sequences_.append(id, tokens);
    const int reserved = sequences_.reserve(id, rows, copies_);
    KAMERTON_ASSERT(reserved == rows);
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
    segments_.push_back({first_row, rows, sequences_.cached(id), sequences_.pages(id), id});
    outputs_.push_back({first_row + rows - 1, selection});
    if (memories_.empty() || memories_.back().pages.data() != slots_.at(slot).data()) {
      memories_.push_back({first_row, 0, audio_context, slots_.at(slot)});
    }
    memories_.back().rows += rows;
    sequences_.advance(id, rows);
  }
  for (const PageCopy copy : copies_) {
    pipeline_.copy_page(copy);
  }
  const std::span<const Prediction> predictions =
      pipeline_.run({tokens_, segments_, outputs_, memories_}, model_.decode);
  for (const Prediction& prediction : predictions) {
    if (!std::isfinite(prediction.log_denominator)) {
      throw DeviceError(
          "the speech model's logits are not finite on {}; download it again, or try -dev CPU",
          placement_.describe(model_.program));
    }
  }
  return predictions;
}

}  // namespace kamerton::speech
