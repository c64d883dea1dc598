#pragma once

#include <string>
#include <vector>

#include "formats/gguf/metadata.h"
#include "formats/tensor.h"

namespace kamerton::test {

/// The contents of a very small `mmproj` file of one type, whose weights are zeros. Its metadata
/// also describes a language model that matches it.
class TinyProjector {
 public:
  explicit TinyProjector(const std::string& type);

  Metadata metadata{"mmproj.gguf"};
  std::vector<Tensor> tensors;

 private:
  void add(const std::string& name, std::vector<std::int64_t> shape);
  /// A matrix or a norm, with a bias.
  void add_biased(const std::string& stem, const std::vector<std::int64_t>& shape);
  void add_plain_transformer();
  void add_qwen_parts();
  void add_gemma4_tower();
  void add_unified_tower();
  void add_conformer();
};

}  // namespace kamerton::test
