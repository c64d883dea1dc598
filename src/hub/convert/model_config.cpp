#include "hub/convert/model_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace kamerton::hub {
namespace {

constexpr auto families = std::to_array<Family>({
    {.model_type = "llama", .architecture = "llama", .adjacent_rope_pairs = true},
    {.model_type = "mistral", .architecture = "llama", .adjacent_rope_pairs = true},
    {.model_type = "qwen2", .architecture = "qwen2", .always_qkv_bias = true},
    {.model_type = "qwen3", .architecture = "qwen3", .head_norms = true},
});

/// Far beyond any real model. They bound what a damaged file can make us allocate.
constexpr std::uint32_t most_layers = 1 << 12;
constexpr std::uint32_t widest_head = 1 << 14;
constexpr std::uint32_t largest_size = 1 << 24;
constexpr std::uint32_t longest_context = 1 << 30;

std::uint32_t size_of(const JsonView& value, std::uint32_t highest = largest_size) {
  return static_cast<std::uint32_t>(value.integer(1, highest));
}

double positive(const JsonView& value) {
  if (value.number() <= 0) {
    value.reject("a positive number");
  }
  return value.number();
}

void require_supported(bool supported, const JsonView& value) {
  if (!supported) {
    throw UnsupportedError("{}, which Kamerton cannot convert; use a GGUF of the model",
                           value.describe());
  }
}

const Family& find_family(const JsonView& model_type) {
  const auto* found = std::ranges::find(families, model_type.text(), &Family::model_type);
  if (found == families.end()) {
    throw UnsupportedError(
        "{}, and Kamerton converts llama, mistral, qwen2 and qwen3; use a GGUF of the model",
        model_type.describe());
  }
  return *found;
}

/// Sets keys under the architecture's name.
class Keys {
 public:
  Keys(Metadata& metadata, std::string_view architecture)
      : metadata_(metadata), architecture_(architecture) {}

  template <MetadataValue T>
  void set(std::string_view key, const T& value) const {
    metadata_.set(fmt::format("{}.{}", architecture_, key), value);
  }

 private:
  Metadata& metadata_;
  std::string_view architecture_;
};

/// Llama 3 slows the pairs that turned only a few times over the original context by the full
/// factor, leaves those that turned often, and blends between the two.
std::vector<float> llama3_divisors(const JsonView& rope, double base, std::uint32_t head_width) {
  const double factor = positive(rope["factor"]);
  const double few_turns = positive(rope["low_freq_factor"]);
  const double many_turns = positive(rope["high_freq_factor"]);
  const double context = size_of(rope["original_max_position_embeddings"], longest_context);
  std::vector<float> divisors;
  for (std::uint32_t pair = 0; pair < head_width / 2; ++pair) {
    const double turns =
        context * std::pow(base, -2.0 * pair / head_width) / (2 * std::numbers::pi);
    double kept = turns > few_turns ? 1 : 0;
    if (turns > few_turns && turns < many_turns) {
      kept = (turns - few_turns) / (many_turns - few_turns);
    }
    divisors.push_back(static_cast<float>(1 / (kept + (1 - kept) / factor)));
  }
  return divisors;
}

/// Returns the context that the scaling reaches.
std::uint32_t convert_yarn(const JsonView& rope, std::uint32_t context, const Keys& keys) {
  require_supported(rope["truncate"].flag_or(true), rope["truncate"]);
  const double factor = positive(rope["factor"]);
  const JsonView stated = rope["original_max_position_embeddings"];
  const std::uint32_t original = stated ? size_of(stated, longest_context) : context;
  keys.set("rope.scaling.type", std::string_view("yarn"));
  keys.set("rope.scaling.factor", static_cast<float>(factor));
  keys.set("rope.scaling.original_context_length", original);
  for (const std::string_view name : {"beta_fast", "beta_slow"}) {
    if (rope[name]) {
      keys.set(fmt::format("rope.scaling.yarn_{}", name), static_cast<float>(positive(rope[name])));
    }
  }

  const auto magnitude = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
  };
  double wanted = magnitude(1);
  if (rope["attention_factor"]) {
    wanted = positive(rope["attention_factor"]);
  } else if (rope["mscale"].number_or(0) != 0 && rope["mscale_all_dim"].number_or(0) != 0) {
    wanted = magnitude(positive(rope["mscale"])) / magnitude(positive(rope["mscale_all_dim"]));
  }
  if (wanted != magnitude(1)) {
    // GGUF's factor multiplies YaRN's usual one, where config.json's replaces it.
    keys.set("rope.scaling.attn_factor", static_cast<float>(wanted / magnitude(1)));
  }
  return static_cast<std::uint32_t>(
      std::clamp<double>(original * factor, context, longest_context));
}

