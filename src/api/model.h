#pragma once

#include <kamerton/kamerton.h>

#include <atomic>
#include <optional>

#include "base/error.h"
#include "service/loaded_model.h"
#include "speech/transcriber.h"

struct kamerton_model {
  std::optional<kamerton::LoadedModel> text;  ///< One that generates or embeds.
  kamerton::SamplingOptions sampling;         ///< Its defaults.
  kamerton::DeviceRegistry speech_registry;
  std::optional<kamerton::speech::Transcriber> speech;
  kamerton::speech::TranscribeOptions segmenting;  ///< What each transcription starts from.

  enum class State { idle, running, cancelled };
  std::atomic<State> state = State::idle;

  [[nodiscard]] bool cancelled() const { return state == State::cancelled; }
};

namespace kamerton::api {

/// Turns the exception being handled into a status, and keeps its message.
kamerton_status report_exception() noexcept;

template <typename Work>
kamerton_status guard(const Work& work) noexcept {
  try {
    work();
    return KAMERTON_OK;
  } catch (...) {
    return report_exception();
  }
}

/// Throws ArgumentError for null.
template <typename Pointer>
Pointer require(Pointer pointer, const char* name) {
  if (pointer == nullptr) {
    throw ArgumentError("`{}` must not be null", name);
  }
  return pointer;
}

/// Marks the model as running. Throws ArgumentError if it is already, or is of another kind.
void acquire(kamerton_model* model, kamerton_model_kind kind);

/// Takes the model for one call, which may be cancelled.
template <typename Work>
kamerton_status run(kamerton_model* model, kamerton_model_kind kind, const Work& work) noexcept {
  if (const kamerton_status refusal = guard([&] { acquire(model, kind); })) {
    return refusal;
  }
  const kamerton_status status = guard(work);
  const auto state = model->state.exchange(kamerton_model::State::idle);
  return status == KAMERTON_OK && state == kamerton_model::State::cancelled ? KAMERTON_CANCELLED
                                                                            : status;
}

}  // namespace kamerton::api
