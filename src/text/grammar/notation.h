#pragma once

#include <string_view>

namespace kamerton::grammar {

/// How a value's text departs from JSON.
struct Notation {
  /// Unless it is empty, a value that is itself a string is written bare, and does not hold this.
  std::string_view terminator;
  /// Unless it is empty, strings have no escapes and stand between two of these. Keys are then
  /// sorted, and bare where they can be, and there is no white space.
  std::string_view quote;
};

}  // namespace kamerton::grammar
