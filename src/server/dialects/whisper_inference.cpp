#include <limits>

#include "server/dialects/routes.h"
#include "server/dialects/transcription.h"
#include "speech/output/text.h"

namespace kamerton::server::whisper {
namespace {

/// Forms spell a switch as 1 or 0 too.
bool is_on(const Field& field, bool fallback = false) {
  return field.is_number() ? field.integer(0, 1) == 1 : field.boolean_or(fallback);
}

void read_options(const Field& fields, speech::TranscribeOptions& options) {
  const auto count = [&](std::string_view name, auto& target, int minimum) {
    if (const Field field = fields[name]) {
      target = field.count(minimum);
    }
  };
  const auto number = [&](std::string_view name, float& target, float minimum, float maximum) {
    if (const Field field = fields[name]) {
      target = field.number(minimum, maximum);
    }
  };
  const auto toggle = [&](std::initializer_list<std::string_view> names, bool& target) {
    target = is_on(fields.first_of(names), target);
  };
  constexpr float any = 1e6;
  count("offset_t", options.offset_ms, 0);
  count("duration", options.duration_ms, 0);
  count("max_context", options.max_context, -1);
  count("best_of", options.best_of, 1);
  count("beam_size", options.beam_size, -1);
  count("max_len", options.max_length, 0);
  count("vad_min_speech_duration_ms", options.vad.min_speech_ms, 0);
  count("vad_min_silence_duration_ms", options.vad.min_silence_ms, 0);
  count("vad_speech_pad_ms", options.vad.pad_ms, 0);
  number("vad_threshold", options.vad.threshold, 0, 1);
  number("vad_max_speech_duration_s", options.vad.max_speech_seconds, 0,
         std::numeric_limits<float>::max());
  number("vad_samples_overlap", options.vad.overlap_seconds, 0,
         speech::VadOptions::most_overlap_seconds);
  number("temperature_inc", options.temperature_step, 0, 1);
  number("entropy_thold", options.entropy_threshold, -any, any);
  number("logprob_thold", options.logprob_threshold, -any, any);
  number("no_speech_thold", options.no_speech_threshold, 0, any);
  toggle({"split_on_word"}, options.split_on_word);
  toggle({"vad"}, options.vad.enabled);
  toggle({"translate"}, options.translate);
  toggle({"no_timestamps"}, options.no_timestamps);
  toggle({"detect_language"}, options.detect_only);
  toggle({"carry_initial_prompt"}, options.carry_prompt);
  toggle({"suppress_nst", "suppress_non_speech"}, options.suppress_non_speech);
  if (options.detect_only) {
    options.language = "auto";
  }
}

void refuse_missing_features(const Field& fields) {
  for (const char* name : {"diarize", "tinydiarize"}) {
    if (is_on(fields[name])) {
      fields[name].reject("is not supported; leave it out");
    }
  }
  if (const Field context = fields["audio_ctx"]; context && context.count(0) > 0) {
    context.reject("is not supported; leave it out, or send 0");
  }
}

/// A line for each segment, with the space that it starts with.
std::string join_lines(const speech::Transcript& transcript) {
  std::string text;
  for (const speech::TranscriptSegment& segment : transcript.segments) {
    text += speech::one_line(segment.text) + '\n';
  }
  return text;
}

void infer(Transcription& transcription) {
  const Field& fields = transcription.fields();
  read_options(fields, transcription.options());
  refuse_missing_features(fields);
  const Field skipped_cues = fields["offset_n"];
  const bool timed = is_on(fields["token_timestamps"], !transcription.options().no_timestamps);
  using enum Transcription::Words;
  transcription.answer({.join = join_lines,
                        .words = timed && transcription.verbose() ? in_segments : none,
                        .first_cue = 1 + (skipped_cues ? skipped_cues.count(0)
                                                       : transcription.model().skipped_cues)});
}

}  // namespace

void inference(const RawCall& call) {
  Transcription::start(call, &ServedSpeech::inference_defaults, infer);
}

}  // namespace kamerton::server::whisper
