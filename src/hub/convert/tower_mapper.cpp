#include "hub/convert/tower_mapper.h"

#include <cmath>
#include <utility>

#include "base/error.h"
#include "formats/diagnosis.h"

namespace kamerton::hub {
namespace {

JsonView read_image_processor(const std::filesystem::path& folder) {
  const JsonView nested =
      JsonView::read_optional(folder / "processor_config.json")["image_processor"];
  return nested ? nested : JsonView::read(folder / "preprocessor_config.json");
}

std::vector<float> read_channel_values(const JsonView& list) {
  std::vector<float> values;
  for (const JsonView& item : list.items()) {
    values.push_back(static_cast<float>(item.number()));
  }
  if (values.size() != 3) {
    list.reject("a list of 3 numbers");
  }
  return values;
}

}  // namespace

TowerMapper::TowerMapper(const std::filesystem::path& folder, JsonView config,
                         std::string_view defaults, Metadata& metadata)
    : whole(std::move(config)),
      processor(read_image_processor(folder)),
      tensors(folder, std::nullopt),
      defaults_(JsonView::parse(whole.source(), defaults)),
      metadata_(metadata) {
  constexpr std::uint32_t longest_patch = 64;
  const TowerMapper& self = *this;
  metadata_.set("clip.has_vision_encoder", true);
  metadata_.set("clip.use_gelu", true);
  text_width = set_size("projection_dim", whole["text_config"]["hidden_size"]);
  patch = set_size("patch_size", self["patch_size"], longest_patch);
  width = set_size("embedding_length", self["mm_embed_dim"].or_else(self["hidden_size"]));
  set("attention.layer_norm_epsilon",
      static_cast<float>(positive(self["layer_norm_eps"].or_else(self["rms_norm_eps"]))));
  expect(processor["do_resize"], true);
  expect(processor["do_rescale"], true);
  expect_number(processor["rescale_factor"], 1.0 / 255);
  const bool normalizes = processor["do_normalize"].flag_or(true);
  metadata_.set_array(key("image_mean"), normalizes ? read_channel_values(processor["image_mean"])
                                                    : std::vector(3, 0.0F));
  metadata_.set_array(key("image_std"), normalizes ? read_channel_values(processor["image_std"])
                                                   : std::vector(3, 1.0F));
}

JsonView TowerMapper::operator[](std::string_view name) const {
  return whole["vision_config"][name].or_else(defaults_[name]);
}

std::string TowerMapper::key(std::string_view name) {
  return fmt::format("clip.vision.{}", name);
}

std::uint32_t TowerMapper::set_size(std::string_view name, const JsonView& value,
                                    std::uint32_t highest) {
  const std::uint32_t size = size_of(value, highest);
  set(name, size);
  return size;
}

void TowerMapper::set_flags(std::string_view name, const std::vector<bool>& flags) {
  metadata_.set_array(key(name), flags);
}

void TowerMapper::set_transformer(std::string_view layers_name, std::string_view heads_name,
                                  std::string_view activation_name) {
  constexpr std::uint32_t deepest = 1 << 10;
  const TowerMapper& self = *this;
  layers = set_size("block_count", self[layers_name], deepest);
  hidden = set_size("feed_forward_length", self["intermediate_size"]);
  set_size("attention.head_count", self[heads_name]);
  const JsonView activation = self[activation_name];
  require_supported(!activation || activation.text() == "gelu_pytorch_tanh", activation);
}

void TowerMapper::expect(const JsonView& value, bool wanted) {
  require_supported(value.flag_or(wanted) == wanted, value);
}

void TowerMapper::expect_number(const JsonView& value, double wanted) {
  require_supported(std::abs(value.number_or(wanted) - wanted) <= 1e-6 * wanted, value);
}

void TowerMapper::expect_filter(Resample filter) const {
  expect_number(processor["resample"], static_cast<int>(filter));
}

void TowerMapper::in_module(std::initializer_list<std::string_view> names,
                            const std::function<void()>& add_tensors) {
  for (const std::string_view name : names) {
    for (const std::string_view root : {"model.", ""}) {
      if (const std::string prefix = fmt::format("{}{}.", root, name); tensors.has_any(prefix)) {
        modules_.push_back(prefix);
        tensors.add_part(prefix, add_tensors);
        return;
      }
    }
  }
  throw FileError("{} lacks the tensors of {}, which config.json implies; use the whole checkpoint",
                  metadata_.source(), *names.begin());
}

void TowerMapper::add_norm(const std::string& from, const std::string& to, std::int64_t length) {
  tensors.add_linear(from, to, {length}, true);
}

Order TowerMapper::planar_order(std::int64_t length) {
  const std::int64_t area = length / 3;
  Order order;
  for (std::int64_t index = 0; index < length; ++index) {
    order.push_back(index % area * 3 + index / area);
  }
  return order;
}

void TowerMapper::add_patch_matrix(const std::string& from) {
  const std::int64_t length = 3 * patch * patch;
  const std::vector<float> stored = tensors.take_floats(from, {length, width});
  const Order order = planar_order(length);
  std::vector<float> values(stored.size());
  for (std::int64_t index = 0; index < std::ssize(values); ++index) {
    values[index] = stored[index / length * length + order[index % length]];
  }
  tensors.add_values("v.patch_embd.weight", values, {patch, patch, 3, width});
}

void TowerMapper::add_layers(
    std::string_view stem,
    const std::function<void(const std::string&, const std::string&)>& add_layer) const {
  for (std::uint32_t layer = 0; layer < layers; ++layer) {
    add_layer(fmt::format("{}.{}.", stem, layer), fmt::format("v.blk.{}.", layer));
  }
}

void TowerMapper::finish(SourceModel& model) {
  tensors.leave_out_all_but(modules_);
  tensors.finish(whole["model_type"].text(), false, model);
}

}  // namespace kamerton::hub
