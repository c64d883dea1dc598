#include "server/fields.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/utf8.h"
#include "formats/diagnosis.h"
#include "server/long_strings.h"

namespace kamerton::server {
namespace {

using Tree = nlohmann::ordered_json;

const Tree& tree(const void* value) {
  return *static_cast<const Tree*>(value);
}

/// Bounds what parsing will cost, before it starts: the stack grows with the depth, memory with the
/// values, and time with the square of an object's members.
void check_shape(std::string_view body) {
  std::vector<int> members;  // Of each open bracket.
  int values = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < body.size(); ++at) {
    const char letter = body[at];
    if (in_string) {
      at += letter == '\\' ? 1 : 0;
      in_string = letter != '"';
    } else if (letter == '"') {
      in_string = true;
    } else if (letter == '{' || letter == '[') {
      members.push_back(0);
      ++values;
      if (members.size() > Field::max_depth) {
        throw ArgumentError("the body's JSON is nested over {} deep", Field::max_depth);
      }
    } else if (members.empty()) {
      continue;
    } else if (letter == '}' || letter == ']') {
      members.pop_back();
    } else if (letter == ':' && ++members.back() > Field::max_members) {
      throw ArgumentError("an object in the body has over {} members", Field::max_members);
    } else if (letter == ',' && ++values > Field::max_values) {
      throw ArgumentError("the body's JSON has over {} values", Field::max_values);
    }
  }
}

/// JavaScript cuts strings in the middle of a surrogate pair, and then escapes the half that is
/// left. An agent would resend it with every turn, so it becomes U+FFFD rather than an error.
std::string repair_surrogates(std::string text) {
  constexpr std::size_t escape_size = 6;
  const auto is_half = [&](std::size_t at, std::string_view second_digits) {
    return at + escape_size <= text.size() && text.compare(at, 2, "\\u") == 0 &&
           (text[at + 2] == 'd' || text[at + 2] == 'D') &&
           second_digits.find(text[at + 3]) != std::string_view::npos;
  };
  for (std::size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 2)) {
    if (is_half(at, "89abAB") && is_half(at + escape_size, "cdefCDEF")) {
      at += escape_size;
    } else if (is_half(at, "89abcdefABCDEF")) {
      text.replace(at, escape_size, "\\ufffd");
    }
  }
  return text;
}

Tree parse_every_byte(std::string_view body) {
  if (body.empty()) {
    throw ArgumentError("the body is empty; send a JSON object");
  }
  if (const std::size_t valid = valid_utf8_length(body); valid < body.size()) {
    throw ArgumentError("the body is not UTF-8 at byte {}", valid);
  }
  check_shape(body);
  try {
    return Tree::parse(repair_surrogates(std::string(body)));
  } catch (const Tree::parse_error& error) {
    if (error.byte > body.size()) {
      throw ArgumentError("the body's JSON is cut off after {} bytes", body.size());
    }
    throw ArgumentError("the body is not valid JSON at byte {}", error.byte);
  } catch (const Tree::out_of_range&) {
    throw ArgumentError("the body's JSON has a number that is too large");
  }
}

void redeem_tickets(const LongStrings& strings, Tree& value) {
  if (value.is_structured()) {
    for (Tree& inner : value) {
      redeem_tickets(strings, inner);
    }
  } else if (value.is_string()) {
    auto& text = value.get_ref<std::string&>();
    if (const std::optional<std::string_view> original = strings.redeem(text)) {
      text = *original;
    }
  }
}

Tree parse_tree(std::string_view body) {
  const LongStrings strings(body);
  if (strings.empty()) {
    return parse_every_byte(body);
  }
  try {
    Tree root = parse_every_byte(strings.shortened());
    redeem_tickets(strings, root);
    return root;
  } catch (const ArgumentError&) {
    return parse_every_byte(body);  // It fails too, and counts bytes as the client does.
  }
}

}  // namespace

struct Field::Document {
  Tree root;
  std::set<std::string, std::less<>> read;
};

Field::Field(std::shared_ptr<Document> document, const void* value, std::string path)
    : document_(std::move(document)),
      value_(value == nullptr || tree(value).is_null() ? nullptr : value),
      path_(std::move(path)) {}

Field Field::parse(std::string_view body) {
  const auto document = std::make_shared<Document>();
  document->root = parse_tree(body);
  if (!document->root.is_object()) {
    throw ArgumentError("the body must be a JSON object, not {}", document->root.type_name());
  }
  return {document, &document->root, ""};
}

Field Field::parse_list(std::string_view body) {
  const auto document = std::make_shared<Document>();
  document->root = parse_tree(body);
  if (!document->root.is_array()) {
    throw ArgumentError("the body must be a list, not {}", document->root.type_name());
  }
  return {document, &document->root, "body"};
}

