#include "text/grammar/unenforced.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/grammar/keywords.h"

namespace kamerton::grammar {
namespace {

/// Refuses `keyword` unless `holds` is true of each of its values.
template <typename Test>
void require(const Conjunction& schema, Document& document, std::string_view keyword, Test holds) {
  if (!std::ranges::all_of(schema.all(keyword), [&](const Json* value) { return holds(*value); })) {
    document.refuse(keyword);
  }
}

/// Whether what each present property needs, other properties or a schema, is always there.
bool meets_dependencies(const Json& dependencies, const ObjectShape& shape) {
  const auto is_required = [&](const Json& name) {
    return name.is_string() && shape.required.contains(name.get<std::string>());
  };
  for (auto entry = dependencies.begin(); entry != dependencies.end(); ++entry) {
    const bool met =
        entry->is_array() ? std::ranges::all_of(*entry, is_required) : allows_everything(*entry);
    if (!met && (shape.open || shape.names.contains(entry.key()))) {
      return false;
    }
  }
  return true;
}

/// Whether one schema lists every property, so that none is left for `unevaluatedProperties`.
bool lists_all(const Json& member, const ObjectShape& shape) {
  const auto listed = member.find("properties");
  return member.contains("additionalProperties") ||
         (!shape.open && listed != member.end() && listed->size() == shape.names.size());
}

}  // namespace

void check_array_keywords(const Conjunction& schema, Document& document) {
  require(schema, document, "uniqueItems",
          [&](const Json& unique) { return unique == false || schema.most("maxItems") <= 1; });
  for (const Json* member : schema.members()) {
    if (find_valid(*member, "contains") != nullptr &&
        (member->value("minContains", Json()) != 0 || member->contains("maxContains"))) {
      document.refuse("contains");
    }
    const Json* unevaluated = find_valid(*member, "unevaluatedItems");
    const Json* items = find_valid(*member, "items");
    if (unevaluated != nullptr && !allows_everything(*unevaluated) &&
        (items == nullptr || items->is_array())) {
      document.refuse("unevaluatedItems");
    }
  }
}

void check_object_keywords(const Conjunction& schema, const ObjectShape& shape,
                           Document& document) {
  require(schema, document, "minProperties",
          [&](const Json& count) { return count <= shape.required.size(); });
  require(schema, document, "maxProperties",
          [&](const Json& count) { return !shape.open && count >= shape.names.size(); });
  require(schema, document, "patternProperties",
          [](const Json& patterns) { return std::ranges::all_of(patterns, allows_everything); });
  require(schema, document, "propertyNames", [](Json names) {
    if (names.is_object() && names.value("type", Json()) == "string") {
      names.erase("type");
    }
    return allows_everything(names);
  });
  for (const std::string_view keyword : {"dependentRequired", "dependentSchemas", "dependencies"}) {
    require(schema, document, keyword,
            [&](const Json& dependencies) { return meets_dependencies(dependencies, shape); });
  }
  for (const Json* member : schema.members()) {
    const Json* unevaluated = find_valid(*member, "unevaluatedProperties");
    if (unevaluated != nullptr && !allows_everything(*unevaluated) && !lists_all(*member, shape)) {
      document.refuse("unevaluatedProperties");
    }
  }
}

}  // namespace kamerton::grammar
