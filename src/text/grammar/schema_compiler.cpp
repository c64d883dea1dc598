#include "text/grammar/schema_compiler.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

#include "base/error.h"
#include "base/utf8.h"
#include "text/grammar/grammar.h"
#include "text/grammar/json_number.h"
#include "text/grammar/json_text.h"
#include "text/grammar/regex.h"
#include "text/grammar/text_rules.h"
#include "text/grammar/unenforced.h"

namespace kamerton {
namespace grammar {
namespace {

using Side = NumberRange::Side;

constexpr std::string_view schema_subject = "the schema";
constexpr int most_schema_depth = 100;
/// An object that keeps its order finds keys by scanning.
constexpr int most_keys = 20'000;

struct Bound {
  const Json* limit;
  Side side;
  bool exclusive;
};

struct NumberFormat {
  std::string_view name;
  std::string_view least;  ///< Empty if it has no bounds.
  std::string_view most;
};

constexpr auto number_formats = std::to_array<NumberFormat>({
    {"int8", "-128", "127"},
    {"int16", "-32768", "32767"},
    {"int32", "-2147483648", "2147483647"},
    {"int64", "-9223372036854775808", "9223372036854775807"},
    {"uint8", "0", "255"},
    {"uint16", "0", "65535"},
    {"uint32", "0", "4294967295"},
    {"uint64", "0", "18446744073709551615"},
    {"uint", "0", "18446744073709551615"},
    {"float", "", ""},
    {"double", "", ""},
});

const NumberFormat* find_number_format(const Json& name) {
  const auto* const found =
      std::ranges::find(number_formats, name.get<std::string>(), &NumberFormat::name);
  return found == number_formats.end() ? nullptr : found;
}

/// A format says nothing of values of another type, and OpenAPI's hints for forms say nothing at
/// all.
bool is_known_format(const Json& name) {
  return find_number_format(name) != nullptr || format_regex(name.get<std::string>()) ||
         name == "password" || name == "binary";
}

std::vector<Bound> bounds_of(const Conjunction& schema) {
  std::vector<Bound> bounds;
  const auto add = [&](const Json& member, const char* plain, const char* exclusive, Side side) {
    const Json* strict = find_valid(member, exclusive);
    if (strict != nullptr && strict->is_number()) {
      bounds.push_back({strict, side, true});
    }
    if (const Json* limit = find_valid(member, plain)) {
      // Draft 4 and OpenAPI 3.0 make a bound exclusive with a flag.
      bounds.push_back({limit, side, strict != nullptr && *strict == true});
    }
  };
  for (const Json* member : schema.members()) {
    add(*member, "minimum", "exclusiveMinimum", Side::lower);
    add(*member, "maximum", "exclusiveMaximum", Side::upper);
  }
  return bounds;
}

bool admits_number(const Conjunction& schema, const Json& value) {
  const auto within = [&](const Bound& bound) {
    return value == *bound.limit ? !bound.exclusive
                                 : (value < *bound.limit) == (bound.side == Side::upper);
  };
  const auto divides = [&](const Json* step) {
    const double quotient = value.get<double>() / step->get<double>();
    return quotient == std::floor(quotient);
  };
  return std::ranges::all_of(bounds_of(schema), within) &&
         std::ranges::all_of(schema.all("multipleOf"), divides);
}

Pattern number_pattern(const Conjunction& schema, Types types, const Document& document) {
  bool integers = (types & type::fraction) == 0;
  for (const Json* step : schema.all("multipleOf")) {
    if (*step == 1) {
      integers = true;
    } else if (!integers || std::fmod(1.0, step->get<double>()) != 0) {
      document.refuse("multipleOf");
    }
  }
  NumberRange range(integers);
  for (const auto& [limit, side, exclusive] : bounds_of(schema)) {
    range.limit(side, limit->dump(), exclusive);
    if (exclusive && !integers) {
      // A number that differs only in its last places would be read back as the bound itself.
      const double inward = side == Side::lower ? 1e300 : -1e300;
      range.limit(side, Json(std::nextafter(limit->get<double>(), inward)).dump(), false);
    }
  }
  for (const Json* name : schema.all("format")) {
    const NumberFormat* format = find_number_format(*name);
    if (format != nullptr && !format->least.empty()) {
      range.limit(Side::lower, format->least, false);
      range.limit(Side::upper, format->most, false);
    } else if ((types & type::string) == 0 && !is_known_format(*name)) {
      document.refuse("format", fmt::format(" as {:.40} for a number", name->dump()));
    }
  }
  return range.pattern();
}

/// A format that we do not know is taken to be the name of the pattern or the constants beside it.
TextRules text_rules(const Conjunction& schema, const Document& document) {
  TextRules rules{.least = schema.least("minLength"), .most = schema.most("maxLength")};
  const auto add_once = [](std::vector<std::string>& list, const Json& text) {
    if (std::ranges::count(list, text.get<std::string>()) == 0) {
      list.push_back(text.get<std::string>());
    }
  };
  for (const Json* pattern : schema.all("pattern")) {
    add_once(rules.patterns, *pattern);
  }
  for (const Json* format : schema.all("format")) {
    if (format_regex(format->get<std::string>())) {
      add_once(rules.formats, *format);
    } else if (!is_known_format(*format) && rules.patterns.empty() && !schema.values()) {
      document.refuse("format", fmt::format(" as {:.40}", format->dump()), R"(use "pattern")");
    }
  }
  return rules;
}

Pattern quoted(Pattern text) {
  return sequence(literal("\""), std::move(text), literal("\""));
}

bool is_key_byte(unsigned char byte) {
  return std::isalnum(byte) != 0 || byte == '_' || byte == '.' || byte == '-';
}

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char byte) { return std::tolower(byte); });
  return text;
}

