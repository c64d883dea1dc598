#include <algorithm>

#include "text/jinja/builtins.h"
#include "text/jinja/code_points.h"
#include "text/jinja/methods.h"
#include "text/jinja/operators.h"

namespace kamerton::jinja {
namespace {

using Kind = Value::Kind;
using Flavor = List::Flavor;

/// Follows a filter's `attribute` argument, such as "function.name" or 0, if there is one. A
/// `fallback` stands in for each step that is undefined.
Value follow(Value item, const Value& path, const Value& fallback = {}) {
  const auto step = [&](const Value& key) {
    Value found = get_item(item, key);
    return found.defined() || !fallback.given() ? found : fallback;
  };
  if (!path.is(Kind::string)) {
    return path.given() ? step(path) : item;
  }
  const Value parts = call_method(path, "split", {.positional = {Value::string(".")}});
  for (const Value& part : parts.as_list().items()) {
    const std::optional<std::int64_t> index = read_integer(part.bytes());
    item = step(index ? Value::integer(*index) : part);
  }
  return item;
}

/// What each item is compared by.
List keys_of(const Value& list, const Value& path, bool case_sensitive) {
  List keys;
  for (const Value& item : list.as_list().items()) {
    const Value key = follow(item, path);
    keys.push(key.is(Kind::string) && !case_sensitive ? call_method(key, "lower", {}) : key);
  }
  return keys;
}

/// The arguments after the first `count` positional ones.
Arguments rest_of(const Arguments& arguments, std::size_t count) {
  const auto rest = std::span(arguments.positional).subspan(count);
  return {{rest.begin(), rest.end()}, arguments.named};
}

bool less(const Value& left, const Value& right) {
  Budget::spend(1);
  return std::is_lt(left.compare(right));
}

Value sorted(const Value& list, const List& keys, bool reverse) {
  std::vector<const Value*> order;
  for (const Value& key : keys.items()) {
    order.push_back(&key);
  }
  std::ranges::stable_sort(order, [&](const Value* left, const Value* right) {
    return reverse ? less(*right, *left) : less(*left, *right);
  });
  List result;
  for (const Value* key : order) {
    result.push(list.as_list().items()[static_cast<std::size_t>(key - keys.items().data())]);
  }
  return Value(std::move(result));
}

Value sort(const Value& self, const Arguments& arguments) {
  const auto [reverse, case_sensitive, path] =
      arguments.bind("reverse", "case_sensitive", "attribute");
  const Value list = iterate(self);
  return sorted(list, keys_of(list, path, case_sensitive.truth()), reverse.truth());
}

Value sort_dict(const Value& self, const Arguments& arguments) {
  const auto [case_sensitive, by, reverse] = arguments.bind("case_sensitive", "by", "reverse");
  const std::string_view column = by.given() ? by.bytes() : "key";
  if (column != "key" && column != "value") {
    throw Fault("dictsort sorts by 'key' or 'value', not '{}'", column);
  }
  const Value list(pairs(self.as_dict(), Flavor::list));
  const Value path = Value::integer(column == "key" ? 0 : 1);
  return sorted(list, keys_of(list, path, case_sensitive.truth()), reverse.truth());
}

template <bool Largest>
Value extreme(const Value& self, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.bind("case_sensitive", "attribute");
  const Value list = iterate(self);
  const List keys = keys_of(list, path, case_sensitive.truth());
  const auto best = Largest ? std::ranges::max_element(keys.items(), less)
                            : std::ranges::min_element(keys.items(), less);
  return get_item(list, Value::integer(best - keys.items().begin()));
}

Value unique(const Value& self, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.bind("case_sensitive", "attribute");
  const Value list = iterate(self);
  const List keys = keys_of(list, path, case_sensitive.truth());
  Dict seen;
  List result(Flavor::iterator);
  for (std::size_t index = 0; index < keys.items().size(); ++index) {
    if (seen.find(keys.items()[index]) == nullptr) {
      seen.set(keys.items()[index], {});
      result.push(list.as_list().items()[index]);
    }
  }
  return Value(std::move(result));
}

Value sum(const Value& self, const Arguments& arguments) {
  const auto [path, start] = arguments.bind("attribute", "start");
  const List terms = keys_of(iterate(self), path, true);
  Value total = start.defined() ? start : Value::integer(0);
  for (const Value& term : terms.items()) {
    total = calculate("+", total, term);
  }
  return total;
}

Value join_items(const Value& self, const Arguments& arguments) {
  const auto [separator, path] = arguments.bind("d", "attribute");
  return join(keys_of(iterate(self), path, true).items(), separator);
}

template <int Index>
Value pick(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return get_item(self.is(Kind::string) ? self : iterate(self), Value::integer(Index));
}

Value to_list(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return Value(List(Flavor::list, iterate(self).as_list().items()));
}

Value reverse(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  const bool text = self.is(Kind::string);
  const Value reversed = get_slice(text ? self : iterate(self), {}, {}, Value::integer(-1));
  return text ? reversed : Value(List(Flavor::iterator, reversed.as_list().items()));
}

/// `map` and `select` take any false value, none included, for an empty sequence.
Value items_or_nothing(const Value& value) {
  return iterate(value.truth() ? value : Value());
}

Value map(const Value& self, const Arguments& arguments) {
  const Value list = items_or_nothing(self);
  List result(Flavor::iterator);
  if (arguments.positional.empty()) {
    const auto [path, fallback] = arguments.bind("attribute", "default");
    for (const Value& item : list.as_list().items()) {
      result.push(follow(item, path, fallback));
    }
    return Value(std::move(result));
  }
  const Arguments rest = rest_of(arguments, 1);
  if (arguments.positional.size() > most_nesting) {  // map('map', 'map', ...) recurses.
    throw Fault("map takes at most {} arguments", most_nesting);
  }
  for (const Value& item : list.as_list().items()) {
    result.push(apply_filter(arguments.positional[0].bytes(), item, rest));
  }
  return Value(std::move(result));
}

template <bool Wanted, bool ByAttribute>
Value select(const Value& self, const Arguments& arguments) {
  constexpr std::size_t test_index = ByAttribute ? 1 : 0;
  if (ByAttribute && arguments.positional.empty()) {
    throw Fault("the attribute's name is missing");
  }
  const bool has_test = arguments.positional.size() > test_index;
  const Arguments rest = rest_of(arguments, test_index + (has_test ? 1 : 0));
  const Value list = items_or_nothing(self);
  List result(Flavor::iterator);
  for (const Value& item : list.as_list().items()) {
    Budget::spend(1);
    const Value subject = ByAttribute ? follow(item, arguments.positional[0]) : item;
    if (Wanted == (has_test ? apply_test(arguments.positional[test_index].bytes(), subject, rest)
                            : subject.truth())) {
      result.push(item);
    }
  }
  return Value(std::move(result));
}

constexpr auto sequence_filters = std::to_array<NamedFunction>({
    {"dictsort", sort_dict},
    {"first", pick<0>},
    {"join", join_items},
    {"last", pick<-1>},
    {"list", to_list},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"reverse", reverse},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
});

}  // namespace

Function find_sequence_filter(std::string_view name) {
  return find_function(sequence_filters, name);
}

}  // namespace kamerton::jinja
