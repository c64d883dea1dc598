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
  /// How a dialect runs the segments together.
  using Joiner = std::string (*)(const speech::Transcript&);

  /// Reads the form, and from it `prompt`, `temperature`, `language` and `response_format`.
  Transcription(const RawCall& call, speech::TranscribeOptions defaults);

  [[nodiscard]] const Field& fields() const { return form_.fields; }
  [[nodiscard]] speech::TranscribeOptions& options() { return options_; }

  /// Queues the recording, and later answers in the format asked for, or as a stream of OpenAI's
  /// events. It is cancelled if the client leaves.
  void answer(Joiner join, bool stream = false, int first_cue = 1) const;

 private:
  const RawCall& call_;
  const ServedSpeech& model_;
  Form form_;
  speech::TranscribeOptions options_;
  std::string format_;
};

}  // namespace kamerton::server
