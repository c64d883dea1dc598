#include "server/dialects/transcription.h"

#include <atomic>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "service/speech_service.h"
#include "speech/languages.h"
#include "speech/output/text.h"
#include "speech/words/words.h"

namespace kamerton::server {
namespace {

using speech::Transcript;
using speech::TranscriptSegment;

double seconds(std::int64_t milliseconds) {
  return static_cast<double>(milliseconds) / 1000;
}

Object usage(const Transcript& transcript) {
  return {{"type", "duration"}, {"seconds", divide_up<std::int64_t>(transcript.duration_ms, 1000)}};
}

/// OpenAI lists all the words together, with no spaces or punctuation around them.
Array list_bare_words(const Transcript& transcript) {
  Array words;
  for (const TranscriptSegment& segment : transcript.segments) {
    for (const speech::TranscriptWord& word : segment.words) {
      words.add(Object{{"word", speech::without_punctuation(word.text)},
                       {"start", seconds(word.start_ms)},
                       {"end", seconds(word.end_ms)}});
    }
  }
  return words;
}

Array list_words(const TranscriptSegment& segment) {
  Array words;
  for (const speech::TranscriptWord& word : segment.words) {
    words.add(Object{{"word", word.text},
                     {"start", seconds(word.start_ms)},
                     {"end", seconds(word.end_ms)},
                     {"t_dtw", word.end_ms / 10},
                     {"probability", word.probability}});
  }
  return words;
}

Object describe(const TranscriptSegment& segment, int id) {
  Array tokens;
  for (const speech::TranscriptToken& token : segment.tokens) {
    tokens.add(token.id);
  }
  return {{"id", id},
          {"seek", segment.window_ms / 10},
          {"start", seconds(segment.start_ms)},
          {"end", seconds(segment.end_ms)},
          {"text", segment.text},
          {"tokens", tokens},
          {"temperature", segment.temperature},
          {"avg_logprob", segment.average_logprob},
          {"compression_ratio", segment.compression_ratio},
          {"no_speech_prob", segment.no_speech_probability}};
}

/// Adds the reason, if a transcript is empty.
Object explained(Object object, const Transcript& transcript) {
  if (!transcript.why_empty.empty()) {
    object.add("warning", transcript.why_empty);
  }
  return object;
}

/// How a finished transcript is worded.
struct Wording {
  std::string format;
  Transcription::Style style;
  bool translate;
  bool detects_language;

  [[nodiscard]] http::Response response(const Transcript& transcript) const {
    http::Response result = in_format(transcript);
    // Plain text and subtitles have no other place for it.
    if (!transcript.why_empty.empty()) {
      result.headers.emplace_back("X-Kamerton-Warning", transcript.why_empty);
    }
    return result;
  }

  [[nodiscard]] http::Response in_format(const Transcript& transcript) const {
    if (format == "json") {
      const Object object{{"text", style.join(transcript)}, {"usage", usage(transcript)}};
      return {.body = explained(object, transcript).text()};
    }
    if (format == "verbose_json") {
      return {.body = explained(verbose(transcript), transcript).text()};
    }
    if (format == "srt") {
      return {.content_type = "application/x-subrip; charset=utf-8",
              .body = speech::format_srt(transcript, style.first_cue)};
    }
    if (format == "vtt") {
      return {.content_type = "text/vtt; charset=utf-8", .body = speech::format_vtt(transcript)};
    }
    const std::string text = style.join(transcript);
    return {.content_type = "text/plain; charset=utf-8",
            .body = text.ends_with('\n') ? text : text + '\n'};
  }

