#include "text/grammar/regex.h"

#include <algorithm>

#include "base/error.h"
#include "text/grammar/pattern_reader.h"

namespace kamerton::grammar {
namespace {

using Kind = Pattern::Kind;

class RegexReader final : PatternReader {
 public:
  using PatternReader::PatternReader;

  Pattern read() {
    const Pattern anything = repeat(letter_between(0, last_code), 0, unbounded);
    Pattern result = choice();
    do {
      const bool from_start = skip(U"^");
      Pattern items = read_sequence(0);
      if (!from_start) {
        items.parts.insert(items.parts.begin(), anything);
      }
      if (!skip(U"$")) {
        items.parts.push_back(anything);
      }
      result.parts.push_back(std::move(items));
    } while (skip(U"|"));
    if (!rest().empty()) {
      fail_at_next();
    }
    return result;
  }

 private:
  [[noreturn]] void fail(std::string_view fault) const override {
    throw UnsupportedError(
        "the schema's \"pattern\" cannot be enforced: at letter {}, {}; rewrite it", position() + 1,
        fault);
  }

  [[noreturn]] void fail_at_next() const { fail(describe_next() + " is not supported there"); }

  LetterSet take_escape() override {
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
      const LetterSet letters = named_class();
      take();
      return negated ? letters.complement() : letters;
    }
    if (!rest().empty() && LetterSet(U"azAZ09").contains(rest().front())) {
      fail("the escape " + describe_next() + " is not supported");
    }
    return only(take());
  }

  [[nodiscard]] LetterSet named_class() const {
    if (at_one_of(U"sS")) {
      return LetterSet(
          U"\t\r  \u00A0\u00A0\u1680\u1680\u2000\u200A\u2028\u2029\u202F\u202F\u205F\u205F"
          U"\u3000\u3000\uFEFF\uFEFF");
    }
    return LetterSet(at_one_of(U"dD") ? U"09" : U"09azAZ__");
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
      return letter_of(take_class());
    }
    if (skip(U".")) {
      return letter_of(LetterSet(U"\n\n\r\r\u2028\u2029").complement());
    }
    if (at_one_of(U"^*+?")) {
      fail_at_next();
    }
    return letter_of(take_letter());
  }

  Pattern read_group(int depth) {
    check_depth(depth);
    if (skip(U"?") && !skip(U":")) {
      if (!(skip(U"<") || skip(U"P<")) || at_one_of(U"=!")) {
        fail("lookaround and flags are not supported");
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

/// In letters. Both stop at `unbounded`.
struct Lengths {
  std::uint64_t least = 0;
  std::uint64_t most = 0;
};

Lengths lengths_of(const Pattern& pattern) {
  if (pattern.kind == Kind::letters) {
    return {1, 1};
  }
  Lengths total{pattern.kind == Kind::choice ? unbounded : 0, 0};
  for (const Pattern& part : pattern.parts) {
    const auto [least, most] = lengths_of(part);
    if (pattern.kind == Kind::choice) {
      total = {std::min(total.least, least), std::max(total.most, most)};
    } else if (pattern.kind == Kind::repeat) {
      total = {least * pattern.least, most * pattern.most};
    } else {
      total = {total.least + least, total.most + most};
    }
  }
  return {std::min<std::uint64_t>(total.least, unbounded),
          std::min<std::uint64_t>(total.most, unbounded)};
}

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

}  // namespace

Pattern read_regex(std::string_view source) {
  return RegexReader(source).read();
}

bool limit_length(Pattern& regex, std::uint32_t least, std::uint32_t most) {
  if (const Lengths lengths = lengths_of(regex); least <= lengths.least && lengths.most <= most) {
    return true;
  }
  if (regex.kind == Kind::choice) {
    return std::ranges::all_of(regex.parts,
                               [&](Pattern& part) { return limit_length(part, least, most); });
  }
  if (regex.kind == Kind::sequence) {
    return limit_sequence(regex, least, most);
  }
  if (regex.kind != Kind::repeat) {
    return false;
  }
  const Lengths each = lengths_of(regex.parts.front());
  regex.least = std::max(regex.least, least);
  regex.most = std::min(regex.most, most);
  return each.least == 1 && each.most == 1;
}

}  // namespace kamerton::grammar
