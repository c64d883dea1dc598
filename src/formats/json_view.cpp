#include "formats/json_view.h"

#include <nlohmann/json.hpp>

#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/text_encoding.h"

namespace kamerton {
namespace {

using Json = nlohmann::json;

const Json& json_at(const void* value) {
  static const Json null;
  return value == nullptr ? null : *static_cast<const Json*>(value);
}

std::string member_place(const std::string& parent, std::string_view key) {
  return parent.empty() ? std::string(key) : fmt::format("{}.{}", parent, key);
}

std::string show(const Json& value) {
  switch (value.type()) {
    case Json::value_t::null:
      return "missing";
    case Json::value_t::object:
      return "an object";
    case Json::value_t::array:
      return "a list";
    case Json::value_t::string:
      return quote(value.get_ref<const std::string&>());
    default:
      return value.dump();
  }
}

/// As long as Python's word for infinity, so that errors keep their places.
constexpr std::string_view infinity_stand_in = "3.4e+038";
constexpr double largest_finite = 1e38;

std::string without_infinities(std::string_view text) {
  constexpr std::string_view word = "Infinity";
  std::string result(text);
  bool quoted = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '\\') {
      ++at;
    } else if (text[at] == '"') {
      quoted = !quoted;
    } else if (!quoted && text.substr(at).starts_with(word)) {
      result.replace(at, word.size(), infinity_stand_in);
    }
  }
  return result;
}

}  // namespace

struct JsonView::Document {
  Document(std::string name, std::string_view text)
      : source(std::move(name)), root(Json::parse(text)) {}

  std::string source;
  Json root;
};

JsonView::JsonView(std::shared_ptr<const Document> document, const void* value, std::string place)
    : document_(std::move(document)), value_(value), place_(std::move(place)) {}

JsonView JsonView::parse(const std::string& source, std::string_view text) {
  try {
    const auto document = std::make_shared<const Document>(source, text);
    return {document, &document->root, ""};
  } catch (const Json::parse_error& error) {
    throw_corrupt(source, "its JSON {} at byte {}",
                  error.byte > text.size() ? "is cut off" : "is malformed",
                  std::min(error.byte, text.size()));
  } catch (const Json::out_of_range&) {
    throw_corrupt(source, "its JSON holds a number that is too large");
  }
}

JsonView JsonView::read(const std::filesystem::path& path) {
  const auto file = Storage::map(path);
  reject_failed_download(path.string(), file->bytes());
  const std::string_view text = as_text(file->bytes());
  // The parser itself takes UTF-8's byte-order mark and any line ends.
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    return parse(path.string(), decode_text(text, path.string()));
  }
  if (path.filename() == "config.json") {
    return parse(path.string(), without_infinities(text));
  }
  return parse(path.string(), text);
}

JsonView JsonView::read_optional(const std::filesystem::path& path) {
  return is_absent(path) ? parse(path.string(), "null") : read(path);
}

const std::string& JsonView::source() const {
  return document_->source;
}

JsonView::operator bool() const {
  return !json_at(value_).is_null();
}

bool JsonView::is_text() const {
  return json_at(value_).is_string();
}

bool JsonView::is_infinite() const {
  const Json& value = json_at(value_);
  return value.is_object() ? (*this)["__float__"].text_or("") == "Infinity"
                           : value.is_number() && value.get<double>() > largest_finite;
}

bool JsonView::is_list() const {
  return json_at(value_).is_array();
}

JsonView JsonView::operator[](std::string_view key) const {
  const Json& value = json_at(value_);
  if (*this && !value.is_object()) {
    reject("an object");
  }
  const auto found = value.find(key);
  return {document_, found == value.end() ? nullptr : &*found, member_place(place_, key)};
}

std::vector<std::pair<std::string_view, JsonView>> JsonView::members() const {
  const Json& value = json_at(value_);
  if (*this && !value.is_object()) {
    reject("an object");
  }
  std::vector<std::pair<std::string_view, JsonView>> members;
  members.reserve(value.size());
  for (auto member = value.begin(); member != value.end(); ++member) {
    members.emplace_back(member.key(),
                         JsonView(document_, &*member, member_place(place_, member.key())));
  }
  return members;
}

std::vector<JsonView> JsonView::items() const {
  if (*this && !is_list()) {
    reject("a list");
  }
  std::vector<JsonView> items;
  items.reserve(json_at(value_).size());
  for (const Json& item : json_at(value_)) {
    items.push_back({document_, &item, fmt::format("{}[{}]", place_, items.size())});
  }
  return items;
}

std::string_view JsonView::text() const {
  if (!is_text()) {
    reject("a string");
  }
  return json_at(value_).get_ref<const std::string&>();
}

bool JsonView::flag() const {
  if (!json_at(value_).is_boolean()) {
    reject("true or false");
  }
  return json_at(value_).get<bool>();
}

double JsonView::number() const {
  const Json& value = json_at(value_);
  if (!value.is_number() || std::abs(value.get<double>()) > std::numeric_limits<float>::max()) {
    reject("a number");
  }
  return value.get<double>();
}

std::int64_t JsonView::integer(std::int64_t lowest, std::int64_t highest) const {
  const Json& value = json_at(value_);
  const bool fits = value.is_number_unsigned()
                        ? std::in_range<std::int64_t>(value.get<std::uint64_t>())
                        : value.is_number_integer();
  if (!fits || value.get<std::int64_t>() < lowest || value.get<std::int64_t>() > highest) {
    reject(fmt::format("an integer from {} to {}", lowest, highest));
  }
  return value.get<std::int64_t>();
}

std::string JsonView::describe() const {
  return fmt::format("{}: {} is {}", source(), place_.empty() ? "the top level" : quote(place_),
                     show(json_at(value_)));
}

void JsonView::reject(std::string_view wanted) const {
  throw FileError("{} where {} is needed; correct it, or get the model from another source",
                  describe(), wanted);
}

}  // namespace kamerton
