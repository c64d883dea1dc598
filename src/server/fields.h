#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace kamerton::server {

/// A place in a request's JSON, which may be absent. Null counts as absent. A getter throws
/// ArgumentError, naming the field and what it must be, if it is absent or of another type.
class Field {
 public:
  static constexpr int max_depth = 64;
  static constexpr int max_members = 4096;
  static constexpr int max_values = 1 << 21;

  /// Parses a request's body. Throws ArgumentError unless it is an object within the limits.
  static Field parse(std::string_view body);
  /// The same for a body that must be a list.
  static Field parse_list(std::string_view body);
  /// Parses an object that the server wrote, whatever its size.
  static Field parse_own(std::string_view object);

  explicit operator bool() const { return value_ != nullptr; }
  [[nodiscard]] bool is_text() const;
  [[nodiscard]] bool is_number() const;
  [[nodiscard]] bool is_boolean() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_object() const;

  /// A member of an object. All members of an absent object are absent.
  Field operator[](std::string_view key) const;
  /// The first of these members that is present.
  [[nodiscard]] Field first_of(std::initializer_list<std::string_view> keys) const;
  /// Empty if the field is absent.
  [[nodiscard]] std::vector<Field> items() const;
  [[nodiscard]] std::vector<std::pair<std::string, Field>> members() const;

  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] std::string text_or(std::string_view fallback) const;
  /// The text, which must be one of `words`.
  [[nodiscard]] const std::string& word(std::initializer_list<std::string_view> words) const;
  [[nodiscard]] bool boolean_or(bool fallback) const;
  [[nodiscard]] std::int64_t integer(std::int64_t minimum,
                                     std::int64_t maximum = largest_integer) const;
  /// An integer that is clamped to a range in which a few can be added.
  [[nodiscard]] int count(int minimum) const;
  [[nodiscard]] float number(float minimum = -largest_float, float maximum = largest_float) const;
  /// As compact JSON, with members in the order that they came in.
  [[nodiscard]] std::string dump() const;
  [[nodiscard]] std::string dump_object() const;

  /// As in "messages[2].content".
  [[nodiscard]] const std::string& path() const { return path_; }
  /// Throws ArgumentError: the field's name, then `complaint`.
  [[noreturn]] void reject(std::string_view complaint) const;
  /// The members of the body that nothing has asked for.
  [[nodiscard]] std::vector<std::string> unread() const;

 private:
  struct Document;
  static constexpr std::int64_t largest_integer = std::numeric_limits<std::int64_t>::max();
  static constexpr float largest_float = std::numeric_limits<float>::max();

  Field(std::shared_ptr<Document> document, const void* value, std::string path);
  void expect(bool satisfied, std::string_view kind) const;

  std::shared_ptr<Document> document_;
  const void* value_;  ///< The JSON library's value. Its header is too heavy to include here.
  std::string path_;
};

}  // namespace kamerton::server
