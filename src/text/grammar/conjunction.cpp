#include "text/grammar/conjunction.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "text/grammar/keywords.h"
#include "text/grammar/pattern.h"

namespace kamerton::grammar {
namespace {

std::string brief(const Json& value) {
  return fmt::format("{:.60}", value.dump());
}

const Json* find(const Json& object, std::string_view key) {
  const auto found = object.find(std::string(key));
  return found == object.end() ? nullptr : &*found;
}

/// The types that `not` rules out, if that is all that it does.
std::optional<Types> negated_types(const Json& negated) {
  if (negated == false) {
    return 0;
  }
  if (allows_everything(negated)) {
    return type::any;
  }
  const Json* names = negated.size() == 1 ? find_valid(negated, "type") : nullptr;
  const Types types = names != nullptr ? named_types(*names) : 0;
  // A number with a point may still be an integer.
  return types == 0 || (types & type::number) == type::integer ? std::nullopt
                                                               : std::optional(types);
}

/// Whether `$id` changes what a `$ref` below it means.
bool moves_references(const Json& schema, Document& document) {
  const Json* id = find(schema, "$id");
  if (id == nullptr || !id->is_string() || id->get<std::string>().starts_with('#') ||
      &schema == &document.root()) {
    return false;
  }
  const std::string text = schema.dump();
  document.spend(text.size());
  return text.find(R"("$ref":)") != std::string::npos;
}

void check_keywords(const Json& schema, Document& document) {
  for (auto entry = schema.begin(); entry != schema.end(); ++entry) {
    const Keyword* keyword = find_keyword(entry.key());
    if (keyword != nullptr && !keyword->is_well_formed(*entry)) {
      document.reject(
          fmt::format("the schema's \"{}\" cannot be {}; write it as JSON Schema 2020-12 has it",
                      entry.key(), brief(*entry)));
    }
  }
  const auto constrains = [&](std::string_view keyword) {
    const Json* value = find(schema, keyword);
    return value != nullptr && !allows_everything(*value);
  };
  if (schema.contains("if") && (constrains("then") || constrains("else"))) {
    document.refuse("if");
  }
  if (const Json* negated = find_valid(schema, "not");
      negated != nullptr && !negated_types(*negated)) {
    document.refuse("not");
  }
  for (const char* keyword : {"$dynamicRef", "$recursiveRef"}) {
    if (schema.contains(keyword)) {
      document.refuse(keyword, "", R"(use "$ref")");
    }
  }
  if (moves_references(schema, document)) {
    document.refuse("$id", R"( around a "$ref")");
  }
}

/// Null if a loose document does without it.
const Json* resolve(const Json& reference, const Document& document) {
  std::string path = reference.get<std::string>();
  if (path != "#" && !path.starts_with("#/")) {
    document.refuse("$ref", " for " + brief(reference),
                    "put the schema in \"$defs\" and refer to it there");
    return nullptr;
  }
  try {
    for (std::size_t at = path.find('%'); at != std::string::npos; at = path.find('%', at + 1)) {
      path.replace(at, 3, 1, static_cast<char>(std::stoi(path.substr(at + 1, 2), nullptr, 16)));
    }
    return &document.root().at(Json::json_pointer(path.substr(1)));
  } catch (const std::exception&) {
    document.reject(
        fmt::format("the schema's \"$ref\" {} points to nothing; define it", brief(reference)));
    return nullptr;
  }
}

/// The schemas of an array's first items, and of the rest. Either may be null.
std::pair<const Json*, const Json*> item_schemas(const Json& schema) {
  const Json* items = find_valid(schema, "items");
  if (items != nullptr && items->is_array()) {  // As the drafts before 2020-12 write a tuple.
    return {items, find_valid(schema, "additionalItems")};
  }
  return {find_valid(schema, "prefixItems"), items};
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

const Json* find_valid(const Json& schema, std::string_view keyword) {
  const Json* value = find(schema, keyword);
  return value != nullptr && find_keyword(keyword)->is_well_formed(*value) ? value : nullptr;
}

Document::Document(const Json& root, Mode mode, std::size_t steps)
    : root_(&root), mode_(mode), steps_left_(std::min(steps, most_steps)) {}

void Document::refuse(std::string_view keyword, std::string_view circumstance,
                      std::string_view remedy) const {
  if (strict()) {
    throw UnsupportedError("the schema's \"{}\" cannot be enforced{}; {}", keyword, circumstance,
                           remedy);
  }
  log::debug("a schema's {} is not enforced", keyword);
}

void Document::reject(std::string_view message) const {
  if (strict()) {
    throw ArgumentError("{}", message);
  }
}

void Document::spend(std::size_t steps) {
  if (steps > steps_left_) {
    steps_left_ = 0;
    throw ArgumentError("the schema has too many combinations of its parts; make it simpler");
  }
  steps_left_ -= steps;
}

Conjunction::Conjunction(Document& document, const Schemas& schemas) : document_(&document) {
  add(schemas);
}

void Conjunction::add(Schemas schemas) {
  for (std::size_t index = 0; index < schemas.size(); ++index) {
    const Json& schema = *schemas[index];
    document_->spend(1 + members_.size() + schema.size());
    if ((type_of(schema) & schema_types) == 0) {
      document_->reject("a schema is an object, true or false, but this one is " + brief(schema));
      continue;
    }
    if (std::ranges::find(members_, &schema) != members_.end()) {
      continue;
    }
    members_.push_back(&schema);
    if (schema.is_object()) {
      check_keywords(schema, *document_);
    }
    const Json* reference = find_valid(schema, "$ref");
    if (const Json* target = reference != nullptr ? resolve(*reference, *document_) : nullptr) {
      schemas.push_back(target);
    }
    if (const Json* parts = find_valid(schema, "allOf")) {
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
        if (keyword == "oneOf" && document_->strict() && !std::ranges::all_of(result, apart)) {
          document_->refuse(keyword, " where a value might fit two branches",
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
    if (const Json* value = find_valid(*member, keyword)) {
      document_->spend(value->is_array() ? value->size() : 0);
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
    common &= named_types(*names);
  }
  for (const Json* negated : all("not")) {
    common &= ~negated_types(*negated).value_or(0);
  }
  return common;
}

Types Conjunction::likely_types() const {
  if (const Types stated = types(); stated != type::any) {
    return stated;
  }
  Types implied = 0;
  for (const Keyword& keyword : keywords()) {
    implied |= all(keyword.name).empty() ? 0 : keyword.about;
  }
  return implied != 0 ? implied : type::any;
}

std::vector<std::string_view> Conjunction::keywords_about(Types types) const {
  std::vector<std::string_view> names;
  for (const Keyword& keyword : keywords()) {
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
    const Json* properties = find_valid(*member, "properties");
    document_->spend(properties == nullptr ? 1 : 1 + properties->size() / 4);
    const Json* schema = properties == nullptr ? nullptr : find(*properties, name);
    // Where patterns are not enforced, nothing tells which properties are additional.
    if (schema == nullptr && (document_->strict() || !member->contains("patternProperties"))) {
      schema = find_valid(*member, "additionalProperties");
    }
    if (schema != nullptr) {
      schemas.push_back(schema);
    }
  }
  return {*document_, schemas};
}

std::size_t Conjunction::prefix_length() const {
  std::size_t length = 0;
  for (const Json* member : members_) {
    if (const Json* prefix = item_schemas(*member).first) {
      length = std::max(length, prefix->size());
    }
  }
  return length;
}

Conjunction Conjunction::item(std::size_t index) const {
  Schemas schemas;
  for (const Json* member : members_) {
    const auto [prefix, rest] = item_schemas(*member);
    const bool in_prefix = prefix != nullptr && index < prefix->size();
    if (const Json* schema = in_prefix ? &prefix->at(index) : rest) {
      schemas.push_back(schema);
    }
  }
  return {*document_, schemas};
}

std::vector<std::string> Conjunction::required() const {
  std::vector<std::string> names;
  for (const Json* list : all("required")) {
    for (const Json& name : *list) {
      names.push_back(name.get<std::string>());
    }
  }
  return names;
}

std::vector<std::string> Conjunction::property_names() const {
  std::vector<std::string> names;
  for (const Json* properties : all("properties")) {
    document_->spend(properties->size());
    for (auto entry = properties->begin(); entry != properties->end(); ++entry) {
      names.push_back(entry.key());
    }
  }
  std::ranges::move(required(), std::back_inserter(names));
  std::set<std::string> seen;
  std::erase_if(names, [&](const std::string& name) { return !seen.insert(name).second; });
  return names;
}

bool Conjunction::lists(const std::string& property) const {
  return std::ranges::any_of(all("properties"), [&](const Json* properties) {
    document_->spend(properties->size() / 4);
    return properties->contains(property);
  });
}

}  // namespace kamerton::grammar
