#include "text/grammar/pattern_reader.h"

#include <fmt/format.h>

#include <algorithm>

namespace kamerton::grammar {
namespace {

constexpr std::u32string_view decimal_digits = U"0123456789";
constexpr int most_depth = 100;
constexpr std::size_t most_ranges = 20'000;

bool is_one_code_point(const CodePointSet& code_points) {
  return code_points.ranges().size() == 1 &&
         code_points.ranges()[0].first == code_points.ranges()[0].last;
}

}  // namespace

std::size_t PatternReader::line() const {
  const std::u32string_view before = std::u32string_view(code_points_).substr(0, position_);
  return 1 + static_cast<std::size_t>(std::ranges::count(before, '\n'));
}

std::string PatternReader::describe_next() const {
  if (rest().empty()) {
    return "the end";
  }
  return rest()[0] < ' ' ? "a control character" : "'" + encode_utf8(rest()[0]) + "'";
}

char32_t PatternReader::take() {
  if (rest().empty()) {
    fail("it ends too soon");
  }
  return code_points_[position_++];
}

bool PatternReader::skip(std::u32string_view text) {
  const bool found = rest().starts_with(text);
  position_ += found ? text.size() : 0;
  return found;
}

void PatternReader::expect(char32_t code_point) {
  if (!skip({&code_point, 1})) {
    fail(fmt::format("expected '{}', found {}", encode_utf8(code_point), describe_next()));
  }
}

char32_t PatternReader::take_hexadecimal(int digits) {
  constexpr std::u32string_view hexadecimal_digits = U"0123456789abcdefABCDEF";
  char32_t code = 0;
  for (; digits > 0; --digits) {
    if (!at_one_of(hexadecimal_digits)) {
      fail("expected a hexadecimal digit, found " + describe_next());
    }
    const auto index = static_cast<char32_t>(hexadecimal_digits.find(take()));
    code = code * 16 + (index < 16 ? index : index - 6);
  }
  if (code > last_code) {
    fail("an escape is beyond U+10FFFF");
  }
  return code;
}

CodePointSet PatternReader::take_code_point() {
  return skip(U"\\") ? take_escape() : only(take());
}

CodePointSet PatternReader::take_class() {
  const bool negated = skip(U"^");
  CodePointSet code_points;
  while (!skip(U"]")) {
    const CodePointSet first = take_code_point();
    code_points.add(first);
    if (code_points.ranges().size() > most_ranges) {
      fail(fmt::format("a class has more than {} separate ranges", most_ranges));
    }
    if (is_one_code_point(first) && !rest().starts_with(U"-]") && skip(U"-")) {
      const CodePointSet last = take_code_point();
      if (!is_one_code_point(last) || last.ranges()[0].first < first.ranges()[0].first) {
        fail("a range of letters is out of order");
      }
      code_points.add(first.ranges()[0].first, last.ranges()[0].first);
    }
  }
  return negated ? code_points.complement() : code_points;
}

bool PatternReader::take_repetition(Pattern& pattern) {
  if (!at_one_of(U"*+?{")) {
    return false;
  }
  const char32_t symbol = take();
  std::uint32_t least = symbol == '+' ? 1 : 0;
  std::uint32_t most = symbol == '?' ? 1 : unbounded;
  if (symbol == '{') {
    least = take_count();
    if (skip(U",")) {
      skip_blanks();
      most = at_one_of(U"}") ? unbounded : take_count();
    } else {
      most = least;
    }
    expect('}');
  }
  if (least > most) {
    fail("a repetition's counts are out of order");
  }
  pattern = repeat(std::move(pattern), least, most);
  return true;
}

void PatternReader::check_depth(int depth) const {
  if (depth > most_depth) {
    fail(fmt::format("it nests more than {} levels deep", most_depth));
  }
}

CodePointSet PatternReader::only(char32_t code_point) {
  return CodePointSet(std::u32string(2, code_point));
}

std::uint32_t PatternReader::take_count() {
  skip_blanks();
  if (!at_one_of(decimal_digits)) {
    fail("expected a count, found " + describe_next());
  }
  std::uint64_t count = 0;
  while (at_one_of(decimal_digits)) {
    count = count * 10 + (take() - '0');
    if (count >= unbounded) {
      fail("a count is too large");
    }
  }
  skip_blanks();
  return static_cast<std::uint32_t>(count);
}

void PatternReader::skip_blanks() {
  while (at_one_of(U" \t")) {
    take();
  }
}

}  // namespace kamerton::grammar
