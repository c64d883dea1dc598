#include "text/grammar/json_text.h"

#include <fmt/format.h>

#include <map>

#include "text/grammar/regex.h"

namespace kamerton::grammar {
namespace {

CodePointSet needing_escape() {
  CodePointSet code_points(U"\"\"\\\\");
  code_points.add(0, 0x1F);
  return code_points;
}

std::string escape_of(char32_t code) {
  constexpr std::u32string_view meanings = U"\"\\\b\f\n\r\t";
  constexpr std::string_view names = "\"\\bfnrt";
  const std::size_t index = meanings.find(code);
  return index < names.size() ? std::string{names[index]}
                              : fmt::format("u{:04x}", static_cast<std::uint32_t>(code));
}

}  // namespace

Pattern escape_code_points(Pattern pattern) {
  if (pattern.kind != Pattern::Kind::code_points) {
    for (Pattern& part : pattern.parts) {
      part = escape_code_points(std::move(part));
    }
    return pattern;
  }
  const CodePointSet plain = pattern.code_points.without(needing_escape());
  const CodePointSet special = pattern.code_points.without(plain);
  if (special.ranges().empty()) {
    return pattern;
  }
  Pattern escapes = choice();
  for (const auto& [first, last] : special.ranges()) {
    for (char32_t code = first; code <= last; ++code) {
      escapes.parts.push_back(literal(escape_of(code)));
    }
  }
  return choice(code_point_of(plain), sequence(literal("\\"), std::move(escapes)));
}

Pattern any_string_code_point() {
  return choice(
      code_point_of(needing_escape().complement()),
      read_regex(R"(^\\(["\\/bfnrt]|u([0-9a-cA-CefEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})$)"));
}

Pattern text_other_than(std::span<const std::string> names, Builder& builder) {
  struct Prefix {
    std::map<char32_t, std::size_t> longer;
    bool is_name = false;
    NodeId rule = 0;
  };
  std::vector<Prefix> trie(1);
  for (const std::string& name : names) {
    std::size_t index = 0;
    for (const char32_t code : decode_utf8(name)) {
      index = trie[index].longer.try_emplace(code, trie.size()).first->second;
      trie.resize(std::max(trie.size(), index + 1));
    }
    trie[index].is_name = true;
  }
  const Pattern any_text = builder.share(repeat(any_string_code_point(), 0, unbounded));
  // Children come after their parents. A text leaves the trie only by a code point's one plain
  // spelling, since "\u0061" would also be "a".
  for (std::size_t index = trie.size(); index-- > 0;) {
    Pattern options = trie[index].is_name ? choice() : choice(sequence());
    CodePointSet taken = needing_escape();
    for (const auto& [code, child] : trie[index].longer) {
      taken.add(code, code);
      options.parts.push_back(
          sequence(escape_code_points(code_point_between(code, code)),
                   Pattern{.kind = Pattern::Kind::rule, .rule = trie[child].rule}));
    }
    options.parts.push_back(sequence(code_point_of(taken.complement()), any_text));
    trie[index].rule = builder.share(options).rule;
  }
  return {.kind = Pattern::Kind::rule, .rule = trie.front().rule};
}

std::optional<std::string> format_regex(std::string_view format) {
  const std::string leap_year = R"([12]\d(0[48]|[2468][048]|[13579][26])|(12|16|20|24|28)00)";
  const std::string date = R"(([12]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8]))"
                           R"(|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|()" +
                           leap_year + ")-02-29)";
  const std::string clock = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = clock + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + clock + ")";
  const std::string label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?";
  const std::string host = label + R"((\.)" + label + "){0,5}";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string path_code_point = R"(([\w.~!$&'()*+,;=:@/-]|%[0-9a-fA-F]{2}))";
  const std::string query = "(" + path_code_point + R"(|\?)*)";
  const std::map<std::string_view, std::string> formats{
      {"date", date},
      {"time", time},
      {"date-time", date + "T" + time},
      {"uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"},
      {"hostname", host},
      {"email", R"([\w+-]{1,20}(\.[\w+-]{1,20}){0,2}@)" + host},
      {"ipv4", octet + R"((\.)" + octet + "){3}"},
      {"uri", "[a-z][a-z0-9+.-]{0,20}://" + host + R"((:\d{1,5})?(/)" + path_code_point +
                  R"(*)?(\?)" + query + ")?(#" + query + ")?"},
  };
  const auto found = formats.find(format);
  return found == formats.end() ? std::nullopt : std::optional("^" + found->second + "$");
}

}  // namespace kamerton::grammar
