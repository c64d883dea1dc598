#include <algorithm>
#include <cmath>
#include <optional>

#include "text/jinja/builtins.h"
#include "text/jinja/code_points.h"
#include "text/jinja/methods.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace kamerton::jinja {
namespace {

using Kind = Value::Kind;

/// These filters are the string methods of the same name, applied to any value's text.
constexpr std::array<std::string_view, 4> method_filters{"capitalize", "lower", "replace", "upper"};

template <Value (*Convert)(const Value&)>
Value plain(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return Convert(self);
}

Value absolute(const Value& self) {
  return self.as_real() < 0 ? negate(self) : self;
}
Value size(const Value& self) {
  return Value::count(length(self));
}

Value safe(const Value& self) {
  Text text;
  write_text(self, text);
  text.set_safe();
  return Value(std::move(text));
}

Value title(const Value& self) {
  return capitalize_words(to_text(self), [](char32_t code) {
    return is_space(code) || std::u32string_view(U"-({[<").find(code) != std::string_view::npos;
  });
}

Value items(const Value& self) {
  return Value(self.defined() ? pairs(self.as_dict(), List::Flavor::iterator)
                              : List(List::Flavor::iterator));
}

Value with_default(const Value& self, const Arguments& arguments) {
  const auto [fallback, if_false] = arguments.bind("default_value", "boolean");
  if (if_false.truth() ? self.truth() : self.defined()) {
    return self;
  }
  return fallback.defined() || !arguments.positional.empty() ? fallback : Value::string("");
}

std::optional<double> find_real(const Value& value) {
  if (value.is(Kind::string)) {
    return read_real(value.bytes());
  }
  return value.is_number() || !value.defined() ? std::optional(value.as_real()) : std::nullopt;
}

Value to_real(const Value& self, const Arguments& arguments) {
  const Value fallback = arguments.bind("default")[0];
  const std::optional<double> real = find_real(self);
  return real || !fallback.defined() ? Value::real(real.value_or(0)) : fallback;
}

Value to_integer(const Value& self, const Arguments& arguments) {
  const Value fallback = arguments.bind("default")[0];
  if (self.is_integral()) {
    return Value::integer(self.as_integer());
  }
  if (const auto integer = self.is(Kind::string) ? read_integer(self.bytes()) : std::nullopt) {
    return Value::integer(*integer);
  }
  const std::optional<double> real = find_real(self);
  if (!real || std::isnan(*real)) {
    return fallback.defined() ? fallback : Value::integer(0);
  }
  if (std::abs(*real) >= 0x1p63) {
    throw Fault("{} does not fit in 64 bits", *real);
  }
  return Value::integer(static_cast<std::int64_t>(*real));
}

Value round(const Value& self, const Arguments& arguments) {
  const auto [precision, method] = arguments.bind("precision", "method");
  const std::int64_t digits = precision.integer_or(0);
  const std::string_view name = method.given() ? method.bytes() : "common";
  if (digits < 0 || digits > 30 || (name != "common" && name != "ceil" && name != "floor")) {
    throw Fault("round takes 0 to 30 digits, and the method common, ceil or floor");
  }
  if (name == "common") {
    // Printing rounds the exact binary value, as Python does.
    const std::string text = fmt::format("{:.{}f}", self.as_real(), digits);
    return self.is_integral() ? self : Value::real(read_real(text).value_or(self.as_real()));
  }
  const double scale = std::pow(10.0, static_cast<double>(digits));
  const double scaled = self.as_real() * scale;
  return Value::real((name == "ceil" ? std::ceil(scaled) : std::floor(scaled)) / scale);
}

Value format(const Value& self, const Arguments& arguments) {
  if (!arguments.named.empty()) {
    throw Fault("the format filter takes no named values");
  }
  return format_percent(to_text(self), arguments.positional);
}

/// One level of indentation, given as a string or as a number of spaces.
Value indentation(const Value& width) {
  return width.is(Kind::string) ? width : calculate("*", Value::string(" "), width);
}

Value indent(const Value& self, const Arguments& arguments) {
  const auto [width, first, blank] = arguments.bind("width", "first", "blank");
  const Value margin = indentation(width.defined() ? width : Value::integer(4));
  const List lines = split_lines(calculate("+", self, Value::string("\n")), false);
  Text text;
  for (const Value& line : lines.items()) {
    const bool is_first = &line == lines.items().data();
    text.append(is_first ? "" : "\n");
    if (is_first ? first.truth() : blank.truth() || line.truth()) {
      text.append(margin.marked());
    }
    text.append(line.marked());
  }
  return Value(std::move(text));
}

Value json(const Value& self, const Arguments& arguments) {
  const auto [ensure_ascii, width, separators, sort_keys] =
      arguments.bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ensure_ascii = ensure_ascii.truth(), .sort_keys = sort_keys.truth()};
  if (width.given()) {
    style.indent = indentation(width).marked();
    style.item_separator = MarkedText(",", Origin::markup);
  }
  if (separators.given()) {
    style.item_separator = get_item(separators, Value::integer(0)).marked();
    style.key_separator = get_item(separators, Value::integer(1)).marked();
  }
  return to_json(self, style);
}

Value trim(const Value& self, const Arguments& arguments) {
  return call_method(to_text(self), "strip", arguments);
}

constexpr auto filters = std::to_array<NamedFunction>({
    {"abs", plain<absolute>},
    {"count", plain<size>},
    {"d", with_default},
    {"default", with_default},
    {"e", plain<escape_html>},
    {"escape", plain<escape_html>},
    {"float", to_real},
    {"format", format},
    {"indent", indent},
    {"int", to_integer},
    {"items", plain<items>},
    {"length", plain<size>},
    {"round", round},
    {"safe", plain<safe>},
    {"string", plain<to_text>},
    {"title", plain<title>},
    {"tojson", json},
    {"trim", trim},
});

}  // namespace

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments) {
  if (std::ranges::find(method_filters, name) != method_filters.end()) {
    return call_method(to_text(value), name, arguments);
  }
  for (const Function filter : {find_function(filters, name), find_sequence_filter(name)}) {
    if (filter != nullptr) {
      return filter(value, arguments);
    }
  }
  throw Fault("the filter '{}' is unknown or not supported", name);
}

}  // namespace kamerton::jinja
