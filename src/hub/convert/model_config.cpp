#include "hub/convert/model_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace kamerton::hub {
namespace {

constexpr std::uint32_t most_layers = 1 << 12;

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
std::uint32_t convert_yarn(const JsonView& rope, std::uint32_t context, ModelConfig& config) {
  const double factor = positive(rope["factor"]);
  const JsonView stated = rope["original_max_position_embeddings"];
  const std::uint32_t original = stated ? size_of(stated, longest_context) : context;
  config.set("rope.scaling.type", std::string_view("yarn"));
  config.set("rope.scaling.factor", static_cast<float>(factor));
  config.set("rope.scaling.original_context_length", original);
  config.set("rope.scaling.yarn_truncate", rope["truncate"].flag_or(true));
  for (const std::string_view name : {"beta_fast", "beta_slow"}) {
    if (rope[name]) {
      config.set(fmt::format("rope.scaling.yarn_{}", name),
                 static_cast<float>(positive(rope[name])));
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
    config.set("rope.scaling.attn_factor", static_cast<float>(wanted / magnitude(1)));
  }
  return static_cast<std::uint32_t>(
      std::clamp<double>(original * factor, context, longest_context));
}

/// Only the first pairs turn. GGUF gives the others a divisor that stops them.
std::vector<float> proportional_divisors(double share, std::uint32_t head_width) {
  std::vector<float> divisors(static_cast<std::size_t>(share * head_width / 2), 1);
  divisors.resize(head_width / 2, 1e30F);
  return divisors;
}

/// LongRoPE has divisors for contexts within the original one, and others for longer ones.
RopeDivisors convert_long_rope(const JsonView& rope, std::uint32_t width, ModelConfig& config) {
  constexpr std::string_view original_name = "original_max_position_embeddings";
  const std::uint32_t original =
      size_of(config[original_name].or_else(rope[original_name]), longest_context);
  const double factor =
      rope["factor"] ? positive(rope["factor"]) : static_cast<double>(config.context) / original;
  const double usual =
      factor > 1 && original > 1 ? std::sqrt(1 + std::log(factor) / std::log(original)) : 1;
  config.set("rope.scaling.original_context_length", original);
  config.set(
      "rope.scaling.attn_factor",
      static_cast<float>(rope["attention_factor"] ? positive(rope["attention_factor"]) : usual));
  RopeDivisors lists;
  for (const std::string_view kind : {"long", "short"}) {
    const JsonView list = rope[fmt::format("{}_factor", kind)];
    std::vector<float> divisors;
    for (const JsonView& item : list.items()) {
      divisors.push_back(static_cast<float>(positive(item)));
    }
    if (divisors.size() != width / 2) {
      list.reject(fmt::format("a list of {} numbers", width / 2));
    }
    lists.emplace_back(fmt::format("rope_factors_{}.weight", kind), std::move(divisors));
  }
  return lists;
}

}  // namespace

std::uint32_t size_of(const JsonView& value, std::uint32_t highest) {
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
    throw UnsupportedError("{}, which Kamerton cannot convert; choose another model",
                           value.describe());
  }
}

ModelConfig::ModelConfig(JsonView json, std::string_view defaults, std::string_view architecture,
                         SourceModel& model)
    : whole(json),
      json_(std::move(json)),
      defaults_(JsonView::parse(json_.source(), defaults)),
      architecture_(architecture),
      metadata_(model.metadata),
      notes_(model.notes) {
  const ModelConfig& self = *this;
  metadata_.set("general.architecture", architecture);
  // Nemotron-H may give only a list of its layers.
  const std::size_t listed = self["layers_block_type"].items().size();
  layers = listed > 0 && listed <= most_layers ? static_cast<std::uint32_t>(listed)
                                               : size_of(self["num_hidden_layers"], most_layers);
  width = set_size("embedding_length", self["hidden_size"]);
  heads = size_of(self["num_attention_heads"], width);
  kv_heads = set_size("attention.head_count_kv",
                      self["num_key_value_heads"].or_else(self["num_attention_heads"]));
  head_width = self["head_dim"] ? size_of(self["head_dim"]) : width / heads;
  tokens = set_size("vocab_size", self["vocab_size"]);
  context = size_of(self["max_position_embeddings"], longest_context);
  tied_output = self["tie_embedding"].or_else(self["tie_word_embeddings"]).flag_or(false);
  if (heads % kv_heads != 0) {
    self["num_key_value_heads"].reject("a divisor of num_attention_heads");
  }
  if (head_width % 2 != 0 || head_width > widest_head) {
    self["head_dim"].reject(fmt::format("an even head width up to {}", widest_head));
  }
  set("block_count", layers);
  set("context_length", context);
  set("attention.head_count", heads);
  set("attention.key_length", head_width);
  set("attention.value_length", head_width);
}

JsonView ModelConfig::operator[](std::string_view name) const {
  return json_[name].or_else(defaults_[name]);
}

std::vector<bool> ModelConfig::layers_of_type(std::string_view type, const JsonView& period,
                                              std::string_view third) const {
  const JsonView list = json_["layer_types"];
  std::vector<bool> matches;
  for (const JsonView& item : list.items()) {
    require_supported(
        item.text() == type || item.text() == third || item.text() == "full_attention", item);
    matches.push_back(item.text() == type);
  }
  while (!list && matches.size() < layers) {
    matches.push_back((matches.size() + 1) % size_of(period) != 0);
  }
  if (matches.size() != layers) {
    list.reject("a type for each layer");
  }
  return matches;
}

std::string ModelConfig::key(std::string_view name) const {
  return fmt::format("{}.{}", architecture_, name);
}

