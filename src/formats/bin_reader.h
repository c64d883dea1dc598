#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "formats/tensor.h"

namespace kamerton {

/// Reads one of whisper.cpp's files in order: a magic number, a header of 32-bit integers that
/// depends on the model, and then tensors. Throws FileError for a damaged file.
class BinReader {
 public:
  static constexpr std::int32_t magic = 0x67676D6C;
  /// Beyond any real size, and small enough that a product of three cannot overflow.
  static constexpr std::int32_t largest_size = 1 << 20;

  explicit BinReader(const std::filesystem::path& path);

  [[nodiscard]] const std::string& source() const { return source_; }
  std::span<const std::byte> take(std::size_t count);
  std::int32_t integer();
  std::int32_t size(std::string_view what, std::int32_t lowest = 1,
                    std::int32_t highest = largest_size);

  [[nodiscard]] bool at_end() const;
  /// A scalar has the shape [1]. Throws UnsupportedError for a format that Kamerton does not run,
  /// or for blocks that the header has given another `revision` of their layout.
  Tensor tensor(std::int32_t revision);

 private:
  [[nodiscard]] WeightFormat format_of(const Tensor& tensor, std::int32_t type,
                                       std::int32_t revision) const;

  std::string source_;
  std::shared_ptr<const Storage> storage_;
  std::size_t position_ = 0;
};

}  // namespace kamerton
