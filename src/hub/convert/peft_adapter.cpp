// Adapters as `peft` saves them.

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <new>

#include "base/log.h"
#include "formats/diagnosis.h"
#include "formats/json_view.h"
#include "formats/safetensors.h"
#include "hub/convert/adapter.h"
#include "hub/convert/families.h"

namespace kamerton::hub {
namespace {

bool is_one_of(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, text) != words.end();
}

/// Whether a setting makes the adapter compute something other than plain LoRA. Each variant has a
/// `use_` switch or a `_config` object, so this refuses those that are yet to come as well.
bool selects_variant(std::string_view key, const JsonView& value) {
  if (key == "init_lora_weights") {
    // Others, such as PiSSA, change the model's own weights when they are loaded.
    return value.is_text() && !is_one_of(value.text(), {"gaussian", "eva", "orthogonal"});
  }
  if (is_one_of(key, {"alora_invocation_tokens", "layer_replication", "target_parameters"})) {
    return !value.items().empty();
  }
  if (key == "invocation_string" || key == "use_bdlora") {
    return static_cast<bool>(value);
  }
  if (key.starts_with("use_")) {
    return key != "use_rslora" && value.flag_or(false);
  }
  const bool only_for_training =
      is_one_of(key, {"astra_config", "corda_config", "eva_config", "loftq_config",
                      "lora_ga_config", "megatron_config", "runtime_config", "velora_config"});
  return key.ends_with("_config") && !only_for_training && !value.members().empty();
}

void require_plain_lora(const JsonView& config) {
  if (config["peft_type"].text() != "LORA") {
    refuse_adapter(config["peft_type"].describe());
  }
  for (const auto& [key, value] : config.members()) {
    if (selects_variant(key, value)) {
      refuse_adapter(value.describe());
    }
  }
}

/// Each module's alpha: that of the first expression in `alpha_pattern` to match whole parts at the
/// end of its name, or else `lora_alpha`.
class Alphas {
 public:
  explicit Alphas(const JsonView& config) : usual_(config["lora_alpha"].number()) {
    if (!match_) {
      throw std::bad_alloc();
    }
    for (const auto& [key, value] : config["alpha_pattern"].members()) {
      const std::string whole = fmt::format(R"((.*\.)?({})$)", key);
      int error = 0;
      PCRE2_SIZE offset = 0;
      Code code(
          pcre2_compile(units_of(whole), whole.size(), PCRE2_ANCHORED, &error, &offset, nullptr),
          pcre2_code_free);
      if (!code) {
        throw FileError("{}: {} in alpha_pattern is no regular expression; correct it",
                        config.source(), quote(key));
      }
      patterns_.push_back({std::move(code), value});
    }
  }

  [[nodiscard]] double of(std::string_view module) const {
    for (const auto& [code, alpha] : patterns_) {
      const int result =
          pcre2_match(code.get(), units_of(module), module.size(), 0, 0, match_.get(), nullptr);
      if (result >= 0) {
        return alpha.number();
      }
      if (result != PCRE2_ERROR_NOMATCH) {
        throw FileError("{}, but its expression takes too long to match; simplify it",
                        alpha.describe());
      }
    }
    return usual_;
  }

 private:
  using Code = std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)>;

  struct Pattern {
    Code code;
    JsonView alpha;
  };

  static PCRE2_SPTR units_of(std::string_view text) {
    return reinterpret_cast<PCRE2_SPTR>(text.data());
  }

