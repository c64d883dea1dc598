#include <algorithm>
#include <set>
#include <system_error>

#include "base/log.h"
#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/safetensors.h"
#include "hub/convert/model_config.h"
#include "hub/convert/source_model.h"
#include "hub/convert/tokenizer_files.h"
#include "hub/names.h"

namespace kamerton::hub {
namespace {

namespace fs = std::filesystem;

using Shape = std::vector<std::int64_t>;

/// In PyTorch's order, slowest dimension first.
std::string show(const Shape& shape) {
  std::vector<std::string> lengths(shape.size());
  std::transform(shape.rbegin(), shape.rend(), lengths.begin(),
                 [](std::int64_t length) { return std::to_string(length); });
  return fmt::format("[{}]", join(lengths));
}

SourceTensor float_vector(std::string name, std::span<const float> values) {
  const auto bytes = std::as_bytes(values);
  const auto storage = Storage::adopt({bytes.begin(), bytes.end()});
  return {{std::move(name), WeightFormat::f32, {std::ssize(values)}, storage->bytes(), storage}};
}

/// Gives each tensor that config.json calls for its GGUF name, and accounts for all the others.
class TensorMapper {
 public:
  TensorMapper(const fs::path& folder, const ModelConfig& config)
      : source_(folder.string()), config_(config), stored_(read_safetensors(folder)) {}

  std::vector<SourceTensor> run() && {
    const Shape table{config_.width, config_.tokens};
    add("model.embed_tokens.weight", "token_embd.weight", table);
    if (!config_.rope_divisors.empty()) {
      tensors_.push_back(float_vector("rope_freqs.weight", config_.rope_divisors));
    }
    for (std::uint32_t layer = 0; layer < config_.layers; ++layer) {
      add_layer(fmt::format("model.layers.{}.", layer), fmt::format("blk.{}.", layer));
    }
    add("model.norm.weight", "output_norm.weight", {config_.width});
    if (config_.tied_output) {
      // Some checkpoints store the shared matrix twice.
      used_.emplace("lm_head.weight");
    } else {
      add("lm_head.weight", "output.weight", table);
    }
    reject_unused();
    return std::move(tensors_);
  }

 private:
  void add_layer(const std::string& from, const std::string& to) {
    const Family& family = config_.family;
    const std::int64_t width = config_.width;
    const std::int64_t hidden = config_.hidden_width;
    const std::int64_t head = config_.head_width;
    const std::int64_t queries = config_.heads * head;
    const std::int64_t keys = config_.kv_heads * head;
    const std::int64_t rotary_rows = family.adjacent_rope_pairs ? head : 0;
    const bool qkv_bias = family.always_qkv_bias || config_.attention_bias;
    const bool mlp_bias = config_.feed_forward_bias;

    add(from + "input_layernorm.weight", to + "attn_norm.weight", {width});
    add_linear(from + "self_attn.q_proj", to + "attn_q", {width, queries}, qkv_bias, rotary_rows);
    add_linear(from + "self_attn.k_proj", to + "attn_k", {width, keys}, qkv_bias, rotary_rows);
    add_linear(from + "self_attn.v_proj", to + "attn_v", {width, keys}, qkv_bias);
    if (family.head_norms) {
      add(from + "self_attn.q_norm.weight", to + "attn_q_norm.weight", {head});
      add(from + "self_attn.k_norm.weight", to + "attn_k_norm.weight", {head});
    }
    add_linear(from + "self_attn.o_proj", to + "attn_output", {queries, width},
               config_.attention_bias && !family.always_qkv_bias);
    add(from + "post_attention_layernorm.weight", to + "ffn_norm.weight", {width});
    add_linear(from + "mlp.gate_proj", to + "ffn_gate", {width, hidden}, mlp_bias);
    add_linear(from + "mlp.up_proj", to + "ffn_up", {width, hidden}, mlp_bias);
    add_linear(from + "mlp.down_proj", to + "ffn_down", {hidden, width}, mlp_bias);
  }

  void add_linear(const std::string& from, const std::string& to, const Shape& shape, bool has_bias,
                  std::int64_t rotary_head_rows = 0) {
    SourceTensor matrix{take(from + ".weight", shape), rotary_head_rows};
    matrix.tensor.name = to + ".weight";
    tensors_.push_back(matrix);
    if (has_bias) {
      const std::vector<float> stored = take(from + ".bias", {shape.back()}).to_floats();
      std::vector<float> bias(stored.size());
      for (std::int64_t row = 0; row < std::ssize(bias); ++row) {
        bias[row] = stored[matrix.source_row(row)];
      }
      tensors_.push_back(float_vector(to + ".bias", bias));
    }
  }

  void add(const std::string& from, std::string to, const Shape& shape) {
    tensors_.push_back({take(from, shape)});
    tensors_.back().tensor.name = std::move(to);
  }

  const Tensor& take(const std::string& name, const Shape& shape) {
    const Tensor* tensor = stored_.find(name);
    if (tensor == nullptr) {
      throw FileError("{} lacks the tensor {}; download the whole model again", source_, name);
    }
    if (tensor->shape != shape) {
      throw FileError(
          "{}: tensor {} is {}, but config.json implies {}; use the weights' own config.json",
          source_, name, show(tensor->shape), show(shape));
    }
    used_.insert(name);
    return *tensor;
  }

  void reject_unused() const {
    for (const Tensor& tensor : stored_.all()) {
      // Old checkpoints store the RoPE frequencies, which follow from config.json.
      if (!used_.contains(tensor.name) && !tensor.name.ends_with(".rotary_emb.inv_freq")) {
        throw UnsupportedError(
            "{}: tensor {} is no part of the {} model that config.json describes; use a GGUF of "
            "the model",
            source_, quote(tensor.name), config_.family.model_type);
      }
    }
  }

  std::string source_;
  const ModelConfig& config_;
  TensorSet stored_;
  std::set<std::string> used_;
  std::vector<SourceTensor> tensors_;
};

}  // namespace

SourceModel read_checkpoint(const fs::path& folder) {
  if (is_absent(folder / "config.json")) {
    throw FileError("{} has no config.json; give a GGUF file or the folder of a Hugging Face model",
                    folder.string());
  }
  SourceModel model{Metadata(folder.string())};
  const JsonView json = JsonView::read(folder / "config.json");
  const JsonView generation = JsonView::read_optional(folder / "generation_config.json");
  const ModelConfig config = convert_config(json, model.metadata);
  if (config.limiting_window) {
    log::info("the context length becomes {}, the model's sliding window", *config.limiting_window);
  }
  std::error_code ignored;
  model.metadata.set("general.name", fs::canonical(folder, ignored).filename().string());
  convert_sampling(generation, model.metadata);
  // Tensors first: their shapes prove the vocabulary's size before memory is set aside for it.
  model.tensors = TensorMapper(folder, config).run();
  convert_tokenizer(folder, json, generation, config.tokens, model.metadata);
  return model;
}

}  // namespace kamerton::hub
