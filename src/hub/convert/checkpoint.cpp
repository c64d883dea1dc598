#include <algorithm>
#include <array>
#include <system_error>

#include "formats/diagnosis.h"
#include "hub/convert/families.h"
#include "hub/convert/sentence_steps.h"
#include "hub/convert/source_model.h"
#include "hub/convert/tokenizer_files.h"
#include "hub/convert/whisper.h"
#include "hub/names.h"

namespace kamerton::hub {
namespace {

namespace fs = std::filesystem;

/// How one `model_type` of `transformers` maps onto a GGUF architecture.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  void (*convert)(ModelConfig&, TensorMapper&);  ///< Null for Whisper, which is no text model.
  std::string_view defaults = "{}";
  bool has_rerankers = false;
};

/// Checkpoints with a vision tower leave out most of these.
constexpr std::string_view gemma3_defaults = R"({
  "vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
  "max_position_embeddings": 131072, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
  "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6,
  "rope_local_base_freq": 1e4})";
constexpr std::string_view gemma4_defaults = R"({
  "tie_word_embeddings": true, "head_dim": 256, "global_head_dim": 512, "sliding_window": 512,
  "sliding_window_pattern": 6, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0,
  "rope_parameters": {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25,
                       "rope_theta": 1e6}}})";
constexpr std::string_view deepseek_v2_defaults = R"({
  "head_dim": 64, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
  "v_head_dim": 128, "first_k_dense_replace": 0, "n_shared_experts": 2, "routed_scaling_factor": 1,
  "norm_topk_prob": false, "topk_method": "greedy"})";
constexpr std::string_view deepseek_v3_defaults = R"({
  "head_dim": 64, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
  "v_head_dim": 128, "first_k_dense_replace": 3, "n_shared_experts": 1,
  "routed_scaling_factor": 2.5, "norm_topk_prob": true, "n_group": 8, "topk_group": 4})";
constexpr std::string_view glm4_moe_lite_defaults = R"({
  "head_dim": 64, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64,
  "v_head_dim": 256, "first_k_dense_replace": 1, "n_shared_experts": 1,
  "routed_scaling_factor": 1.8, "norm_topk_prob": true, "rms_norm_eps": 1e-5})";
/// Mamba has no heads and no limit on its context. GGUF files usually state this one.
constexpr std::string_view mamba_defaults = R"({
  "num_attention_heads": 1, "head_dim": 2, "max_position_embeddings": 1048576, "state_size": 16,
  "expand": 2, "conv_kernel": 4, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true})";
constexpr std::string_view mamba2_defaults = R"({
  "num_attention_heads": 1, "head_dim": 64, "max_position_embeddings": 1048576, "state_size": 128,
  "expand": 2, "conv_kernel": 4, "layer_norm_epsilon": 1e-5, "num_heads": 128, "n_groups": 8})";
constexpr std::string_view nemotron_defaults = R"({
  "head_dim": 128, "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64,
  "n_groups": 8, "conv_kernel": 4, "layer_norm_epsilon": 1e-5, "routed_scaling_factor": 1,
  "norm_topk_prob": true, "moe_shared_expert_intermediate_size": 7688})";
constexpr std::string_view granite_defaults = R"({
  "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4,
  "mamba_expand": 2, "shared_intermediate_size": 1024})";
constexpr std::string_view qwen4_defaults = R"({
  "full_attention_interval": 4, "partial_rotary_factor": 0.25, "hc_count": 4, "hc_lowrank": 320,
  "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8})";
constexpr std::string_view glm4_moe_defaults = R"({
  "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "first_k_dense_replace": 1,
  "n_shared_experts": 1, "routed_scaling_factor": 1, "norm_topk_prob": true})";
constexpr std::string_view gpt_oss_defaults = R"({
  "attention_bias": true, "rms_norm_eps": 1e-5, "rope_theta": 150000, "sliding_window": 128,
  "sliding_window_pattern": 2, "swiglu_limit": 7, "swiglu_alpha": 1.702})";
constexpr std::string_view lfm3_defaults = R"({
  "tie_word_embeddings": true, "norm_eps": 1e-5, "head_dim": 128, "sliding_window": 256,
  "use_sandwich_norm": true, "use_attention_gate": true, "rope_local_base_freq": 1e4})";
