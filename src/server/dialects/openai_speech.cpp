// POST /v1/audio/speech.

#include <utility>

#include "base/log.h"
#include "server/base64.h"
#include "server/dialects/routes.h"
#include "server/reading.h"
#include "server/speech_fields.h"
#include "service/service.h"
#include "service/voice/requests.h"
#include "voice/wave.h"

namespace kamerton::server::openai {
namespace {

enum class Delivery { bytes, events, whole };

/// Passes a reading on as it is made. A frame takes only microseconds to word, so the engine's
/// thread does that itself.
class SoundSender {
 public:
  SoundSender(std::shared_ptr<http::Exchange> exchange, bool is_wav, Delivery delivery)
      : exchange_(std::move(exchange)), is_wav_(is_wav), delivery_(delivery) {}

  void operator()(const Event& event) {
    if (const auto* sound = std::get_if<SoundDelta>(&event)) {
      unsent_ += voice::to_pcm(sound->samples);
      if (delivery_ != Delivery::whole && !unsent_.empty()) {
        send();
      }
    } else if (const auto* end = std::get_if<Finished>(&event)) {
      end->error ? fail(fault_from(end->error)) : finish(*end);
    }
  }

 private:
  [[nodiscard]] const char* content_type() const { return is_wav_ ? "audio/wav" : "audio/pcm"; }

  void send() {
    std::string bytes = std::exchange(unsent_, {});
    if (!std::exchange(started_, true) && is_wav_) {
      bytes.insert(0, voice::wav_header(std::nullopt));
    }
    if (delivery_ == Delivery::events) {
      exchange_->stream(
          http::event(Object{{"type", "speech.audio.delta"}, {"audio", to_base64(bytes)}}));
    } else {
      exchange_->stream_bytes(content_type(), std::move(bytes));
    }
  }

  void finish(const Finished& end) {
    if (delivery_ == Delivery::whole) {
      const std::string header = is_wav_ ? voice::wav_header(unsent_.size()) : "";
      exchange_->respond({.content_type = content_type(), .body = header + unsent_});
      return;
    }
    if (!started_) {
      send();
    }
    if (delivery_ == Delivery::events) {
      const Usage& usage = end.usage;
      exchange_->stream(http::event(Object{
          {"type", "speech.audio.done"},
          {"usage", Object{{"input_tokens", usage.prompt_tokens},
                           {"output_tokens", usage.generated_tokens},
                           {"total_tokens", usage.prompt_tokens + usage.generated_tokens}}}}));
    }
    if (end.reason == FinishReason::context_full) {
      log::warning("a reading was cut off, since the context is full; raise -c");
    }
    exchange_->end_stream();
  }

  void fail(const http::Fault& fault) {
    if (!started_) {
      exchange_->respond(fault.response());
    } else if (delivery_ == Delivery::events) {
      exchange_->stream(http::event(fault.json()));
      exchange_->end_stream();
    } else {
      log::warning("a reading failed part of the way: {}", http::fit_for_log(fault.message));
      exchange_->break_off();
    }
  }

  std::shared_ptr<http::Exchange> exchange_;
  bool is_wav_;
  Delivery delivery_;
  bool started_ = false;
  std::string unsent_;
};

Delivery read_delivery(const Field& body) {
  if (const Field format = body["stream_format"];
      format && format.word({"audio", "sse"}) == "sse") {
    return Delivery::events;
  }
  return body["stream"].boolean_or(true) ? Delivery::bytes : Delivery::whole;
}

}  // namespace

void read_aloud(const Call& call) {
  const Field& body = call.body;
  if (const Field speed = body["speed"]; speed && speed.number() != 1) {
    speed.reject("must be 1: the model has one pace");
  }
  const Field format = body["response_format"];
  const SoundSender sender(call.exchange, !format || format.word({"wav", "pcm"}) == "wav",
                           read_delivery(body));
  ReplyOptions options = read_options(call);
  options.speech = read_speech_options(body);
  const Field instructions = body["instructions"];
  std::string system = instructions ? instructions.text() : read_voice(body["voice"]);
  Service& service = call.model.service;
  const RequestId id = service.submit(
      {ask_for_reading(std::move(system), body["input"].text()), std::move(options)}, sender);
  call.exchange->on_abandon([&service, id, lease = call.exchange] { service.cancel(id); });
}

}  // namespace kamerton::server::openai
