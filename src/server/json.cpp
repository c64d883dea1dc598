#include "server/json.h"

#include <fmt/format.h>

#include <cmath>

#include "base/utf8.h"

namespace kamerton::server {

Json::Json(std::string_view text) : text_("\"") {
  for (const char letter : repair_utf8(text)) {
    if (letter == '"' || letter == '\\') {
      text_ += {'\\', letter};
    } else if (letter == '\n') {
      text_ += "\\n";
    } else if (static_cast<unsigned char>(letter) < ' ') {
      text_ += fmt::format("\\u{:04x}", static_cast<int>(letter));
    } else {
      text_ += letter;
    }
  }
  text_ += '"';
}

Json::Json(float number) : text_(std::isfinite(number) ? fmt::format("{}", number) : "null") {}

Json::Json(double number) : text_(std::isfinite(number) ? fmt::format("{}", number) : "null") {}

Json Json::verbatim(std::string text) {
  Json json;
  json.text_ = std::move(text);
  return json;
}

void Json::insert(std::string_view label, const Json& value) {
  const char bracket = text_.back();
  text_.pop_back();
  if (text_.size() > 1) {
    text_ += ',';
  }
  text_ += label;
  text_ += value.text_;
  text_ += bracket;
}

Object::Object(std::initializer_list<Member> members) : Json(verbatim("{}")) {
  for (const auto& [key, value] : members) {
    add(key, value);
  }
}

Object& Object::add(std::string_view key, const Json& value) {
  insert(Json(key).text() + ':', value);
  return *this;
}

Array::Array(std::initializer_list<Json> items) : Json(verbatim("[]")) {
  for (const Json& item : items) {
    add(item);
  }
}

Array& Array::add(const Json& item) {
  insert({}, item);
  return *this;
}

}  // namespace kamerton::server
