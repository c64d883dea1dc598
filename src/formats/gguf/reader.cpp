#include "formats/gguf/reader.h"

#include <algorithm>
#include <iterator>
#include <system_error>

#include "formats/diagnosis.h"
#include "formats/gguf/ollama.h"
#include "formats/gguf/ollama_tower.h"
#include "formats/gguf/shard.h"

namespace kamerton {
namespace {

namespace fs = std::filesystem;

/// Where a shard says it belongs. A whole file, merged ones included, is shard 0 of 1.
struct Split {
  std::uint32_t index = 0;
  std::uint32_t count = 1;
  std::uint64_t tensors = 0;  ///< In all the shards together.

  static Split of(const Metadata& metadata) {
    const auto count = metadata.get<std::uint32_t>("split.count", 1);
    if (count <= 1) {
      return {};
    }
    const auto index = metadata.get<std::uint32_t>("split.no");
    if (index >= count) {
      throw_corrupt(metadata.source(), "split.no is {}, but split.count is {}", index, count);
    }
    return {index, count, metadata.get<std::uint64_t>("split.tensors.count")};
  }

  [[nodiscard]] std::string suffix() const {
    return fmt::format("-{:05}-of-{:05}.gguf", index + 1, count);
  }

  bool operator==(const Split&) const = default;
};

gguf::Shard open_given(const fs::path& path) {
  if (std::error_code ignored; !path.empty() && fs::exists(path / "config.json", ignored)) {
    throw FileError("{} is a checkpoint's folder, not a GGUF file; run `kamerton convert` on it",
                    path.string());
  }
  return gguf::Shard(path);
}

/// Opens shard `index` of the model that `given` belongs to.
gguf::Shard open_sibling(const gguf::Shard& given, std::uint32_t index) {
  const std::string& name = given.metadata().source();
  const Split split = Split::of(given.metadata());
  if (index == split.index) {
    return given;
  }
  if (!name.ends_with(split.suffix())) {
    throw FileError("{} is shard {} of {}; to find the others, its name must end in {}", name,
                    split.index + 1, split.count, split.suffix());
  }
  const Split wanted{index, split.count, split.tensors};
  const std::string path = name.substr(0, name.size() - split.suffix().size()) + wanted.suffix();
  if (std::error_code error; !fs::exists(path, error) && !error) {
    throw FileError("{} is missing: it is shard {} of {}; download it into the same folder", path,
                    index + 1, split.count);
  }
  gguf::Shard shard(path);
  if (const Split found = Split::of(shard.metadata()); found != wanted) {
    throw FileError(
        "{} does not belong with {}: it is shard {} of {} for {} tensors, not {} of {} for {}; "
        "download all the shards from one place",
        path, name, found.index + 1, found.count, found.tensors, index + 1, wanted.count,
        wanted.tensors);
  }
  return shard;
}

}  // namespace

GgufFile GgufFile::open(const fs::path& path) {
  const gguf::Shard given = open_given(path);
  const Split split = Split::of(given.metadata());
  GgufFile file;
  std::vector<Tensor> tensors;
  for (std::uint32_t index = 0; index < split.count; ++index) {
    const gguf::Shard shard = open_sibling(given, index);
    if (index == 0) {
      file.metadata_ = shard.metadata();
      file.version_ = shard.version();
    }
    file.paths_.emplace_back(shard.metadata().source());
    std::ranges::move(shard.read_tensors(), std::back_inserter(tensors));
  }
  gguf::adapt_ollama_file(file.metadata_, tensors);
  for (Tensor& tensor : tensors) {
    file.tensors_.add(std::move(tensor), path.string());
  }
  if (split.count > 1 && file.tensors().size() != split.tensors) {
    throw FileError(
        "the shards of {} hold {} tensors, but split.tensors.count is {}; download all the shards "
        "from one place",
        path.string(), file.tensors().size(), split.tensors);
  }
  return file;
}

GgufFile GgufFile::open_projector(const fs::path& path) {
  GgufFile file = open(path);
  if (gguf::holds_ollama_tower(file.metadata_)) {
    std::vector tensors(file.tensors().begin(), file.tensors().end());
    gguf::keep_ollama_tower(file.metadata_, tensors);
    file.tensors_ = {};
    for (Tensor& tensor : tensors) {
      file.tensors_.add(std::move(tensor), path.string());
    }
  }
  return file;
}

void GgufFile::override_keys(const Metadata& keys) {
  for (const MetadataEntry& entry : keys.entries()) {
    metadata_.set(entry);
  }
}

Metadata GgufFile::read_metadata(const fs::path& path) {
  Metadata metadata = open_sibling(open_given(path), 0).metadata();
  std::vector<Tensor> no_tensors;
  gguf::adapt_ollama_file(metadata, no_tensors);
  return metadata;
}

}  // namespace kamerton
