#include <map>

#include "base/error.h"
#include "text/grammar/automaton.h"
#include "text/grammar/grammar.h"
#include "text/grammar/pattern_reader.h"

namespace kamerton {
namespace grammar {
namespace {

constexpr std::string_view subject = "the grammar";

class GbnfReader final : PatternReader {
 public:
  using PatternReader::PatternReader;

  Automaton read() && {
    for (skip_space(); !rest().empty();) {
      read_rule();
    }
    for (const auto& [name, rule] : rules_) {
      if (!rule.defined) {
        move_to(rule.first_use);
        fail(fmt::format("the rule '{}' is not defined", name));
      }
    }
    if (!rules_.contains("root")) {
      throw ArgumentError("the grammar has no rule 'root'; add one for the whole text");
    }
    return std::move(builder_).finish(rules_.at("root").pattern);
  }

 private:
  struct Rule {
    Pattern pattern;
    std::size_t first_use = 0;
    bool defined = false;
  };

  [[noreturn]] void fail(std::string_view fault) const override {
    throw ArgumentError("the grammar, line {}: {}", line(), fault);
  }

  CodePointSet take_escape() override {
    constexpr std::u32string_view names = U"nrt\\\"[]-";
    constexpr std::u32string_view meanings = U"\n\r\t\\\"[]-";
    if (at_one_of(U"xuU")) {
      return only(take_hexadecimal(2 << std::u32string_view(U"xuU").find(take())));
    }
    if (!at_one_of(names)) {
      fail("a backslash cannot be followed by " + describe_next());
    }
    return only(meanings[names.find(take())]);
  }

  void skip_space() {
    while (at_one_of(U" \t\r\n#")) {
      const bool comment = take() == '#';
      while (comment && !rest().empty() && !at_one_of(U"\r\n")) {
        take();
      }
    }
  }

  /// Empty if no name is next.
  std::string take_name() {
    static const CodePointSet name_code_points(U"azAZ09--__");
    std::string name;
    while (!rest().empty() && name_code_points.contains(rest().front())) {
      name += static_cast<char>(take());
    }
    return name;
  }

  Rule& find_rule(const std::string& name) {
    const auto found = rules_.find(name);
    return found != rules_.end()
               ? found->second
               : rules_.emplace(name, Rule{builder_.declare(), position()}).first->second;
  }

  bool at_next_rule() {
    const std::size_t start = position();
    const bool named = !take_name().empty();
    skip_space();
    const bool found = named && skip(U"::=");
    move_to(start);
    return found;
  }

  void read_rule() {
    if (!at_next_rule()) {
      fail("expected a rule's name and '::=', found " + describe_next());
    }
    const std::string name = take_name();
    Rule& rule = find_rule(name);
    if (std::exchange(rule.defined, true)) {
      fail(fmt::format("the rule '{}' is defined twice", name));
    }
    skip_space();
    skip(U"::=");
    builder_.define(rule.pattern, read_choice(0));
  }

  Pattern read_choice(int depth) {
    check_depth(depth);
    Pattern result = choice();
    do {
      Pattern& items = result.parts.emplace_back();
      for (skip_space(); !rest().empty() && !at_one_of(U"|)") && !at_next_rule();) {
        items.parts.push_back(read_item(depth));
      }
    } while (skip(U"|"));
    return result;
  }

  Pattern read_item(int depth) {
    Pattern item = read_atom(depth);
    skip_space();
    take_repetition(item);
    // Repetitions of repetitions become rules, so that they add no depth to the pattern.
    for (skip_space(); at_one_of(U"*+?{"); skip_space()) {
      item = builder_.share(item);
      take_repetition(item);
    }
    return item;
  }

  Pattern read_atom(int depth) {
    if (skip(U"\"")) {
      return read_literal();
    }
    if (skip(U"[")) {
      return code_point_of(take_class());
    }
    if (skip(U".")) {
      return code_point_between(0, last_code);
    }
    if (skip(U"(")) {
      Pattern group = read_choice(depth + 1);
      expect(')');
      return group;
    }
    if (at_one_of(U"<!")) {
      throw UnsupportedError(
          "the grammar, line {}: matching a token with <...> is not supported; quote its text",
          line());
    }
    const std::string name = take_name();
    if (name.empty()) {
      fail("expected a string, a class, a group or a name, found " + describe_next());
    }
    return find_rule(name).pattern;
  }

  Pattern read_literal() {
    const std::size_t start = position();
    std::string bytes;
    while (!skip(U"\"")) {
      if (rest().empty()) {
        move_to(start);
        fail("the string is not closed");
      }
      bytes += encode_utf8(take_code_point().ranges()[0].first);
    }
    return literal(bytes);
  }

  Builder builder_{subject};
  std::map<std::string, Rule> rules_;
};

}  // namespace
}  // namespace grammar

Grammar Grammar::from_gbnf(std::string_view source) {
  grammar::check_source(source, grammar::subject);
  return {grammar::GbnfReader(source).read(), {}};
}

}  // namespace kamerton
