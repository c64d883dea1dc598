#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "text/jinja/code_points.h"
#include "text/jinja/methods.h"
#include "text/jinja/printing.h"

namespace kamerton::jinja {
namespace {

using Kind = Value::Kind;

void check_fits(bool overflowed) {
  if (overflowed) {
    throw Fault("an integer does not fit in 64 bits");
  }
}

std::int64_t power(std::int64_t base, std::int64_t exponent) {
  std::int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    check_fits(exponent % 2 == 1 && __builtin_mul_overflow(result, base, &result));
    check_fits(exponent > 1 && __builtin_mul_overflow(base, base, &base));
  }
  return result;
}

std::int64_t calculate_integers(std::string_view symbol, std::int64_t left, std::int64_t right) {
  std::int64_t result = 0;
  if (symbol == "+") {
    check_fits(__builtin_add_overflow(left, right, &result));
  } else if (symbol == "-") {
    check_fits(__builtin_sub_overflow(left, right, &result));
  } else if (symbol == "*") {
    check_fits(__builtin_mul_overflow(left, right, &result));
  } else if (symbol == "**") {
    result = power(left, right);
  } else {
    check_fits(left == std::numeric_limits<std::int64_t>::min() && right == -1);
    // Python rounds a quotient down, and C++ towards zero.
    const std::int64_t excess = left % right != 0 && (left < 0) != (right < 0) ? 1 : 0;
    result = symbol == "//" ? left / right - excess : left % right + excess * right;
  }
  return result;
}

double calculate_reals(std::string_view symbol, double left, double right) {
  if (symbol == "+" || symbol == "-") {
    return symbol == "+" ? left + right : left - right;
  }
  if (symbol == "*" || symbol == "/") {
    return symbol == "*" ? left * right : left / right;
  }
  if (symbol == "**") {
    return std::pow(left, right);
  }
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) {
    remainder += right;
  }
  return symbol == "%" ? remainder : std::round((left - remainder) / right);
}

Value calculate_numbers(std::string_view symbol, const Value& left, const Value& right) {
  const double first = left.as_real();
  const double second = right.as_real();
  if (second == 0 && (symbol.starts_with('/') || symbol == "%")) {
    throw Fault("division by zero");
  }
  const bool fractional = symbol == "/" || (symbol == "**" && second < 0);
  if (left.is_integral() && right.is_integral() && !fractional) {
    return Value::integer(calculate_integers(symbol, left.as_integer(), right.as_integer()));
  }
  return Value::real(calculate_reals(symbol, first, second));
}

bool is_string_or_list(const Value& value) {
  return value.is(Kind::string) || value.is(Kind::list);
}

void extend(List& list, const Value& more) {
  for (const Value& item : more.as_list().items()) {
    list.push(item);
  }
}

Value join_sequences(const Value& left, const Value& right) {
  if (left.is(Kind::list)) {
    List list(left.as_list().flavor(), left.as_list().items());
    extend(list, right);
    return Value(std::move(list));
  }
  Text text;
  if (right.as_text().safe() || left.as_text().safe()) {
    text.set_safe();
  }
  for (const Value* part : {&left, &right}) {
    write_text(text.safe() ? escape_html(*part) : *part, text);
  }
  return Value(std::move(text));
}

Value repeat(const Value& sequence, std::int64_t times) {
  if (sequence.is(Kind::list)) {
    List list(sequence.as_list().flavor());
    for (; times > 0 && !sequence.as_list().items().empty(); --times) {
      extend(list, sequence);
    }
    return Value(std::move(list));
  }
  Text text;
  for (; times > 0; --times) {
    text.append(sequence.marked());
  }
  return Value(std::move(text));
}

bool contains(const Value& container, const Value& item) {
  if (container.is(Kind::string)) {
    return find_text(container.bytes(), item.bytes()) != std::string_view::npos;
  }
  if (container.is(Kind::dict)) {
    return container.as_dict().find(item) != nullptr;
  }
  const Value list = iterate(container);
  const auto items = list.as_list().items();
  return std::ranges::find(items, item) != items.end();
}

Value missing(const Value& value, std::string_view name) {
  return Value::undefined(fmt::format("{} has no '{:.40}'", value.description(), name));
}

/// Undefined if `value` has no method or attribute of this name.
Value python_attribute(const Value& value, std::string_view name) {
  if (!value.defined()) {
    value.reject("a value with attributes");
  }
  if (value.is(Kind::object)) {
    return value.as_object().attribute(name);
  }
  const Function method = find_method(value, name);
  return method == nullptr ? Value() : Value(Method{value, method});
}

Value code_points_between(const Value& text, std::int64_t first, std::int64_t end) {
  const std::size_t begin = code_point_offset(text.bytes(), static_cast<std::size_t>(first));
  const auto count = static_cast<std::size_t>(std::max<std::int64_t>(end - first, 0));
  return substring(text, begin, begin + code_point_offset(text.bytes().substr(begin), count));
}

}  // namespace

