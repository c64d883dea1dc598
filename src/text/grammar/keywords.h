#pragma once

#include <span>
#include <string_view>

#include "text/grammar/json_type.h"

/// The vocabulary of JSON Schema.
namespace kamerton::grammar {

inline constexpr Types schema_types = type::object | type::boolean;

/// A keyword that can make a value invalid. All others are annotations.
struct Keyword {
  std::string_view name;
  Types takes;      ///< What its own value may be.
  Types about = 0;  ///< The values that it constrains, where those are of certain types.

  [[nodiscard]] bool is_well_formed(const Json& value) const;
};

std::span<const Keyword> keywords();
/// Null for an annotation.
const Keyword* find_keyword(std::string_view name);

/// The types that a value of `type` names, or none if it is malformed.
Types named_types(const Json& names);

/// Whether every value is valid under a schema, for certain.
bool allows_everything(const Json& schema);

}  // namespace kamerton::grammar
