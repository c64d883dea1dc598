// The tower of Qwen3-VL, and of Qwen3.5 and later.

#include <cmath>
#include <utility>

#include "base/error.h"
#include "hub/convert/towers.h"

namespace kamerton::hub {
namespace {

/// The convolution spans two frames. A file has one for each.
void add_frame_convolutions(TowerMapper& tower) {
  const std::int64_t area = tower.patch * tower.patch;
  const std::vector<float> both = tower.tensors.take_floats(
      "patch_embed.proj.weight", {tower.patch, tower.patch, 2, 3, tower.width});
  for (std::int64_t frame = 0;
       const char* name : {"v.patch_embd.weight", "v.patch_embd.weight.1"}) {
    std::vector<float> values;
    for (std::int64_t first = frame++ * area; first < std::ssize(both); first += 2 * area) {
      values.insert(values.end(), both.begin() + first, both.begin() + first + area);
    }
    tower.tensors.add_values(name, values, {tower.patch, tower.patch, 3, tower.width});
  }
  tower.tensors.add("patch_embed.proj.bias", "v.patch_embd.bias", {tower.width});
}

void set_qwen_keys(TowerMapper& tower) {
  const JsonView& processor = tower.processor;
  tower.set_transformer("depth", "num_heads");
  tower.expect_filter(Resample::bicubic);
  TowerMapper::expect_number(tower["rope_parameters"]["rope_theta"], 10000);
  TowerMapper::expect_number(processor["patch_size"], static_cast<double>(tower.patch));
  TowerMapper::expect_number(processor["merge_size"], tower["spatial_merge_size"].number());
  const double side = std::sqrt(size_of(tower["num_position_embeddings"]));
  tower.set("image_size", static_cast<std::uint32_t>(std::llround(side) * tower.patch));
  for (const auto& [name, edge] :
       {std::pair{"min_pixels", "shortest_edge"}, std::pair{"max_pixels", "longest_edge"}}) {
    if (const JsonView pixels = processor[name].or_else(processor["size"][edge])) {
      tower.set_size(fmt::format("image_{}", name), pixels, 1 << 27);
    }
  }
}

void convert_qwen_tower(TowerMapper& tower, const std::vector<std::int64_t>& deepstack) {
  set_qwen_keys(tower);
  TensorMapper& tensors = tower.tensors;
  const std::int64_t width = tower.width;
  const std::int64_t merge = tower.set_size("spatial_merge_size", tower["spatial_merge_size"], 16);
  const std::int64_t merged = width * merge * merge;
  const auto add_merger = [&](const std::string& from, const std::string& first,
                              const std::string& second) {
    tensors.add_linear(from + "linear_fc1", first, {merged, merged}, true);
    tensors.add_linear(from + "linear_fc2", second, {merged, tower.text_width}, true);
  };
  std::vector<bool> has_merger(tower.layers);
  tower.in_module({"visual"}, [&] {
    add_frame_convolutions(tower);
    tensors.add_linear("pos_embed", "v.position_embd",
                       {width, size_of(tower["num_position_embeddings"])});
    tower.add_layers("blocks", [&](const std::string& from, const std::string& to) {
      tower.add_norm(from + "norm1", to + "ln1", width);
      tensors.add_linear(from + "attn.qkv", to + "attn_qkv", {width, 3 * width}, true);
      tensors.add_linear(from + "attn.proj", to + "attn_out", {width, width}, true);
      tower.add_norm(from + "norm2", to + "ln2", width);
      tensors.add_linear(from + "mlp.linear_fc1", to + "ffn_up", {width, tower.hidden}, true);
      tensors.add_linear(from + "mlp.linear_fc2", to + "ffn_down", {tower.hidden, width}, true);
    });
    for (int index = 0; const std::int64_t layer : deepstack) {
      require_supported(std::cmp_less(layer, tower.layers) && !has_merger[layer],
                        tower["deepstack_visual_indexes"]);
      has_merger[layer] = true;
      const std::string from = fmt::format("deepstack_merger_list.{}.", index++);
      const std::string to = fmt::format("v.deepstack.{}.", layer);
      tower.add_norm(from + "norm", to + "norm", merged);
      add_merger(from, to + "fc1", to + "fc2");
    }
    tower.add_norm("merger.norm", "v.post_ln", width);
    add_merger("merger.", "mm.0", "mm.2");
  });
  tower.set_flags("is_deepstack_layers", has_merger);
}

}  // namespace

std::vector<std::int64_t> deepstack_layers(const JsonView& vision) {
  const JsonView list = vision["deepstack_visual_indexes"];
  if (!list) {
    return {8, 16, 24};
  }
  std::vector<std::int64_t> layers;
  for (const JsonView& item : list.items()) {
    layers.push_back(item.integer());
  }
  return layers;
}

void convert_qwen3_vl_tower(TowerMapper& tower) {
  convert_qwen_tower(tower, deepstack_layers(tower.whole["vision_config"]));
}

void convert_qwen35_tower(TowerMapper& tower) {
  convert_qwen_tower(tower, {});
}

}  // namespace kamerton::hub
