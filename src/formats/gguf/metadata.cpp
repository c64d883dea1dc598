#include "formats/gguf/metadata.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <variant>

#include "base/error.h"
#include "base/storage.h"
#include "formats/diagnosis.h"

namespace kamerton {
namespace {

struct TypeInfo {
  std::string_view name;
  std::size_t bytes;
};

/// Indexed by type id. Nine marks an array, and is no element's type.
constexpr auto type_table = std::to_array<TypeInfo>({{"uint8", 1},
                                                     {"int8", 1},
                                                     {"uint16", 2},
                                                     {"int16", 2},
                                                     {"uint32", 4},
                                                     {"int32", 4},
                                                     {"float32", 4},
                                                     {"bool", 1},
                                                     {"string", 8},
                                                     {},
                                                     {"uint64", 8},
                                                     {"int64", 8},
                                                     {"float64", 8}});

template <typename T>
constexpr bool is_text = std::is_convertible_v<T, std::string_view>;
template <typename T>
constexpr bool is_integer = std::is_integral_v<T> && !std::is_same_v<T, bool>;

template <typename T>
constexpr ValueType stored_type = ValueType::string;
template <>
constexpr ValueType stored_type<bool> = ValueType::boolean;
template <>
constexpr ValueType stored_type<std::uint8_t> = ValueType::uint8;
template <>
constexpr ValueType stored_type<std::int32_t> = ValueType::int32;
template <>
constexpr ValueType stored_type<std::uint32_t> = ValueType::uint32;
template <>
constexpr ValueType stored_type<std::int64_t> = ValueType::int64;
template <>
constexpr ValueType stored_type<std::uint64_t> = ValueType::uint64;
template <>
constexpr ValueType stored_type<float> = ValueType::float32;
template <>
constexpr ValueType stored_type<double> = ValueType::float64;

using Element = std::variant<bool, std::int64_t, std::uint64_t, float, double, std::string_view>;

template <typename Number>
Number take(std::span<const std::byte>& bytes) {
  Number number;
  std::memcpy(&number, bytes.data(), sizeof number);
  bytes = bytes.subspan(sizeof number);
  return number;
}

Element take_element(ValueType type, std::span<const std::byte>& bytes) {
  switch (type) {
    case ValueType::uint8:
      return std::uint64_t{take<std::uint8_t>(bytes)};
    case ValueType::int8:
      return std::int64_t{take<std::int8_t>(bytes)};
    case ValueType::uint16:
      return std::uint64_t{take<std::uint16_t>(bytes)};
    case ValueType::int16:
      return std::int64_t{take<std::int16_t>(bytes)};
    case ValueType::uint32:
      return std::uint64_t{take<std::uint32_t>(bytes)};
    case ValueType::int32:
      return std::int64_t{take<std::int32_t>(bytes)};
    case ValueType::uint64:
      return take<std::uint64_t>(bytes);
    case ValueType::int64:
      return take<std::int64_t>(bytes);
    case ValueType::float32:
      return take<float>(bytes);
    case ValueType::float64:
      return take<double>(bytes);
    case ValueType::boolean:
      return take<std::uint8_t>(bytes) != 0;
    case ValueType::string:
      break;
  }
  const auto length = take<std::uint64_t>(bytes);
  const std::string_view text = as_text(bytes.first(length));
  bytes = bytes.subspan(length);
  return text;
}

std::string show(const Element& element) {
  if (const auto* text = std::get_if<std::string_view>(&element)) {
    return quote(*text);
  }
  return std::visit([](auto value) { return fmt::format("{}", value); }, element);
}

template <typename T, typename Stored>
std::optional<T> convert(Stored value) {
  if constexpr (std::is_same_v<T, Stored> || (is_text<T> && is_text<Stored>) ||
                (std::is_floating_point_v<T> && is_integer<Stored>)) {
    return static_cast<T>(value);
  } else if constexpr (is_integer<T> && is_integer<Stored>) {
    if (std::in_range<T>(value)) {
      return static_cast<T>(value);
    }
  } else if constexpr (std::is_floating_point_v<T> && std::is_floating_point_v<Stored>) {
    if (!std::isfinite(value) || std::abs(value) <= std::numeric_limits<T>::max()) {
      return static_cast<T>(value);
    }
  }
  return std::nullopt;
}

[[noreturn]] void throw_mismatch(std::string_view source, const MetadataEntry& entry,
                                 std::string_view value, std::string_view wanted) {
  throw_inconsistent(source, "key {} holds {} ({}) where {} is needed", entry.key, value,
                     value_type_name(entry.type), wanted);
}

template <typename T>
T take_as(std::string_view source, const MetadataEntry& entry, std::span<const std::byte>& bytes) {
  const Element element = take_element(entry.type, bytes);
  auto value = std::visit([](auto stored) { return convert<T>(stored); }, element);
  if (!value) {
    throw_mismatch(source, entry, show(element),
                   fmt::format("a value that fits {}", value_type_name(stored_type<T>)));
  }
  return *std::move(value);
}

template <typename T, typename Range>
MetadataEntry make_entry(std::string_view key, const Range& values, bool is_array) {
  std::vector<std::byte> bytes;
  const auto append = [&](const void* data, std::size_t size) {
    bytes.resize(bytes.size() + size);
    std::copy_n(static_cast<const std::byte*>(data), size,
                bytes.end() - static_cast<std::ptrdiff_t>(size));
  };
  for (const T& value : values) {
    if constexpr (is_text<T>) {
      const std::uint64_t length = value.size();
      append(&length, sizeof length);
      append(value.data(), length);
    } else {
      append(&value, sizeof value);
    }
  }
  const auto storage = Storage::adopt(std::move(bytes));
  return {std::string(key), stored_type<T>, is_array, values.size(), storage->bytes(), storage};
}

}  // namespace

std::string_view value_type_name(ValueType type) {
  return type_table.at(static_cast<std::size_t>(type)).name;
}

std::size_t value_type_bytes(ValueType type) {
  return type_table.at(static_cast<std::size_t>(type)).bytes;
}

std::string MetadataEntry::summary() const {
  if (is_array) {
    return fmt::format("[{} x {}]", count, value_type_name(type));
  }
  auto rest = bytes;
  return show(take_element(type, rest));
}

const MetadataEntry* Metadata::entry(std::string_view key) const {
  const auto found = positions_.find(key);
  return found == positions_.end() ? nullptr : &entries_[found->second];
}

const MetadataEntry& Metadata::require(std::string_view key) const {
  const MetadataEntry* found = entry(key);
  if (found == nullptr) {
    throw FileError("{} lacks the key {}; get the model from another source", source_, key);
  }
  return *found;
}

template <MetadataValue T>
T Metadata::get(std::string_view key) const {
  const MetadataEntry& found = require(key);
  if (found.is_array) {
    throw_mismatch(source_, found, fmt::format("an array of {}", found.count), "a single value");
  }
  auto rest = found.bytes;
  return take_as<T>(source_, found, rest);
}

template <MetadataValue T>
std::vector<T> Metadata::get_array(std::string_view key) const {
  const MetadataEntry& found = require(key);
  if (!found.is_array) {
    throw_mismatch(source_, found, found.summary(), "an array");
  }
  std::vector<T> values;
  for (auto rest = found.bytes; !rest.empty();) {
    values.push_back(take_as<T>(source_, found, rest));
  }
  return values;
}

template <MetadataValue T>
void Metadata::set(std::string_view key, const T& value) {
  set(make_entry<T>(key, std::span(&value, 1), false));
}

template <MetadataValue T>
void Metadata::set_array(std::string_view key, const std::vector<T>& values) {
  set(make_entry<T>(key, values, true));
}

void Metadata::set(MetadataEntry entry) {
  const auto [position, is_new] = positions_.emplace(entry.key, entries_.size());
  if (is_new) {
    entries_.push_back(std::move(entry));
  } else {
    entries_[position->second] = std::move(entry);
  }
}

void Metadata::erase(std::string_view key) {
  const auto found = positions_.find(key);
  if (found == positions_.end()) {
    return;
  }
  const std::size_t removed = found->second;
  positions_.erase(found);
  entries_.erase(entries_.begin() + static_cast<std::ptrdiff_t>(removed));
  for (auto& [name, position] : positions_) {
    position -= position > removed ? 1 : 0;
  }
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type.
#define KAMERTON_INSTANTIATE(T)                                           \
  template T Metadata::get<T>(std::string_view) const;                    \
  template std::vector<T> Metadata::get_array<T>(std::string_view) const; \
  template void Metadata::set<T>(std::string_view, const T&);             \
  template void Metadata::set_array<T>(std::string_view, const std::vector<T>&)
// NOLINTEND(bugprone-macro-parentheses)

KAMERTON_INSTANTIATE(bool);
KAMERTON_INSTANTIATE(std::uint8_t);
KAMERTON_INSTANTIATE(std::int32_t);
KAMERTON_INSTANTIATE(std::uint32_t);
KAMERTON_INSTANTIATE(std::int64_t);
KAMERTON_INSTANTIATE(std::uint64_t);
KAMERTON_INSTANTIATE(float);
KAMERTON_INSTANTIATE(double);
KAMERTON_INSTANTIATE(std::string);
KAMERTON_INSTANTIATE(std::string_view);

}  // namespace kamerton
