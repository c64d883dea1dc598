#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/gguf/metadata.h"
#include "formats/json_view.h"
#include "hub/convert/source_model.h"

namespace kamerton::hub {

/// Far beyond any real model. They bound what a damaged file can make us allocate.
inline constexpr std::uint32_t largest_size = 1 << 24;
inline constexpr std::uint32_t longest_context = 1 << 30;
inline constexpr std::uint32_t widest_head = 1 << 14;

/// Values of `pooling_type`.
inline constexpr std::uint32_t mean_pooling = 1;
inline constexpr std::uint32_t cls_pooling = 2;
inline constexpr std::uint32_t rank_pooling = 4;

/// Values of `expert_gating_func`.
inline constexpr std::uint32_t softmax_gating = 1;
inline constexpr std::uint32_t sigmoid_gating = 2;

std::uint32_t size_of(const JsonView& value, std::uint32_t highest = largest_size);
double positive(const JsonView& value);
/// Throws UnsupportedError: the setting would change results, and GGUF's keys cannot express it.
void require_supported(bool supported, const JsonView& value);

/// A text model's settings in config.json, and the GGUF keys that they become.
class ModelConfig {
 public:
  /// Reads the shapes that every family has, and sets their keys. `defaults` is a JSON object of
  /// the settings that `transformers` assumes where the file has none.
  ModelConfig(JsonView json, std::string_view defaults, std::string_view architecture,
              SourceModel& model);

  JsonView operator[](std::string_view name) const;
  /// Whether `layer_types` gives each layer this type rather than full attention. Without that
  /// list, all but the last layer of each `period` have it. A family may know a `third` type.
  [[nodiscard]] std::vector<bool> layers_of_type(std::string_view type, const JsonView& period,
                                                 std::string_view third = "full_attention") const;

  [[nodiscard]] Metadata& metadata() const { return metadata_; }
  void note(std::string text) { notes_.push_back(std::move(text)); }
  /// "block_count" becomes "llama.block_count".
  [[nodiscard]] std::string key(std::string_view name) const;
  template <MetadataValue T>
  void set(std::string_view name, const T& value) {
    metadata_.set(key(name), value);
  }
  /// Returns the size that it has set.
  std::uint32_t set_size(std::string_view name, const JsonView& value);
  /// Sets a period if only the last layer of each is false, as most readers expect, or else the
  /// list.
  void set_pattern(std::string_view period_name, std::string_view list_name,
                   const std::vector<bool>& pattern);
  /// Its tokens look both ways, and it pools by mean unless a way has been set.
  void make_encoder();

  JsonView whole;  ///< The file that nests these settings, or else the same.
  std::uint32_t layers = 0;
  std::uint32_t width = 0;
  std::uint32_t heads = 0;
  std::uint32_t kv_heads = 0;
  std::uint32_t head_width = 0;
  std::uint32_t tokens = 0;
  std::uint32_t context = 0;
  bool tied_output = false;
  bool ranks = false;  ///< It has a reranker's head.

 private:
  JsonView json_;
  JsonView defaults_;
  std::string_view architecture_;
  Metadata& metadata_;
  std::vector<std::string>& notes_;
};

/// What a family's RoPE may be, beyond the usual kinds.
struct RopeLayout {
  bool may_be_partial = false;
  bool may_be_long = false;
  std::string_view base_name = "rope_theta";  ///< In older files.
};

/// What each frequency is divided by, under the name of a GGUF tensor.
using RopeDivisors = std::vector<std::pair<std::string, std::vector<float>>>;

/// Sets the `rope` keys, and lengthens the context to what their scaling reaches.
RopeDivisors convert_rope(ModelConfig& config, const RopeLayout& layout = {});

/// Sets how many of RoPE's pairs follow each axis of an image.
void convert_rope_sections(ModelConfig& config, std::vector<std::int32_t> usual = {11, 11, 10});

/// Sets the keys for the window of the layers that have one, and for their own RoPE.
void convert_window(ModelConfig& config);

/// Sets the keys for how DeepSeek's router, or one like it, chooses experts and weighs them.
void convert_routing(ModelConfig& config, bool sigmoid);

/// Throws UnsupportedError if some of a Qwen's layers are dense.
void require_experts_throughout(const ModelConfig& config);

/// Sets the `general.sampling` keys from generation_config.json.
void convert_sampling(const JsonView& json, Metadata& metadata);

}  // namespace kamerton::hub
