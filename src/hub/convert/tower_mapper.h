#pragma once

#include <filesystem>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "hub/convert/model_config.h"
#include "hub/convert/tensor_mapper.h"

namespace kamerton::hub {

/// Pillow's numbers for its filters, as a processor's `resample` gives them.
enum class Resample { lanczos = 1, bilinear = 2, bicubic = 3 };

/// A checkpoint's vision tower and image processor, and the keys and tensors that they become.
class TowerMapper {
 public:
  /// Sets the keys that every projector has. `defaults` is as for ModelConfig.
  TowerMapper(const std::filesystem::path& folder, JsonView config, std::string_view defaults,
              Metadata& metadata);

  /// One of the tower's settings.
  JsonView operator[](std::string_view name) const;
  /// "block_count" becomes "clip.vision.block_count".
  template <MetadataValue T>
  void set(std::string_view name, const T& value) {
    metadata_.set(key(name), value);
  }
  /// Returns the size that it has set.
  std::uint32_t set_size(std::string_view name, const JsonView& value,
                         std::uint32_t highest = largest_size);
  void set_flags(std::string_view name, const std::vector<bool>& flags);
  /// Sets the keys of a transformer from the settings with those names.
  void set_transformer(std::string_view layers_name, std::string_view heads_name,
                       std::string_view activation_name = "hidden_act");

  // Each throws UnsupportedError if the file states another value.
  static void expect(const JsonView& value, bool wanted);
  static void expect_number(const JsonView& value, double wanted);
  void expect_filter(Resample filter) const;

  /// Runs `add_tensors` with names that lack the prefix of a module. That is the first of `names`
  /// that the checkpoint has, at its root or under "model.".
  void in_module(std::initializer_list<std::string_view> names,
                 const std::function<void()>& add_tensors);
  /// With a bias.
  void add_norm(const std::string& from, const std::string& to, std::int64_t length);
  /// For a matrix that takes a patch as [row][column][channel], the order of a file's columns.
  static Order planar_order(std::int64_t length);
  /// Adds such a matrix as a convolution's weights.
  void add_patch_matrix(const std::string& from);
  /// Calls `add_layer` with the prefixes of each layer, in the checkpoint and in the file.
  void add_layers(
      std::string_view stem,
      const std::function<void(const std::string&, const std::string&)>& add_layer) const;
  /// Throws UnsupportedError for a tensor that is left over in one of the modules.
  void finish(SourceModel& model);

  JsonView whole;      ///< config.json
  JsonView processor;  ///< The settings for images.
  TensorMapper tensors;
  std::int64_t text_width = 0;
  std::int64_t patch = 0;
  std::int64_t width = 0;
  std::int64_t hidden = 0;
  std::uint32_t layers = 0;

 private:
  [[nodiscard]] static std::string key(std::string_view name);

  JsonView defaults_;
  Metadata& metadata_;
  std::vector<std::string> modules_;
};

}  // namespace kamerton::hub
