#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace kamerton {

class Storage;

/// The values are GGUF's type ids.
enum class ValueType : std::uint32_t {
  uint8 = 0,
  int8 = 1,
  uint16 = 2,
  int16 = 3,
  uint32 = 4,
  int32 = 5,
  float32 = 6,
  boolean = 7,
  string = 8,
  uint64 = 10,
  int64 = 11,
  float64 = 12,
};

std::string_view value_type_name(ValueType type);
/// The size of one element; for a string, of the length in front of it.
std::size_t value_type_bytes(ValueType type);

/// One key with its value, which stays in the file's encoding until it is asked for.
struct MetadataEntry {
  std::string key;
  ValueType type = ValueType::uint8;  ///< Of the elements, in an array.
  bool is_array = false;
  std::size_t count = 1;
  std::span<const std::byte> bytes;  ///< Exactly `count` elements.
  std::shared_ptr<const Storage> storage;

  /// The value on one short line, for people: `32`, `"llama"`, `[49152 x string]`.
  [[nodiscard]] std::string summary() const;
};

/// The C++ types that values are read as and written from.
template <typename T>
concept MetadataValue = std::same_as<T, bool> || std::same_as<T, std::uint8_t> ||
    std::same_as<T, std::int32_t> || std::same_as<T, std::uint32_t> ||
    std::same_as<T, std::int64_t> || std::same_as<T, std::uint64_t> || std::same_as<T, float> ||
    std::same_as<T, double> || std::same_as<T, std::string> || std::same_as<T, std::string_view>;

/// A GGUF file's keys and values, in order. Copies share the values' bytes.
///
/// An integer of any width reads as any integer type that holds it, and any number as a float.
/// Every other mismatch throws FileError, naming the file, the key, the type and the value. A
/// string_view stays valid for as long as the entry does, in this object or a copy.
class Metadata {
 public:
  Metadata() = default;
  explicit Metadata(std::string source) : source_(std::move(source)) {}

  /// The file's name, for messages.
  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] std::span<const MetadataEntry> entries() const { return entries_; }
  /// Null if the key is absent.
  [[nodiscard]] const MetadataEntry* entry(std::string_view key) const;
  [[nodiscard]] bool contains(std::string_view key) const { return entry(key) != nullptr; }

  /// Throws FileError if the key is absent.
  template <MetadataValue T>
  [[nodiscard]] T get(std::string_view key) const;

  template <MetadataValue T>
  [[nodiscard]] T get(std::string_view key, std::type_identity_t<T> fallback) const {
    return contains(key) ? get<T>(key) : std::move(fallback);
  }

  template <MetadataValue T>
  [[nodiscard]] std::optional<T> find(std::string_view key) const {
    return contains(key) ? std::optional<T>(get<T>(key)) : std::nullopt;
  }

  /// Throws FileError if the key is absent. Read as string_view, no text is copied.
  template <MetadataValue T>
  [[nodiscard]] std::vector<T> get_array(std::string_view key) const;

  /// The setters append a new key, and replace an existing one in place.
  template <MetadataValue T>
  void set(std::string_view key, const T& value);
  void set(std::string_view key, const char* value) { set(key, std::string_view(value)); }
  template <MetadataValue T>
  void set_array(std::string_view key, const std::vector<T>& values);
  void set(MetadataEntry entry);

  void erase(std::string_view key);

 private:
  [[nodiscard]] const MetadataEntry& require(std::string_view key) const;

  std::string source_ = "the model";
  std::vector<MetadataEntry> entries_;
  std::map<std::string, std::size_t, std::less<>> positions_;
};

}  // namespace kamerton
