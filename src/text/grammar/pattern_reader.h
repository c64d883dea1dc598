#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "text/grammar/pattern.h"

namespace kamerton::grammar {

/// A cursor with the notation that GBNF and regular expressions share.
class PatternReader {
 public:
  /// `source` is valid UTF-8.
  explicit PatternReader(std::string_view source) : code_points_(decode_utf8(source)) {}
  PatternReader(const PatternReader&) = delete;
  PatternReader& operator=(const PatternReader&) = delete;
  virtual ~PatternReader() = default;

 protected:
  [[noreturn]] virtual void fail(std::string_view fault) const = 0;
  /// What a backslash, already taken, stands for: one code point or a class of them.
  virtual CodePointSet take_escape() = 0;

  [[nodiscard]] std::u32string_view rest() const {
    return std::u32string_view(code_points_).substr(position_);
  }
  [[nodiscard]] bool at_one_of(std::u32string_view code_points) const {
    return rest().substr(0, 1).find_first_of(code_points) == 0;
  }
  [[nodiscard]] std::size_t position() const { return position_; }
  void move_to(std::size_t position) { position_ = position; }
  [[nodiscard]] std::size_t line() const;
  /// The next code point in quotes, or "the end".
  [[nodiscard]] std::string describe_next() const;

  char32_t take();
  bool skip(std::u32string_view text);
  void expect(char32_t code_point);
  char32_t take_hexadecimal(int digits);
  /// A code point or an escape.
  CodePointSet take_code_point();
  /// After "[".
  CodePointSet take_class();
  /// Applies *, +, ? or {m,n} to `pattern`, if one is next.
  bool take_repetition(Pattern& pattern);
  /// Fails if groups nest so deep that they could exhaust the stack.
  void check_depth(int depth) const;

  static CodePointSet only(char32_t code_point);

 private:
  std::uint32_t take_count();
  void skip_blanks();

  std::u32string code_points_;
  std::size_t position_ = 0;
};

}  // namespace kamerton::grammar