/// Returns the model's context length.
std::uint32_t convert_rope(const JsonView& json, ModelConfig& config, const Keys& keys) {
  // Version 5 of `transformers` moved the base and the scaling into one object.
  const JsonView rope = json["rope_scaling"].or_else(json["rope_parameters"]);
  const JsonView stated_base = json["rope_parameters"]["rope_theta"].or_else(json["rope_theta"]);
  const double base = stated_base ? positive(stated_base) : 10000;
  const JsonView fraction = rope["partial_rotary_factor"].or_else(json["partial_rotary_factor"]);
  require_supported(fraction.number_or(1) == 1, fraction);
  keys.set("rope.freq_base", static_cast<float>(base));
  keys.set("rope.dimension_count", config.head_width);

  const std::uint32_t context = size_of(json["max_position_embeddings"], longest_context);
  const JsonView type = rope["rope_type"].or_else(rope["type"]);
  const std::string_view name = type.text_or("default");
  if (name == "yarn") {
    return convert_yarn(rope, context, keys);
  }
  if (name == "linear") {
    keys.set("rope.scaling.type", name);
    keys.set("rope.scaling.factor", static_cast<float>(positive(rope["factor"])));
  } else if (name == "llama3") {
    config.rope_divisors = llama3_divisors(rope, base, config.head_width);
  } else {
    // Dynamic scaling changes nothing within the stated context.
    require_supported(name == "default" || name == "dynamic", type);
  }
  return context;
}

/// These architectures have no sliding window in GGUF, but one changes nothing until it is full.
std::uint32_t limit_to_window(const JsonView& json, ModelConfig& config, std::uint32_t context) {
  const bool slides = json["use_sliding_window"].flag_or(config.family.model_type == "mistral");
  const JsonView window = json["sliding_window"];
  if (slides && window && size_of(window, longest_context) < context) {
    config.limiting_window = size_of(window, longest_context);
  }
  return config.limiting_window.value_or(context);
}

}  // namespace

ModelConfig convert_config(const JsonView& json, Metadata& metadata) {
  ModelConfig config{.family = find_family(json["model_type"])};
  if (json["quantization_config"]) {
    throw UnsupportedError("{} describes quantised weights; use the model's F16 or BF16 original",
                           json.source());
  }
  require_supported(json["hidden_act"].text_or("silu") == "silu", json["hidden_act"]);
  config.layers = size_of(json["num_hidden_layers"], most_layers);
  config.width = size_of(json["hidden_size"]);
  config.hidden_width = size_of(json["intermediate_size"]);
  config.heads = size_of(json["num_attention_heads"], config.width);
  config.kv_heads = size_of(json["num_key_value_heads"].or_else(json["num_attention_heads"]));
  config.head_width = json["head_dim"] ? size_of(json["head_dim"]) : config.width / config.heads;
  config.tokens = size_of(json["vocab_size"]);
  config.tied_output = json["tie_word_embeddings"].flag_or(false);
  config.attention_bias = json["attention_bias"].flag_or(false);
  config.feed_forward_bias = json["mlp_bias"].flag_or(false);
  if (config.heads % config.kv_heads != 0) {
    json["num_key_value_heads"].reject("a divisor of num_attention_heads");
  }
  if (config.head_width % 2 != 0 || config.head_width > widest_head) {
    json["head_dim"].reject(fmt::format("an even head width up to {}", widest_head));
  }

  metadata.set("general.architecture", config.family.architecture);
  const Keys keys(metadata, config.family.architecture);
  keys.set("block_count", config.layers);
  keys.set("embedding_length", config.width);
  keys.set("feed_forward_length", config.hidden_width);
  keys.set("vocab_size", config.tokens);
  keys.set("attention.head_count", config.heads);
  keys.set("attention.head_count_kv", config.kv_heads);
  keys.set("attention.key_length", config.head_width);
  keys.set("attention.value_length", config.head_width);
  keys.set("attention.layer_norm_rms_epsilon",
           static_cast<float>(json["rms_norm_eps"].number_or(1e-6)));
  keys.set("context_length", limit_to_window(json, config, convert_rope(json, config, keys)));
  return config;
}

void convert_sampling(const JsonView& json, Metadata& metadata) {
  constexpr auto settings = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"temperature", "general.sampling.temp"},
      {"top_p", "general.sampling.top_p"},
      {"min_p", "general.sampling.min_p"},
      {"repetition_penalty", "general.sampling.penalty_repeat"},
  });
  for (const auto& [name, key] : settings) {
    if (json[name]) {
      metadata.set(key, static_cast<float>(json[name].number()));
    }
  }
  if (json["top_k"]) {
    metadata.set("general.sampling.top_k",
                 static_cast<std::int32_t>(json["top_k"].integer(-1, largest_size)));
  }
}

}  // namespace kamerton::hub
