// Mamba 1 and 2, Nemotron-H and Granite 4.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/arithmetic.h"
#include "hub/convert/decoder_mapper.h"
#include "hub/convert/families.h"

namespace kamerton::hub {
namespace {

/// A mixer's sizes, as each family names them.
struct MambaSettings {
  std::uint32_t inner = 0;
  std::uint32_t steps = 0;  ///< Mamba 2's heads, or the rank of Mamba 1's steps.
  JsonView state;
  JsonView taps;
  bool bias = false;
  bool conv_bias = true;
};

/// Maps the tensors of either kind of mixer, whose names start with `stem`.
class MambaMapper {
 public:
  /// Sets the keys. Only Mamba 2 has `groups`.
  MambaMapper(ModelConfig& config, TensorMapper& tensors, const DecoderMapper& layers,
              std::string_view stem, const MambaSettings& settings, std::uint32_t groups = 0)
      : tensors_(tensors),
        layers_(layers),
        stem_(stem),
        width_(config.width),
        inner_(settings.inner),
        steps_(settings.steps),
        groups_(groups),
        state_(config.set_size("ssm.state_size", settings.state)),
        taps_(config.set_size("ssm.conv_kernel", settings.taps)),
        bias_(settings.bias),
        conv_bias_(settings.conv_bias) {
    config.set("ssm.inner_size", settings.inner);
    config.set("ssm.time_step_rank", settings.steps);
    if (groups > 0) {
      config.set("ssm.group_count", groups);
      require_unlimited_steps(config["time_step_limit"].or_else(config["mamba_dt_limit"]));
    }
  }

  void add() const {
    const std::int64_t channels = inner_ + 2 * groups_ * state_;
    add_linear("in_proj", "ssm_in", {width_, inner_ + channels + (groups_ > 0 ? steps_ : 0)},
               bias_);
    add_linear("conv1d", "ssm_conv1d", {taps_, channels}, conv_bias_);
    if (groups_ > 0) {
      add_tensor("dt_bias", "ssm_dt.bias", {steps_});
      add_tensor("A_log", "ssm_a", {1, steps_}, {.value = decay_rate_of});
      add_tensor("D", "ssm_d", {1, steps_});
      tensors_.add_matrix_of_vector(layers_.from(stem_) + "norm.weight",
                                    layers_.to("ssm_norm.weight"), {inner_ / groups_, groups_});
    } else {
      add_linear("x_proj", "ssm_x", {inner_, steps_ + 2 * state_}, false);
      add_linear("dt_proj", "ssm_dt", {steps_, inner_}, true);
      add_tensor("A_log", "ssm_a", {state_, inner_}, {.value = decay_rate_of});
      add_tensor("D", "ssm_d", {inner_});
    }
    add_linear("out_proj", "ssm_out", {inner_, width_}, bias_);
  }

 private:
  static void require_unlimited_steps(const JsonView& limits) {
    const std::vector<JsonView> ends = limits.items();
    require_supported(
        ends.empty() || (ends.size() == 2 && ends[0].number() <= 0 && ends[1].is_infinite()),
        limits);
  }

  void add_tensor(std::string_view from, std::string_view to, const Shape& shape,
                  const TensorEdits& edits = {}) const {
    tensors_.add(layers_.from(stem_).append(from), layers_.to(to), shape, edits);
  }

  void add_linear(std::string_view from, std::string_view to, const Shape& shape, bool bias) const {
    tensors_.add_linear(layers_.from(stem_).append(from), layers_.to(to), shape, bias);
  }

