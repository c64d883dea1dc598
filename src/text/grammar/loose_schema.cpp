#include "text/grammar/loose_schema.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "text/grammar/schema_compiler.h"

namespace kamerton::grammar {
namespace {

using Conjunctions = std::vector<Conjunction>;

/// A request may bring thousands of schemas, so each one's work is in proportion to its size.
constexpr std::size_t least_steps = 100'000;
constexpr std::size_t steps_per_byte = 500;

Json parse_or_any(std::string_view source) {
  try {
    return parse_schema(source);
  } catch (const ArgumentError&) {
    return {{"type", "object"}};
  }
}

/// One conjunction for each way to take branches that some value can satisfy.
Conjunctions alternatives(Conjunctions pending) {
  Conjunctions decided;
  std::ranges::reverse(pending);
  while (!pending.empty()) {
    Conjunction schema = std::move(pending.back());
    pending.pop_back();
    if (const std::optional<Conjunctions> branches = schema.branches()) {
      pending.insert(pending.end(), branches->rbegin(), branches->rend());
    } else if (schema.types() != 0) {
      decided.push_back(std::move(schema));
    }
  }
  return decided;
}

ValueOutline outline_value(Conjunctions schemas) {
  ValueOutline outline{.types = 0};
  for (const Conjunction& schema : alternatives(std::move(schemas))) {
    const std::optional<Schemas> values = schema.values();
    outline.types |= values ? 0 : schema.likely_types();
    for (const Json* value : values.value_or(Schemas())) {
      outline.types |= type_of(*value);
      if (value->is_string()) {
        outline.texts.push_back(value->get<std::string>());
      }
    }
  }
  return outline;
}

/// The schemas of a property: in the alternatives that list it, or else in all.
Conjunctions property_schemas(const Conjunctions& objects, const std::string& name) {
  const auto lists_it = [&](const Conjunction& object) { return object.lists(name); };
  const bool listed = std::ranges::any_of(objects, lists_it);
  Conjunctions schemas;
  for (const Conjunction& object : objects) {
    if (!listed || lists_it(object)) {
      schemas.push_back(object.property(name));
    }
  }
  return schemas;
}

ObjectOutline outline_object(Document& document) {
  const Conjunctions objects = alternatives({{document, {&document.root()}}});
  std::multiset<std::string> required;
  Conjunctions others;
  for (const Conjunction& object : objects) {
    const std::vector<std::string> names = object.required();
    required.merge(std::set(names.begin(), names.end()));
    others.emplace_back(document, object.all("additionalProperties"));
  }
  ObjectOutline outline{.others = outline_value(std::move(others))};
  std::set<std::string> seen;
  for (const Conjunction& object : objects) {
    for (const std::string& name : object.property_names()) {
      if (seen.insert(name).second) {
        outline.properties.push_back({name, outline_value(property_schemas(objects, name)),
                                      required.count(name) == objects.size()});
      }
    }
  }
  return outline;
}

/// For what is left of a schema that allows nothing or is too large.
Automaton compile_any(const Json& schema, const Notation& notation) {
  Document document(schema);
  return compile_schemas(document, Conjunctions{{document, {&schema}}}, notation);
}

}  // namespace

struct LooseSchema::Parsed {
  explicit Parsed(std::string_view source) : bytes(source.size()), root(parse_or_any(source)) {}

  std::size_t bytes;
  Json root;
  Document document{root, Document::Mode::loose};
};

LooseSchema::LooseSchema(std::string_view source) : parsed_(std::make_unique<Parsed>(source)) {}

LooseSchema::~LooseSchema() = default;

ObjectOutline LooseSchema::outline() {
  Document document(parsed_->root, Document::Mode::loose,
                    least_steps + steps_per_byte * parsed_->bytes);
  try {
    return outline_object(document);
  } catch (const ArgumentError&) {
    return {};
  }
}

Automaton LooseSchema::object(std::string_view quote) {
  Document& document = parsed_->document;
  try {
    return compile_schemas(document, Conjunctions{{document, {&document.root()}}},
                           {.quote = quote});
  } catch (const ArgumentError&) {
    return compile_any({{"type", "object"}}, {.quote = quote});
  }
}

Automaton LooseSchema::property(const std::string& name, std::string_view terminator) {
  Document& document = parsed_->document;
  try {
    const Conjunctions objects = alternatives({{document, {&document.root()}}});
    return compile_schemas(document, property_schemas(objects, name), {terminator});
  } catch (const ArgumentError&) {
    return compile_any(true, {terminator});
  }
}

}  // namespace kamerton::grammar
