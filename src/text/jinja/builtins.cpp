#include "text/jinja/builtins.h"

#include <ctime>

#include "text/jinja/methods.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace kamerton::jinja {
namespace {

using Kind = Value::Kind;

template <Kind... Kinds>
bool is_one_of(const Value& value) {
  return (value.is(Kinds) || ...);
}

bool is_sequence(const Value& value) {
  if (value.is(Kind::list)) {
    const List::Flavor flavor = value.as_list().flavor();
    return flavor == List::Flavor::list || flavor == List::Flavor::tuple;
  }
  return is_one_of<Kind::undefined, Kind::string, Kind::dict>(value);
}

bool divides(const Value& divisor, const Value& value) {
  return !calculate("%", value, divisor).truth();
}

struct Predicate {
  std::string_view name;
  bool (*holds)(const Value&);
};

constexpr auto predicates = std::to_array<Predicate>({
    {"defined", [](const Value& value) { return value.defined(); }},
    {"undefined", is_one_of<Kind::undefined>},
    {"none", is_one_of<Kind::none>},
    {"string", is_one_of<Kind::string>},
    {"mapping", is_one_of<Kind::dict>},
    {"iterable", is_one_of<Kind::undefined, Kind::string, Kind::list, Kind::dict>},
    {"sequence", is_sequence},
    {"boolean", is_one_of<Kind::boolean>},
    {"integer", is_one_of<Kind::integer>},
    {"float", is_one_of<Kind::real>},
    {"number", is_one_of<Kind::boolean, Kind::integer, Kind::real>},
    {"callable", is_one_of<Kind::undefined, Kind::method, Kind::object>},
    {"true", [](const Value& value) { return value.is(Kind::boolean) && value.truth(); }},
    {"false", [](const Value& value) { return value.is(Kind::boolean) && !value.truth(); }},
    {"even", [](const Value& value) { return divides(Value::integer(2), value); }},
    {"odd",
     [](const Value& value) {
       return calculate("%", value, Value::integer(2)) == Value::integer(1);
     }},
    {"lower",
     [](const Value& value) { return call_method(to_text(value), "islower", {}).truth(); }},
    {"upper",
     [](const Value& value) { return call_method(to_text(value), "isupper", {}).truth(); }},
});

/// The tests that are operators, under either name.
constexpr auto comparisons = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"eq", "=="},
    {"equalto", "=="},
    {"ne", "!="},
    {"lt", "<"},
    {"lessthan", "<"},
    {"le", "<="},
    {"gt", ">"},
    {"greaterthan", ">"},
    {"ge", ">="},
    {"in", "in"},
});

Value range(const Value& /*self*/, const Arguments& arguments) {
  const auto [first, second, third] = arguments.bind("start", "stop", "step");
  const std::int64_t stop = (second.defined() ? second : first).as_integer();
  const std::int64_t step = third.integer_or(1);
  if (step == 0) {
    throw Fault("a range's step cannot be zero");
  }
  List list;
  std::int64_t next = second.defined() ? first.as_integer() : 0;
  while (step > 0 ? next < stop : next > stop) {
    list.push(Value::integer(next));
    if (__builtin_add_overflow(next, step, &next)) {
      break;
    }
  }
  return Value(std::move(list));
}

Value dict(const Value& /*self*/, const Arguments& arguments) {
  return Value(make_dict(arguments));
}

Value raise_exception(const Value& /*self*/, const Arguments& arguments) {
  const Value message = to_text(arguments.bind("message")[0]);
  // The server logs errors without what they quote, and logs none of the user's text.
  const std::string_view mark = message.marked().user_ranges().empty() ? "" : "\"";
  throw Fault("{0}{1:.1000}{0}", mark, message.bytes());
}

Value strftime_now(const Value& /*self*/, const Arguments& arguments) {
  const Value format = arguments.bind("format")[0];
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> text{};
  const std::size_t size =
      std::strftime(text.data(), text.size(), format.marked().text().c_str(), &local);
  if (size == 0 && format.truth()) {
    throw Fault("the date is longer than {} bytes", text.size() - 1);
  }
  const bool users = !format.marked().user_ranges().empty();
  return Value::string({text.data(), size}, users ? Origin::user : Origin::markup);
}

constexpr auto globals = std::to_array<NamedFunction>({
    {"dict", dict},
    {"raise_exception", raise_exception},
    {"range", range},
    {"strftime_now", strftime_now},
});

}  // namespace

bool apply_test(std::string_view name, const Value& value, const Arguments& arguments) {
  for (const Predicate& predicate : predicates) {
    if (predicate.name == name) {
      arguments.expect_none();
      return predicate.holds(value);
    }
  }
  const Value other = arguments.bind("other")[0];
  for (const auto& [word, symbol] : comparisons) {
    if (name == word || name == symbol) {
      return holds(symbol, value, other);
    }
  }
  if (name == "divisibleby") {
    return divides(other, value);
  }
  if (name == "sameas") {
    return value.kind() == other.kind() && value == other;
  }
  throw Fault("the test '{}' is unknown or not supported", name);
}

Function find_global(std::string_view name) {
  return find_function(globals, name);
}

Dict make_dict(const Arguments& arguments) {
  if (arguments.positional.size() > 1) {
    throw Fault("expected at most one unnamed argument, found {}", arguments.positional.size());
  }
  Dict result;
  for (const Value& source : arguments.positional) {
    const Value list = source.is(Kind::dict) ? Value(pairs(source.as_dict(), List::Flavor::list))
                                             : iterate(source);
    for (const Value& pair : list.as_list().items()) {
      if (length(pair) != 2) {
        pair.reject("a key and a value");
      }
      result.set(get_item(pair, Value::integer(0)), get_item(pair, Value::integer(1)));
    }
  }
  for (const auto& [name, value] : arguments.named) {
    result.set(name, value);
  }
  return result;
}

}  // namespace kamerton::jinja
