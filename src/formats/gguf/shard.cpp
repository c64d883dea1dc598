#include "formats/gguf/shard.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "base/arithmetic.h"
#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/gguf/layout.h"
#include "formats/whisper_bin.h"

namespace kamerton::gguf {
namespace {

/// Far beyond any real model. They bound the memory that a hostile header can claim.
constexpr std::uint64_t most_entries = 1 << 18;
constexpr std::uint64_t longest_name = 0xFFFF;
/// Keeps every sum and product of sizes within 64 bits.
constexpr std::uint64_t largest_size = std::uint64_t{1} << 48;

/// Reads the header, never past the end of the file.
class Cursor {
 public:
  Cursor(std::string_view source, std::span<const std::byte> bytes, std::size_t position)
      : source_(source), bytes_(bytes), position_(position) {}

  [[nodiscard]] std::string_view source() const { return source_; }
  [[nodiscard]] std::size_t position() const { return position_; }

  /// Checks that the file has room for `count` more items of `size` bytes.
  void expect(std::uint64_t count, std::uint64_t size) const {
    if (count > largest_size) {
      throw_corrupt(source_, "a length before byte {} is {}", position_, count);
    }
    if (const std::uint64_t end = position_ + count * size; end > bytes_.size()) {
      throw FileError(
          "{} is truncated: it ends inside its header, and at least {} bytes are missing; "
          "download it again",
          source_, end - bytes_.size());
    }
  }

  std::span<const std::byte> take(std::uint64_t count, std::uint64_t size = 1) {
    expect(count, size);
    const std::size_t start = position_;
    position_ += count * size;
    return since(start);
  }

  [[nodiscard]] std::span<const std::byte> since(std::size_t start) const {
    return bytes_.subspan(start, position_ - start);
  }

