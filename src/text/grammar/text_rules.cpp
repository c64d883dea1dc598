#include "text/grammar/text_rules.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "text/grammar/dfa.h"
#include "text/grammar/json_text.h"

namespace kamerton::grammar {
namespace {

constexpr std::size_t most_regex_bytes = 8192;
/// Under a limit this generous, a format loses nothing that people write by being shortened, and
/// counting its code points exactly would take too many states.
constexpr std::uint32_t generous_length = 200;

Pattern as_it_is(Pattern pattern) {
  return pattern;
}

Regex read_rules(const TextRules& rules, Document& document) {
  Regex regex;
  for (const std::string& format : rules.formats) {
    regex.required.push_back(read_regex(format_regex(format).value()));
    if (rules.most >= generous_length && rules.most != unbounded) {
      shorten(regex.required.back(), rules.most);
    }
  }
  for (const std::string& source : rules.patterns) {
    document.spend(source.size());
    if (source.size() > most_regex_bytes) {
      document.refuse("pattern", fmt::format(" beyond {} bytes", most_regex_bytes), "shorten it");
      continue;
    }
    try {
      add_regex(regex, source);
    } catch (const UnsupportedError&) {
      if (document.strict()) {
        throw;
      }
      document.refuse("pattern");
    }
  }
  return regex;
}

class TextCompiler {
 public:
  TextCompiler(Document& document, Builder& builder, Pattern (*spell)(Pattern),
               std::string_view terminator)
      : document_(document), builder_(builder), spell_(spell), terminator_(terminator) {}

  /// A document that is not strict does without one rule after another, until the rest can be kept.
  Pattern compile(TextRules rules) {
    for (;;) {
      if (std::optional<Pattern> text = fit(read_rules(rules, document_), rules)) {
        return std::move(*text);
      }
      if (rules.least > 0 || rules.most != unbounded) {
        document_.refuse(rules.most == unbounded ? "minLength" : "maxLength",
                         R"( beside this "pattern" or "format")", "put the counts in the pattern");
        rules.least = 0;
        rules.most = unbounded;
      } else if (!rules.formats.empty()) {
        document_.refuse("pattern", R"( beside this "format")", "keep one of them");
        rules.formats.clear();
      } else if (!rules.patterns.empty()) {
        document_.refuse("pattern", ": no text fits, or it takes too many states to follow",
                         "lower its counts, or give each text one reading");
        rules.patterns.clear();
      } else {
        throw ArgumentError("the schema's strings take too many states; make it simpler");
      }
    }
  }

 private:
  std::optional<Pattern> fit(Regex regex, const TextRules& rules) {
    if (!terminator_.empty()) {
      regex.forbidden.push_back(text_holding(terminator_));
    }
    std::optional<Pattern> text = fit_exactly(regex, rules.least, rules.most);
    if (!text && rules.most != unbounded && !regex.required.empty() &&
        shorten(regex.required.front(), rules.most)) {
      text = fit_exactly(std::move(regex), rules.least, rules.most);
    }
    return text;
  }

  std::optional<Pattern> fit_exactly(Regex regex, std::uint32_t least, std::uint32_t most) {
    if (regex.required.size() <= 1 && regex.forbidden.empty()) {
      // Counts take no states this way, and share their masks.
      Pattern counted = regex.required.empty() ? any_text() : regex.required.front();
      if (limit_length(counted, least, most) && is_cheap_to_follow(counted)) {
        return spell_(std::move(counted));
      }
    }
    for (const Pattern& pattern : regex.required) {
      const Lengths lengths = lengths_of(pattern);
      least = lengths.least >= least ? 0 : least;
      most = lengths.most <= most ? unbounded : most;
    }
    regex.required.push_back(any_text(least, most));
    const std::optional<Dfa> dfa = Dfa::build(regex, document_.regex_allowance());
    if (!dfa || dfa->matches_nothing()) {
      return std::nullopt;
    }
    return dfa->add_to(builder_, spell_);
  }

  Document& document_;
  Builder& builder_;
  Pattern (*spell_)(Pattern);
  std::string_view terminator_;
};

}  // namespace

Pattern escaped_text(const TextRules& rules, Document& document, Builder& builder) {
  return TextCompiler(document, builder, escape_code_points, {}).compile(rules);
}

Pattern bare_text(const TextRules& rules, std::string_view terminator, Document& document,
                  Builder& builder) {
  return TextCompiler(document, builder, as_it_is, terminator).compile(rules);
}

Pattern text_without(std::span<const std::string_view> parts, Builder& builder) {
  Regex regex;
  std::ranges::transform(parts, std::back_inserter(regex.forbidden), text_holding);
  std::size_t allowance = unbounded;
  return Dfa::build(regex, allowance).value().add_to(builder, as_it_is);
}

std::function<bool(std::string_view)> text_test(const TextRules& rules, Document& document) {
  std::optional<Dfa> dfa;
  if (rules.has_regex()) {
    dfa = Dfa::build(read_rules(rules, document), document.regex_allowance());
    if (!dfa) {
      document.refuse("pattern", R"( beside "enum" or "const")");
    }
  }
  return [least = rules.least, most = rules.most, dfa = std::move(dfa)](std::string_view text) {
    const std::size_t length = decode_utf8(text).size();
    return least <= length && length <= most && (!dfa || dfa->matches(text));
  };
}

}  // namespace kamerton::grammar
