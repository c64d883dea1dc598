#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/automaton.h"
#include "text/grammar/json_type.h"

namespace kamerton::grammar {

/// What a value can be, however its schema spells that.
struct ValueOutline {
  Types types = type::any;
  std::vector<std::string> texts;  ///< The strings that it names as constants.
};

struct PropertyOutline {
  std::string name;
  ValueOutline value;
  bool required = false;
};

struct ObjectOutline {
  std::vector<PropertyOutline> properties;
  ValueOutline others;
};

/// The schema of an object, which is never refused: a keyword that is malformed or cannot be
/// enforced is left out, and the rest hold. Only one beyond the limits allows any object.
class LooseSchema {
 public:
  explicit LooseSchema(std::string_view source);
  LooseSchema(const LooseSchema&) = delete;
  LooseSchema& operator=(const LooseSchema&) = delete;
  ~LooseSchema();

  ObjectOutline outline();
  /// The texts of the whole object. See Notation for `quote`.
  Automaton object(std::string_view quote = {});
  /// Those of one property's value. With a `terminator`, a string is bare, and does not hold it.
  Automaton property(const std::string& name, std::string_view terminator);

 private:
  struct Parsed;

  std::unique_ptr<Parsed> parsed_;
};

}  // namespace kamerton::grammar