  template <typename Number>
  Number number() {
    Number value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::uint64_t bounded(std::string_view what, std::uint64_t limit) {
    const auto value = number<std::uint64_t>();
    if (value > limit) {
      throw_corrupt(source_, "{} before byte {} is {}, above the limit of {}", what, position_,
                    value, limit);
    }
    return value;
  }

  std::string name() {
    return std::string(as_text(take(bounded("a name's length", longest_name))));
  }

 private:
  std::string_view source_;
  std::span<const std::byte> bytes_;
  std::size_t position_;
};

/// Explains a file that does not start as GGUF does.
[[noreturn]] void throw_foreign(std::string_view source, std::span<const std::byte> bytes) {
  reject_failed_download(source, bytes);
  const std::string_view text = as_text(bytes);
  const std::string_view start = text.substr(0, 4);
  if (WhisperBin::recognizes(source)) {
    throw FileError(
        "{} is a whisper.cpp model, not GGUF; give it to `kamerton transcribe`, `serve` or `bench`",
        source);
  }
  if (start == "lmgg" || start == "fmgg" || start == "tjgg") {
    throw FileError("{} is in the old GGML format, not GGUF; download a GGUF of the model", source);
  }
  if (start == "PK\x03\x04") {
    throw FileError(
        "{} is a zip archive or PyTorch checkpoint, not GGUF; unpack it, or download the model as "
        "GGUF or safetensors",
        source);
  }
  if (text.size() > 8 && text.substr(4, 5) == std::string_view("\0\0\0\0{", 5)) {
    throw FileError("{} is a safetensors file, not GGUF; run `kamerton convert` on its folder",
                    source);
  }
  throw FileError("{} is not a GGUF file: it starts with {}; check the path", source,
                  quote(text.substr(0, 16)));
}

std::uint32_t read_version(Cursor& cursor) {
  const auto version = cursor.number<std::uint32_t>();
  if (version != 0 && (version & 0xFFFFFFU) == 0) {
    throw UnsupportedError("{} is a big-endian GGUF; download the usual little-endian one",
                           cursor.source());
  }
  if (version == 1) {
    throw UnsupportedError("{} is GGUF version 1, which is obsolete; download a newer conversion",
                           cursor.source());
  }
  if (version == 0 || version > newest_version) {
    throw UnsupportedError(
        "{} claims GGUF version {}, and Kamerton reads 2 and 3; download it again or update "
        "Kamerton",
        cursor.source(), version);
  }
  return version;
}

MetadataEntry read_entry(Cursor& cursor) {
  MetadataEntry entry{.key = cursor.name()};
  auto type = cursor.number<std::uint32_t>();
  if (type == array_type) {
    entry.is_array = true;
    type = cursor.number<std::uint32_t>();
    entry.count = cursor.number<std::uint64_t>();
  }
  if (type == array_type) {
    throw UnsupportedError("{}: key {} is an array of arrays; use a file without that key",
                           cursor.source(), quote(entry.key));
  }
  if (type > static_cast<std::uint32_t>(ValueType::float64)) {
    throw_corrupt(cursor.source(), "key {} has the unknown type {}", quote(entry.key), type);
  }
  entry.type = static_cast<ValueType>(type);
  const std::size_t start = cursor.position();
  if (entry.type == ValueType::string) {
    cursor.expect(entry.count, value_type_bytes(entry.type));
    for (std::size_t index = 0; index < entry.count; ++index) {
      cursor.take(cursor.number<std::uint64_t>());
    }
  } else {
    cursor.take(entry.count, value_type_bytes(entry.type));
  }
  entry.bytes = cursor.since(start);
  return entry;
}

/// The name of a GGUF tensor type that Kamerton does not run.
std::string foreign_format_name(std::uint32_t type) {
  static constexpr auto names = std::to_array<std::pair<std::uint32_t, std::string_view>>({
      {9, "Q8_1"},
      {15, "Q8_K"},
      {24, "I8"},
      {25, "I16"},
      {26, "I32"},
      {27, "I64"},
      {28, "F64"},
      {31, "Q4_0_4_4"},
      {32, "Q4_0_4_8"},
      {33, "Q4_0_8_8"},
      {34, "TQ1_0"},
      {35, "TQ2_0"},
  });
  for (const auto& [id, name] : names) {
    if (id == type) {
      return std::string(name);
    }
  }
  return fmt::format("the unknown format {}", type);
}

/// A row of the tensor table. The offset counts from the start of the data.
struct TableRow {
  Tensor tensor;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

std::vector<std::int64_t> read_shape(Cursor& cursor, std::string_view name) {
  const auto dimensions = cursor.number<std::uint32_t>();
  if (dimensions > most_dimensions) {
    throw_corrupt(cursor.source(), "tensor {} has {} dimensions", quote(name), dimensions);
  }
  // A scalar is a row of one.
  std::vector<std::int64_t> shape(std::max(dimensions, 1U), 1);
  std::uint64_t elements = 1;
  for (std::uint32_t axis = 0; axis < dimensions; ++axis) {
    const auto length = cursor.number<std::uint64_t>();
    if (length == 0 || length > largest_size / elements) {
      throw_corrupt(cursor.source(), "dimension {} of tensor {} is {}", axis, quote(name), length);
    }
    elements *= length;
    shape[axis] = static_cast<std::int64_t>(length);
  }
  return shape;
}

TableRow read_row(Cursor& cursor) {
  Tensor tensor{.name = cursor.name()};
  tensor.shape = read_shape(cursor, tensor.name);
  const auto type = cursor.number<std::uint32_t>();
  tensor.format = static_cast<WeightFormat>(type);
  if (std::ranges::count(weight_formats(), tensor.format, &FormatInfo::format) == 0) {
    throw UnsupportedError(
        "{}: tensor {} is in {}, which Kamerton does not run; use a Q4_0, Q4_K_M, Q5_K_M, Q6_K or "
        "Q8_0 file of the model",
        cursor.source(), quote(tensor.name), foreign_format_name(type));
  }
  const FormatInfo& info = format_info(tensor.format);
  if (tensor.columns() % info.block_weights != 0) {
    throw_corrupt(cursor.source(), "tensor {} has rows of {}, but {} needs a multiple of {}",
                  quote(tensor.name), tensor.columns(), info.name, info.block_weights);
  }
  const std::uint64_t size = packed_bytes(tensor.format, tensor.elements());
  return {std::move(tensor), cursor.bounded("a tensor's offset", largest_size), size};
}

std::vector<std::size_t> order_by_offset(std::span<const TableRow> rows) {
  std::vector<std::size_t> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t index) { return rows[index].offset; });
  return order;
}

/// The first ternary Bonsai files hold PQ2_0 under the id that Q2_0 later took. Only the room shows
/// it: each such tensor has just enough for PQ2_0, and some have too little for Q2_0.
bool mislabels_pq2_0(std::span<const TableRow> rows, std::uint64_t alignment) {
  const std::vector<std::size_t> order = order_by_offset(rows);
  bool cramped = false;
  for (std::size_t place = 0; place < order.size(); ++place) {
    const auto& [tensor, offset, size] = rows[order[place]];
    if (tensor.format != WeightFormat::q2_0) {
      continue;
    }
    if (tensor.columns() % format_info(WeightFormat::pq2_0).block_weights != 0) {
      return false;
    }
    if (place + 1 < order.size()) {
      const std::uint64_t room = rows[order[place + 1]].offset - offset;
      if (room != round_up(packed_bytes(WeightFormat::pq2_0, tensor.elements()), alignment)) {
        return false;
      }
      cramped |= room < size;
    }
  }
  return cramped;
}

void relabel_as_pq2_0(std::span<TableRow> rows) {
  for (TableRow& row : rows) {
    if (row.tensor.format == WeightFormat::q2_0) {
      row.tensor.format = WeightFormat::pq2_0;
      row.size = row.tensor.size_bytes();
    }
  }
}

/// Checks that the tensors are aligned and apart, and returns where the last one ends.
std::uint64_t check_placement(std::string_view source, std::span<const TableRow> rows,
                              std::uint64_t alignment) {
  std::uint64_t end = 0;
  for (const std::size_t index : order_by_offset(rows)) {
    const TableRow& row = rows[index];
    if (row.offset % alignment != 0) {
      throw_corrupt(source, "tensor {} is at offset {}, which is not a multiple of {}",
                    quote(row.tensor.name), row.offset, alignment);
    }
    if (row.offset < end) {
      throw_corrupt(source, "tensor {} at offset {} overlaps the one before it",
                    quote(row.tensor.name), row.offset);
    }
    end = row.offset + row.size;
  }
  return end;
}

}  // namespace

Shard::Shard(const std::filesystem::path& path, bool stops_at_tokenizer)
    : storage_(Storage::map(path)), metadata_(path.string()) {
  const auto bytes = storage_->bytes();
  Cursor cursor(metadata_.source(), bytes, 0);
  if (bytes.empty() || !magic.starts_with(as_text(bytes).substr(0, magic.size()))) {
    throw_foreign(cursor.source(), bytes);
  }
  cursor.take(magic.size());
  version_ = read_version(cursor);
  tensor_count_ = cursor.bounded("the tensor count", most_entries);
  const std::uint64_t key_count = cursor.bounded("the key count", most_entries);
  for (std::uint64_t index = 0; index < key_count; ++index) {
    if (stops_at_tokenizer && Cursor(cursor).name().starts_with("tokenizer.")) {
      break;
    }
    MetadataEntry entry = read_entry(cursor);
    if (metadata_.contains(entry.key)) {
      throw_corrupt(cursor.source(), "key {} appears twice", quote(entry.key));
    }
    entry.storage = storage_;
    metadata_.set(std::move(entry));
  }
  table_position_ = cursor.position();
}

std::vector<Tensor> Shard::read_tensors() const {
  const auto bytes = storage_->bytes();
  Cursor cursor(metadata_.source(), bytes, table_position_);
  const auto alignment = metadata_.get<std::uint32_t>(alignment_key, default_alignment);
  if (alignment < 8 || !std::has_single_bit(alignment)) {
    throw_corrupt(cursor.source(), "{} is {}, not a power of two from 8 up", alignment_key,
                  alignment);
  }
  std::vector<TableRow> rows;
  for (std::uint64_t index = 0; index < tensor_count_; ++index) {
    // NOLINTNEXTLINE(performance-inefficient-vector-operation): the count may be a lie.
    rows.push_back(read_row(cursor));
  }
  if (mislabels_pq2_0(rows, alignment)) {
    relabel_as_pq2_0(rows);
  }
  const std::size_t data_start = round_up(cursor.position(), alignment);
  const std::uint64_t needed = data_start + check_placement(cursor.source(), rows, alignment);
  // A file without tensors need not be padded.
  if (!rows.empty() && needed > bytes.size()) {
    throw_truncated(cursor.source(), bytes.size(), needed);
  }
  std::vector<Tensor> tensors;
  tensors.reserve(rows.size());
  for (TableRow& row : rows) {
    row.tensor.bytes = bytes.subspan(data_start + row.offset, row.size);
    row.tensor.storage = storage_;
    tensors.push_back(std::move(row.tensor));
  }
  return tensors;
}

}  // namespace kamerton::gguf