  double usual_;
  std::vector<Pattern> patterns_;
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match_{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
};

/// As config.json names a layer's mixer. A layer that has none is named for its other block.
std::string_view layer_type(std::span<const Op> ops) {
  std::string_view type = "mlp";
  for (const Op& op : ops) {
    if (std::holds_alternative<AttentionOp>(op) || std::holds_alternative<LatentAttentionOp>(op)) {
      return "full_attention";
    }
    if (std::holds_alternative<DeltaNetOp>(op) || std::holds_alternative<ScanOp>(op)) {
      return "linear_attention";
    }
    if (std::holds_alternative<ShortConvOp>(op)) {
      return "conv";
    }
    type = std::holds_alternative<ExpertsOp>(op) ? "moe" : type;
  }
  return type;
}

/// The settings of the model's config.json that decide its tensors' names and the order of their
/// rows. The other sizes decide only shapes, which are checked against the model itself.
std::string outline_config(const Program& program) {
  std::string layer_types;
  std::string delta_heads;
  std::string ngram_layer;
  int head_width = 2;
  bool low_rank_queries = false;
  bool latent_experts = false;
  std::size_t dense_layers = program.layers.size();
  for (int number = 1; const OpRange layer : program.layers) {
    for (const Op& op : program.slice(layer)) {
      if (const auto* attention = std::get_if<AttentionOp>(&op)) {
        head_width = attention->heads.width;
      } else if (const auto* delta = std::get_if<DeltaNetOp>(&op)) {
        delta_heads = fmt::format(
            R"("linear_num_key_heads": {}, "linear_key_head_dim": {},
               "linear_num_value_heads": {}, "linear_value_head_dim": {},)",
            delta->key_heads, delta->key_width, delta->value_heads, delta->value_width);
      } else if (const auto* linear = std::get_if<LinearOp>(&op)) {
        const std::string& name = linear->projections.front().weights.name;
        low_rank_queries |= name.ends_with(".attn_q_a.weight");
        latent_experts |= name.ends_with(".ffn_latent_up.weight");
        ngram_layer = name.ends_with(".ple_key.weight") ? std::to_string(number) : ngram_layer;
      } else if (std::holds_alternative<ExpertsOp>(op)) {
        --dense_layers;
      }
    }
    layer_types +=
        fmt::format(R"({}"{}")", number++ == 1 ? "" : ",", layer_type(program.slice(layer)));
  }
  const auto size_if = [](bool present) { return present ? "1" : "null"; };
  return fmt::format(
      R"({{"num_hidden_layers": {0}, "layer_types": [{1}], "num_dense_layers": {2},
          "head_dim": {3}, {4} "q_lora_rank": {5}, "moe_latent_size": {6}, "num_local_experts": {7},
          "ple_layer_ids": [{8}], "ple_embed_dim": 16, "eos_token_id": 0,
          "hidden_size": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 1,
          "intermediate_size": 1, "max_position_embeddings": 1, "partial_rotary_factor": 1,
          "type_vocab_size": 1, "num_experts": 1, "num_experts_per_tok": 1, "conv_L_cache": 1,
          "moe_intermediate_size": 1, "shared_expert_intermediate_size": 1,
          "linear_conv_kernel_dim": 1, "n_routed_experts": 1, "first_k_dense_replace": {2},
          "hidden_size_per_layer_input": 1, "output_gate_type": "sigmoid", "indexer_n_heads": 1,
          "indexer_kv_heads": 1, "indexer_head_dim": 1, "indexer_budget": 1,
          "indexer_compress_ratio": 1}})",
      program.layers.size(), layer_types, dense_layers, head_width, delta_heads,
      size_if(low_rank_queries), size_if(latent_experts),
      size_if(dense_layers < program.layers.size()), ngram_layer);
}

/// The tensors that change the text model.
std::vector<Tensor> read_trained_tensors(const std::filesystem::path& path) {
  const TensorSet stored = read_safetensors_file(path);
  const auto in_text_part = [](const Tensor& tensor) {
    return tensor.name.find("language_model.") != std::string::npos;
  };
  const bool has_parts = std::ranges::any_of(stored.all(), in_text_part);
  std::vector<Tensor> tensors;
  std::ranges::copy_if(stored.all(), std::back_inserter(tensors), [&](const Tensor& tensor) {
    // Beside the pair for a token table or an output matrix lies a copy of the untrained matrix.
    return !tensor.name.ends_with(".base_layer.weight") &&
           (!has_parts || in_text_part(tensor) ||
            tensor.name.find("lm_head.") != std::string::npos);
  });
  if (const std::size_t count = stored.all().size() - tensors.size(); count > 0) {
    log::info("{}: {} tensors are the model's own or no part of its text model, and are left out",
              path.string(), count);
  }
  return tensors;
}

}  // namespace

std::vector<SourceTerm> read_peft_adapter(const std::filesystem::path& folder, const Model& model) {
  for (const std::string_view name : {peft_config_name, peft_weights_name}) {
    if (is_absent(folder / name)) {
      throw FileError("{} has no {}; give the folder that peft's save_pretrained writes",
                      folder.string(), name);
    }
  }
  const JsonView config = JsonView::read(folder / peft_config_name);
  require_plain_lora(config);
  const Alphas alphas(config);
  const bool stabilised = config["use_rslora"].flag_or(false);
  const TensorMapper mapper =
      map_names(model.family, JsonView::parse("the model", outline_config(model.program)));

  constexpr std::array endings{TermEndings{".lora_A.weight", ".lora_B.weight"},
                               TermEndings{".lora_embedding_A", ".lora_embedding_B"}};
  const std::filesystem::path weights = folder / peft_weights_name;
  std::vector<SourceTerm> terms =
      pair_tensors(weights.string(), read_trained_tensors(weights), endings);
  for (SourceTerm& term : terms) {
    if (constexpr std::string_view wrapper = "base_model.model."; term.name.starts_with(wrapper)) {
      term.name.erase(0, wrapper.size());
    }
    if (const TensorMapper::Mapping* mapping = mapper.find_mapping(term.name + ".weight")) {
      term.matrix = mapping->to;
      term.edits = mapping->edits;
    }
    // The tensors show the rank, so `rank_pattern` has nothing to add.
    const auto rank = static_cast<double>(term.up.columns());
    term.factor = alphas.of(term.name) / (stabilised ? std::sqrt(rank) : rank);
  }
  return terms;
}

}  // namespace kamerton::hub
