#include "models/model.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "base/error.h"
#include "base/log.h"
#include "formats/diagnosis.h"
#include "models/families.h"
#include "models/hadamard.h"
#include "models/keys.h"

namespace kamerton {
namespace {

struct Family {
  std::string_view name;
  Program (*build)(ModelReader&);
  void (*read_head)(ModelReader&, Model&) = nullptr;
  std::span<const std::string_view> own_keys;  ///< Those that other families refuse.
};

constexpr auto deepseek2_keys = std::to_array<std::string_view>(
    {"attention.kv_lora_rank", "attention.q_lora_rank", "attention.temperature_length",
     "attention.temperature_scale", "rope.scaling.yarn_log_multiplier"});
constexpr auto gemma4_keys = std::to_array<std::string_view>({"attention.shared_kv_layers"});
constexpr auto granite_keys =
    std::to_array<std::string_view>({"embedding_scale", "logit_scale", "residual_scale"});
constexpr auto mamba_keys = std::to_array<std::string_view>({"ssm.dt_b_c_rms"});
constexpr auto mistral3_keys = std::to_array<std::string_view>(
    {"attention.temperature_scale", "rope.scaling.yarn_log_multiplier"});
constexpr auto qwen4_keys = std::to_array<std::string_view>(
    {"attention.compress_ratios", "attention.indexer.head_count", "attention.indexer.key_length",
     "attention.indexer.top_k", "hyper_connection.count", "hyper_connection.low_rank",
     "ple.conv_kernel", "ple.eos_token_id", "ple.head_offsets", "ple.head_vocab_sizes",
     "ple.heads_per_ngram", "ple.image_token_id", "ple.layer_multipliers", "ple.layers",
     "ple.ngram_size"});

constexpr auto families = std::to_array<Family>({
    {"bert", build_bert, read_bert_head},
    {"deepseek2", build_deepseek2, nullptr, deepseek2_keys},
    {"gemma-embedding", build_gemma_embedding},
    {"gemma3", build_gemma3},
    {"gemma4", build_gemma4, nullptr, gemma4_keys},
    {"glm4moe", build_glm4_moe},
    {"gpt-oss", build_gpt_oss},
    {"granite", build_granite, nullptr, granite_keys},
    {"granitehybrid", build_granite, nullptr, granite_keys},
    {"granitemoe", build_granite, nullptr, granite_keys},
    {"lfm2", build_lfm2},
    {"lfm2moe", build_lfm2_moe},
    {"lfm3", build_lfm3},
    {"llama", build_llama},
    {"mamba", build_mamba, nullptr, mamba_keys},
    {"mamba2", build_mamba2},
    {"mistral3", build_mistral3, nullptr, mistral3_keys},
    {"modern-bert", build_modern_bert, read_modern_bert_head},
    {"nemotron_h", build_nemotron_h},
    {"nemotron_h_moe", build_nemotron_h},
    {"nomic-bert", build_nomic_bert},
    {"phi3", build_phi3},
    {"qwen2", build_qwen2},
    {"qwen3", build_qwen3, read_qwen3_head},
    {"qwen3moe", build_qwen3_moe},
    {"qwen3next", build_qwen3_next},
    {"qwen3vl", build_qwen3_vl, read_qwen3_head},
    {"qwen3vlmoe", build_qwen3_vl_moe},
    {"qwen35", build_qwen35},
    {"qwen35moe", build_qwen35_moe},
    {"qwen4exp", build_qwen4_exp, nullptr, qwen4_keys},
});

/// Explains the GGUF files that lie beside a model in its repository.
void reject_companion(const Metadata& metadata) {
  constexpr auto companions = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"adapter", "a LoRA adapter"},
      {"clip", "a projector for images or sound"},
      {"controlvector", "a control vector"},
      {"dflash", "a drafter for -md"},
      {"dspark", "a drafter"},
      {"eagle3", "a drafter"},
      {"gemma4-assistant", "a drafter for -md"},
      {"imatrix", "an importance matrix"},
  });
  for (const auto& [name, what] : companions) {
    if (metadata.get<std::string_view>("general.type", "") == name ||
        metadata.get<std::string_view>("general.architecture", "") == name) {
      throw UnsupportedError("{} is {}, not a model; give the model that it belongs to{}",
                             metadata.source(), what,
                             name == "adapter" ? ", and this to --lora" : "");
    }
  }
}

const Family& find_family(const Metadata& metadata) {
  reject_companion(metadata);
  const auto name = metadata.get<std::string_view>("general.architecture");
  const auto* found = std::ranges::find(families, name, &Family::name);
  if (found != families.end()) {
    return *found;
  }
  if (name == "whisper") {
    throw UnsupportedError(
        "{} is a speech model; give it to `kamerton transcribe`, `serve` or `bench`",
        metadata.source());
  }
  std::string known;
  for (const Family& family : families) {
    known.append(known.empty() ? "" : ", ").append(family.name);
  }
  throw UnsupportedError(
      "{}: general.architecture is {}, a family that Kamerton does not run; use a model of one "
      "of: {}",
      metadata.source(), quote(name), known);
}

Model build(const Family& family, ModelReader& reader, std::span<const Tensor> tensors) {
  Model model{.family = std::string(family.name), .program = family.build(reader)};
  if (reader.ranks() && family.read_head != nullptr) {
    family.read_head(reader, model);
  } else if (model.embeds() && !reader.ranks()) {
    model.pooling = reader.pooling().value_or(Pooling::mean);
  }
  reader.check_all_used();
  apply_hadamard_keys(reader, tensors, model.program);
  model.program.validate();

  const auto embed = std::ranges::find_if(
      model.program.ops, [](const Op& op) { return std::holds_alternative<EmbedOp>(op); });
  model.vocabulary = static_cast<int>(std::get<EmbedOp>(*embed).table.rows());
  model.trained_context = reader.count("context_length");
  for (const Tensor& tensor : tensors) {
    if (reader.has_tensor(tensor.name)) {
      model.parameters += tensor.elements();
      model.weight_bytes += tensor.bytes.size();
    }
  }
  return model;
}

}  // namespace

Model build_model(const Metadata& metadata, std::span<const Tensor> tensors,
                  const RopeOverrides& rope) {
  const Family& family = find_family(metadata);
  if (tensors.empty()) {
    throw FileError("{} holds no weights, so it can only tokenize; use a full model",
                    metadata.source());
  }
  ModelReader reader(metadata, tensors, family.name, rope);
  check_keys(reader, family.own_keys);
  Model model = build(family, reader, tensors);
  if (const std::size_t count = tensors.size() - reader.tensor_count() - reader.head_tensor_count();
      count > 0) {
    log::info("{}: {} tensors play no part in the text model, and are left out", metadata.source(),
              count);
  }
  return model;
}

Model build_model_with_head(const Metadata& metadata, std::span<const Tensor> tensors,
                            const RopeOverrides& rope) {
  const Family& family = find_family(metadata);
  ModelReader reader(metadata, tensors, family.name, rope);
  reader.want_draft_head();
  Model model = build(family, reader, tensors);
  if (!model.has_draft_head()) {
    throw UnsupportedError("{}: Kamerton runs no MTP head for this {} model", metadata.source(),
                           family.name);
  }
  return model;
}

}  // namespace kamerton
