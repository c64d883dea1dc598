#include "speech/output/json.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/build_id.h"
#include "base/utf8.h"
#include "speech/output/text.h"

namespace kamerton::speech {
namespace {

using Json = nlohmann::ordered_json;

Json describe_model(const SpeechModelInfo& model) {
  const auto half = [&](int context, int layers) {
    return Json{{"ctx", context}, {"state", model.width}, {"head", model.heads}, {"layer", layers}};
  };
  return {{"type", model.size},
          {"multilingual", model.multilingual},
          {"vocab", model.vocabulary},
          {"audio", half(model.audio_context, model.encoder_layers)},
          {"text", half(model.text_context, model.decoder_layers)},
          {"mels", model.mel_bands},
          {"ftype", model.file_type}};
}

Json describe_tokens(const std::vector<TranscriptToken>& tokens) {
  Json list = Json::array();
  for (auto next = tokens.begin(); next != tokens.end();) {
    TranscriptToken token = *next++;
    while (next != tokens.end() && valid_utf8_length(token.text) < token.text.size()) {
      token.text += next++->text;
    }
    list.push_back({{"text", token.text}, {"id", token.id}, {"p", token.probability}});
  }
  return list;
}

}  // namespace

std::string format_json(const Transcript& transcript, const TranscriptOrigin& origin,
                        bool with_tokens) {
  Json segments = Json::array();
  for (const TranscriptSegment& segment : transcript.segments) {
    segments.push_back(
        {{"timestamps",
          {{"from", format_time(segment.start_ms, ',')}, {"to", format_time(segment.end_ms, ',')}}},
         {"offsets", {{"from", segment.start_ms}, {"to", segment.end_ms}}},
         {"text", segment.text}});
    if (with_tokens) {
      segments.back()["tokens"] = describe_tokens(segment.tokens);
    }
  }
  const Json document{
      {"systeminfo", fmt::format("kamerton {} on {}", version(), origin.model.placement)},
      {"model", describe_model(origin.model)},
      {"params",
       {{"model", origin.model_path},
        {"language", origin.options.language},
        {"translate", origin.options.translate}}},
      {"result", {{"language", transcript.language}}},
      {"transcription", std::move(segments)}};
  return document.dump(1, '\t', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace kamerton::speech
