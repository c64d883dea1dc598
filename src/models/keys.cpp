#include "models/keys.h"

#include <algorithm>
#include <array>

#include "base/log.h"
#include "formats/diagnosis.h"

namespace kamerton {
namespace {

/// A step that leaves no trace among a file's tensors, so that only its key tells of it.
struct UnappliedKey {
  std::string_view name;
  double neutral = 0;  ///< The value that changes nothing. A single 0 also means that it is unset.
};

constexpr auto unapplied_keys = std::to_array<UnappliedKey>({
    {"attention.clamp_kqv"},
    {"attention.max_alibi_bias"},
    {"attention.output_scale", 1},
    {"attention.rope_pattern", 1},
    {"attention.shared_kv_layers"},
    {"attention.temperature_scale"},
    {"attention.value_scale", 1},
    {"attn_logit_softcapping"},
    {"embedding_scale", 1},
    {"logit_scale", 1},
    {"num_loops", 1},
    {"residual_scale", 1},
    {"rope.scaling.alpha", 1},
    {"rope.scaling.extrapolation_factor", 1},
    {"rope.scaling.yarn_attn_factor", 1},
    {"rope.scaling.yarn_ext_factor", 1},
    {"rope.scaling.yarn_log_multiplier"},
    {"router_logit_softcapping"},
    {"ssm.dt_b_c_rms"},
    {"swiglu_clamp_exp"},
    {"swiglu_clamp_shexp"},
    {"swin_norm"},
    {"use_parallel_residual"},
});

/// The starts of the keys that families apply, that only repeat what the tensors say, or that
/// belong to a part for images or sound.
constexpr auto understood_keys =
    std::to_array<std::string_view>({"attention.causal",
                                     "attention.head_",
                                     "attention.key_length",
                                     "attention.layer_norm_",
                                     "attention.recurrent_layers",
                                     "attention.scale",
                                     "attention.sliding_window",
                                     "attention.value_length",
                                     "audio.",
                                     "block_count",
                                     "classifier.activation",
                                     "classifier.output_labels",
                                     "classifier.pooling_type",
                                     "context_length",
                                     "dense_2_feat_",
                                     "dense_3_feat_",
                                     "embedding_length",
                                     "expert_count",
                                     "expert_feed_forward_length",
                                     "expert_gating_func",
                                     "expert_group_",
                                     "expert_shared_",
                                     "expert_used_count",
                                     "expert_weights_",
                                     "feed_forward_length",
                                     "final_logit_softcapping",
                                     "full_attention_interval",
                                     "hidden_activation",
                                     "image_token_id",
                                     "leading_dense_block_count",
                                     "mm.",
                                     "moe_latent_size",
                                     "mrope_sections",
                                     "n_deepstack_layers",
                                     "nextn_predict_layers",
                                     "norm_top_k_prob",
                                     "normalize_embeddings",
                                     "pooling_type",
                                     "rope.dimension_",
                                     "rope.freq_base",
                                     "rope.mrope_",
                                     "rope.scale_linear",
                                     "rope.scaling.attn_factor",
                                     "rope.scaling.factor",
                                     "rope.scaling.finetuned",
                                     "rope.scaling.original_context_length",
                                     "rope.scaling.type",
                                     "rope.scaling.yarn_beta_",
                                     "rope.scaling.yarn_truncate",
                                     "shortconv.l_cache",
                                     "ssm.conv_kernel",
                                     "ssm.group_count",
                                     "ssm.inner_size",
                                     "ssm.norm_epsilon",
                                     "ssm.state_size",
                                     "ssm.time_step_rank",
                                     "ssm.v_head_reordered",
                                     "tensor_data_layout",
                                     "vision",
                                     "vocab_size"});

constexpr std::string_view activation_key = "hidden_activation";

bool is_neutral(const Metadata& metadata, const MetadataEntry& entry, double neutral) {
  const auto holds_only = [&]<typename Value>(Value wanted) {
    if (!entry.is_array) {
      const auto value = metadata.get<Value>(entry.key);
      return value == wanted || value == Value{};
    }
    const std::vector<Value> values = metadata.get_array<Value>(entry.key);
    return std::cmp_equal(std::ranges::count(values, wanted), values.size());
  };
  return entry.type == ValueType::boolean ? holds_only(neutral != 0) : holds_only(neutral);
}

}  // namespace

void check_keys(const ModelReader& reader, std::span<const std::string_view> own) {
  const Metadata& metadata = reader.metadata();
  const std::string prefix = reader.key("");
  std::vector<std::string_view> unknown;
  for (const MetadataEntry& entry : metadata.entries()) {
    if (!entry.key.starts_with(prefix)) {
      continue;
    }
    const std::string_view name = std::string_view(entry.key).substr(prefix.size());
    if (std::ranges::count(own, name) > 0) {
      continue;
    }
    if (const auto* key = std::ranges::find(unapplied_keys, name, &UnappliedKey::name);
        key != unapplied_keys.end()) {
      reader.require_supported(is_neutral(metadata, entry, key->neutral), name);
    } else if (std::ranges::none_of(understood_keys, [&](std::string_view start) {
                 return name.starts_with(start);
               })) {
      unknown.push_back(entry.key);
    }
  }
  if (!unknown.empty()) {
    log::warning("{} has {} key(s) that Kamerton does not know and does not apply, such as {}",
                 metadata.source(), unknown.size(), quote(unknown.front()));
  }
}

Nonlinearity read_activation(const ModelReader& reader, Nonlinearity usual) {
  const auto name = reader.metadata().find<std::string_view>(reader.key(activation_key));
  if (!name) {
    return usual;
  }
  if (name == "silu" || name == "swish" || name == "swiglu") {
    return Nonlinearity::silu;
  }
  if (name == "relu2" && usual == Nonlinearity::squared_relu) {
    return usual;
  }
  reader.require_supported(name->starts_with("gelu") || name == "geglu", activation_key);
  return name->ends_with("tanh") || name == "gelu_new" ? Nonlinearity::gelu
                                                       : Nonlinearity::gelu_erf;
}

void check_activation(const ModelReader& reader, Nonlinearity nonlinearity) {
  // Files do not reliably tell the two forms of GELU apart.
  const auto kind = [](Nonlinearity exact) {
    return exact == Nonlinearity::gelu_erf ? Nonlinearity::gelu : exact;
  };
  reader.require_supported(kind(read_activation(reader, nonlinearity)) == kind(nonlinearity),
                           activation_key);
}

}  // namespace kamerton
