#pragma once

#include <string>

#include "server/call.h"
#include "server/form.h"
#include "speech/transcript.h"

/// What OpenAI's audio routes and whisper-server's share.
namespace kamerton::server {

/// A request to transcribe its `file`.
class Transcription {
 public:
  /// Where verbose_json lists the words and their times.
  enum class Words { none, together, in_segments };

  /// How a dialect answers.
  struct Style {
    std::string (*join)(const speech::Transcript&) = nullptr;  ///< Runs the segments together.
    Words words = Words::none;
    bool stream = false;
    int first_cue = 1;
  };

  using Defaults = speech::TranscribeOptions ServedSpeech::*;

  /// Reads the form and, once its model is loaded, `prompt`, `temperature`, `language` and
  /// `response_format`. Then `finish` reads the dialect's own fields, and answers.
  static void start(const RawCall& call, Defaults defaults, void (*finish)(Transcription&));

  [[nodiscard]] const ServedSpeech& model() const { return model_; }
  [[nodiscard]] const Field& fields() const { return form_.fields; }
  [[nodiscard]] bool verbose() const { return format_ == "verbose_json"; }
  [[nodiscard]] speech::TranscribeOptions& options() { return options_; }

  /// Queues the recording, and later answers in the format asked for, or as a stream of OpenAI's
  /// events. It is cancelled if the client leaves.
  void answer(const Style& style) const;

 private:
  Transcription(const ServedSpeech& model, Form form, std::shared_ptr<http::Inflow> inflow,
                Defaults defaults, std::shared_ptr<http::Exchange> exchange);

  [[nodiscard]] speech::AudioInput open_file() const;

  std::shared_ptr<http::Exchange> exchange_;
  const ServedSpeech& model_;
  Form form_;
  std::shared_ptr<http::Inflow> inflow_;  ///< Null unless the file is still arriving.
  speech::TranscribeOptions options_;
  std::string format_;
};

}  // namespace kamerton::server
