#include "base/error.h"
#include "server/dialects/routes.h"
#include "server/dialects/transcription.h"
#include "speech/output/text.h"

namespace kamerton::server::openai {
namespace {

Transcription::Words read_granularities(const Transcription& transcription) {
  auto words = Transcription::Words::none;
  const Field units = transcription.fields()["timestamp_granularities"];
  for (const Field& unit : units.is_text() ? std::vector{units} : units.items()) {
    if (unit.word({"segment", "word"}) == "word") {
      if (!transcription.verbose()) {
        unit.reject("needs `response_format` to be verbose_json, which alone lists words");
      }
      words = Transcription::Words::together;
    }
  }
  return words;
}

template <bool translate>
void transcribe(Transcription& transcription) {
  transcription.options().translate = translate;
  transcription.options().detect_only = false;
  const Field& fields = transcription.fields();
  if (const Field extras = fields["include"]) {
    extras.reject("is not supported; verbose_json has each segment's avg_logprob");
  }
  transcription.answer({.join = speech::format_paragraph,
                        .words = read_granularities(transcription),
                        .stream = fields["stream"].boolean_or(false)});
}

}  // namespace

void transcriptions(const RawCall& call) {
  Transcription::start(call, &ServedSpeech::defaults, transcribe<false>);
}

void translations(const RawCall& call) {
  Transcription::start(call, &ServedSpeech::defaults, transcribe<true>);
}

bool is_live(const http::Request& request) {
  try {
    const std::optional<Form> form = Form::parse_start(request, {});
    if (!form || !form->fields["stream"].boolean_or(false)) {
      return false;
    }
    // Fields may follow a form's file, so one that is all there is worth the wait.
    const std::string_view start = form->file.value();
    return speech::can_arrive_live(start) &&
           (form->delimiter.empty() || !speech::is_finished_recording(start));
  } catch (const Error&) {
    return false;  // The route says why, if the whole form is at fault too.
  }
}

}  // namespace kamerton::server::openai
