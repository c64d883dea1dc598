#include "formats/gguf/writer.h"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"
#include "formats/diagnosis.h"
#include "formats/gguf/layout.h"

namespace kamerton {
namespace {

template <typename Number>
void append(std::string& header, Number number) {
  header += as_text(std::as_bytes(std::span(&number, 1)));
}

void append_name(std::string& header, std::string_view name) {
  append<std::uint64_t>(header, name.size());
  header += name;
}

void append_entry(std::string& header, const MetadataEntry& entry) {
  append_name(header, entry.key);
  if (entry.is_array) {
    append(header, gguf::array_type);
  }
  append(header, entry.type);
  if (entry.is_array) {
    append<std::uint64_t>(header, entry.count);
  }
  header += as_text(entry.bytes);
}

}  // namespace

GgufWriter::Layout::Layout(const Metadata& metadata, std::span<const Tensor> tensors)
    : alignment(metadata.get<std::uint32_t>(gguf::alignment_key, gguf::default_alignment)),
      header(gguf::magic) {
  KAMERTON_ASSERT(std::has_single_bit(alignment));
  append(header, gguf::newest_version);
  append<std::uint64_t>(header, tensors.size());
  append<std::uint64_t>(header, metadata.entries().size());
  for (const MetadataEntry& entry : metadata.entries()) {
    append_entry(header, entry);
  }
  for (const Tensor& tensor : tensors) {
    KAMERTON_ASSERT(!tensor.shape.empty() && tensor.shape.size() <= gguf::most_dimensions);
    append_name(header, tensor.name);
    append(header, static_cast<std::uint32_t>(tensor.shape.size()));
    header += as_text(std::as_bytes(std::span(tensor.shape)));
    append(header, tensor.format);
    append(header, data_bytes);
    tensor_bytes.push_back(packed_bytes(tensor.format, tensor.columns()) * tensor.rows());
    data_bytes += round_up(tensor_bytes.back(), alignment);
  }
  header.resize(round_up(header.size(), alignment));
}

GgufWriter::GgufWriter(const std::filesystem::path& path, const Metadata& metadata,
                       std::span<const Tensor> tensors)
    : layout_(metadata, tensors), file_(path, layout_.header.size() + layout_.data_bytes) {
  file_.write(std::as_bytes(std::span(layout_.header)));
}

void GgufWriter::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    KAMERTON_ASSERT(tensor_ < layout_.tensor_bytes.size());
    const std::uint64_t size = layout_.tensor_bytes[tensor_];
    const std::size_t part = std::min<std::uint64_t>(bytes.size(), size - written_);
    file_.write(bytes.first(part));
    bytes = bytes.subspan(part);
    written_ += part;
    if (written_ == size) {
      file_.write(std::vector<std::byte>(round_up(size, layout_.alignment) - size));
      ++tensor_;
      written_ = 0;
    }
  }
}

void GgufWriter::finish() {
  KAMERTON_ASSERT(tensor_ == layout_.tensor_bytes.size());
  file_.commit();
}

void write_gguf(const std::filesystem::path& path, const Metadata& metadata,
                std::span<const Tensor> tensors) {
  GgufWriter writer(path, metadata, tensors);
  for (const Tensor& tensor : tensors) {
    writer.write(tensor.bytes);
  }
  writer.finish();
}

}  // namespace kamerton