/// Makes one rule for each conjunction that it meets. A queue takes the place of recursion, so
/// schemas may refer to themselves.
class SchemaCompiler {
 public:
  SchemaCompiler(Document& document, const Notation& notation)
      : document_(document), terminator_(notation.terminator), quote_(notation.quote) {}

  Automaton compile(std::span<const Conjunction> schemas) && {
    Pattern root = choice();
    for (const Conjunction& schema : schemas) {
      root.parts.push_back(rule_for(schema, !terminator_.empty()));
    }
    while (!pending_.empty()) {
      const auto& [key, rule] = *pending_.back();
      pending_.pop_back();
      builder_.define(rule, value_pattern(key.first, key.second));
    }
    return std::move(builder_).finish(root);
  }

 private:
  /// By the schema, and by whether a string is bare.
  using Rules = std::map<std::pair<Conjunction, bool>, Pattern>;

  Pattern rule_for(Conjunction schema, bool bare = false) {
    const auto [entry, added] = rules_.try_emplace({std::move(schema), bare});
    if (added) {
      document_.spend(200);
      entry->second = builder_.declare();
      pending_.emplace_back(entry);
    }
    return entry->second;
  }

  Pattern value_pattern(const Conjunction& schema, bool bare) {
    Pattern options = choice();
    if (const auto branches = schema.branches()) {
      for (const Conjunction& branch : *branches) {
        options.parts.push_back(rule_for(branch, bare));
      }
    } else if (const std::optional<Schemas> values = schema.values()) {
      for (const Json* value : admitted(schema, *values)) {
        const std::string* text = bare ? value->get_ptr<const std::string*>() : nullptr;
        options.parts.push_back(text != nullptr ? literal(*text) : constant_pattern(*value));
      }
    } else {
      add_types(schema, bare, options.parts);
    }
    return options;
  }

