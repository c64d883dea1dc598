#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kamerton::jinja {

struct Lexeme {
  enum class Kind { text, open_output, open_block, close, name, string, number, symbol, end };

  Kind kind = Kind::end;
  std::string text;  ///< A string's, with its escapes resolved.
  int line = 0;
};

/// Cuts a template into lexemes, the last of kind `end`, as Jinja does with `trim_blocks` and
/// `lstrip_blocks`. Throws Fault, and leaves in `line` where.
std::vector<Lexeme> lex(std::string_view source, int& line);

}  // namespace kamerton::jinja
