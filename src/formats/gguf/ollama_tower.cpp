#include "formats/gguf/ollama_tower.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/storage.h"
#include "formats/diagnosis.h"

namespace kamerton::gguf {
namespace {

/// A part of a name as Ollama has it, and as an `mmproj` file does.
using Renaming = std::pair<std::string_view, std::string_view>;

constexpr auto tower_key_renamings = std::to_array<Renaming>(
    {{"shortest_edge", "image_min_pixels"}, {"longest_edge", "image_max_pixels"}});

constexpr auto gemma3_renamings = std::to_array<Renaming>({
    {"v.patch_embedding.", "v.patch_embd."},
    {"v.position_embedding.", "v.position_embd."},
    {".layer_norm", ".ln"},
    {".attn_output.", ".attn_out."},
    {".mlp.fc1.", ".ffn_up."},
    {".mlp.fc2.", ".ffn_down."},
    {"v.post_layernorm.", "v.post_ln."},
    {"mm.mm_", "mm."},
});

constexpr auto qwen_renamings = std::to_array<Renaming>({
    {"v.patch_embed.", "v.patch_embd."},
    {"v.pos_embed.", "v.position_embd."},
    {".norm1.", ".ln1."},
    {".norm2.", ".ln2."},
    {".mlp.linear_fc1.", ".ffn_up."},
    {".mlp.linear_fc2.", ".ffn_down."},
    {"v.merger.norm.", "v.post_ln."},
    {"v.merger.linear_fc1.", "mm.0."},
    {"v.merger.linear_fc2.", "mm.2."},
    {".linear_fc", ".fc"},
});

std::string renamed(std::string name, std::span<const Renaming> renamings) {
  for (const auto& [theirs, usual] : renamings) {
    if (const std::size_t at = name.find(theirs); at != std::string::npos) {
      name.replace(at, theirs.size(), usual);
    }
  }
  return name;
}

/// Ollama numbers the deepstack mergers from 0, where other files give each its layer's number.
void number_mergers_by_layer(const Metadata& projector, std::vector<Tensor>& tensors) {
  constexpr std::string_view key = "clip.vision.deepstack_visual_indexes";
  constexpr std::string_view stem = "v.deepstack_merger.";
  if (!projector.contains(key)) {
    return;
  }
  const auto layers = projector.get_array<std::int64_t>(key);
  for (Tensor& tensor : tensors) {
    if (tensor.name.starts_with(stem)) {
      std::size_t merger = layers.size();
      const char* end = tensor.name.c_str() + tensor.name.size();
      const char* rest = std::from_chars(&tensor.name[stem.size()], end, merger).ptr;
      if (merger < layers.size()) {
        tensor.name = fmt::format("v.deepstack.{}{}", layers[merger], rest);
      }
    }
  }
}

/// Ollama keeps the patches' kernel whole, as [output and channel][frame][row][column]. Other files
/// have one for each of the two frames.
void split_patch_frames(const Metadata& projector, std::vector<Tensor>& tensors) {
  constexpr int frames = 2;
  constexpr int channels = 3;
  const auto found = std::ranges::find(tensors, "v.patch_embd.weight", &Tensor::name);
  if (found == tensors.end()) {
    return;
  }
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the list changes below.
  const Tensor whole = *found;
  const std::vector<std::int64_t>& shape = whole.shape;
  if (shape.size() != 4 || shape[2] != frames || shape[3] % channels != 0) {
    throw_inconsistent(projector.source(), "v.patch_embed.weight is no kernel for {} frames",
                       frames);
  }
  tensors.erase(found);
  for (int frame = 0; frame < frames; ++frame) {
    std::vector<std::byte> bytes;
    for (std::int64_t plane = frame; plane < frames * shape[3]; plane += frames) {
      const std::span<const std::byte> rows = whole.row_range(plane * shape[1], shape[1]);
      bytes.insert(bytes.end(), rows.begin(), rows.end());
    }
    const auto storage = Storage::adopt(std::move(bytes));
    tensors.push_back({.name = frame == 0 ? whole.name : whole.name + ".1",
                       .format = whole.format,
                       .shape = {shape[0], shape[1], channels, shape[3] / channels},
                       .bytes = storage->bytes(),
                       .storage = storage});
  }
}

void adapt_qwen_tower(const Metadata& /*model*/, Metadata& projector,
                      std::vector<Tensor>& tensors) {
  number_mergers_by_layer(projector, tensors);
  split_patch_frames(projector, tensors);
}

/// Ollama counts an image's tokens, where other files count the patches along a token's side.
void adapt_gemma3_tower(const Metadata& model, Metadata& projector,
                        std::vector<Tensor>& /*tensors*/) {
  constexpr std::string_view key = "gemma3.mm.tokens_per_image";
  const auto across = std::llround(std::sqrt(model.get<std::uint32_t>(key, 256)));
  const std::int64_t patch_side = model.get<std::uint32_t>("gemma3.vision.patch_size");
  if (across * patch_side == 0) {
    throw_inconsistent(model.source(), "{} and gemma3.vision.patch_size must be positive", key);
  }
  projector.set<std::int64_t>(
      "clip.vision.projector.scale_factor",
      model.get<std::uint32_t>("gemma3.vision.image_size") / (across * patch_side));
}

struct OllamaTower {
  std::string_view family;
  std::string_view projector_type;
  std::span<const Renaming> renamings;
  /// Does what renaming cannot.
  void (*adapt)(const Metadata& model, Metadata& projector, std::vector<Tensor>& tensors);
};

constexpr auto ollama_towers = std::to_array<OllamaTower>({
    {"gemma3", "gemma3", gemma3_renamings, adapt_gemma3_tower},
    {"qwen35", "qwen3vl_merger", qwen_renamings, adapt_qwen_tower},
    {"qwen35moe", "qwen3vl_merger", qwen_renamings, adapt_qwen_tower},
    {"qwen3vl", "qwen3vl_merger", qwen_renamings, adapt_qwen_tower},
    {"qwen3vlmoe", "qwen3vl_merger", qwen_renamings, adapt_qwen_tower},
});

/// Null if the file has none.
const OllamaTower* find_ollama_tower(const Metadata& metadata) {
  const auto family = metadata.get<std::string>("general.architecture", "");
  const auto* found = std::ranges::find(ollama_towers, family, &OllamaTower::family);
  return found != ollama_towers.end() && metadata.contains(family + ".vision.block_count")
             ? found
             : nullptr;
}

Metadata describe_projector(const Metadata& model, const OllamaTower& tower) {
  Metadata projector(model.source());
  projector.set("general.architecture", "clip");
  projector.set("clip.projector_type", tower.projector_type);
  projector.set("clip.has_vision_encoder", true);
  projector.set("clip.use_gelu", true);
  projector.set("clip.vision.projection_dim",
                model.get<std::uint32_t>(fmt::format("{}.embedding_length", tower.family)));
  // What every published model has, for a file that does not say.
  projector.set("clip.vision.attention.layer_norm_epsilon", 1e-6F);
  projector.set_array<float>("clip.vision.image_mean", {0.5, 0.5, 0.5});
  projector.set_array<float>("clip.vision.image_std", {0.5, 0.5, 0.5});
  const std::string prefix = fmt::format("{}.vision.", tower.family);
  for (MetadataEntry entry : model.entries()) {
    if (entry.key.starts_with(prefix) && entry.count > 0) {
      entry.key = "clip.vision." + renamed(entry.key.substr(prefix.size()), tower_key_renamings);
      projector.set(std::move(entry));
    }
  }
  return projector;
}

}  // namespace

bool holds_ollama_tower(const Metadata& metadata) {
  return find_ollama_tower(metadata) != nullptr;
}

bool may_hold_ollama_tower(const Metadata& leading_keys) {
  const auto family = leading_keys.get<std::string>("general.architecture", "");
  return family.empty() || std::ranges::count(ollama_towers, family, &OllamaTower::family) > 0;
}

void keep_ollama_tower(Metadata& metadata, std::vector<Tensor>& tensors) {
  const OllamaTower* tower = find_ollama_tower(metadata);
  KAMERTON_ASSERT(tower != nullptr);
  Metadata projector = describe_projector(metadata, *tower);
  std::erase_if(tensors, [](const Tensor& tensor) {
    return !tensor.name.starts_with("v.") && !tensor.name.starts_with("mm.");
  });
  for (Tensor& tensor : tensors) {
    tensor.name = renamed(std::move(tensor.name), tower->renamings);
  }
  tower->adapt(metadata, projector, tensors);
  metadata = std::move(projector);
}

}  // namespace kamerton::gguf