  /// The values of `enum` or `const` that meet the keywords beside them.
  Schemas admitted(const Conjunction& schema, Schemas values) {
    const auto admits_text = text_test(text_rules(schema, document_), document_);
    std::erase_if(values, [&](const Json* value) {
      if (const auto* text = value->get_ptr<const std::string*>()) {
        document_.spend(text->size());
        return !admits_text(*text);
      }
      if (value->is_number()) {
        return !admits_number(schema, *value);
      }
      for (const std::string_view keyword : schema.keywords_about(type_of(*value))) {
        document_.refuse(keyword, R"( beside "enum" or "const")");
      }
      return false;
    });
    return values;
  }

  void add_types(const Conjunction& schema, bool bare, std::vector<Pattern>& options) {
    const Types types = schema.likely_types();
    if ((types & type::null) != 0) {
      options.push_back(literal("null"));
    }
    if ((types & type::boolean) != 0) {
      options.push_back(choice(literal("true"), literal("false")));
    }
    if ((types & type::number) != 0) {
      options.push_back(number_pattern(schema, types, document_));
    }
    if ((types & type::string) != 0) {
      options.push_back(string_pattern(schema, bare));
    }
    if ((types & type::array) != 0) {
      options.push_back(array_pattern(schema));
    }
    if ((types & type::object) != 0) {
      options.push_back(object_pattern(schema));
    }
  }

  [[nodiscard]] Pattern constant_pattern(const Json& value) const {
    if (value.is_string()) {
      return literal(spelling(value.get<std::string>()));
    }
    if (!value.is_structured()) {
      return literal(value.dump());
    }
    Pattern items;
    for (auto entry = value.begin(); entry != value.end(); ++entry) {
      Pattern item = constant_pattern(*entry);
      items.parts.push_back(entry == value.begin() ? sequence() : comma_);
      items.parts.push_back(value.is_array() ? std::move(item)
                                             : member(entry.key(), std::move(item)));
    }
    return bracketed(value.is_array() ? "[]" : "{}", std::move(items), false);
  }

  Pattern string_pattern(const Conjunction& schema, bool bare) {
    const TextRules rules = text_rules(schema, document_);
    if (bare) {
      return bare_text(rules, terminator_, document_, builder_);
    }
    if (!quote_.empty()) {
      return sequence(literal(quote_), bare_text(rules, quote_, document_, builder_),
                      literal(quote_));
    }
    return quoted(rules.has_regex() ? escaped_text(rules, document_, builder_)
                                    : repeat(code_point_, rules.least, rules.most));
  }

  Pattern array_pattern(const Conjunction& schema) {
    check_array_keywords(schema, document_);
    const std::uint32_t least = schema.least("minItems");
    const std::uint32_t most = schema.most("maxItems");
    if (most == 0 || least > most) {
      return bracketed("[]", choice(), least == 0);
    }
    // The first item has no comma, so it is always spelled out, as are those of a prefix.
    const auto spelled =
        static_cast<std::uint32_t>(std::clamp<std::size_t>(schema.prefix_length(), 1, most));
    Pattern rest =
        repeat(sequence(comma_, rule_for(schema.item(spelled))), least - std::min(least, spelled),
               most == unbounded ? unbounded : most - spelled);
    for (std::uint32_t index = spelled - 1; index > 0; --index) {
      const Pattern more = sequence(comma_, rule_for(schema.item(index)), rest);
      rest = builder_.share(index < least ? more : maybe(more));
    }
    return bracketed("[]", sequence(rule_for(schema.item(0)), rest), least == 0);
  }

