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
  explicit PatternReader(std::string_view source) : letters_(decode_utf8(source)) {}
  PatternReader(const PatternReader&) = delete;
  PatternReader& operator=(const PatternReader&) = delete;
  virtual ~PatternReader() = default;

 protected:
  [[noreturn]] virtual void fail(std::string_view fault) const = 0;
  /// What a backslash, already taken, stands for: one letter or a class of them.
  virtual LetterSet take_escape() = 0;

  [[nodiscard]] std::u32string_view rest() const {
    return std::u32string_view(letters_).substr(position_);
  }
  [[nodiscard]] bool at_one_of(std::u32string_view letters) const {
    return rest().substr(0, 1).find_first_of(letters) == 0;
  }
  [[nodiscard]] std::size_t position() const { return position_; }
  void move_to(std::size_t position) { position_ = position; }
  [[nodiscard]] std::size_t line() const;
  /// The next letter in quotes, or "the end".
  [[nodiscard]] std::string describe_next() const;

  char32_t take();
  bool skip(std::u32string_view text);
  void expect(char32_t letter);
  char32_t take_hexadecimal(int digits);
  /// A letter or an escape.
  LetterSet take_letter();
  /// After "[".
  LetterSet take_class();
  /// Applies *, +, ? or {m,n} to `pattern`, if one is next.
  bool take_repetition(Pattern& pattern);
  /// Fails if groups nest so deep that they could exhaust the stack.
  void check_depth(int depth) const;

  static LetterSet only(char32_t letter);

 private:
  std::uint32_t take_count();
  void skip_blanks();

  std::u32string letters_;
  std::size_t position_ = 0;
};

}  // namespace kamerton::grammar