constexpr std::string_view lfm2_defaults = R"({
  "tie_word_embeddings": true, "norm_eps": 1e-5, "rope_theta": 1e6, "block_multiple_of": 256})";
constexpr std::string_view qwen3_vl_defaults = R"({"head_dim": 128, "rope_theta": 5e5})";
constexpr std::string_view qwen3_vl_moe_defaults = R"({"norm_topk_prob": true, "rope_theta": 5e5})";
constexpr std::string_view qwen35_defaults = R"({
  "full_attention_interval": 4, "partial_rotary_factor": 0.25})";
constexpr std::string_view bert_defaults = R"({"layer_norm_eps": 1e-12})";
constexpr std::string_view roberta_defaults = R"({"layer_norm_eps": 1e-12, "pad_token_id": 1})";
constexpr std::string_view modern_bert_defaults = R"({
  "hidden_activation": "gelu", "norm_eps": 1e-5, "local_attention": 128,
  "global_attn_every_n_layers": 3, "global_rope_theta": 160000, "local_rope_theta": 10000,
  "classifier_pooling": "cls"})";
constexpr std::string_view nomic_bert_defaults = R"({
  "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072,
  "hidden_act": "silu", "max_position_embeddings": 2048, "type_vocab_size": 2,
  "layer_norm_eps": 1e-12, "rotary_emb_base": 1000})";

constexpr auto families = std::to_array<Family>({
    {"bert", "bert", convert_bert, bert_defaults, true},
    {"camembert", "bert", convert_roberta, roberta_defaults, true},
    {"deepseek_v2", "deepseek2", convert_deepseek_v2, deepseek_v2_defaults},
    {"deepseek_v3", "deepseek2", convert_deepseek_v3, deepseek_v3_defaults},
    {"falcon_mamba", "mamba", convert_falcon_mamba, mamba_defaults},
    {"gemma3_text", "gemma3", convert_gemma3, gemma3_defaults},
    {"gemma4_text", "gemma4", convert_gemma4, gemma4_defaults},
    {"gemma4_unified_text", "gemma4", convert_gemma4, gemma4_defaults},
    {"glm4_moe", "glm4moe", convert_glm4_moe, glm4_moe_defaults},
    {"glm4_moe_lite", "deepseek2", convert_deepseek_v3, glm4_moe_lite_defaults},
    {"gpt_oss", "gpt-oss", convert_gpt_oss, gpt_oss_defaults},
    {"granitemoehybrid", "granitehybrid", convert_granite_hybrid, granite_defaults},
    {"lfm2", "lfm2", convert_lfm2, lfm2_defaults},
    {"lfm2_moe", "lfm2moe", convert_lfm2_moe, lfm2_defaults},
    {"lfm3", "lfm3", convert_lfm3, lfm3_defaults},
    {"llama", "llama", convert_llama},
    {"mamba", "mamba", convert_mamba, mamba_defaults},
    {"mamba2", "mamba2", convert_mamba2, mamba2_defaults},
    {"ministral3", "mistral3", convert_ministral3, R"({"rms_norm_eps": 1e-5})"},
    {"mistral", "llama", convert_mistral},
    {"mixtral", "llama", convert_mixtral, R"({"rope_theta": 1e6, "rms_norm_eps": 1e-5})"},
    {"modernbert", "modern-bert", convert_modern_bert, modern_bert_defaults, true},
    {"nemotron_h", "nemotron_h", convert_nemotron_h, nemotron_defaults},
    {"nomic_bert", "nomic-bert", convert_nomic_bert, nomic_bert_defaults},
    {"phi3", "phi3", convert_phi3, R"({"rms_norm_eps": 1e-5})"},
    {"qwen2", "qwen2", convert_qwen2},
    {"qwen3", "qwen3", convert_qwen3},
    {"qwen3_moe", "qwen3moe", convert_qwen3_moe, R"({"norm_topk_prob": false})"},
    {"qwen3_next", "qwen3next", convert_qwen3_next, qwen35_defaults},
    {"qwen3_vl_text", "qwen3vl", convert_qwen3_vl, qwen3_vl_defaults},
    {"qwen3_vl_moe_text", "qwen3vlmoe", convert_qwen3_vl_moe, qwen3_vl_moe_defaults},
    {"qwen3_5_text", "qwen35", convert_qwen35, qwen35_defaults},
    {"qwen3_5_moe_text", "qwen35moe", convert_qwen35_moe, qwen35_defaults},
    {"qwen4_exp_text", "qwen4exp", convert_qwen4_exp, qwen4_defaults},
    {"roberta", "bert", convert_roberta, roberta_defaults, true},
    {"whisper", "whisper", nullptr},
    {"xlm-roberta", "bert", convert_roberta, roberta_defaults, true},
});

