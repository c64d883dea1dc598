#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

#include "base/error.h"
#include "base/utf8.h"
#include "text/grammar/conjunction.h"
#include "text/grammar/grammar.h"
#include "text/grammar/json_number.h"
#include "text/grammar/json_text.h"
#include "text/grammar/regex.h"

namespace kamerton {
namespace grammar {
namespace {

using Side = NumberRange::Side;

constexpr std::string_view subject = "the schema";
constexpr int most_depth = 100;
/// An object that keeps its order finds keys by scanning.
constexpr int most_keys = 20'000;
constexpr std::size_t most_regex_bytes = 8192;

struct Bound {
  std::string_view keyword;
  Side side;
  bool exclusive;
};

constexpr std::array<Bound, 4> bounds{{{"minimum", Side::lower, false},
                                       {"exclusiveMinimum", Side::lower, true},
                                       {"maximum", Side::upper, false},
                                       {"exclusiveMaximum", Side::upper, true}}};

Json parse_schema(std::string_view source) {
  int keys = 0;
  try {
    return Json::parse(source, [&](int depth, Json::parse_event_t event, const Json& /*value*/) {
      keys += event == Json::parse_event_t::key ? 1 : 0;
      if (depth > most_depth || keys > most_keys) {
        throw ArgumentError("the schema has more than {} levels or {} keys; make it smaller",
                            most_depth, most_keys);
      }
      return true;
    });
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    throw ArgumentError("the schema is not JSON: {}",
                        repair_utf8(message.substr(message.find(']') + 2, 200)));
  }
}

/// Whether one of the values in `enum` or `const` meets the keywords beside them.
bool admits(const Conjunction& schema, const Json& value) {
  for (const std::string_view keyword : schema.keywords_about(type_of(value))) {
    if (!value.is_number() && !keyword.ends_with("Length")) {
      refuse(keyword, R"( beside "enum" or "const")");
    }
  }
  if (value.is_string()) {
    const std::size_t length = decode_utf8(value.get<std::string>()).size();
    return length >= schema.least("minLength") && length <= schema.most("maxLength");
  }
  return !value.is_number() || std::ranges::all_of(bounds, [&](const Bound& bound) {
    return std::ranges::all_of(schema.all(bound.keyword), [&](const Json* limit) {
      return value == *limit ? !bound.exclusive : (value < *limit) == (bound.side == Side::upper);
    });
  });
}

void limit_by_format(NumberRange& range, const Json& format) {
  if (format == "int32" || format == "int64") {
    const std::string limit = format == "int32" ? "2147483648" : "9223372036854775808";
    range.limit(Side::lower, "-" + limit, false);
    range.limit(Side::upper, limit, true);
  } else if (format != "float" && format != "double") {
    refuse("format", fmt::format(" as {:.40} for a number", format.dump()));
  }
}

Pattern number_pattern(const Conjunction& schema, Types types) {
  const bool integers = (types & type::fraction) == 0;
  NumberRange range(integers);
  for (const Bound& bound : bounds) {
    for (const Json* limit : schema.all(bound.keyword)) {
      range.limit(bound.side, limit->dump(), bound.exclusive);
      if (bound.exclusive && !integers) {
        // A number that differs only in its last places would be read back as the bound itself.
        const double inward = bound.side == Side::lower ? 1e300 : -1e300;
        range.limit(bound.side, Json(std::nextafter(limit->get<double>(), inward)).dump(), false);
      }
    }
  }
  for (const Json* format : (types & type::string) == 0 ? schema.all("format") : Schemas()) {
    limit_by_format(range, *format);
  }
  return range.pattern();
}

/// The one regular expression that `pattern` and `format` ask for, if any.
std::optional<std::string> find_regex(const Conjunction& schema) {
  std::set<std::string> sources;
  for (const Json* pattern : schema.all("pattern")) {
    sources.insert(pattern->get<std::string>());
  }
  for (const Json* format : schema.all("format")) {
    const std::optional<std::string> source = format_regex(format->get<std::string>());
    if (!source) {
      refuse("format", fmt::format(" as {:.40}", format->dump()), R"(use "pattern")");
    }
    sources.insert(*source);
  }
  if (sources.size() > 1) {
    refuse("pattern", R"( beside "format" or another "pattern")", "keep one of them");
  }
  if (!sources.empty() && sources.begin()->size() > most_regex_bytes) {
    refuse("pattern", fmt::format(" beyond {} bytes", most_regex_bytes), "shorten it");
  }
  return sources.empty() ? std::nullopt : std::optional(*sources.begin());
}

Pattern quoted(Pattern text) {
  return sequence(literal("\""), std::move(text), literal("\""));
}

/// Makes one rule for each conjunction that it meets. A queue takes the place of recursion, so
/// schemas may refer to themselves.
class SchemaCompiler {
 public:
  explicit SchemaCompiler(const Json& root) : document_(root) {}

  Automaton compile() && {
    const Pattern root = rule_for({document_, {&document_.root()}});
    while (!pending_.empty()) {
      const auto& [schema, rule] = *pending_.back();
      pending_.pop_back();
      builder_.define(rule, value_pattern(schema));
    }
    return std::move(builder_).finish(root);
  }

 private:
  using Rules = std::map<Conjunction, Pattern>;

  Pattern rule_for(Conjunction schema) {
    const auto [entry, added] = rules_.try_emplace(std::move(schema));
    if (added) {
      document_.spend(200);
      entry->second = builder_.declare();
      pending_.emplace_back(entry);
    }
    return entry->second;
  }

