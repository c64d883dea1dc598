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

void add_times(Json& object, std::int64_t start_ms, std::int64_t end_ms) {
  object["timestamps"] = {{"from", format_time(start_ms, ',')}, {"to", format_time(end_ms, ',')}};
  object["offsets"] = {{"from", start_ms}, {"to", end_ms}};
}

Json describe_tokens(const std::vector<TranscriptToken>& tokens) {
  Json list = Json::array();
  for (auto next = tokens.begin(); next != tokens.end();) {
    TranscriptToken token = *next++;
    while (next != tokens.end() && valid_utf8_length(token.text) < token.text.size()) {
      token.end_ms = next->end_ms;
      token.text += next++->text;
    }
    Json& item = list.emplace_back(Json{{"text", token.text}});
    add_times(item, token.start_ms, token.end_ms);
    item.update({{"id", token.id}, {"p", token.probability}, {"t_dtw", token.end_ms / 10}});
  }
  return list;
}

}  // namespace

std::string format_json(const Transcript& transcript, const TranscriptOrigin& origin,
                        bool with_tokens) {
  Json segments = Json::array();
  for (const TranscriptSegment& segment : transcript.segments) {
    Json& item = segments.emplace_back();
    add_times(item, segment.start_ms, segment.end_ms);
    item["text"] = segment.text;
    if (with_tokens) {
      item["tokens"] = describe_tokens(segment.tokens);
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
