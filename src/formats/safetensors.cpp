#include "formats/safetensors.h"

#include <cstring>
#include <set>
#include <utility>

#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/json_view.h"

namespace kamerton {
namespace {

namespace fs = std::filesystem;

/// The format's own limit.
constexpr std::uint64_t longest_header = 100'000'000;
/// Keeps every sum and product of sizes within 64 bits.
constexpr std::int64_t largest_size = std::int64_t{1} << 48;

/// A file is the length of a JSON header, the header, and the data that the header points into.
std::size_t find_data_start(const std::string& source, std::span<const std::byte> bytes) {
  reject_failed_download(source, bytes);
  std::uint64_t length = 0;
  if (bytes.size() < sizeof length) {
    throw_truncated(source, bytes.size(), sizeof length);
  }
  std::memcpy(&length, bytes.data(), sizeof length);
  if (length > longest_header) {
    throw FileError("{} is not a safetensors file: it starts with {}; download it again", source,
                    quote(as_text(bytes).substr(0, 16)));
  }
  if (sizeof length + length > bytes.size()) {
    throw_truncated(source, bytes.size(), sizeof length + length);
  }
  return sizeof length + length;
}

WeightFormat read_format(const JsonView& type) {
  const std::optional<WeightFormat> format = find_weight_format(type.text());
  if (!format || format_info(*format).quantized) {
    throw UnsupportedError("{}; use the model's F32, F16 or BF16 weights", type.describe());
  }
  return *format;
}

std::vector<std::int64_t> read_shape(const JsonView& lengths) {
  if (!lengths) {
    lengths.reject("a list");
  }
  std::vector<std::int64_t> shape;
  std::int64_t elements = 1;
  for (const JsonView& length : lengths.items()) {
    shape.push_back(length.integer(1, largest_size / elements));
    elements *= shape.back();
  }
  // A scalar is a row of one.
  return shape.empty() ? std::vector<std::int64_t>{1} : std::vector(shape.rbegin(), shape.rend());
}

/// Old BERT checkpoints store the integers from 0 up.
bool is_weight(std::string_view name) {
  return name != "__metadata__" && !name.ends_with("embeddings.position_ids") &&
         !name.ends_with(".num_batches_tracked");
}

/// Of an entry's bytes within the data.
std::pair<std::uint64_t, std::uint64_t> read_start_and_size(const JsonView& entry) {
  const std::vector<JsonView> offsets = entry["data_offsets"].items();
  if (offsets.size() != 2) {
    entry["data_offsets"].reject("a start and an end");
  }
  const std::int64_t start = offsets[0].integer(0, largest_size);
  return {start, offsets[1].integer(start, largest_size) - start};
}

std::vector<std::int64_t> read_integers(const JsonView& entry, std::span<const std::byte> data) {
  const auto [start, size] = read_start_and_size(entry);
  if (size != read_shape(entry["shape"]).front() * sizeof(std::int64_t) ||
      start + size > data.size()) {
    entry["data_offsets"].reject("the place of its integers in the file");
  }
  std::vector<std::int64_t> values(size / sizeof(std::int64_t));
  std::memcpy(values.data(), &data[start], size);
  return values;
}

void read_shard(const fs::path& path, TensorSet& tensors, IntegerLists* lists = nullptr) {
  const std::string source = path.string();
  const auto storage = Storage::map(path);
  const auto bytes = storage->bytes();
  const std::size_t data_start = find_data_start(source, bytes);
  const JsonView header =
      JsonView::parse(source, as_text(bytes.first(data_start).subspan(sizeof(std::uint64_t))));

  struct Placed {
    Tensor tensor;
    std::uint64_t size;
  };
  std::multimap<std::uint64_t, Placed> by_offset;
  for (const auto& [name, entry] : header.members()) {
    if (!is_weight(name)) {
      continue;
    }
    if (lists != nullptr && entry["dtype"].text() == "I64" && entry["shape"].items().size() == 1) {
      lists->emplace(name, read_integers(entry, bytes.subspan(data_start)));
      continue;
    }
    Tensor tensor{std::string(name), read_format(entry["dtype"]), read_shape(entry["shape"])};
    const auto [start, size] = read_start_and_size(entry);
    if (size != packed_bytes(tensor.format, tensor.elements())) {
      throw_corrupt(source, "tensor {} has {} bytes for {} {} values", quote(name), size,
                    tensor.elements(), format_info(tensor.format).name);
    }
    by_offset.emplace(data_start + start, Placed{std::move(tensor), size});
  }

  std::uint64_t end = data_start;
  for (const auto& [offset, placed] : by_offset) {
    if (offset < end) {
      throw_corrupt(source, "tensor {} overlaps the one before it", quote(placed.tensor.name));
    }
    end = offset + placed.size;
  }
  if (end > bytes.size()) {
    throw_truncated(source, bytes.size(), end);
  }
  for (auto& [offset, placed] : by_offset) {
    placed.tensor.bytes = bytes.subspan(offset, placed.size);
    placed.tensor.storage = storage;
    tensors.add(std::move(placed.tensor), source);
  }
}

}  // namespace

TensorSet read_safetensors(const fs::path& folder, IntegerLists* lists) {
  TensorSet tensors;
  if (!is_absent(folder / safetensors_name)) {
    read_shard(folder / safetensors_name, tensors, lists);
  } else if (!is_absent(folder / safetensors_index_name)) {
    for (const std::string& name : safetensors_shard_names(folder / safetensors_index_name)) {
      read_shard(folder / name, tensors, lists);
    }
  } else {
    throw FileError("{} has neither {} nor {}; download the model's safetensors weights into it",
                    folder.string(), safetensors_name, safetensors_index_name);
  }
  return tensors;
}

TensorSet read_safetensors_file(const fs::path& path) {
  TensorSet tensors;
  read_shard(path, tensors);
  return tensors;
}

TensorSet list_safetensors(const fs::path& folder) {
  TensorSet tensors;
  const JsonView index = JsonView::read_optional(folder / safetensors_index_name);
  for (const auto& [name, shard] : index["weight_map"].members()) {
    if (is_weight(name)) {
      tensors.add({std::string(name)}, index.source());
    }
  }
  return tensors;
}

std::vector<std::string> safetensors_shard_names(const fs::path& index) {
  const JsonView weight_map = JsonView::read(index)["weight_map"];
  std::set<std::string> names;
  for (const auto& [tensor, shard] : weight_map.members()) {
    const std::string_view name = shard.text();
    const bool is_plain =
        name.find_first_of(std::string_view("/\n\0", 3)) == std::string_view::npos;
    if (!is_plain || !name.ends_with(".safetensors")) {
      shard.reject("the name of a .safetensors file in the same folder");
    }
    names.emplace(name);
  }
  if (names.empty()) {
    weight_map.reject("each tensor's file");
  }
  return {names.begin(), names.end()};
}

}  // namespace kamerton
