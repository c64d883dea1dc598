#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

#include "formats/gguf/metadata.h"
#include "formats/tensor.h"

namespace kamerton {

/// A validated, memory-mapped GGUF model, version 2 or 3. Its tensors and metadata keep the mapping
/// alive, so copies of them may outlive it.
class GgufFile {
 public:
  /// Opens a file or, given any shard of a split model, all the shards. Throws FileError for a
  /// damaged or foreign file, and UnsupportedError for a tensor format that Kamerton does not run.
  static GgufFile open(const std::filesystem::path& path);

  /// The same for an `mmproj` file, or for the one that a model of Ollama's holds within it.
  static GgufFile open_projector(const std::filesystem::path& path);

  /// Reads only the keys and values, so it works whatever the tensors' formats.
  static Metadata read_metadata(const std::filesystem::path& path);

  [[nodiscard]] const Metadata& metadata() const { return metadata_; }
  /// Replaces or adds keys, in memory alone.
  void override_keys(const Metadata& keys);
  /// In file order. A vocabulary-only file has none.
  [[nodiscard]] std::span<const Tensor> tensors() const { return tensors_.all(); }
  /// Null if there is no such tensor.
  [[nodiscard]] const Tensor* find(std::string_view name) const { return tensors_.find(name); }

  [[nodiscard]] std::uint32_t version() const { return version_; }
  /// Every shard, in order.
  [[nodiscard]] std::span<const std::filesystem::path> paths() const { return paths_; }

 private:
  GgufFile() = default;

  Metadata metadata_;
  TensorSet tensors_;
  std::uint32_t version_ = 0;
  std::vector<std::filesystem::path> paths_;
};

}  // namespace kamerton
