#include "text/grammar/pattern.h"

#include <algorithm>

#include "base/error.h"
#include "base/utf8.h"

namespace kamerton::grammar {

CodePointSet::CodePointSet(std::u32string_view bounds) {
  for (; bounds.size() >= 2; bounds.remove_prefix(2)) {
    add(bounds[0], bounds[1]);
  }
}

void CodePointSet::add(char32_t first, char32_t last) {
  const auto begin = std::ranges::partition_point(
      ranges_, [&](const Range& range) { return range.last + 1 < first; });
  auto end = begin;
  for (; end != ranges_.end() && end->first <= last + 1; ++end) {
    first = std::min(first, end->first);
    last = std::max(last, end->last);
  }
  ranges_.insert(ranges_.erase(begin, end), {first, last});
}

void CodePointSet::add(const CodePointSet& other) {
  for (const Range& range : other.ranges_) {
    add(range.first, range.last);
  }
}

CodePointSet CodePointSet::complement() const {
  CodePointSet result;
  char32_t next = 0;
  for (const Range& range : ranges_) {
    if (range.first > next) {
      result.add(next, range.first - 1);
    }
    next = range.last + 1;
  }
  if (next <= last_code) {
    result.add(next, last_code);
  }
  return result;
}

CodePointSet CodePointSet::without(const CodePointSet& other) const {
  CodePointSet excluded = complement();
  excluded.add(other);
  return excluded.complement();
}

bool CodePointSet::contains(char32_t code) const {
  const auto range = std::ranges::lower_bound(ranges_, code, {}, &Range::last);
  return range != ranges_.end() && range->first <= code;
}

Pattern literal(std::string_view bytes) {
  return {.kind = Pattern::Kind::literal, .bytes = std::string(bytes)};
}

Pattern code_point_of(CodePointSet code_points) {
  return {.kind = Pattern::Kind::code_points, .code_points = std::move(code_points)};
}

Pattern code_point_between(char32_t first, char32_t last) {
  CodePointSet code_points;
  code_points.add(first, last);
  return code_point_of(std::move(code_points));
}

Pattern repeat(Pattern part, std::uint32_t least, std::uint32_t most) {
  Pattern pattern{.kind = Pattern::Kind::repeat, .least = least, .most = most};
  pattern.parts.push_back(std::move(part));
  return pattern;
}

Pattern maybe(Pattern part) {
  return repeat(std::move(part), 0, 1);
}

std::string encode_utf8(char32_t code) {
  if (code < 0x80) {
    return {static_cast<char>(code)};
  }
  std::string bytes;
  // Each further byte adds a leading one to the first, which leaves it a bit less of the code.
  std::uint32_t first_bits = 0x3F;
  for (; code > first_bits; code >>= 6U, first_bits >>= 1U) {
    bytes.insert(bytes.begin(), static_cast<char>(0x80U | (code & 0x3FU)));
  }
  return static_cast<char>((~first_bits << 1U) | code) + bytes;
}

std::u32string decode_utf8(std::string_view text) {
  std::u32string code_points;
  while (!text.empty()) {
    const std::size_t length = utf8_code_point_length(text);
    KAMERTON_ASSERT(length > 0);
    char32_t code = static_cast<unsigned char>(text[0]) & (0xFFU >> length);
    for (const char byte : text.substr(1, length - 1)) {
      code = code << 6U | (static_cast<unsigned char>(byte) & 0x3FU);
    }
    code_points += code;
    text.remove_prefix(length);
  }
  return code_points;
}

}  // namespace kamerton::grammar
