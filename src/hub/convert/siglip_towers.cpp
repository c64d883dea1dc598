// The towers of SmolVLM, Gemma 3 and LFM2-VL.

#include <array>
#include <cmath>

#include "base/error.h"
#include "hub/convert/towers.h"

namespace kamerton::hub {
namespace {

/// SigLIP 2 has any number of `positions`, and a matrix in place of the convolution.
void add_siglip_tensors(TowerMapper& tower, std::int64_t positions, bool convolves) {
  TensorMapper& tensors = tower.tensors;
  const std::int64_t width = tower.width;
  tower.set_transformer("num_hidden_layers", "num_attention_heads");
  tower.in_module({"vision_model", "vision_tower.vision_model", "vision_tower"}, [&] {
    const std::string patches = "embeddings.patch_embedding.";
    if (convolves) {
      tensors.add(patches + "weight", "v.patch_embd.weight", {tower.patch, tower.patch, 3, width});
    } else {
      tower.add_patch_matrix(patches + "weight");
    }
    tensors.add(patches + "bias", "v.patch_embd.bias", {width});
    tensors.add_linear("embeddings.position_embedding", "v.position_embd", {width, positions});
    tower.add_layers("encoder.layers", [&](const std::string& from, const std::string& to) {
      tower.add_norm(from + "layer_norm1", to + "ln1", width);
      for (const std::string_view part : {"q", "k", "v", "out"}) {
        tensors.add_linear(fmt::format("{}self_attn.{}_proj", from, part),
                           fmt::format("{}attn_{}", to, part), {width, width}, true);
      }
      tower.add_norm(from + "layer_norm2", to + "ln2", width);
      tensors.add_linear(from + "mlp.fc1", to + "ffn_up", {width, tower.hidden}, true);
      tensors.add_linear(from + "mlp.fc2", to + "ffn_down", {tower.hidden, width}, true);
    });
    tower.add_norm("post_layernorm", "v.post_ln", width);
    tensors.leave_out_own("head.");
  });
}

/// Returns the patches on a side of its square.
std::int64_t add_square_siglip(TowerMapper& tower) {
  const std::int64_t side = tower.set_size("image_size", tower["image_size"]) / tower.patch;
  add_siglip_tensors(tower, side * side, true);
  return side;
}

/// Returns the patches on a side of a token.
std::int64_t set_scale_factor(TowerMapper& tower, const JsonView& factor) {
  const std::uint32_t merge = factor ? size_of(factor, 16) : 2;
  tower.set("projector.scale_factor", merge);
  return merge;
}

void set_lfm2_tiling(TowerMapper& tower, std::int64_t merge) {
  constexpr std::uint32_t most = 1 << 10;
  const JsonView& processor = tower.processor;
  const auto setting = [&](std::string_view name, std::uint32_t usual) {
    return processor[name] ? size_of(processor[name], most) : usual;
  };
  constexpr std::array<std::string_view, 3> filters{"lanczos", "bilinear", "bicubic"};
  const std::int64_t filter = processor["resample"] ? processor["resample"].integer(1, 3) : 2;
  tower.set("image_resize_algo", filters.at(filter - 1));
  const bool tiles = processor["do_image_splitting"].flag_or(true);
  tower.set("preproc_min_tiles", tiles ? setting("min_tiles", 2) : 1);
  tower.set("preproc_max_tiles", tiles ? setting("max_tiles", 10) : 1);
  tower.set("preproc_tile_size", setting("tile_size", 512));
  tower.set("preproc_max_pixels_tolerance",
            static_cast<float>(processor["max_pixels_tolerance"].number_or(2)));
  const auto area = static_cast<std::uint32_t>(tower.patch * merge * tower.patch * merge);
  tower.set("image_min_pixels", setting("min_image_tokens", 64) * area);
  tower.set("image_max_pixels", setting("max_image_tokens", 256) * area);
  if (tiles) {
    TowerMapper::expect(processor["use_thumbnail"], true);
  }
}

}  // namespace

void convert_idefics3_tower(TowerMapper& tower) {
  add_square_siglip(tower);
  tower.expect_filter(Resample::lanczos);
  TowerMapper::expect_number(tower.processor["max_image_size"]["longest_edge"],
                             tower["image_size"].number());
  if (tower.processor["do_image_splitting"].flag_or(true)) {
    tower.set_size("preproc_image_size", tower.processor["size"]["longest_edge"]);
  }
  const std::int64_t merge = set_scale_factor(tower, tower.whole["scale_factor"]);
  tower.in_module({"connector"}, [&] {
    tower.tensors.add_linear("modality_projection.proj", "mm.model.fc",
                             {tower.width * merge * merge, tower.text_width});
  });
}

void convert_gemma3_tower(TowerMapper& tower) {
  const std::int64_t side = add_square_siglip(tower);
  tower.expect_filter(Resample::bilinear);
  TowerMapper::expect(tower.processor["do_pan_and_scan"], false);
  for (const std::string_view axis : {"height", "width"}) {
    TowerMapper::expect_number(tower.processor["size"][axis], tower["image_size"].number());
  }
  const JsonView stated = tower.whole["mm_tokens_per_image"];
  const std::int64_t tokens = stated ? size_of(stated) : 256;
  const std::int64_t across = std::llround(std::sqrt(static_cast<double>(tokens)));
  require_supported(across * across == tokens && side % across == 0, stated);
  tower.set("projector.scale_factor", static_cast<std::uint32_t>(side / across));
  tower.in_module({"multi_modal_projector"}, [&] {
    tower.tensors.add("mm_input_projection_weight", "mm.input_projection.weight",
                      {tower.text_width, tower.width});
    tower.tensors.add_linear("mm_soft_emb_norm", "mm.soft_emb_norm", {tower.width}, false,
                             {.value = [](float weight) { return 1 + weight; }});
  });
}

void convert_lfm2_tower(TowerMapper& tower) {
  const JsonView& whole = tower.whole;
  tower.set("image_size", std::uint32_t{256});  // llama.cpp requires one, and never uses it.
  add_siglip_tensors(tower, size_of(tower["num_patches"]), false);
  // The first models take their features before the last layer.
  if (const JsonView layer = whole["vision_feature_layer"]) {
    const std::int64_t layers = tower.layers;
    tower.set("block_count", static_cast<std::uint32_t>(layers + 1 + layer.integer(-layers, -1)));
  }
  const std::int64_t merge = set_scale_factor(tower, whole["downsample_factor"]);
  set_lfm2_tiling(tower, merge);
  const JsonView activation = whole["projector_hidden_act"];
  require_supported(activation.text_or("gelu") == "gelu", activation);
  const JsonView stated = whole["projector_hidden_size"];
  const std::int64_t hidden = stated ? size_of(stated) : 2560;
  const std::int64_t merged = tower.width * merge * merge;
  const bool has_bias = whole["projector_bias"].flag_or(true);
  tower.in_module({"multi_modal_projector"}, [&] {
    if (whole["projector_use_layernorm"].flag_or(true)) {
      tower.add_norm("layer_norm", "mm.input_norm", merged);
    }
    tower.tensors.add_linear("linear_1", "mm.1", {merged, hidden}, has_bias);
    tower.tensors.add_linear("linear_2", "mm.2", {hidden, tower.text_width}, has_bias);
  });
}

}  // namespace kamerton::hub