Value calculate(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "~") {
    Text text;
    write_text(left, text);
    write_text(right, text);
    return Value(std::move(text));
  }
  if (symbol == "+" && is_string_or_list(left)) {
    return join_sequences(left, right);
  }
  if (symbol == "*" && (is_string_or_list(left) || is_string_or_list(right))) {
    return is_string_or_list(left) ? repeat(left, right.as_integer())
                                   : repeat(right, left.as_integer());
  }
  if (symbol == "%" && left.is(Kind::string)) {
    const bool several = right.is(Kind::list) && right.as_list().flavor() == List::Flavor::tuple;
    return format_percent(left, several ? right.as_list().items() : std::span(&right, 1));
  }
  return calculate_numbers(symbol, left, right);
}

bool holds(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==" || symbol == "!=") {
    return (left == right) == (symbol == "==");
  }
  if (symbol.ends_with("in")) {
    return contains(right, left) == (symbol == "in");
  }
  const std::partial_ordering order = left.compare(right);
  if (std::is_eq(order)) {
    return symbol.ends_with('=');
  }
  return symbol.starts_with('<') ? std::is_lt(order) : std::is_gt(order);
}

Value negate(const Value& value) {
  return calculate_numbers("*", value, Value::integer(-1));
}

Value get_attribute(const Value& value, std::string_view name) {
  if (Value attribute = python_attribute(value, name); attribute.defined()) {
    return attribute;
  }
  const Value* item = value.is(Kind::dict) ? value.as_dict().find(name) : nullptr;
  return item != nullptr ? *item : missing(value, name);
}

Value get_item(const Value& value, const Value& key) {
  if (const Value* item = value.is(Kind::dict) ? value.as_dict().find(key) : nullptr) {
    return *item;
  }
  if (key.is(Kind::string) || !value.defined()) {
    return get_attribute(value, to_text(key).bytes());
  }
  if (is_string_or_list(value) && key.is_integral()) {
    const auto size = static_cast<std::int64_t>(length(value));
    const std::int64_t index = key.as_integer() + (key.as_integer() < 0 ? size : 0);
    if (index >= 0 && index < size) {
      return value.is(Kind::list) ? value.as_list().items()[static_cast<std::size_t>(index)]
                                  : code_points_between(value, index, index + 1);
    }
  }
  return missing(value, to_text(key).bytes());
}

Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!is_string_or_list(value)) {
    value.reject("a list or a string");
  }
  const auto size = static_cast<std::int64_t>(length(value));
  const std::int64_t stride = std::clamp(step.integer_or(1), -size - 1, size + 1);
  if (stride == 0) {
    throw Fault("a slice's step cannot be zero");
  }
  const bool forward = stride > 0;
  const std::int64_t lowest = forward ? 0 : -1;
  const auto resolve = [&](const Value& bound, bool at_front) {
    if (!bound.given()) {
      return at_front ? lowest : lowest + size;
    }
    const std::int64_t index = bound.as_integer();
    return std::clamp(index < 0 ? index + size : index, lowest, lowest + size);
  };
  const std::int64_t first = resolve(start, forward);
  const std::int64_t end = resolve(stop, !forward);
  if (value.is(Kind::string) && stride == 1) {
    return code_points_between(value, first, end);
  }
  const Value source = iterate(value);
  List list(source.as_list().flavor());
  for (std::int64_t index = first; forward ? index < end : index > end; index += stride) {
    list.push(source.as_list().items()[static_cast<std::size_t>(index)]);
  }
  return value.is(Kind::string) ? join(list.items(), {}) : Value(std::move(list));
}

std::size_t length(const Value& value) {
  switch (value.kind()) {
    case Kind::undefined:
      return 0;
    case Kind::string:
      return count_code_points(value.bytes());
    case Kind::dict:
      return value.as_dict().entries().size();
    default:
      return value.as_list().items().size();
  }
}

Value iterate(const Value& value) {
  if (value.is(Kind::list)) {
    return value;
  }
  List list;
  if (value.is(Kind::dict)) {
    for (const Dict::Entry& entry : value.as_dict().entries()) {
      list.push(entry.key);
    }
  } else if (value.is(Kind::string)) {
    for (std::size_t begin = 0; begin < value.bytes().size();) {
      const std::size_t end = begin + first_code_point(value.bytes().substr(begin)).bytes.size();
      list.push(substring(value, std::exchange(begin, end), end));
    }
  } else if (value.defined()) {
    value.reject("a list, a dict or a string");
  }
  return Value(std::move(list));
}

List pairs(const Dict& dict, List::Flavor flavor) {
  List list(flavor);
  for (const auto& [key, value] : dict.entries()) {
    list.push(Value(List(List::Flavor::tuple, std::array{key, value})));
  }
  return list;
}

}  // namespace kamerton::jinja