std::uint32_t ModelConfig::set_size(std::string_view name, const JsonView& value) {
  set(name, size_of(value));
  return size_of(value);
}

void ModelConfig::set_pattern(std::string_view period_name, std::string_view list_name,
                              const std::vector<bool>& pattern) {
  const auto period =
      static_cast<std::uint32_t>(std::ranges::find(pattern, false) - pattern.begin() + 1);
  for (std::size_t layer = 0; layer < pattern.size(); ++layer) {
    if (pattern[layer] != ((layer + 1) % period != 0)) {
      metadata_.set_array(key(list_name), pattern);
      return;
    }
  }
  set(period_name, period);
}

void ModelConfig::make_encoder() {
  set("attention.causal", false);
  if (!metadata_.contains(key("pooling_type"))) {
    set("pooling_type", mean_pooling);
  }
}

RopeDivisors convert_rope(ModelConfig& config, const RopeLayout& layout) {
  // Version 5 of `transformers` moved the base and the scaling into one object, or one for each
  // type of layer.
  const JsonView parameters =
      config["rope_parameters"]["full_attention"].or_else(config["rope_parameters"]);
  const JsonView rope = config["rope_scaling"].or_else(parameters);
  const JsonView stated_base = parameters["rope_theta"].or_else(config[layout.base_name]);
  const double base = stated_base ? positive(stated_base) : 10000;
  const JsonView fraction = rope["partial_rotary_factor"]
                                .or_else(parameters["partial_rotary_factor"])
                                .or_else(config["partial_rotary_factor"]);
  const double share = fraction ? positive(fraction) : 1;
  const JsonView type = rope["rope_type"].or_else(rope["type"]);
  const std::string_view name = type.text_or("default");
  const bool proportional = name == "proportional";
  require_supported(share == 1 || ((layout.may_be_partial || proportional) && share < 1), fraction);
  const auto width = static_cast<std::uint32_t>(config.head_width * (proportional ? 1 : share));
  require_supported(width > 0 && width % 2 == 0, fraction);
  config.set("rope.freq_base", static_cast<float>(base));
  config.set("rope.dimension_count", width);

  if (name == "llama3") {
    return {{"rope_freqs.weight", llama3_divisors(rope, base, width)}};
  }
  if (proportional) {
    require_supported(rope["factor"].number_or(1) == 1, rope["factor"]);
    return {{"rope_freqs.weight", proportional_divisors(share, width)}};
  }
  // The first such checkpoints have other names for it.
  if (layout.may_be_long && (name == "longrope" || name == "su" || name == "yarn")) {
    return convert_long_rope(rope, width, config);
  }
  if (name == "yarn") {
    config.context = convert_yarn(rope, config.context, config);
    config.set("context_length", config.context);
  } else if (name == "linear") {
    config.set("rope.scaling.type", name);
    config.set("rope.scaling.factor", static_cast<float>(positive(rope["factor"])));
  } else {
    // Dynamic scaling changes nothing within the stated context.
    require_supported(name == "default" || name == "dynamic", type);
  }
  return {};
}

void convert_rope_sections(ModelConfig& config, std::vector<std::int32_t> usual) {
  constexpr std::string_view name = "mrope_section";
  std::vector<std::int32_t> sections = std::move(usual);
  if (const JsonView list = config["rope_scaling"][name].or_else(config["rope_parameters"][name])) {
    sections.clear();
    for (const JsonView& section : list.items()) {
      sections.push_back(static_cast<std::int32_t>(section.integer(0, config.head_width)));
    }
  }
  sections.resize(4);  // Other readers require so many.
  config.metadata().set_array(config.key("rope.dimension_sections"), sections);
}

void convert_window(ModelConfig& config) {
  config.set("attention.sliding_window", size_of(config["sliding_window"], longest_context));
  const JsonView rope = config["rope_parameters"]["sliding_attention"];
  require_supported(rope["rope_type"].text_or("default") == "default", rope["rope_type"]);
  require_supported(rope["partial_rotary_factor"].number_or(1) == 1, rope["partial_rotary_factor"]);
  config.set(
      "rope.freq_base_swa",
      static_cast<float>(positive(rope["rope_theta"].or_else(config["rope_local_base_freq"]))));
}

void convert_routing(ModelConfig& config, bool sigmoid) {
  const JsonView function = config["scoring_func"];
  require_supported(!function || function.text() == (sigmoid ? "sigmoid" : "softmax"), function);
  const JsonView method = config["topk_method"];
  const bool greedy = !sigmoid && method.text() == "greedy";
  require_supported(
      !method || greedy || method.text() == (sigmoid ? "noaux_tc" : "group_limited_greedy"),
      method);
  // DeepSeek V2's own code would normalise its weights instead of scaling them.
  require_supported(sigmoid || !config["norm_topk_prob"].flag(), config["norm_topk_prob"]);
  config.set("expert_gating_func", sigmoid ? sigmoid_gating : softmax_gating);
  config.set("expert_weights_scale", static_cast<float>(positive(config["routed_scaling_factor"])));
  config.set("expert_weights_norm", config["norm_topk_prob"].flag());
  if (!greedy && config["n_group"].number_or(1) != 1) {
    const std::uint32_t groups = config.set_size("expert_group_count", config["n_group"]);
    config.set("expert_group_used_count", size_of(config["topk_group"], groups));
  }
}

void require_experts_throughout(const ModelConfig& config) {
  require_supported(config["decoder_sparse_step"].number_or(1) == 1, config["decoder_sparse_step"]);
  require_supported(config["mlp_only_layers"].items().empty(), config["mlp_only_layers"]);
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
