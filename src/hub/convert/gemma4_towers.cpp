// Gemma 4's two vision towers. Its towers for sound are left out.

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "hub/convert/towers.h"

namespace kamerton::hub {
namespace {

/// Returns the pixels on a side of a token.
std::int64_t set_gemma4_keys(TowerMapper& tower, std::string_view usual_attention) {
  constexpr std::uint32_t most_tokens = 1120;
  const JsonView merge = tower["pooling_kernel_size"];
  const std::int64_t side = tower.patch * tower.set_size("projector.scale_factor", merge, 16);
  tower.set("image_size", std::uint32_t{224});  // llama.cpp requires one, and never uses it.
  tower.expect_filter(Resample::bicubic);
  TowerMapper::expect_number(tower.processor["patch_size"], static_cast<double>(tower.patch));
  TowerMapper::expect_number(tower.processor["pooling_kernel_size"], merge.number());
  if (const JsonView budget = tower.processor["max_soft_tokens"]) {
    tower.set("image_max_pixels",
              static_cast<std::uint32_t>(size_of(budget, most_tokens) * side * side));
  }
  // Unlike a missing setting, a null one means causal attention.
  std::string_view attention = usual_attention;
  for (const auto& [name, value] : tower.whole["text_config"].members()) {
    attention = name == "use_bidirectional_attention" ? value.text_or("") : attention;
  }
  tower.set("text_sees_both_ways", attention == "vision");
  tower.in_module({"embed_vision"}, [&] {
    tower.tensors.add_linear("embedding_projection", "mm.input_projection",
                             {tower.width, tower.text_width});
  });
  return side;
}

void add_clamped_matrix(TowerMapper& tower, const std::string& from, const std::string& to,
                        const Shape& shape) {
  tower.tensors.add_linear(from + ".linear", to, shape);
  if (!tower["use_clipped_linears"].flag_or(false)) {
    return;
  }
  const auto finite = [](float bound) {
    constexpr float largest = std::numeric_limits<float>::max();
    return std::clamp(bound, -largest, largest);
  };
  for (const char* bound : {".input_min", ".input_max", ".output_min", ".output_max"}) {
    tower.tensors.add(from + bound, to + bound, {1}, {.value = finite});
  }
}

void add_gemma4_tower_layer(TowerMapper& tower, const std::string& from, const std::string& to) {
  const std::int64_t width = tower.width;
  const std::int64_t head = size_of(tower["head_dim"], widest_head);
  const std::int64_t queries = head * size_of(tower["num_attention_heads"]);
  const std::int64_t keys = head * size_of(tower["num_key_value_heads"]);
  const auto add_norm = [&](const char* source, const char* target, std::int64_t length) {
    tower.tensors.add_linear(from + source, to + target, {length});
  };
  const auto add_matrix = [&](const char* source, const char* target, const Shape& shape) {
    add_clamped_matrix(tower, from + source, to + target, shape);
  };
  add_norm("input_layernorm", "ln1", width);
  add_matrix("self_attn.q_proj", "attn_q", {width, queries});
  add_matrix("self_attn.k_proj", "attn_k", {width, keys});
  add_matrix("self_attn.v_proj", "attn_v", {width, keys});
  add_norm("self_attn.q_norm", "attn_q_norm", head);
  add_norm("self_attn.k_norm", "attn_k_norm", head);
  add_matrix("self_attn.o_proj", "attn_out", {queries, width});
  add_norm("post_attention_layernorm", "attn_post_norm", width);
  add_norm("pre_feedforward_layernorm", "ln2", width);
  add_matrix("mlp.gate_proj", "ffn_gate", {width, tower.hidden});
  add_matrix("mlp.up_proj", "ffn_up", {width, tower.hidden});
  add_matrix("mlp.down_proj", "ffn_down", {tower.hidden, width});
  add_norm("post_feedforward_layernorm", "ffn_post_norm", width);
}

}  // namespace

void convert_gemma4_tower(TowerMapper& tower) {
  TensorMapper& tensors = tower.tensors;
  set_gemma4_keys(tower, "");
  tower.set_transformer("num_hidden_layers", "num_attention_heads", "hidden_activation");
  tower.set_size("attention.head_count_kv", tower["num_key_value_heads"]);
  tower.set_size("attention.head_dim", tower["head_dim"]);
  TowerMapper::expect_number(tower["rope_parameters"]["rope_theta"], 100);
  tower.in_module({"vision_tower"}, [&] {
    tower.add_patch_matrix("patch_embedder.input_proj.weight");
    tensors.add("patch_embedder.position_embedding_table", "v.position_embd.weight",
                {tower.width, size_of(tower["position_embedding_size"]), 2});
    tower.add_layers("encoder.layers", [&](const std::string& from, const std::string& to) {
      add_gemma4_tower_layer(tower, from, to);
    });
    if (tower["standardize"].flag_or(false)) {
      tensors.add("std_bias", "v.std_bias", {tower.width});
      tensors.add("std_scale", "v.std_scale", {tower.width});
    }
  });
}

void convert_gemma4_unified_tower(TowerMapper& tower) {
  TensorMapper& tensors = tower.tensors;
  const std::int64_t side = set_gemma4_keys(tower, "vision");
  const std::int64_t length = 3 * side * side;
  const std::int64_t width = tower.width;
  for (const std::string_view name :
       {"block_count", "feed_forward_length", "attention.head_count"}) {
    tower.set(name, std::uint32_t{0});
  }
  tower.in_module({"vision_embedder"}, [&] {
    tensors.add_linear("patch_ln1", "v.patch_norm.1", {length}, true, {TowerMapper::planar_order});
    tensors.add_linear("patch_dense", "v.patch_embd", {length, width}, true,
                       {.columns = TowerMapper::planar_order});
    tower.add_norm("patch_ln2", "v.patch_norm.2", width);
    const std::int64_t count = size_of(tower["mm_posemb_size"]);
    const std::vector<float> stored = tensors.take_floats("pos_embedding", {width, 2, count});
    // The checkpoint has each position's two rows together, and a file has each axis's.
    std::vector<float> table;
    for (std::int64_t row = 0; row < 2 * count; ++row) {
      const auto first = stored.begin() + (row % count * 2 + row / count) * width;
      table.insert(table.end(), first, first + width);
    }
    tensors.add_values("v.position_embd.weight", table, {width, count, 2});
    tower.add_norm("pos_norm", "v.patch_norm.3", width);
  });
}

}  // namespace kamerton::hub
