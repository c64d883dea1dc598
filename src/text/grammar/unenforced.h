#pragma once

#include <set>
#include <string>

#include "text/grammar/conjunction.h"

/// The keywords that a grammar does not enforce. Often they cannot fail for any value that the
/// grammar allows. These functions tell the document of the ones that can.
namespace kamerton::grammar {

void check_array_keywords(const Conjunction& schema, Document& document);

/// The objects that a grammar allows.
struct ObjectShape {
  std::set<std::string> names;  ///< Of the properties that it lists.
  std::set<std::string> required;
  bool open = false;  ///< Whether there may be others.
};

void check_object_keywords(const Conjunction& schema, const ObjectShape& shape, Document& document);

}  // namespace kamerton::grammar