  Pattern value_pattern(const Conjunction& schema) {
    Pattern options = choice();
    if (const auto branches = schema.branches()) {
      for (const Conjunction& branch : *branches) {
        options.parts.push_back(rule_for(branch));
      }
    } else if (const std::optional<Schemas> values = schema.values()) {
      for (const Json* value : *values) {
        document_.spend(value->is_string() ? value->get_ref<const std::string&>().size() : 1);
        if (admits(schema, *value)) {
          options.parts.push_back(constant_pattern(*value));
        }
      }
    } else {
      add_types(schema, options.parts);
    }
    return options;
  }

  void add_types(const Conjunction& schema, std::vector<Pattern>& options) {
    Types types = schema.types();
    if (types == type::any && schema.implied_types() != 0) {
      types = schema.implied_types();
    }
    if ((types & type::null) != 0) {
      options.push_back(literal("null"));
    }
    if ((types & type::boolean) != 0) {
      options.push_back(choice(literal("true"), literal("false")));
    }
    if ((types & type::number) != 0) {
      options.push_back(number_pattern(schema, types));
    }
    if ((types & type::string) != 0) {
      options.push_back(string_pattern(schema));
    }
    if ((types & type::array) != 0) {
      options.push_back(array_pattern(schema));
    }
    if ((types & type::object) != 0) {
      options.push_back(object_pattern(schema));
    }
  }

  [[nodiscard]] Pattern constant_pattern(const Json& value) const {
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

  [[nodiscard]] Pattern string_pattern(const Conjunction& schema) const {
    const std::uint32_t least = schema.least("minLength");
    const std::uint32_t most = schema.most("maxLength");
    const std::optional<std::string> source = find_regex(schema);
    if (!source) {
      return quoted(repeat(letter_, least, most));
    }
    Pattern regex = read_regex(*source);
    if (!limit_length(regex, least, most)) {
      refuse(most == unbounded ? "minLength" : "maxLength", R"( beside this "pattern" or "format")",
             "put the counts in the pattern");
    }
    return quoted(escape_letters(std::move(regex)));
  }

  Pattern array_pattern(const Conjunction& schema) {
    const std::uint32_t least = schema.least("minItems");
    const std::uint32_t most = schema.most("maxItems");
    if (most == 0 || least > most) {
      return bracketed("[]", choice(), least == 0);
    }
    // The first item has no comma, so it is always spelled out, as are those of a prefix.
    std::uint32_t spelled = 1;
    for (const Json* prefix : schema.all("prefixItems")) {
      spelled = std::clamp(static_cast<std::uint32_t>(prefix->size()), spelled, most);
    }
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
    const std::set<std::string> required(required_names.begin(), required_names.end());
    const std::vector<std::string> names = property_names(schema, required_names);
    // From each property on: the members if none came before, and if some did.
    Pattern first = choice();
    Pattern rest = sequence();
    const Schemas additional = schema.all("additionalProperties");
    const bool closed = std::ranges::any_of(additional, [](const Json* s) { return *s == false; });
    if (!closed && (!additional.empty() || schema.all("properties").empty())) {
      const Pattern other = builder_.share(sequence(quoted(text_other_than(names, builder_)),
                                                    colon_, rule_for({document_, additional})));
      rest = builder_.share(repeat(sequence(comma_, other), 0, unbounded));
      first = sequence(other, rest);
    }
    for (const auto& name : std::views::reverse(names)) {
      const Pattern entry = builder_.share(member(name, rule_for(schema.property(name))));
      const bool optional = !required.contains(name);
      first = builder_.share(choice(sequence(entry, rest), optional ? first : choice()));
      rest = builder_.share(choice(sequence(comma_, entry, rest), optional ? rest : choice()));
    }
    return bracketed("{}", first, required.empty());
  }

  static std::vector<std::string> property_names(const Conjunction& schema,
                                                 const std::vector<std::string>& required) {
    std::vector<std::string> names;
    for (const Json* properties : schema.all("properties")) {
      for (auto entry = properties->begin(); entry != properties->end(); ++entry) {
        names.push_back(entry.key());
      }
    }
    names.insert(names.end(), required.begin(), required.end());
    std::set<std::string> seen;
    std::erase_if(names, [&](const std::string& name) { return !seen.insert(name).second; });
    return names;
  }

  [[nodiscard]] Pattern member(const std::string& name, Pattern value) const {
    return sequence(literal(Json(name).dump()), colon_, std::move(value));
  }

  [[nodiscard]] Pattern bracketed(std::string_view brackets, Pattern items,
                                  bool may_be_empty) const {
    return sequence(literal(brackets.substr(0, 1)), space_,
                    repeat(sequence(std::move(items), space_), may_be_empty ? 0 : 1, 1),
                    literal(brackets.substr(1)));
  }

  Document document_;
  Builder builder_{subject};
  Rules rules_;
  std::vector<Rules::const_iterator> pending_;
  /// Enough for indented JSON, but not for a model to write white space for ever.
  Pattern space_ = builder_.share(read_regex(R"(^( |\n[ \t]{0,32})?$)"));
  Pattern comma_ = builder_.share(sequence(literal(","), space_));
  Pattern colon_ = builder_.share(sequence(literal(":"), maybe(literal(" "))));
  Pattern letter_ = builder_.share(any_string_letter());
};

}  // namespace
}  // namespace grammar

Grammar Grammar::from_json_schema(std::string_view schema) {
  grammar::check_source(schema, grammar::subject);
  const grammar::Json root = grammar::parse_schema(schema);
  return {grammar::SchemaCompiler(root).compile(), {}};
}

}  // namespace kamerton
