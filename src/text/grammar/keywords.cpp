#include "text/grammar/keywords.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

namespace kamerton::grammar {
namespace {

constexpr auto table = std::to_array<Keyword>({
    {"type", type::string | type::array},
    {"enum", type::array},
    {"const", type::any},
    {"$ref", type::string},
    {"allOf", type::array},
    {"anyOf", type::array},
    {"oneOf", type::array},
    {"not", schema_types},
    {"if", schema_types},
    {"$dynamicRef", type::any},
    {"$recursiveRef", type::any},
    {"minimum", type::number, type::number},
    {"maximum", type::number, type::number},
    {"exclusiveMinimum", type::number | type::boolean, type::number},
    {"exclusiveMaximum", type::number | type::boolean, type::number},
    {"multipleOf", type::number, type::number},
    {"minLength", type::integer, type::string},
    {"maxLength", type::integer, type::string},
    {"pattern", type::string, type::string},
    {"format", type::string, type::string},
    {"items", schema_types | type::array, type::array},
    {"prefixItems", type::array, type::array},
    {"additionalItems", schema_types, type::array},
    {"unevaluatedItems", schema_types, type::array},
    {"minItems", type::integer, type::array},
    {"maxItems", type::integer, type::array},
    {"uniqueItems", type::boolean, type::array},
    {"contains", schema_types, type::array},
    {"properties", type::object, type::object},
    {"required", type::array, type::object},
    {"additionalProperties", schema_types, type::object},
    {"unevaluatedProperties", schema_types, type::object},
    {"patternProperties", type::object, type::object},
    {"propertyNames", schema_types, type::object},
    {"minProperties", type::integer, type::object},
    {"maxProperties", type::integer, type::object},
    {"dependentRequired", type::object, type::object},
    {"dependentSchemas", type::object, type::object},
    {"dependencies", type::object, type::object},
});

constexpr auto type_names = std::to_array<std::pair<std::string_view, Types>>({
    {"null", type::null},
    {"boolean", type::boolean},
    {"integer", type::integer},
    {"number", type::number},
    {"string", type::string},
    {"array", type::array},
    {"object", type::object},
});

Types named_type(std::string_view name) {
  const auto* const found =
      std::ranges::find_if(type_names, [&](const auto& entry) { return entry.first == name; });
  return found == type_names.end() ? 0 : found->second;
}

}  // namespace

Types type_of(const Json& value) {
  if (value.is_number()) {
    const auto number = value.get<double>();
    return number == std::floor(number) ? type::integer : type::fraction;
  }
  return named_type(value.type_name());
}

bool Keyword::is_well_formed(const Json& value) const {
  if ((type_of(value) & takes) == 0) {
    return false;
  }
  if (name == "type") {
    return named_types(value) != 0;
  }
  if (name == "required") {
    return std::ranges::all_of(value, [](const Json& item) { return item.is_string(); });
  }
  return takes != type::integer || value.get<double>() >= 0;
}

std::span<const Keyword> keywords() {
  return table;
}

const Keyword* find_keyword(std::string_view name) {
  const auto* const found = std::ranges::find(table, name, &Keyword::name);
  return found == table.end() ? nullptr : found;
}

Types named_types(const Json& names) {
  Types types = 0;
  for (const Json& name : names) {  // A string iterates as itself.
    const Types named = name.is_string() ? named_type(name.get_ref<const std::string&>()) : 0;
    if (named == 0) {
      return 0;
    }
    types |= named;
  }
  return types;
}

bool allows_everything(const Json& schema) {
  if (!schema.is_object()) {
    return schema == true;
  }
  return std::ranges::none_of(
      table, [&](const Keyword& keyword) { return schema.contains(std::string(keyword.name)); });
}

}  // namespace kamerton::grammar
