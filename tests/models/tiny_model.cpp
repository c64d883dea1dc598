#include "models/tiny_model.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/storage.h"

namespace kamerton::test {

TinyModel::TinyModel(const std::string& family) {
  metadata.set("general.architecture", family);
  metadata.set(family + ".block_count", layers);
  metadata.set(family + ".context_length", 512);
  metadata.set(family + ".embedding_length", width);
  metadata.set(family + ".feed_forward_length", feed_forward);
  metadata.set(family + ".attention.head_count", width / head_width);
  metadata.set(family + ".attention.head_count_kv", 1);
  metadata.set(family + ".attention.layer_norm_rms_epsilon", 1e-5F);
  add_vocabulary();

  set_tensor("token_embd.weight", {width, vocabulary});
  set_tensor("output_norm.weight", {width});
  for (int layer = 0; layer < layers; ++layer) {
    const std::string block = fmt::format("blk.{}.", layer);
    for (const auto& [stem, rows] :
         {std::pair{"attn_q", width}, {"attn_k", head_width}, {"attn_v", head_width}}) {
      set_tensor(block + stem + ".weight", {width, rows});
      if (family == "qwen2") {
        set_tensor(block + stem + ".bias", {rows});
      }
    }
    if (family == "qwen3") {
      set_tensor(block + "attn_q_norm.weight", {head_width});
      set_tensor(block + "attn_k_norm.weight", {head_width});
    }
    set_tensor(block + "attn_norm.weight", {width});
    set_tensor(block + "attn_output.weight", {width, width});
    set_tensor(block + "ffn_norm.weight", {width});
    set_tensor(block + "ffn_gate.weight", {width, feed_forward});
    set_tensor(block + "ffn_up.weight", {width, feed_forward});
    set_tensor(block + "ffn_down.weight", {feed_forward, width});
  }
}

void TinyModel::set_tensor(const std::string& name, std::vector<std::int64_t> shape) {
  Tensor tensor{.name = name, .shape = std::move(shape)};
  std::vector<float> values(tensor.elements());
  std::normal_distribution<float> normal(tensor.shape.size() == 1 ? 1 : 0, 0.15F);
  std::ranges::generate(values, [&] { return normal(random_); });
  const auto bytes = std::as_bytes(std::span(values));
  tensor.storage = Storage::adopt({bytes.begin(), bytes.end()});
  tensor.bytes = tensor.storage->bytes();
  erase_tensor(name);
  tensors.push_back(std::move(tensor));
}

void TinyModel::erase_tensor(const std::string& name) {
  std::erase_if(tensors, [&](const Tensor& tensor) { return tensor.name == name; });
}

Model TinyModel::build(const RopeOverrides& rope) const {
  return build_model(metadata, tensors, rope);
}

void TinyModel::add_vocabulary() {
  std::vector<std::string> spellings(end);
  for (int byte = 0; byte < end; ++byte) {
    spellings[byte] = fmt::format("<0x{:02X}>", byte);
  }
  std::vector<std::int32_t> kinds(end, 6);
  spellings.insert(spellings.end(), {"<|im_end|>", "<think>", "</think>", "?\n"});
  kinds.insert(kinds.end(), {3, 4, 4, 1});
  metadata.set("tokenizer.ggml.model", "llama");
  metadata.set_array("tokenizer.ggml.tokens", spellings);
  metadata.set_array("tokenizer.ggml.token_type", kinds);
  metadata.set_array("tokenizer.ggml.scores", std::vector<float>(vocabulary));
  metadata.set("tokenizer.ggml.add_space_prefix", false);
  metadata.set("tokenizer.ggml.add_bos_token", false);
  metadata.set<std::int32_t>("tokenizer.ggml.eos_token_id", end);
}

}  // namespace kamerton::test