  [[nodiscard]] Object verbose(const Transcript& transcript) const {
    const auto index = speech::find_language(transcript.language);
    const std::string_view language = index ? speech::languages()[*index].name : "";
    Array segments;
    for (int id = 0; const TranscriptSegment& segment : transcript.segments) {
      Object object = describe(segment, id++);
      if (style.words == Transcription::Words::in_segments) {
        object.add("words", list_words(segment));
      }
      segments.add(object);
    }
    Object object{{"task", translate ? "translate" : "transcribe"},
                  {"language", translate ? "english" : language},
                  {"duration", seconds(transcript.duration_ms)},
                  {"text", style.join(transcript)},
                  {"segments", segments},
                  {"usage", usage(transcript)}};
    if (style.words == Transcription::Words::together) {
      object.add("words", list_bare_words(transcript));
    }
    if (detects_language) {
      object.add("detected_language", language)
          .add("detected_language_probability", transcript.language_probability);
    }
    return object;
  }
};

/// The stream starts with the first segment, so audio that cannot be read at all still gets a 400.
void stream_to(const std::shared_ptr<http::Exchange>& exchange, SpeechRequest& request) {
  const auto sent = std::make_shared<std::string>();
  request.on_segment = [exchange, sent](const TranscriptSegment& segment) {
    std::string delta = speech::one_line(segment.text);
    delta.erase(0, sent->empty() ? delta.find_first_not_of(' ') : 0);
    if (!delta.empty()) {
      *sent += delta;
      exchange->stream(http::event(Object{{"type", "transcript.text.delta"}, {"delta", delta}}));
    }
  };
  const auto end_with = [exchange](const Object& event) {
    exchange->stream(http::event(event));
    exchange->end_stream();
  };
  request.on_done = [end_with, sent](const Transcript& transcript) {
    end_with(explained({{"type", "transcript.text.done"}, {"text", *sent}}, transcript));
  };
  request.on_error = [end_with, sent, refuse = request.on_error](const std::exception_ptr& error) {
    sent->empty() ? refuse(error) : end_with(fault_from(error).json());
  };
}

}  // namespace

void Transcription::start(const RawCall& call, Defaults defaults, void (*finish)(Transcription&)) {
  const std::initializer_list<std::string_view> texts{"model", "prompt"};
  const std::shared_ptr<http::Inflow> inflow = call.request.inflow;
  const Form form =
      inflow ? Form::parse_start(call.request, texts).value() : Form::parse(call.request, texts);
  if (!form.file) {
    throw ArgumentError("`file` is missing; send the recording as `curl -F file=@speech.wav` does");
  }
  call.models.use(
      call.wish(form.fields["model"].text_or(""), Need::speech), call.exchange,
      [=](const Offer& /*offer*/, const Served& served, std::shared_ptr<http::Exchange> exchange) {
        Transcription transcription(*served.speech, form, inflow, defaults, std::move(exchange));
        finish(transcription);
      });
}

Transcription::Transcription(const ServedSpeech& model, Form form,
                             std::shared_ptr<http::Inflow> inflow, Defaults defaults,
                             std::shared_ptr<http::Exchange> exchange)
    : exchange_(std::move(exchange)),
      model_(model),
      form_(std::move(form)),
      inflow_(std::move(inflow)),
      options_(model.*defaults) {
  options_.language = fields()["language"].text_or(options_.language);
  options_.prompt = fields()["prompt"].text_or(options_.prompt);
  if (const Field temperature = fields()["temperature"]) {
    options_.temperature = temperature.number(0, 1);
  }
  const Field format = fields()["response_format"];
  format_ = format ? format.word({"json", "text", "srt", "vtt", "verbose_json"}) : "json";
}

speech::AudioInput Transcription::open_file() const {
  const std::string name = form_.delimiter.empty() ? "the body" : "`file`";
  return inflow_ ? speech::AudioInput::piped(form_.pipe_file(inflow_), name)
                 : speech::AudioInput::within(form_.storage, form_.file.value(), name);
}

void Transcription::answer(const Style& style) const {
  if (style.stream && format_ != "json" && format_ != "text") {
    throw ArgumentError("a stream has only text, so `response_format` cannot be {}", format_);
  }
  speech::TranscribeOptions options = options_;
  options.word_times = options.word_times || style.words != Words::none;
  const Wording wording{format_, style, options_.translate, options_.language == "auto"};
  const auto exchange = exchange_;
  const auto left = std::make_shared<std::atomic<bool>>(false);
  SpeechRequest request{
      .audio = open_file(),
      .options = std::move(options),
      .cancelled = [left] { return left->load(); },
      .on_done = [=](const Transcript& done) { exchange->respond(wording.response(done)); },
      .on_error =
          [=](const std::exception_ptr& error) {
            exchange->respond(fault_from(error).response());
          }};
  if (style.stream) {
    stream_to(exchange, request);
  }
  exchange->on_abandon([left] { *left = true; });
  model_.service.submit(std::move(request));
  note_unread(fields());
}

}  // namespace kamerton::server
