#include "text/grammar/conjunction.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/grammar/pattern.h"

namespace kamerton::grammar {
namespace {

constexpr std::size_t most_steps = 20'000'000;

struct Keyword {
  std::string_view name;
  Types takes;      ///< What its own value may be.
  Types about = 0;  ///< The values that it constrains, where those are of certain types.
};

constexpr Types schema_types = type::object | type::boolean;

constexpr auto keywords = std::to_array<Keyword>({
    {"type", type::string | type::array},
    {"enum", type::array},
    {"const", type::any},
    {"$ref", type::string},
    {"allOf", type::array},
    {"anyOf", type::array},
    {"oneOf", type::array},
    {"minimum", type::number, type::number},
    {"maximum", type::number, type::number},
    {"exclusiveMinimum", type::number, type::number},
    {"exclusiveMaximum", type::number, type::number},
    {"minLength", type::integer, type::string},
    {"maxLength", type::integer, type::string},
    {"pattern", type::string, type::string},
    {"format", type::string, type::string},
    {"items", schema_types, type::array},
    {"prefixItems", type::array, type::array},
    {"minItems", type::integer, type::array},
    {"maxItems", type::integer, type::array},
    {"properties", type::object, type::object},
    {"required", type::array, type::object},
    {"additionalProperties", schema_types, type::object},
});

/// These say nothing about which values are valid.
constexpr auto annotations = std::to_array<std::string_view>(
    {"$comment", "$defs", "$schema", "default", "definitions", "deprecated", "description",
     "discriminator", "examples", "readOnly", "title", "writeOnly"});

constexpr auto type_names = std::to_array<std::pair<std::string_view, Types>>({
    {"null", type::null},
    {"boolean", type::boolean},
    {"integer", type::integer},
    {"number", type::number},
    {"string", type::string},
    {"array", type::array},
    {"object", type::object},
});

std::string brief(const Json& value) {
  return fmt::format("{:.60}", value.dump());
}

[[noreturn]] void fail_value(std::string_view keyword, const Json& value) {
  throw ArgumentError("the schema's \"{}\" cannot be {}; write it as JSON Schema 2020-12 has it",
                      keyword, brief(value));
}

bool has_no_effect(const std::string& name, const Json& value, bool at_root) {
  if (name == "$id") {  // Elsewhere it would change what a `$ref` means.
    return at_root || (value.is_string() && value.get<std::string>().starts_with('#'));
  }
  return std::ranges::find(annotations, name) != annotations.end() || name.starts_with("x-") ||
         (name == "uniqueItems" && value == false) || (name == "minProperties" && value == 0) ||
         (name == "propertyNames" && value == Json::object({{"type", "string"}}));
}

void check_keywords(const Json& schema, bool at_root) {
  for (auto entry = schema.begin(); entry != schema.end(); ++entry) {
    const auto* const keyword = std::ranges::find(keywords, entry.key(), &Keyword::name);
    if (keyword == keywords.end()) {
      if (!has_no_effect(entry.key(), *entry, at_root)) {
        refuse(entry.key(), "");
      }
    } else if ((type_of(*entry) & keyword->takes) == 0 ||
               (keyword->takes == type::integer && entry->get<double>() < 0)) {
      fail_value(entry.key(), *entry);
    }
  }
}

const Json* find(const Json& object, std::string_view key) {
  const auto found = object.find(std::string(key));
  return found == object.end() ? nullptr : &*found;
}

const Json& resolve(const Json& root, const Json& reference) {
  std::string path = reference.get<std::string>();
  if (path != "#" && !path.starts_with("#/")) {
    refuse("$ref", " for " + brief(reference), "put the schema in \"$defs\" and refer to it there");
  }
  try {
    for (std::size_t at = path.find('%'); at != std::string::npos; at = path.find('%', at + 1)) {
      path.replace(at, 3, 1, static_cast<char>(std::stoi(path.substr(at + 1, 2), nullptr, 16)));
    }
    return root.at(Json::json_pointer(path.substr(1)));
  } catch (const std::exception&) {
    throw ArgumentError("the schema's \"$ref\" {} points to nothing; define it", brief(reference));
  }
}

Types named_type(const Json& name) {
  for (const auto& [spelling, types] : type_names) {
    if (name.is_string() && name.get<std::string>() == spelling) {
      return types;
    }
  }
  fail_value("type", name);
}

Schemas items_of(const Json& list) {
  Schemas items;
  for (const Json& item : list) {
    items.push_back(&item);
  }
  return items;
}

/// Equality as JSON Schema has it, where the order of keys does not count.
bool same(const Json& left, const Json& right) {
  if (left.is_array() && right.is_array()) {
    return std::ranges::equal(left, right, same);
  }
  if (!left.is_object() || !right.is_object() || left.size() != right.size()) {
    return left == right;
  }
  for (auto entry = left.begin(); entry != left.end(); ++entry) {
    const Json* other = find(right, entry.key());
    if (other == nullptr || !same(*entry, *other)) {
      return false;
    }
  }
  return true;
}

void keep_common(Schemas& values, const Schemas& others, Document& document) {
  document.spend(values.size() * others.size());
  std::erase_if(values, [&](const Json* value) {
    return std::ranges::none_of(others, [&](const Json* other) { return same(*value, *other); });
  });
}

std::uint32_t count_of(const Json& value) {
  return static_cast<std::uint32_t>(std::min<double>(value.get<double>(), unbounded - 1));
}

}  // namespace

Types type_of(const Json& value) {
  if (value.is_number()) {
    const auto number = value.get<double>();
    return number == std::floor(number) ? type::integer : type::fraction;
  }
  return named_type(value.type_name());
}

void refuse(std::string_view keyword, std::string_view circumstance, std::string_view remedy) {
  throw UnsupportedError("the schema's {} cannot be enforced{}; {}", brief(keyword), circumstance,
                         remedy);
}

void Document::spend(std::size_t steps) {
  steps_ += steps;
  if (steps_ > most_steps) {
    throw ArgumentError("the schema has too many combinations of its parts; make it simpler");
  }
}

Conjunction::Conjunction(Document& document, const Schemas& schemas) : document_(&document) {
  add(schemas);
}

void Conjunction::add(Schemas schemas) {
  for (std::size_t index = 0; index < schemas.size(); ++index) {
    const Json& schema = *schemas[index];
    document_->spend(1 + members_.size() + schema.size());
    if ((type_of(schema) & schema_types) == 0) {
      throw ArgumentError("a schema is an object, true or false, but this one is {}",
                          brief(schema));
    }
    if (std::ranges::find(members_, &schema) != members_.end()) {
      continue;
    }
    members_.push_back(&schema);
    if (schema.is_object()) {
      check_keywords(schema, &schema == &document_->root());
    }
    if (const Json* reference = find(schema, "$ref")) {
      schemas.push_back(&resolve(document_->root(), *reference));
    }
    if (const Json* parts = find(schema, "allOf")) {
      std::ranges::copy(items_of(*parts), std::back_inserter(schemas));
    }
  }
}

std::optional<std::vector<Conjunction>> Conjunction::branches() const {
  for (const std::string_view keyword : {"anyOf", "oneOf"}) {
    for (const Json* list : all(keyword)) {
      if (std::ranges::find(decided_, list) != decided_.end()) {
        continue;
      }
      std::vector<Conjunction> result;
      for (const Json& schema : *list) {
        Conjunction branch = *this;
        branch.decided_.push_back(list);
        branch.add({&schema});
        const auto apart = [&](const Conjunction& other) { return branch.excludes(other, true); };
        if (keyword == "oneOf" && !std::ranges::all_of(result, apart)) {
          refuse(keyword, " where a value might fit two branches",
                 "use \"anyOf\", or give each branch a required \"const\" property");
        }
        result.push_back(std::move(branch));
      }
      return result;
    }
  }
  return std::nullopt;
}

bool Conjunction::excludes(const Conjunction& other, bool by_properties) const {
  const Types common = types() & other.types();
  std::optional<Schemas> mine = values();
  if (const std::optional<Schemas> theirs = other.values(); mine && theirs) {
    keep_common(*mine, *theirs, *document_);
  }
  if (common == 0 || (mine && mine->empty())) {
    return true;
  }
  const auto parts_them = [&](const std::string& name) {
    return property(name).excludes(other.property(name), false);
  };
  return by_properties && common == type::object &&
         (std::ranges::any_of(required(), parts_them) ||
          std::ranges::any_of(other.required(), parts_them));
}

Schemas Conjunction::all(std::string_view keyword) const {
  document_->spend(members_.size());
  Schemas found;
  for (const Json* member : members_) {
    if (const Json* value = find(*member, keyword)) {
      found.push_back(value);
    }
  }
  return found;
}

std::uint32_t Conjunction::least(std::string_view keyword) const {
  std::uint32_t count = 0;
  for (const Json* value : all(keyword)) {
    count = std::max(count, count_of(*value));
  }
  return count;
}

std::uint32_t Conjunction::most(std::string_view keyword) const {
  std::uint32_t count = unbounded;
  for (const Json* value : all(keyword)) {
    count = std::min(count, count_of(*value));
  }
  return count;
}

Types Conjunction::types() const {
  const bool impossible =
      std::ranges::any_of(members_, [](const Json* member) { return *member == false; });
  Types common = impossible ? 0 : type::any;
  for (const Json* names : all("type")) {
    Types listed = 0;
    for (const Json& name : *names) {  // A string iterates as itself.
      listed |= named_type(name);
    }
    common &= listed;
  }
  return common;
}

Types Conjunction::implied_types() const {
  Types implied = 0;
  for (const Keyword& keyword : keywords) {
    implied |= all(keyword.name).empty() ? 0 : keyword.about;
  }
  return implied;
}

std::vector<std::string_view> Conjunction::keywords_about(Types types) const {
  std::vector<std::string_view> names;
  for (const Keyword& keyword : keywords) {
    if ((keyword.about & types) != 0 && !all(keyword.name).empty()) {
      names.push_back(keyword.name);
    }
  }
  return names;
}

std::optional<Schemas> Conjunction::values() const {
  std::vector<Schemas> lists;
  for (const Json* value : all("const")) {
    lists.push_back({value});
  }
  for (const Json* list : all("enum")) {
    document_->spend(list->size());
    lists.push_back(items_of(*list));
  }
  if (lists.empty()) {
    return std::nullopt;
  }
  Schemas common = lists.front();
  for (std::size_t index = 1; index < lists.size(); ++index) {
    keep_common(common, lists[index], *document_);
  }
  const Types allowed = types();
  std::erase_if(common, [&](const Json* value) { return (type_of(*value) & allowed) == 0; });
  return common;
}

Conjunction Conjunction::property(const std::string& name) const {
  Schemas schemas;
  for (const Json* member : members_) {
    const Json* properties = find(*member, "properties");
    document_->spend(properties == nullptr ? 1 : 1 + properties->size() / 4);
    const Json* schema = properties == nullptr ? nullptr : find(*properties, name);
    schema = schema != nullptr ? schema : find(*member, "additionalProperties");
    if (schema != nullptr) {
      schemas.push_back(schema);
    }
  }
  return {*document_, schemas};
}

Conjunction Conjunction::item(std::size_t index) const {
  Schemas schemas;
  for (const Json* member : members_) {
    const Json* prefix = find(*member, "prefixItems");
    const bool in_prefix = prefix != nullptr && index < prefix->size();
    if (const Json* schema = in_prefix ? &prefix->at(index) : find(*member, "items")) {
      schemas.push_back(schema);
    }
  }
  return {*document_, schemas};
}

std::vector<std::string> Conjunction::required() const {
  std::vector<std::string> names;
  for (const Json* list : all("required")) {
    document_->spend(list->size());
    for (const Json& name : *list) {
      if (!name.is_string()) {
        fail_value("required", *list);
      }
      names.push_back(name.get<std::string>());
    }
  }
  return names;
}

}  // namespace kamerton::grammar