Field Field::parse_own(std::string_view object) {
  const auto document = std::make_shared<Document>();
  document->root = Tree::parse(std::string(object));
  return {document, &document->root, ""};
}

bool Field::is_text() const {
  return *this && tree(value_).is_string();
}

bool Field::is_number() const {
  return *this && tree(value_).is_number();
}

bool Field::is_boolean() const {
  return *this && tree(value_).is_boolean();
}

bool Field::is_list() const {
  return *this && tree(value_).is_array();
}

bool Field::is_object() const {
  return *this && tree(value_).is_object();
}

Field Field::operator[](std::string_view key) const {
  const Tree* member = nullptr;
  if (*this) {
    expect(is_object(), "an object");
    const auto found = tree(value_).find(std::string(key));
    member = found == tree(value_).end() ? nullptr : &*found;
  }
  if (path_.empty()) {
    document_->read.emplace(key);
    return {document_, member, std::string(key)};
  }
  return {document_, member, fmt::format("{}.{}", path_, key)};
}

Field Field::first_of(std::initializer_list<std::string_view> keys) const {
  Field first = (*this)[*keys.begin()];
  for (const std::string_view key : keys) {
    if (Field next = (*this)[key]; next && !first) {
      first = std::move(next);
    }
  }
  return first;
}

std::vector<Field> Field::items() const {
  std::vector<Field> fields;
  if (*this) {
    expect(is_list(), "a list");
    for (const Tree& item : tree(value_)) {
      fields.push_back({document_, &item, fmt::format("{}[{}]", path_, fields.size())});
    }
  }
  return fields;
}

std::vector<std::pair<std::string, Field>> Field::members() const {
  std::vector<std::pair<std::string, Field>> fields;
  if (*this) {
    expect(is_object(), "an object");
    for (const auto& [key, value] : tree(value_).get_ref<const Tree::object_t&>()) {
      fields.emplace_back(key, Field(document_, &value, fmt::format("{}[{}]", path_, quote(key))));
    }
  }
  return fields;
}

const std::string& Field::text() const {
  expect(is_text(), "a string");
  return tree(value_).get_ref<const std::string&>();
}

std::string Field::text_or(std::string_view fallback) const {
  return *this ? text() : std::string(fallback);
}

const std::string& Field::word(std::initializer_list<std::string_view> words) const {
  if (std::ranges::count(words, text()) == 0) {
    std::string choices;
    for (const std::string_view word : words) {
      choices += fmt::format("{}{}", choices.empty() ? "" : ", ", word);
    }
    reject(fmt::format("is {}, but must be one of: {}", quote(text()), choices));
  }
  return text();
}

bool Field::boolean_or(bool fallback) const {
  expect(!*this || is_boolean(), "true or false");
  return *this ? tree(value_).get<bool>() : fallback;
}

std::int64_t Field::integer(std::int64_t minimum, std::int64_t maximum) const {
  expect(is_number(), "an integer");
  const auto real = tree(value_).get<double>();
  if (real != std::floor(real)) {
    reject("must be a whole number");
  }
  constexpr double saturation = 0x1p63;
  const std::int64_t whole = real >= saturation    ? largest_integer
                             : real <= -saturation ? -largest_integer
                                                   : tree(value_).get<std::int64_t>();
  if (whole < minimum || whole > maximum) {
    reject(whole < minimum ? fmt::format("must be at least {}", minimum)
                           : fmt::format("must be at most {}", maximum));
  }
  return whole;
}

int Field::count(int minimum) const {
  constexpr std::int64_t largest_count = 1 << 28;
  return static_cast<int>(std::min(integer(minimum), largest_count));
}

float Field::number(float minimum, float maximum) const {
  expect(is_number(), "a number");
  const auto real = tree(value_).get<double>();
  if (real < minimum || real > maximum) {
    reject(real < minimum ? fmt::format("must be at least {}", minimum)
                          : fmt::format("must be at most {}", maximum));
  }
  return static_cast<float>(real);
}

std::string Field::dump() const {
  return *this ? tree(value_).dump() : "null";
}

std::string Field::dump_object() const {
  expect(is_object(), "an object");
  return dump();
}

void Field::reject(std::string_view complaint) const {
  throw ArgumentError("`{}` {}", path_, complaint);
}

std::vector<std::string> Field::unread() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : document_->root.get_ref<const Tree::object_t&>()) {
    if (!value.is_null() && !document_->read.contains(key)) {
      keys.push_back(key);
    }
  }
  return keys;
}

void Field::expect(bool satisfied, std::string_view kind) const {
  if (!satisfied) {
    reject(*this ? fmt::format("must be {}, not of type {}", kind, tree(value_).type_name())
                 : fmt::format("is missing; it must be {}", kind));
  }
}

}  // namespace kamerton::server
