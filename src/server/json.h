#pragma once

#include <concepts>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace kamerton::server {

/// A JSON value, held as its compact text. A reply is written once and never read back, so it needs
/// no tree. Bytes that are not UTF-8 become U+FFFD, and a number that is not finite becomes null.
class Json {
 public:
  Json() : text_("null") {}
  Json(std::string_view text);
  Json(const std::string& text) : Json(std::string_view(text)) {}
  Json(const char* text) : Json(std::string_view(text)) {}
  Json(bool value) : text_(value ? "true" : "false") {}
  Json(std::integral auto number) : text_(std::to_string(number)) {}
  Json(float number);
  Json(double number);
  template <typename Value>
  Json(const std::optional<Value>& value) : Json(value ? Json(*value) : Json()) {}

  /// `text` must be JSON already.
  static Json verbatim(std::string text);

  [[nodiscard]] const std::string& text() const& { return text_; }
  [[nodiscard]] std::string text() && { return std::move(text_); }

 protected:
  /// Adds an item, after its `label` if it is a member, in front of the closing bracket.
  void insert(std::string_view label, const Json& value);

 private:
  std::string text_;
};

class Object : public Json {
 public:
  using Member = std::pair<std::string_view, Json>;

  Object(std::initializer_list<Member> members = {});

  /// `key` must be new.
  Object& add(std::string_view key, const Json& value);
};

class Array : public Json {
 public:
  Array(std::initializer_list<Json> items = {});

  template <typename Range>
  static Array of(const Range& range) {
    Array array;
    for (const auto& item : range) {
      array.add(item);
    }
    return array;
  }

  Array& add(const Json& item);
};

}  // namespace kamerton::server
