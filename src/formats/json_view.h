#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace kamerton {

/// A value in a JSON file that knows where it is, so that a wrong or missing one throws a FileError
/// naming the file, the key and the value. An absent value and `null` are the same. Views keep the
/// document alive, and the text that they return lives as long as it does.
class JsonView {
 public:
  static JsonView parse(const std::string& source, std::string_view text);
  static JsonView read(const std::filesystem::path& path);
  /// An absent file reads as null.
  static JsonView read_optional(const std::filesystem::path& path);

  [[nodiscard]] const std::string& source() const;
  /// False for null.
  explicit operator bool() const;
  [[nodiscard]] bool is_text() const;
  [[nodiscard]] bool is_list() const;
  /// JSON has no infinity. Python writes a bare `Infinity`, and `transformers` an object.
  [[nodiscard]] bool is_infinite() const;

  /// Null has no members and no items.
  JsonView operator[](std::string_view key) const;
  [[nodiscard]] std::vector<std::pair<std::string_view, JsonView>> members() const;
  [[nodiscard]] std::vector<JsonView> items() const;

  [[nodiscard]] std::string_view text() const;
  [[nodiscard]] bool flag() const;
  /// Within the range of a float.
  [[nodiscard]] double number() const;
  [[nodiscard]] std::int64_t integer(
      std::int64_t lowest = 0,
      std::int64_t highest = std::numeric_limits<std::int64_t>::max()) const;

  [[nodiscard]] std::string_view text_or(std::string_view fallback) const {
    return *this ? text() : fallback;
  }
  [[nodiscard]] bool flag_or(bool fallback) const { return *this ? flag() : fallback; }
  [[nodiscard]] double number_or(double fallback) const { return *this ? number() : fallback; }
  /// This value, or `other` if this one is null.
  [[nodiscard]] JsonView or_else(const JsonView& other) const { return *this ? *this : other; }

  /// For messages: `config.json: "rope_scaling.type" is "dynamic"`.
  [[nodiscard]] std::string describe() const;
  /// Throws FileError, saying that `wanted` is needed here.
  [[noreturn]] void reject(std::string_view wanted) const;

 private:
  struct Document;

  JsonView(std::shared_ptr<const Document> document, const void* value, std::string place);

  std::shared_ptr<const Document> document_;
  const void* value_;  ///< Opaque, which keeps the JSON library's header out of its users' builds.
  std::string place_;
};

}  // namespace kamerton
