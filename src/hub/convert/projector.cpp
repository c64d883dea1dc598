#include <algorithm>
#include <array>
#include <system_error>

#include "base/error.h"
#include "formats/diagnosis.h"
#include "hub/convert/convert.h"
#include "hub/convert/lfm2_audio.h"
#include "hub/convert/towers.h"
#include "hub/names.h"

namespace kamerton::hub {
namespace {

/// How the tower of one `model_type` of `transformers` maps onto a type of projector.
struct TowerKind {
  std::string_view model_type;
  std::string_view projector_type;
  void (*convert)(TowerMapper&);
  std::string_view defaults;
};

constexpr std::string_view idefics3_tower = R"({
  "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12,
  "num_attention_heads": 16, "image_size": 224, "patch_size": 32, "layer_norm_eps": 1e-6})";
constexpr std::string_view siglip_tower = R"({
  "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
  "image_size": 224, "patch_size": 16, "layer_norm_eps": 1e-6, "num_patches": 256})";
constexpr std::string_view qwen_tower = R"({
  "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16,
  "spatial_merge_size": 2, "num_position_embeddings": 2304, "layer_norm_eps": 1e-6})";
constexpr std::string_view gemma4_tower = R"({
  "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
  "num_key_value_heads": 12, "head_dim": 64, "rms_norm_eps": 1e-6, "pooling_kernel_size": 3,
  "patch_size": 16, "position_embedding_size": 10240})";
constexpr std::string_view gemma4_unified_tower = R"({
  "patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840, "mm_posemb_size": 1120,
  "rms_norm_eps": 1e-6})";

constexpr auto tower_kinds = std::to_array<TowerKind>({
    {"gemma3", "gemma3", convert_gemma3_tower, siglip_tower},
    {"gemma4", "gemma4v", convert_gemma4_tower, gemma4_tower},
    {"gemma4_unified", "gemma4uv", convert_gemma4_unified_tower, gemma4_unified_tower},
    {"idefics3", "idefics3", convert_idefics3_tower, idefics3_tower},
    {"lfm2_vl", "lfm2", convert_lfm2_tower, siglip_tower},
    {"qwen3_5", "qwen3vl_merger", convert_qwen35_tower, qwen_tower},
    {"qwen3_5_moe", "qwen3vl_merger", convert_qwen35_tower, qwen_tower},
    {"qwen3_vl", "qwen3vl_merger", convert_qwen3_vl_tower, qwen_tower},
    {"qwen3_vl_moe", "qwen3vl_merger", convert_qwen3_vl_tower, qwen_tower},
    {"qwen4_exp", "qwen3vl_merger", convert_qwen35_tower, qwen_tower},
    {"smolvlm", "idefics3", convert_idefics3_tower, idefics3_tower},
});

/// Null if the folder has no config.json, or that has no such tower.
const TowerKind* find_tower(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(folder, ignored)) {
    return nullptr;
  }
  const JsonView whole = JsonView::read_optional(folder / "config.json");
  const auto* found =
      std::ranges::find(tower_kinds, whole["model_type"].text_or(""), &TowerKind::model_type);
  return found != tower_kinds.end() && whole["vision_config"] ? found : nullptr;
}

}  // namespace

bool has_tower(const std::filesystem::path& folder) {
  return find_tower(folder) != nullptr || has_audio_encoder(folder);
}

SourceModel read_projector(const std::filesystem::path& folder) {
  if (has_audio_encoder(folder)) {
    return read_audio_encoder(folder);
  }
  const TowerKind* kind = find_tower(folder);
  if (kind == nullptr) {
    std::array<std::string, tower_kinds.size()> names;
    std::ranges::transform(tower_kinds, names.begin(), &TowerKind::model_type);
    throw UnsupportedError(
        "{} has no vision tower that Kamerton converts; give the folder of a model of one of: {}",
        folder.string(), join(names));
  }
  SourceModel model{Metadata(folder.string())};
  std::error_code ignored;
  model.metadata.set("general.architecture", "clip");
  model.metadata.set("general.type", "mmproj");
  model.metadata.set("general.name",
                     std::filesystem::canonical(folder, ignored).filename().string());
  model.metadata.set("clip.projector_type", kind->projector_type);
  TowerMapper tower(folder, JsonView::read(folder / "config.json"), kind->defaults, model.metadata);
  kind->convert(tower);
  tower.finish(model);
  model.metadata.set("kamerton.converter_version", converter_version);
  return model;
}

}  // namespace kamerton::hub
