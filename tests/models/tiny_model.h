#pragma once

#include <random>
#include <string>
#include <vector>

#include "formats/gguf/metadata.h"
#include "models/model.h"

namespace kamerton::test {

/// The contents of a small GGUF file with random weights. Its vocabulary is the 256 bytes, each its
/// own id, and then the named tokens. In a hybrid family, only the last layer has attention.
class TinyModel {
 public:
  static constexpr int layers = 3;
  static constexpr int width = 64;
  static constexpr int head_width = 32;
  static constexpr int feed_forward = 96;
  enum : int { end = 256, think, end_think, question_line, vocabulary };

  explicit TinyModel(const std::string& family = "llama");

  /// Adds a tensor, or replaces one.
  void set_tensor(const std::string& name, std::vector<std::int64_t> shape);
  void erase_tensor(const std::string& name);
  [[nodiscard]] Model build(const RopeOverrides& rope = {}) const;

  Metadata metadata{"tiny.gguf"};
  std::vector<Tensor> tensors;

 private:
  void add_vocabulary();
  void add_norm(const std::string& stem);
  void add_attention(const std::string& block);
  void add_delta_net(const std::string& block);
  void add_short_conv(const std::string& block);
  void add_feed_forward(const std::string& block, const std::string& suffix, int experts = 1);
  void add_experts(const std::string& block);
  void add_layer(int layer);

  std::string family_;
  std::minstd_rand random_;
};

}  // namespace kamerton::test
