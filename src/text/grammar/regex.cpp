#include "text/grammar/regex.h"

#include <algorithm>
#include <bit>
#include <iterator>

#include "base/error.h"
#include "text/grammar/pattern_reader.h"

namespace kamerton::grammar {
namespace {

using PatternKind = Pattern::Kind;

class RegexReader final : PatternReader {
 public:
  using PatternReader::PatternReader;

  Regex read() {
    Regex regex;
    if (rest().starts_with(U"^(?=") || rest().starts_with(U"^(?!")) {
      take();
      read_lookaheads(regex);
      regex.required.push_back(read_alternative(true, 0));
    } else {
      regex.required.push_back(read_alternatives(false, 0));
    }
    if (!rest().empty()) {
      fail_at_next();
    }
    return regex;
  }

 private:
  [[noreturn]] void fail(std::string_view fault) const override {
    throw UnsupportedError(
        "the schema's \"pattern\" cannot be enforced: at letter {}, {}; rewrite it", position() + 1,
        fault);
  }

  [[noreturn]] void fail_at_next() const { fail(describe_next() + " is not supported there"); }

  CodePointSet take_escape() override {
    constexpr std::u32string_view names = U"nrtfv";
    constexpr std::u32string_view meanings = U"\n\r\t\f\v";
    if (at_one_of(names)) {
      return only(meanings[names.find(take())]);
    }
    if (at_one_of(U"xu")) {
      return only(take_hexadecimal(take() == 'x' ? 2 : 4));
    }
    if (at_one_of(U"dDwWsS")) {
      const bool negated = at_one_of(U"DWS");
      const CodePointSet code_points = named_class();
      take();
      return negated ? code_points.complement() : code_points;
    }
    if (!rest().empty() && CodePointSet(U"azAZ09").contains(rest().front())) {
      fail("the escape " + describe_next() + " is not supported");
    }
    return only(take());
  }

  [[nodiscard]] CodePointSet named_class() const {
    if (at_one_of(U"sS")) {
      return CodePointSet(
          U"\t\r  \u00A0\u00A0\u1680\u1680\u2000\u200A\u2028\u2029\u202F\u202F\u205F\u205F"
          U"\u3000\u3000\uFEFF\uFEFF");
    }
    return CodePointSet(at_one_of(U"dD") ? U"09" : U"09azAZ__");
  }

  /// At the start of the text, each is a further expression for the whole of it.
  void read_lookaheads(Regex& regex) {
    while (rest().starts_with(U"(?=") || rest().starts_with(U"(?!")) {
      skip(U"(?");
      (take() == '=' ? regex.required : regex.forbidden).push_back(read_alternatives(true, 1));
      expect(')');
    }
  }

  /// These two yield whole texts, with anything at an end that has no anchor.
  Pattern read_alternatives(bool at_start, int depth) {
    Pattern result = choice();
    do {
      result.parts.push_back(read_alternative(at_start, depth));
    } while (skip(U"|"));
    return result;
  }

  Pattern read_alternative(bool at_start, int depth) {
    const bool from_start = skip(U"^") || at_start;
    Pattern items = read_sequence(depth);
    if (!from_start) {
      items.parts.insert(items.parts.begin(), any_text());
    }
    if (!skip(U"$")) {
      items.parts.push_back(any_text());
    }
    return items;
  }

  Pattern read_sequence(int depth) {
    Pattern items;
    while (!rest().empty() && !at_one_of(U"|)$")) {
      items.parts.push_back(read_atom(depth));
      if (take_repetition(items.parts.back())) {
        skip(U"?");  // A lazy repetition matches the same texts.
      }
    }
    return items;
  }

  Pattern read_atom(int depth) {
    if (skip(U"(")) {
      return read_group(depth + 1);
    }
    if (skip(U"[")) {
      return code_point_of(take_class());
    }
    if (skip(U".")) {
      return code_point_of(CodePointSet(U"\n\n\r\r\u2028\u2029").complement());
    }
    if (at_one_of(U"^*+?")) {
      fail_at_next();
    }
    return code_point_of(take_code_point());
  }