  TensorMapper& tensors_;
  const DecoderMapper& layers_;
  std::string_view stem_;
  std::int64_t width_;
  std::int64_t inner_;
  std::int64_t steps_;
  std::int64_t groups_;
  std::int64_t state_;
  std::int64_t taps_;
  bool bias_;
  bool conv_bias_;
};

constexpr DecoderLayout mamba_layout{.rotates = false,
                                     .token_table = "embeddings",
                                     .attention = "mixer.",
                                     .feed_forward = "mixer.",
                                     .gate_up_down = {"", "up_proj", "down_proj"},
                                     .final_norm = "norm_f"};

std::uint32_t times_width(const ModelConfig& config, const JsonView& factor) {
  return size_of(factor, largest_size / config.width) * config.width;
}

std::uint32_t read_groups(const JsonView& groups, std::uint32_t heads) {
  if (heads % size_of(groups) != 0) {
    groups.reject("a divisor of the mixer's head count");
  }
  return size_of(groups);
}

void convert_pure_mamba(ModelConfig& config, TensorMapper& tensors, std::uint32_t inner,
                        std::uint32_t steps, std::uint32_t groups) {
  for (const char* name : {"head_count_kv", "key_length", "value_length"}) {
    config.metadata().erase(config.key("attention.") + name);
  }
  config.set("attention.head_count", std::uint32_t{0});
  config.set("feed_forward_length", std::uint32_t{0});
  DecoderMapper mapper(config, tensors, mamba_layout);
  const MambaMapper mixer(
      config, tensors, mapper, "mixer.",
      {inner, steps, config["state_size"], config["conv_kernel"], config["use_bias"].flag_or(false),
       config["use_conv_bias"].flag_or(true)},
      groups);
  mapper.run([&](std::uint32_t /*layer*/) {
    mapper.add_norm("norm", "attn_norm");
    mixer.add();
  });
}

/// One letter for each layer, as Nemotron's older files have it.
std::string nemotron_pattern(const ModelConfig& config) {
  constexpr auto letters =
      std::to_array<std::pair<std::string_view, char>>({{"mamba", 'M'},
                                                        {"linear_attention", 'M'},
                                                        {"attention", '*'},
                                                        {"full_attention", '*'},
                                                        {"mlp", '-'},
                                                        {"moe", 'E'}});
  const JsonView list = config["layers_block_type"].or_else(config["layer_types"]);
  const JsonView stated = list.or_else(config["hybrid_override_pattern"]);
  std::string pattern(list ? "" : stated.text());
  for (const JsonView& type : list.items()) {
    const auto* found =
        std::ranges::find(letters, type.text(), &std::pair<std::string_view, char>::first);
    require_supported(found != letters.end(), type);
    pattern += found->second;
  }
  if (pattern.size() != config.layers || pattern.find_first_not_of("M*-E") != std::string::npos) {
    stated.reject("a type for each layer");
  }
  return pattern;
}

void add_nemotron_experts(ModelConfig& config, TensorMapper& tensors, DecoderMapper& mapper) {
  require_supported(!config["mlp_bias"].flag_or(false), config["mlp_bias"]);
  convert_routing(config, true);
  config.set("expert_shared_count", std::uint32_t{1});
  std::uint32_t width = config.width;
  if (const JsonView latent = config["moe_latent_size"]) {
    width = config.set_size("moe_latent_size", latent);
    tensors.add_linear(mapper.from("mixer.fc1_latent_proj"), mapper.to("ffn_latent_down"),
                       {config.width, width});
    tensors.add_linear(mapper.from("mixer.fc2_latent_proj"), mapper.to("ffn_latent_up"),
                       {width, config.width});
  }
  mapper.add_experts(width);
  mapper.add_choice_bias(size_of(config["n_routed_experts"]));
  mapper.add_feed_forward(config.set_size("expert_shared_feed_forward_length",
                                          config["moe_shared_expert_intermediate_size"]),
                          "shared_experts.", "_shexp");
}

/// A layer of attention and a layer of experts, which become one block. Returns whether it is
/// there.
bool add_nemotron_head(ModelConfig& config, TensorMapper& tensors, DecoderMapper& mapper) {
  return mapper.add_mtp_head(DecoderMapper::HeadPlace::apart, [&] {
    const std::int64_t width = config.width;
    mapper.add_norm("enorm", "nextn.enorm");
    mapper.add_norm("hnorm", "nextn.hnorm");
    tensors.add_linear(mapper.from("eh_proj"), mapper.to("nextn.eh_proj"), {2 * width, width});
    mapper.add_norm("norm", "attn_norm");
    mapper.add_attention();
    mapper.next_layer_of_head();
    mapper.add_norm("norm", "post_attention_norm");
    add_nemotron_experts(config, tensors, mapper);
    mapper.add_norm("final_layernorm", "nextn.shared_head_norm");
  });
}

/// Granite stores gates and ups as one matrix, or as one stack.
void add_granite_feed_forward(ModelConfig& config, TensorMapper& tensors, DecoderMapper& mapper) {
  const auto add = [&](const std::string& stem, std::string_view suffix, const Shape& gate) {
    const auto to = [&](std::string_view part) {
      return mapper.to(fmt::format("ffn_{}{}.weight", part, suffix));
    };
    Shape both = gate;
    both[1] *= 2;
    tensors.add_slices(stem + "input_linear.weight", to("gate"), both, {.rows = gate[1]});
    tensors.add_slices(stem + "input_linear.weight", to("up"), both, {gate[1], gate[1]});
    Shape down = gate;
    std::swap(down[0], down[1]);
    tensors.add(stem + "output_linear.weight", to("down"), down);
  };
  const bool routes = config["num_local_experts"].number_or(0) != 0;
  if (routes) {
    const Shape experts = mapper.set_expert_keys();
    config.set_size("feed_forward_length", config["intermediate_size"]);
    tensors.add_linear(mapper.from("block_sparse_moe.router.layer"), mapper.to("ffn_gate_inp"),
                       {config.width, experts[2]});
    add(mapper.from("block_sparse_moe."), "_exps", experts);
  }
  const std::uint32_t hidden =
      config.set_size(routes ? "expert_shared_feed_forward_length" : "feed_forward_length",
                      config["shared_intermediate_size"]);
  add(mapper.from("shared_mlp."), routes ? "_shexp" : "", {config.width, hidden});
}

}  // namespace

void convert_mamba(ModelConfig& config, TensorMapper& tensors) {
  const JsonView inner = config["intermediate_size"];
  const JsonView rank = config["time_step_rank"];
  convert_pure_mamba(config, tensors,
                     inner ? size_of(inner) : times_width(config, config["expand"]),
                     rank && !rank.is_text() ? size_of(rank) : divide_up(config.width, 16U), 0);
}

void convert_falcon_mamba(ModelConfig& config, TensorMapper& tensors) {
  config.set("ssm.dt_b_c_rms", true);
  config.set("ssm.norm_epsilon", static_cast<float>(config["mixer_rms_eps"].number_or(1e-6)));
  convert_mamba(config, tensors);
}

void convert_mamba2(ModelConfig& config, TensorMapper& tensors) {
  const std::uint32_t heads = size_of(config["num_heads"]);
  convert_pure_mamba(config, tensors, times_width(config, config["expand"]), heads,
                     read_groups(config["n_groups"], heads));
}

void convert_nemotron_h(ModelConfig& config, TensorMapper& tensors) {
  require_supported(config["mlp_hidden_act"].text_or("relu2") == "relu2", config["mlp_hidden_act"]);
  require_supported(config["mamba_hidden_act"].text_or("silu") == "silu",
                    config["mamba_hidden_act"]);
  const std::string pattern = nemotron_pattern(config);
  DecoderMapper mapper(config, tensors, mamba_layout);
  config.set("attention.layer_norm_epsilon",
             static_cast<float>(config["layer_norm_epsilon"].number()));
  const std::uint32_t heads = size_of(config["mamba_num_heads"]);
  const MambaMapper mixer(
      config, tensors, mapper, "mixer.",
      {heads * size_of(config["mamba_head_dim"], largest_size / heads), heads,
       config["ssm_state_size"], config["mamba_d_conv"].or_else(config["conv_kernel"]),
       config["use_bias"].flag_or(false), config["use_conv_bias"].flag_or(true)},
      read_groups(config["mamba_n_groups"].or_else(config["n_groups"]), heads));
  std::vector<std::uint32_t> kv_heads(config.layers);
  std::vector<std::uint32_t> hidden(config.layers);
  mapper.run([&](std::uint32_t layer) {
    mapper.add_norm("norm", "attn_norm");
    if (pattern[layer] == 'M') {
      mixer.add();
    } else if (pattern[layer] == '*') {
      kv_heads[layer] = config.kv_heads;
      mapper.add_attention();
    } else if (pattern[layer] == '-') {
      mapper.add_feed_forward(hidden[layer] = size_of(config["intermediate_size"]));
    } else {
      hidden[layer] = size_of(config["moe_intermediate_size"]);
      add_nemotron_experts(config, tensors, mapper);
    }
  });
  // Only the architecture with experts has a head.
  if (pattern.find('E') != std::string::npos && add_nemotron_head(config, tensors, mapper)) {
    kv_heads.push_back(config.kv_heads);
    hidden.push_back(size_of(config["moe_intermediate_size"]));
  }
  config.metadata().set_array(config.key("attention.head_count_kv"), kv_heads);
  config.metadata().set_array(config.key("feed_forward_length"), hidden);
  tensors.leave_out("mtp.");
}

void convert_granite_hybrid(ModelConfig& config, TensorMapper& tensors) {
  for (const auto& [key, name] : {std::pair{"embedding_scale", "embedding_multiplier"},
                                  {"residual_scale", "residual_multiplier"},
                                  {"attention.scale", "attention_multiplier"},
                                  {"logit_scale", "logits_scaling"}}) {
    config.set(key, static_cast<float>(config[name] ? positive(config[name]) : 1));
  }
  const bool rotates = config["position_embedding_type"].text_or("") == "rope";
  config.set("rope.scaling.finetuned", rotates);
  DecoderMapper mapper(config, tensors, {.rotates = rotates, .adjacent_rope_pairs = true});
  const std::uint32_t heads = size_of(config["mamba_n_heads"]);
  const MambaMapper mixer(
      config, tensors, mapper, "mamba.",
      {times_width(config, config["mamba_expand"]), heads, config["mamba_d_state"],
       config["mamba_d_conv"], config["mamba_proj_bias"].flag_or(false),
       config["mamba_conv_bias"].flag_or(true)},
      read_groups(config["mamba_n_groups"], heads));
  const std::vector<JsonView> types = config["layer_types"].items();
  if (types.size() != config.layers) {
    config["layer_types"].reject("a type for each layer");
  }
  std::vector<std::uint32_t> kv_heads(config.layers);
  mapper.run([&](std::uint32_t layer) {
    const std::string_view type = types[layer].text();
    mapper.add_norm("input_layernorm", "attn_norm");
    if (type == "mamba" || type == "linear_attention") {
      mixer.add();
    } else {
      require_supported(type == "attention" || type == "full_attention", types[layer]);
      kv_heads[layer] = config.kv_heads;
      mapper.add_attention();
    }
    mapper.add_norm("post_attention_layernorm", "ffn_norm");
    add_granite_feed_forward(config, tensors, mapper);
  });
  config.metadata().set_array(config.key("attention.head_count_kv"), kv_heads);
}

}  // namespace kamerton::hub
