#include "models/tiny_model.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/storage.h"

namespace kamerton::test {

// NOLINTNEXTLINE(bugprone-random-generator-seed): every run is to have the same weights.
TinyModel::TinyModel(const std::string& family) : family_(family) {
  metadata.set("general.architecture", family);
  metadata.set(family + ".block_count", layers);
  metadata.set(family + ".context_length", 512);
  metadata.set(family + ".embedding_length", width);
  metadata.set(family + ".attention.head_count", width / head_width);
  metadata.set(family + ".attention.head_count_kv", 1);
  add_vocabulary();

  set_tensor("token_embd.weight", {width, vocabulary});
  if (family == "bert") {
    set_tensor("position_embd.weight", {width, 512});
  } else if (family.starts_with("qwen35")) {
    metadata.set(family + ".full_attention_interval", layers);
  } else if (family.starts_with("lfm2")) {
    metadata.set_array<std::int32_t>(family + ".attention.head_count_kv", {0, 0, 1});
  }
  add_norm(family == "bert" || family.starts_with("lfm2") ? "token_embd_norm" : "output_norm");
  for (int layer = 0; layer < layers; ++layer) {
    add_layer(layer);
  }
}

void TinyModel::add_layer(int layer) {
  const std::string block = fmt::format("blk.{}.", layer);
  const bool qwen35 = family_.starts_with("qwen35");
  if (qwen35 && layer + 1 < layers) {
    add_delta_net(block);
  } else if (family_.starts_with("lfm2") && layer + 1 < layers) {
    add_short_conv(block);
  } else {
    add_attention(block);
  }
  if (family_ == "bert") {
    add_norm(block + "attn_output_norm");
    add_norm(block + "layer_output_norm");
  } else {
    add_norm(block + "attn_norm");
    add_norm(block + (qwen35 ? "post_attention_norm" : "ffn_norm"));
  }
  if (family_ == "gemma3") {
    add_norm(block + "post_attention_norm");
    add_norm(block + "post_ffw_norm");
  }
  if (family_.ends_with("moe")) {
    add_experts(block);
  } else {
    metadata.set(family_ + ".feed_forward_length", feed_forward);
    add_feed_forward(block, "");
  }
}

void TinyModel::add_norm(const std::string& stem) {
  const bool centered = family_ == "bert";
  metadata.set(family_ + ".attention.layer_norm_" + (centered ? "epsilon" : "rms_epsilon"), 1e-5F);
  set_tensor(stem + ".weight", {width});
  if (centered) {
    set_tensor(stem + ".bias", {width});
  }
}

void TinyModel::add_attention(const std::string& block) {
  const int queries = family_.starts_with("qwen35") ? 2 * width : width;
  for (const auto& [stem, rows] :
       {std::pair{"attn_q", queries}, {"attn_k", head_width}, {"attn_v", head_width}}) {
    set_tensor(block + stem + ".weight", {width, rows});
    if (family_ == "qwen2") {
      set_tensor(block + stem + ".bias", {rows});
    }
  }
  if (family_ != "llama" && family_ != "qwen2" && family_ != "bert") {
    set_tensor(block + "attn_q_norm.weight", {head_width});
    set_tensor(block + "attn_k_norm.weight", {head_width});
  }
  set_tensor(block + "attn_output.weight", {width, width});
}

void TinyModel::add_delta_net(const std::string& block) {
  constexpr int heads = width / head_width;
  metadata.set(family_ + ".ssm.conv_kernel", 4);
  metadata.set(family_ + ".ssm.group_count", 1);
  metadata.set(family_ + ".ssm.state_size", head_width);
  metadata.set(family_ + ".ssm.time_step_rank", heads);
  metadata.set(family_ + ".ssm.inner_size", width);
  set_tensor(block + "attn_qkv.weight", {width, 2 * head_width + width});
  set_tensor(block + "ssm_conv1d.weight", {4, 2 * head_width + width});
  set_tensor(block + "attn_gate.weight", {width, width});
  set_tensor(block + "ssm_alpha.weight", {width, heads});
  set_tensor(block + "ssm_beta.weight", {width, heads});
  set_tensor(block + "ssm_a", {heads});
  set_tensor(block + "ssm_dt.bias", {heads});
  set_tensor(block + "ssm_norm.weight", {head_width});
  set_tensor(block + "ssm_out.weight", {width, width});
}

void TinyModel::add_short_conv(const std::string& block) {
  metadata.set(family_ + ".shortconv.l_cache", 3);
  set_tensor(block + "shortconv.in_proj.weight", {width, std::int64_t{3} * width});
  set_tensor(block + "shortconv.conv.weight", {3, width});
  set_tensor(block + "shortconv.out_proj.weight", {width, width});
}

void TinyModel::add_feed_forward(const std::string& block, const std::string& suffix, int experts) {
  const auto add = [&](std::string_view stem, std::vector<std::int64_t> shape) {
    shape.insert(shape.end(), experts > 1 ? 1 : 0, experts);
    set_tensor(fmt::format("{}{}{}.weight", block, stem, suffix), std::move(shape));
  };
  if (family_ != "bert") {
    add("ffn_gate", {width, feed_forward});
  }
  add("ffn_up", {width, feed_forward});
  add("ffn_down", {feed_forward, width});
}

void TinyModel::add_experts(const std::string& block) {
  constexpr int experts = 4;
  metadata.set(family_ + ".expert_count", experts);
  metadata.set(family_ + ".expert_used_count", 2);
  metadata.set(family_ + ".expert_feed_forward_length", feed_forward);
  set_tensor(block + "ffn_gate_inp.weight", {width, experts});
  add_feed_forward(block, "_exps", experts);
  if (family_ == "lfm2moe") {
    metadata.set(family_ + ".expert_gating_func", 2);
    set_tensor(block + "exp_probs_b.bias", {experts});
  } else if (family_ == "qwen35moe") {
    metadata.set(family_ + ".expert_shared_feed_forward_length", feed_forward);
    set_tensor(block + "ffn_gate_inp_shexp.weight", {width});
    add_feed_forward(block, "_shexp");
  }
}

void TinyModel::set_tensor(const std::string& name, std::vector<std::int64_t> shape) {
  Tensor tensor{.name = name, .shape = std::move(shape)};
  std::vector<float> values(tensor.elements());
  const float vector_mean = name.ends_with("ssm_a") ? -1 : 1;
  std::normal_distribution<float> normal(tensor.shape.size() == 1 ? vector_mean : 0, 0.15F);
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
