#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

/// What GBNF, regular expressions and schemas are all read into.
namespace kamerton::grammar {

inline constexpr std::uint32_t unbounded = std::numeric_limits<std::uint32_t>::max();
inline constexpr char32_t last_code = 0x10FFFF;

/// A set of code points.
class CodePointSet {
 public:
  struct Range {
    char32_t first;
    char32_t last;
  };

  CodePointSet() = default;
  /// Each two code points are the first and the last of a range: U"azAZ__".
  explicit CodePointSet(std::u32string_view bounds);

  void add(char32_t first, char32_t last);
  void add(const CodePointSet& other);

  [[nodiscard]] CodePointSet complement() const;
  [[nodiscard]] CodePointSet without(const CodePointSet& other) const;
  [[nodiscard]] bool contains(char32_t code) const;
  /// Ascending and not touching.
  [[nodiscard]] std::span<const Range> ranges() const { return ranges_; }

 private:
  std::vector<Range> ranges_;
};

/// A node of an Automaton, and so the rule that starts there.
using NodeId = std::uint32_t;

struct Pattern {
  enum class Kind { sequence, choice, literal, code_points, repeat, rule };

  Kind kind = Kind::sequence;  ///< With no parts, the empty text.
  std::vector<Pattern> parts;
  std::string bytes;
  CodePointSet code_points;
  std::uint32_t least = 0;
  std::uint32_t most = 0;
  NodeId rule = 0;
};

Pattern literal(std::string_view bytes);
Pattern code_point_of(CodePointSet code_points);
Pattern code_point_between(char32_t first, char32_t last);
Pattern repeat(Pattern part, std::uint32_t least, std::uint32_t most);
Pattern maybe(Pattern part);

template <typename... Parts>
Pattern sequence(Parts... parts) {
  Pattern pattern;
  (pattern.parts.push_back(std::move(parts)), ...);
  return pattern;
}

/// With no parts, matches nothing.
template <typename... Parts>
Pattern choice(Parts... parts) {
  Pattern pattern = sequence(std::move(parts)...);
  pattern.kind = Pattern::Kind::choice;
  return pattern;
}

std::string encode_utf8(char32_t code);
/// `text` is valid UTF-8.
std::u32string decode_utf8(std::string_view text);

}  // namespace kamerton::grammar