  Pattern read_group(int depth) {
    check_depth(depth);
    if (skip(U"?") && !skip(U":")) {
      if (!(skip(U"<") || skip(U"P<")) || at_one_of(U"=!")) {
        fail("flags and lookaround are not supported, but for lookahead right after '^'");
      }
      while (take() != '>') {
      }
    }
    Pattern group = choice();
    do {
      group.parts.push_back(read_sequence(depth));
    } while (skip(U"|"));
    if (at_one_of(U"$")) {
      fail_at_next();
    }
    expect(')');
    return group;
  }
};

bool limit_sequence(Pattern& items, std::uint32_t least, std::uint32_t most) {
  std::uint64_t fixed = 0;
  Pattern* varying = nullptr;
  for (Pattern& part : items.parts) {
    const Lengths lengths = lengths_of(part);
    if (lengths.least == lengths.most) {
      fixed += lengths.least;
    } else if (std::exchange(varying, &part) != nullptr) {
      return false;
    }
  }
  if (fixed > most || (varying == nullptr && fixed < least)) {
    items = choice();
    return true;
  }
  const auto used = static_cast<std::uint32_t>(fixed);
  return limit_length(*varying, least - std::min(least, used),
                      most == unbounded ? unbounded : most - used);
}

Pattern with_limit(Pattern pattern, std::uint32_t limit) {
  if (pattern.kind == PatternKind::repeat) {
    pattern.most = std::min(pattern.most, std::max(pattern.least, limit));
  }
  for (Pattern& part : pattern.parts) {
    part = with_limit(std::move(part), limit);
  }
  return pattern;
}

bool has_one_length(const Pattern& pattern) {
  const Lengths lengths = lengths_of(pattern);
  return lengths.least == lengths.most;
}

void add_code_points(const Pattern& pattern, CodePointSet& code_points) {
  code_points.add(pattern.code_points);
  for (const Pattern& part : pattern.parts) {
    add_code_points(part, code_points);
  }
}

void add_first_code_points(const Pattern& pattern, CodePointSet& code_points) {
  code_points.add(pattern.code_points);
  for (const Pattern& part : pattern.parts) {
    add_first_code_points(part, code_points);
    if (pattern.kind == PatternKind::sequence && lengths_of(part).least > 0) {
      return;
    }
  }
}

/// Whether `pattern` must start with a code point that none of `others` holds.
bool starts_apart(const Pattern& pattern, std::span<const Pattern> others) {
  CodePointSet held;
  for (const Pattern& other : others) {
    add_code_points(other, held);
  }
  CodePointSet first;
  add_first_code_points(pattern, first);
  return lengths_of(pattern).least > 0 && first.without(held.complement()).ranges().empty();
}

/// Whether a group starts or ends with a code point that occurs nowhere else in it, so that a text
/// shows where each repetition of it ends.
bool is_delimited(const Pattern& group) {
  if (group.parts.size() != 1 || group.parts.front().kind != PatternKind::sequence) {
    return false;
  }
  const std::span<const Pattern> items = group.parts.front().parts;
  const auto delimits = [](const Pattern& item, std::span<const Pattern> rest) {
    return item.kind == PatternKind::code_points && starts_apart(item, rest);
  };
  return !items.empty() && (delimits(items.front(), items.subspan(1)) ||
                            delimits(items.back(), items.first(items.size() - 1)));
}

/// A repetition has one count where its start is certain, and where its parts end. Elsewhere it may
/// have every count below its lower limit and one above, for each count of a repetition around it.
bool has_few_counts(const Pattern& pattern, bool certain_start, bool in_ambiguous_count) {
  constexpr std::uint32_t most_counts = 4;
  if (pattern.kind == PatternKind::repeat && pattern.most > 1) {
    const Pattern& part = pattern.parts.front();
    const bool certain_ends = has_one_length(part) || is_delimited(part);
    if (pattern.most != unbounded || pattern.least > 1) {
      if (in_ambiguous_count || (pattern.least > most_counts && !(certain_start && certain_ends))) {
        return false;
      }
      in_ambiguous_count = !certain_ends;
    }
    certain_start = certain_start && certain_ends;
  }
  const Pattern* before = nullptr;
  for (const Pattern& part : pattern.parts) {
    if (pattern.kind == PatternKind::sequence && before != nullptr) {
      certain_start = certain_start && (has_one_length(*before) || starts_apart(part, {before, 1}));
    }
    if (!has_few_counts(part, certain_start, in_ambiguous_count)) {
      return false;
    }
    before = &part;
  }
  return true;
}

}  // namespace

void add_regex(Regex& regex, std::string_view source) {
  Regex more = RegexReader(source).read();
  std::ranges::move(more.required, std::back_inserter(regex.required));
  std::ranges::move(more.forbidden, std::back_inserter(regex.forbidden));
}

Pattern read_regex(std::string_view source) {
  return std::move(RegexReader(source).read().required.front());
}

Pattern any_text(std::uint32_t least, std::uint32_t most) {
  return repeat(code_point_between(0, last_code), least, most);
}

Pattern text_holding(std::string_view part) {
  Pattern items = sequence(any_text());
  for (const char32_t code : decode_utf8(part)) {
    items.parts.push_back(code_point_between(code, code));
  }
  items.parts.push_back(any_text());
  return items;
}

Lengths lengths_of(const Pattern& pattern) {
  if (pattern.kind == PatternKind::code_points) {
    return {1, 1};
  }
  Lengths total{pattern.kind == PatternKind::choice ? unbounded : 0, 0};
  for (const Pattern& part : pattern.parts) {
    const auto [least, most] = lengths_of(part);
    if (pattern.kind == PatternKind::choice) {
      total = {std::min(total.least, least), std::max(total.most, most)};
    } else if (pattern.kind == PatternKind::repeat) {
      total = {least * pattern.least, most * pattern.most};
    } else {
      total = {total.least + least, total.most + most};
    }
  }
  return {std::min<std::uint64_t>(total.least, unbounded),
          std::min<std::uint64_t>(total.most, unbounded)};
}

bool limit_length(Pattern& regex, std::uint32_t least, std::uint32_t most) {
  if (const Lengths lengths = lengths_of(regex); least <= lengths.least && lengths.most <= most) {
    return true;
  }
  if (regex.kind == PatternKind::choice) {
    return std::ranges::all_of(regex.parts,
                               [&](Pattern& part) { return limit_length(part, least, most); });
  }
  if (regex.kind == PatternKind::sequence) {
    return limit_sequence(regex, least, most);
  }
  if (regex.kind != PatternKind::repeat) {
    return false;
  }
  const Lengths each = lengths_of(regex.parts.front());
  regex.least = std::max(regex.least, least);
  regex.most = std::min(regex.most, most);
  return each.least == 1 && each.most == 1;
}

bool shorten(Pattern& regex, std::uint32_t most) {
  std::uint32_t fitting = 0;  // No limit is known to fit while this is 0.
  for (std::uint32_t bit = std::bit_floor(most); bit > 0; bit /= 2) {
    fitting |= lengths_of(with_limit(regex, fitting | bit)).most <= most ? bit : 0;
  }
  if (fitting > 0) {
    regex = with_limit(std::move(regex), fitting);
  }
  return fitting > 0;
}

bool is_cheap_to_follow(const Pattern& regex) {
  return has_few_counts(regex, true, false);
}

}  // namespace kamerton::grammar