/// It gives the `model_type` of its layers, and has settings of its own.
constexpr Family dflash_drafter{"qwen3", "dflash", convert_dflash};

/// A small Gemma 4, with a projection from its model's state and one back to it.
constexpr Family gemma4_assistant{"gemma4_assistant", "gemma4-assistant", convert_gemma4_assistant,
                                  gemma4_defaults};

constexpr Family gemma_embedding{"gemma3_text", "gemma-embedding", convert_gemma_embedding,
                                 gemma3_defaults};

constexpr Family nemotron_with_experts{"nemotron_h", "nemotron_h_moe", convert_nemotron_h,
                                       nemotron_defaults};
constexpr Family plain_granite{"granitemoehybrid", "granite", convert_granite_hybrid,
                               granite_defaults};
constexpr Family plain_granite_with_experts{"granitemoehybrid", "granitemoe",
                                            convert_granite_hybrid, granite_defaults};

/// For some model types, GGUF's architecture depends on the settings.
const Family& find_variant(const Family& family, const JsonView& settings) {
  const auto lists = [&](std::string_view name, std::string_view type) {
    return std::ranges::any_of(settings[name].items(),
                               [&](const JsonView& item) { return item.text() == type; });
  };
  if (family.convert == convert_gemma3 && settings["use_bidirectional_attention"].flag_or(false)) {
    return gemma_embedding;
  }
  if (family.convert == convert_nemotron_h &&
      (lists("layers_block_type", "moe") ||
       settings["hybrid_override_pattern"].text_or("").find('E') != std::string_view::npos)) {
    return nemotron_with_experts;
  }
  if (family.convert == convert_granite_hybrid && !lists("layer_types", "mamba") &&
      !lists("layer_types", "linear_attention")) {
    return settings["num_local_experts"].number_or(0) != 0 ? plain_granite_with_experts
                                                           : plain_granite;
  }
  return family;  // NOLINT(bugprone-return-const-ref-from-parameter): every family is static.
}

/// Whether it has a head that scores a text. Throws UnsupportedError for any other task's.
bool is_reranker(const JsonView& whole, const Family& family) {
  bool ranks = false;
  for (const JsonView& name : whole["architectures"].items()) {
    if (name.text().ends_with("Classification") || name.text().ends_with("QuestionAnswering")) {
      // Without a list, `transformers` assumes two labels.
      ranks = family.has_rerankers && name.text().ends_with("SequenceClassification") &&
              whole["id2label"].members().size() == 1;
      require_supported(ranks, name);
    }
  }
  return ranks;
}

/// A model that also sees or hears nests the settings of its text model.
JsonView nested_settings(const JsonView& whole) {
  return whole["text_config"].or_else(whole["lfm"]);
}

const Family& find_family(const JsonView& whole) {
  if (whole["quantization_config"]) {
    throw UnsupportedError("{} describes quantised weights; use the model's F16 or BF16 original",
                           whole.source());
  }
  const JsonView model_type = nested_settings(whole).or_else(whole)["model_type"];
  if (whole["dflash_config"]) {
    require_supported(model_type.text() == dflash_drafter.model_type, model_type);
    return dflash_drafter;
  }
  if (const std::string_view own = whole["model_type"].text_or("");
      own == "gemma4_assistant" || own == "gemma4_unified_assistant") {
    return gemma4_assistant;
  }
  const auto* found = std::ranges::find(families, model_type.text(), &Family::model_type);
  if (found == families.end()) {
    std::array<std::string, families.size()> names;
    std::ranges::transform(families, names.begin(), &Family::model_type);
    throw UnsupportedError(
        "{}, a family that Kamerton does not convert; choose a model of one of: {}",
        model_type.describe(), join(names));
  }
  return find_variant(*found, nested_settings(whole).or_else(whole));
}

