#include "formats/bin_reader.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/storage.h"
#include "formats/diagnosis.h"

namespace kamerton {
namespace {

constexpr std::int32_t layout_revision = 2;

}  // namespace

BinReader::BinReader(const std::filesystem::path& path)
    : source_(path.string()), storage_(Storage::map(path)) {
  reject_failed_download(source_, storage_->bytes());
}

std::span<const std::byte> BinReader::take(std::size_t count) {
  const std::span<const std::byte> bytes = storage_->bytes();
  if (count > bytes.size() - position_) {
    throw FileError(
        "{} is truncated: it ends at byte {}, inside a part that runs to byte {}; download it "
        "again",
        source_, bytes.size(), position_ + count);
  }
  return bytes.subspan(std::exchange(position_, position_ + count), count);
}

std::int32_t BinReader::integer() {
  std::int32_t value = 0;
  std::memcpy(&value, take(sizeof(value)).data(), sizeof(value));
  return value;
}

std::int32_t BinReader::size(std::string_view what, std::int32_t lowest, std::int32_t highest) {
  const std::int32_t value = integer();
  if (value < lowest || value > highest) {
    throw_corrupt(source_, "{} is {} at byte {}, but must be from {} to {}", what, value,
                  position_ - sizeof(value), lowest, highest);
  }
  return value;
}

bool BinReader::at_end() const {
  return position_ == storage_->bytes().size();
}

Tensor BinReader::tensor(std::int32_t revision) {
  Tensor tensor{.storage = storage_};
  tensor.shape.resize(size("a tensor's number of dimensions", 0, 3));
  const std::int32_t name_length = size("the length of a tensor's name", 1, 256);
  const std::int32_t type = integer();
  for (std::int64_t& length : tensor.shape) {
    length = size("a tensor's dimension");
  }
  if (tensor.shape.empty()) {
    tensor.shape = {1};
  }
  tensor.name = as_text(take(name_length));
  tensor.format = format_of(tensor, type, revision);
  tensor.bytes = take(packed_bytes(tensor.format, tensor.elements()));
  return tensor;
}

WeightFormat BinReader::format_of(const Tensor& tensor, std::int32_t type,
                                  std::int32_t revision) const {
  const std::span<const FormatInfo> formats = weight_formats();
  const auto info =
      std::ranges::find(formats, static_cast<WeightFormat>(type), &FormatInfo::format);
  if (info == formats.end()) {
    throw UnsupportedError(
        "{}: tensor {} has the type {}, which Kamerton does not run; use an F16, Q8_0 or Q5 file",
        source_, quote(tensor.name), type);
  }
  if (info->quantized && revision != layout_revision) {
    throw UnsupportedError(
        "{} is quantised in layout {}, and Kamerton reads layout {}; download or quantise it "
        "again",
        source_, revision, layout_revision);
  }
  if (tensor.columns() % info->block_weights != 0) {
    throw_corrupt(source_, "tensor {} has rows of {}, which are not whole blocks of {}",
                  quote(tensor.name), tensor.columns(), info->name);
  }
  return info->format;
}

}  // namespace kamerton
