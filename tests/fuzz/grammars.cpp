// GBNF and JSON schemas.

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "fuzz/grammar_walk.h"
#include "fuzz/target.h"

namespace kamerton::fuzz {
namespace {

using nlohmann::json;

bool check_gbnf(std::string_view source) {
  return accepts<ArgumentError>([&] {
    const Grammar grammar = Grammar::from_gbnf(source);
    require(grammar == Grammar::from_gbnf(source), "one source makes one grammar");
    draw_text(grammar, source);
  });
}

Inputs gbnf_seeds() {
  return {R"(root ::= "yes" | "no" | "é\n\x41\u00e9\U0001F600")",
          "# Sums\nroot ::= term ([-+] term)*\nterm ::= [0-9]+ | \"(\" root \")\"\n",
          R"(root ::= [^a-z\]\n]{2,4} . "ab"? ("10" | "null"){3} [а-я]{1,} "x"{0,2})",
          "root ::= (\n  a-rule |\n  b\n)+\r\na-rule ::= b b | \"\"\nb ::= \"ab\" a-rule?\n"};
}

bool has_type(const json& value, const json& type) {
  if (type.is_array()) {
    return std::ranges::any_of(type, [&](const json& one) { return has_type(value, one); });
  }
  return type == value.type_name() || (type == "integer" && value.is_number() &&
                                       std::trunc(value.get<double>()) == value.get<double>());
}

bool may_satisfy(const json& value, const json& schema);

bool may_satisfy_keyword(const json& value, const std::string& keyword, const json& rule) {
  const auto satisfied = [&](const json& schema) { return may_satisfy(value, schema); };
  if (keyword == "type") {
    return has_type(value, rule);
  }
  if (keyword == "const") {
    return value == rule;
  }
  if (keyword == "enum") {
    return std::ranges::find(rule, value) != rule.end();
  }
  if (keyword == "allOf") {
    return std::ranges::all_of(rule, satisfied);
  }
  if (keyword == "anyOf" || keyword == "oneOf") {
    return std::ranges::any_of(rule, satisfied);
  }
  if (keyword == "required" && value.is_object()) {
    return std::ranges::all_of(rule, [&](const json& name) {
      return !name.is_string() || value.contains(name.get<std::string>());
    });
  }
  if (keyword == "properties" && value.is_object()) {
    return std::ranges::all_of(value.items(), [&](const auto& member) {
      return !rule.contains(member.key()) || may_satisfy(member.value(), rule[member.key()]);
    });
  }
  if (!rule.is_number()) {
    return true;
  }
  const auto within = [&](std::string_view least, std::string_view most, double measure) {
    return (keyword != least || measure >= rule.get<double>()) &&
           (keyword != most || measure <= rule.get<double>());
  };
  if (value.is_string()) {
    const auto starts_letter = [](char byte) { return (byte & 0xC0) != 0x80; };
    return within("minLength", "maxLength",
                  std::ranges::count_if(value.get<std::string>(), starts_letter));
  }
  if (value.is_array()) {
    return within("minItems", "maxItems", value.size());
  }
  return !value.is_number() || within("minimum", "maximum", value.get<double>());
}

/// A validator of the commonest keywords, which lets the others pass.
bool may_satisfy(const json& value, const json& schema) {
  if (!schema.is_object()) {
    return schema != false;
  }
  return std::ranges::all_of(schema.items(), [&](const auto& member) {
    return may_satisfy_keyword(value, member.key(), member.value());
  });
}

bool check_schema(std::string_view source) {
  return accepts<ArgumentError>([&] {
    if (const auto text = draw_text(Grammar::from_json_schema(source), source)) {
      require(is_json(*text), "a schema's text is JSON", *text);
      const json value = json::parse(*text, nullptr, false);
      require(value.is_discarded() || may_satisfy(value, json::parse(source, nullptr, false)),
              "a schema's text is valid under it", *text);
    }
  });
}

Inputs schema_seeds() {
  return {
      (R"({"type":"object","properties":{"a":{"type":"integer","minimum":-5,"maximum":120},)"
       R"("b\"é":{"type":["string","null"],"minLength":1,"maxLength":3}},"required":["a"],)"
       R"("additionalProperties":{"type":"boolean"}})"),
      (R"({"type":"array","prefixItems":[{"const":{"a":[1.5]}},true],"items":{"enum":["x",2,null]},)"
       R"("minItems":1,"maxItems":4})"),
      (R"({"$ref":"#/$defs/list","$defs":{"list":{"anyOf":[{"type":"null"},)"
       R"({"type":"array","items":{"$ref":"#/$defs/list"}}]}}})"),
      R"({"type":"string","pattern":"^(?:[a-f\\d]{2,3}|\\w+?\\.\\u00e9)[^\\s\"]*$"})",
      R"({"allOf":[{"type":"number","exclusiveMinimum":0.25},{"maximum":1e3}]})",
      R"({"oneOf":[{"type":"string","format":"date-time"},{"type":"integer","exclusiveMaximum":0}]})",
      R"({"type":"string","format":"uuid"})",
      R"({"format":"ipv4","pattern":"^(?!.*00)(?=1)(\\d+\\.?){5,9}$","maxLength":9})",
      R"({"items":[{"not":{"type":"null"}}],"additionalItems":false,"uniqueItems":false})",
      "{}"};
}

}  // namespace

const Target gbnf_target{"gbnf", check_gbnf, gbnf_seeds};
const Target json_schema_target{"json_schema", check_schema, schema_seeds};

}  // namespace kamerton::fuzz