/// `absent_bytes` is as for TensorMapper.
SourceModel read_model(const fs::path& folder, std::optional<std::uint64_t> absent_bytes) {
  if (is_absent(folder / "config.json")) {
    throw FileError("{} has no config.json; give a GGUF file or the folder of a Hugging Face model",
                    folder.string());
  }
  SourceModel model{Metadata(folder.string())};
  const JsonView whole = JsonView::read(folder / "config.json");
  const JsonView generation = JsonView::read_optional(folder / "generation_config.json");
  const JsonView nested = nested_settings(whole);
  const JsonView text = nested.or_else(whole);
  const Family& family = find_family(whole);
  const bool ranks = is_reranker(whole, family);
  std::error_code ignored;
  const std::string name = fs::canonical(folder, ignored).filename().string();
  if (family.convert == nullptr) {
    TensorMapper tensors(folder, absent_bytes);
    convert_whisper(whole, tensors, model.metadata);
    convert_alignment_heads(whole, generation, model.metadata);
    model.metadata.set("general.name", name);
    tensors.finish(family.model_type, false, model);
    convert_tokenizer(folder, whole, generation, size_of(whole["vocab_size"]), model);
    return model;
  }
  ModelConfig config(text, family.defaults, family.architecture, model);
  config.whole = whole;
  config.tied_output = whole["tie_word_embeddings"].flag_or(config.tied_output);
  const std::vector<SourceTensor> steps = convert_sentence_steps(folder, config);
  config.ranks = ranks;
  if (ranks) {
    config.set("pooling_type", rank_pooling);
  }
  model.metadata.set("general.name", name);
  convert_sampling(generation, model.metadata);
  // Tensors first: their shapes prove the vocabulary's size before memory is set aside for it.
  TensorMapper tensors(folder, absent_bytes);
  family.convert(config, tensors);
  tensors.finish(family.model_type, static_cast<bool>(nested), model);
  model.tensors.insert(model.tensors.end(), steps.begin(), steps.end());
  // A drafter needs no tokenizer, and seldom has one.
  const JsonView drafter = whole["dflash_config"];
  if (!drafter || !is_absent(folder / "tokenizer.json")) {
    convert_tokenizer(folder, whole["eos_token_id"] ? whole : text, generation, config.tokens,
                      model);
  }
  if (ranks) {
    convert_pair_template(folder, model.metadata);
  }
  if (drafter) {
    const std::int64_t mask = drafter["mask_token_id"].integer(0, config.tokens - 1);
    model.metadata.set("tokenizer.ggml.mask_token_id", static_cast<std::uint32_t>(mask));
  }
  return model;
}

}  // namespace

TensorMapper map_names(std::string_view architecture, const JsonView& settings) {
  const auto* family = std::ranges::find(families, architecture, &Family::architecture);
  for (const Family* variant :
       {&gemma_embedding, &nemotron_with_experts, &plain_granite, &plain_granite_with_experts}) {
    family = architecture == variant->architecture ? variant : family;
  }
  if (family == families.end() || family->convert == nullptr) {
    throw UnsupportedError("Kamerton reads no {} checkpoints; use a GGUF file", architecture);
  }
  SourceModel unused;
  ModelConfig config(settings, family->defaults, architecture, unused);
  TensorMapper tensors;
  family->convert(config, tensors);
  return tensors;
}

void check_family(const fs::path& config) {
  const JsonView whole = JsonView::read(config);
  is_reranker(whole, find_family(whole));
}

void check_checkpoint(const fs::path& folder, std::uint64_t weight_bytes) {
  read_model(folder, weight_bytes);
}

SourceModel read_checkpoint(const fs::path& folder) {
  SourceModel model = read_model(folder, std::nullopt);
  model.metadata.set("kamerton.converter_version", converter_version);
  return model;
}

}  // namespace kamerton::hub
