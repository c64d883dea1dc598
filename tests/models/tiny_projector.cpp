#include "models/tiny_projector.h"

#include <utility>

#include "models/model_reader.h"

namespace kamerton::test {
namespace {

constexpr int tower_width = 8;
constexpr int patch_side = 2;
constexpr int merged_width = 4 * tower_width;
constexpr int token_pixels = 4 * patch_side * patch_side;

}  // namespace

TinyProjector::TinyProjector(const std::string& type) {
  metadata.set("general.architecture", "clip");
  metadata.set("clip.projector_type", type);
  metadata.set("clip.use_gelu", true);
  for (const auto& [name, value] : {std::pair{"projection_dim", tower_width},
                                    {"embedding_length", tower_width},
                                    {"block_count", 1},
                                    {"attention.head_count", 2},
                                    {"patch_size", patch_side},
                                    {"projector.scale_factor", 2},
                                    {"image_size", 4 * patch_side},
                                    {"image_max_pixels", 4 * token_pixels},
                                    {"preproc_image_size", 16},
                                    {"preproc_tile_size", 8}}) {
    metadata.set(std::string("clip.vision.") + name, value);
  }
  metadata.set("clip.vision.attention.layer_norm_epsilon", 1e-6F);
  metadata.set_array<float>("clip.vision.image_mean", {0.5, 0.5, 0.5});
  metadata.set_array<float>("clip.vision.image_std", {0.5, 0.5, 0.5});

  metadata.set("clip.embedding_length", tower_width);
  metadata.set("clip.n_deepstack_layers", 1);
  metadata.set_array<std::int32_t>("clip.rope.dimension_sections", {1, 1, 1});
  metadata.set_array<std::string>("tokenizer.ggml.tokens", {"<pad>", "<image>", "<|image|>",
                                                            "<|image_pad|>", "<start_of_image>"});

  if (type.starts_with("gemma")) {
    add("mm.input_projection.weight", {tower_width, tower_width});
  }
  if (type == "lfm2a") {
    add_conformer();
  } else if (type == "gemma4v") {
    add_gemma4_tower();
  } else if (type == "gemma4uv") {
    add_unified_tower();
  } else {
    add_plain_transformer();
  }
  if (type == "gemma3") {
    add("mm.soft_emb_norm.weight", {tower_width});
  } else if (type == "idefics3") {
    add("mm.model.fc.weight", {merged_width, tower_width});
  } else if (type == "lfm2") {
    add_biased("mm.input_norm", {merged_width});
    add_biased("mm.1", {merged_width, tower_width});
    add_biased("mm.2", {tower_width, tower_width});
  } else if (type == "qwen3vl_merger") {
    add_qwen_parts();
  }
}

void TinyProjector::add(const std::string& name, std::vector<std::int64_t> shape) {
  Tensor& tensor = tensors.emplace_back(Tensor{name, WeightFormat::f32, std::move(shape)});
  adopt_bytes(tensor, std::vector<std::byte>(tensor.size_bytes()));
}

void TinyProjector::add_biased(const std::string& stem, const std::vector<std::int64_t>& shape) {
  add(stem + ".weight", shape);
  add(stem + ".bias", {shape.back()});
}

void TinyProjector::add_plain_transformer() {
  add_biased("v.patch_embd", {patch_side, patch_side, 3, tower_width});
  add("v.position_embd.weight", {tower_width, 16});
  for (const char* norm : {"v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"}) {
    add_biased(norm, {tower_width});
  }
  for (const std::string matrix :
       {"attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"}) {
    add_biased("v.blk.0." + matrix, {tower_width, tower_width});
  }
}

void TinyProjector::add_conformer() {
  constexpr int channels = 2;
  constexpr int heads = 2;
  for (const auto& [name, value] : {std::pair{"projection_dim", tower_width},
                                    {"embedding_length", tower_width},
                                    {"block_count", 1},
                                    {"attention.head_count", heads},
                                    {"num_mel_bins", 8}}) {
    metadata.set(std::string("clip.audio.") + name, value);
  }
  metadata.set("clip.audio.attention.layer_norm_epsilon", 1e-5F);
  for (const std::string filter : {"0", "2", "5"}) {
    add_biased("a.conv1d." + filter, {3, 3, 1, channels});
  }
  for (const std::string mixer : {"3", "6"}) {
    add_biased("a.conv1d." + mixer, {1, 1, channels, channels});
  }
  add_biased("a.pre_encode.out", {channels, tower_width});
  const std::string block = "a.blk.0.";
  for (const char* norm : {"ffn_norm", "ffn_norm_1", "ln1", "ln2", "norm_conv", "conv_norm"}) {
    add_biased(block + norm, {tower_width});
  }
  for (const char* matrix : {"ffn_up", "ffn_down", "ffn_up_1", "ffn_down_1", "attn_q", "attn_k",
                             "attn_v", "attn_out", "conv_pw2"}) {
    add_biased(block + matrix, {tower_width, tower_width});
  }
  add(block + "linear_pos.weight", {tower_width, tower_width});
  add(block + "pos_bias_u", {tower_width / heads, heads});
  add(block + "pos_bias_v", {tower_width / heads, heads});
  add_biased(block + "conv_pw1", {tower_width, std::int64_t{2} * tower_width});
  add_biased(block + "conv_dw", {3, tower_width});
  add_biased("mm.a.mlp.0", {tower_width});
  add_biased("mm.a.mlp.1", {tower_width, tower_width});
  add_biased("mm.a.mlp.3", {tower_width, tower_width});
}

void TinyProjector::add_qwen_parts() {
  add("v.patch_embd.weight.1", {patch_side, patch_side, 3, tower_width});
  add_biased("v.deepstack.0.norm", {merged_width});
  for (const auto& [first, second] :
       {std::pair{"mm.0", "mm.2"}, {"v.deepstack.0.fc1", "v.deepstack.0.fc2"}}) {
    add_biased(first, {merged_width, tower_width});
    add_biased(second, {tower_width, tower_width});
  }
}

void TinyProjector::add_gemma4_tower() {
  add("v.patch_embd.weight", {patch_side, patch_side, 3, tower_width});
  add("v.position_embd.weight", {tower_width, 8, 2});
  add("v.std_bias", {tower_width});
  add("v.std_scale", {tower_width});
  for (const std::string norm : {"ln1", "ln2", "attn_post_norm", "ffn_post_norm"}) {
    add("v.blk.0." + norm + ".weight", {tower_width});
  }
  for (const std::string norm : {"attn_q_norm", "attn_k_norm"}) {
    add("v.blk.0." + norm + ".weight", {tower_width / 2});
  }
  for (const std::string matrix :
       {"attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down"}) {
    add("v.blk.0." + matrix + ".weight", {tower_width, tower_width});
  }
  for (const std::string bound : {"attn_q.input", "ffn_up.output"}) {
    add("v.blk.0." + bound + "_min", {1});
    add("v.blk.0." + bound + "_max", {1});
  }
}

void TinyProjector::add_unified_tower() {
  constexpr int length = 3 * token_pixels;
  add_biased("v.patch_embd", {length, tower_width});
  add("v.position_embd.weight", {tower_width, 8, 2});
  add_biased("v.patch_norm.1", {length});
  add_biased("v.patch_norm.2", {tower_width});
  add_biased("v.patch_norm.3", {tower_width});
}

}  // namespace kamerton::test
