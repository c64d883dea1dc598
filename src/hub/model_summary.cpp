#include "hub/model_summary.h"

#include <array>
#include <map>

#include "base/error.h"
#include "formats/gguf/ollama_tower.h"
#include "formats/gguf/reader.h"
#include "formats/gguf/shard.h"
#include "formats/whisper_bin.h"
#include "hub/download/selection.h"

namespace kamerton::hub {
namespace {

ModelSummary summarize_keys(const Metadata& metadata) {
  ModelSummary summary{.family = metadata.get<std::string>("general.architecture", ""),
                       .size = metadata.get<std::string>("general.size_label", "")};
  const auto number = [&](std::string_view key) {
    return metadata.get<std::int64_t>(fmt::format("{}.{}", summary.family, key), 0);
  };
  if (summary.family == "whisper") {
    summary.kind = ModelKind::speech;
  } else if (constexpr int rank = 4;
             number("pooling_type") == rank ||
             metadata.contains(summary.family + ".classifier.output_labels")) {
    summary.kind = ModelKind::reranker;
  } else if (number("pooling_type") > 0 || summary.family.ends_with("bert") ||
             summary.family.ends_with("embedding")) {
    summary.kind = ModelKind::embedding;
  }
  summary.file_type = file_type_name(metadata.get<std::int64_t>("general.file_type", -1));
  summary.trained_context = number("context_length");
  summary.width = number("embedding_length");
  return summary;
}

}  // namespace

std::string_view name_of(ModelKind kind) {
  constexpr auto names =
      std::to_array<std::string_view>({"chat", "embedding", "reranker", "speech"});
  return names.at(static_cast<std::size_t>(kind));
}

ModelSummary summarize(const std::filesystem::path& path) {
  if (WhisperBin::recognizes(path)) {
    return {.kind = ModelKind::speech, .family = "whisper"};
  }
  try {
    ModelSummary summary = summarize_keys(gguf::Shard::read_leading_keys(path));
    // llama-quantize writes the type's key behind the vocabulary.
    if (summary.file_type.empty()) {
      summary.file_type = type_in_name(model_stem(path.string()));
    }
    return summary;
  } catch (const Error&) {
    return {};
  }
}

ProjectorSummary summarize_projector(const std::filesystem::path& path) {
  if (path.empty()) {
    return {};
  }
  try {
    // These are all of an `mmproj` file's keys.
    Metadata metadata = gguf::Shard::read_leading_keys(path);
    if (gguf::may_hold_ollama_tower(metadata) && !gguf::holds_ollama_tower(metadata)) {
      metadata = GgufFile::read_metadata(path);
    }
    const bool sees =
        gguf::holds_ollama_tower(metadata) || metadata.get<bool>("clip.has_vision_encoder", false);
    // Of a file with both towers, the one for images runs.
    return {.sees = sees, .hears = !sees && metadata.get<bool>("clip.has_audio_encoder", false)};
  } catch (const Error&) {
    return {};
  }
}

std::string_view file_type_name(std::int64_t id) {
  static const std::map<std::int64_t, std::string_view> names{
      {0, "F32"},        {1, "F16"},      {2, "Q4_0"},    {3, "Q4_1"},    {7, "Q8_0"},
      {8, "Q5_0"},       {9, "Q5_1"},     {10, "Q2_K"},   {11, "Q3_K_S"}, {12, "Q3_K_M"},
      {13, "Q3_K_L"},    {14, "Q4_K_S"},  {15, "Q4_K_M"}, {16, "Q5_K_S"}, {17, "Q5_K_M"},
      {18, "Q6_K"},      {19, "IQ2_XXS"}, {20, "IQ2_XS"}, {21, "Q2_K_S"}, {22, "IQ3_XS"},
      {23, "IQ3_XXS"},   {24, "IQ1_S"},   {25, "IQ4_NL"}, {26, "IQ3_S"},  {27, "IQ3_M"},
      {28, "IQ2_S"},     {29, "IQ2_M"},   {30, "IQ4_XS"}, {31, "IQ1_M"},  {32, "BF16"},
      {38, "MXFP4_MOE"}, {39, "NVFP4"},   {40, "Q1_0"},   {41, "Q2_0"},   {141, "PQ2_0"},
      {143, "PTQ1_0"}};
  const auto found = names.find(id);
  return found != names.end() ? found->second : "";
}

}  // namespace kamerton::hub