  Pattern object_pattern(const Conjunction& schema) {
    const std::vector<std::string> required_names = schema.required();
    std::vector<std::string> names = schema.property_names();
    if (!quote_.empty()) {
      std::ranges::sort(names, {}, lower_case);
    }
    // Where patterns are not enforced, any property may be one of theirs.
    const bool patterned = !document_.strict() && !schema.all("patternProperties").empty();
    const Schemas additional = patterned ? Schemas() : schema.all("additionalProperties");
    const bool closed = std::ranges::any_of(additional, [](const Json* s) { return *s == false; });
    const ObjectShape shape{
        .names = {names.begin(), names.end()},
        .required = {required_names.begin(), required_names.end()},
        .open = !closed && (patterned || !additional.empty() || schema.all("properties").empty())};
    check_object_keywords(schema, shape, document_);
    // From each property on: the members if none came before, and if some did.
    Pattern first = choice();
    Pattern rest = sequence();
    // A bare key could repeat a listed one.
    if (shape.open && (quote_.empty() || names.empty())) {
      Pattern key =
          quote_.empty() ? quoted(text_other_than(names, builder_)) : read_regex(R"(^[\w.-]+$)");
      const Pattern other =
          builder_.share(sequence(std::move(key), colon_, rule_for({document_, additional})));
      rest = builder_.share(repeat(sequence(comma_, other), 0, unbounded));
      first = sequence(other, rest);
    }
    for (const auto& name : std::views::reverse(names)) {
      const Pattern entry = builder_.share(member(name, rule_for(schema.property(name))));
      const bool optional = !shape.required.contains(name);
      first = builder_.share(choice(sequence(entry, rest), optional ? first : choice()));
      rest = builder_.share(choice(sequence(comma_, entry, rest), optional ? rest : choice()));
    }
    return bracketed("{}", first, shape.required.empty());
  }

  [[nodiscard]] Pattern member(const std::string& name, Pattern value) const {
    const bool bare = !quote_.empty() && !name.empty() && std::ranges::all_of(name, is_key_byte);
    return sequence(literal(bare ? name : spelling(name)), colon_, std::move(value));
  }

  [[nodiscard]] std::string spelling(const std::string& text) const {
    return quote_.empty() ? Json(text).dump() : fmt::format("{0}{1}{0}", quote_, text);
  }

  [[nodiscard]] Pattern bracketed(std::string_view brackets, Pattern items,
                                  bool may_be_empty) const {
    return sequence(literal(brackets.substr(0, 1)), space_,
                    repeat(sequence(std::move(items), space_), may_be_empty ? 0 : 1, 1),
                    literal(brackets.substr(1)));
  }

  Document& document_;
  std::string_view terminator_;
  std::string_view quote_;
  Builder builder_{schema_subject};
  Rules rules_;
  std::vector<Rules::const_iterator> pending_;
  /// Enough for indented JSON, but not for a model to write white space for ever.
  Pattern space_ =
      builder_.share(!quote_.empty() ? sequence() : read_regex(R"(^( |\n[ \t]{0,32})?$)"));
  Pattern comma_ = builder_.share(sequence(literal(","), space_));
  Pattern colon_ =
      builder_.share(sequence(literal(":"), quote_.empty() ? maybe(literal(" ")) : sequence()));
  Pattern code_point_ = builder_.share(any_string_code_point());
};

}  // namespace

Json parse_schema(std::string_view source) {
  check_source(source, schema_subject);
  int keys = 0;
  try {
    return Json::parse(source, [&](int depth, Json::parse_event_t event, const Json& /*value*/) {
      keys += event == Json::parse_event_t::key ? 1 : 0;
      if (depth > most_schema_depth || keys > most_keys) {
        throw ArgumentError("the schema has more than {} levels or {} keys; make it smaller",
                            most_schema_depth, most_keys);
      }
      return true;
    });
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    throw ArgumentError("the schema is not JSON: {}",
                        repair_utf8(message.substr(message.find(']') + 2, 200)));
  }
}

Automaton compile_schemas(Document& document, std::span<const Conjunction> schemas,
                          const Notation& notation) {
  return SchemaCompiler(document, notation).compile(schemas);
}

}  // namespace grammar

Grammar Grammar::from_json_schema(std::string_view schema) {
  const grammar::Json root = grammar::parse_schema(schema);
  grammar::Document document(root);
  const grammar::Conjunction whole(document, {&root});
  return {grammar::compile_schemas(document, {&whole, 1}), {}};
}

}  // namespace kamerton
