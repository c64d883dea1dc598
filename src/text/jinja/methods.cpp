#include "text/jinja/methods.h"

#include <algorithm>
#include <cstring>

#include "text/jinja/code_points.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace kamerton::jinja {
namespace {

using Kind = Value::Kind;
constexpr std::size_t nowhere = std::string_view::npos;

enum class Side { left, right, both };

/// The part of a string that `view` points into.
Value part_of(const Value& text, std::string_view view) {
  const auto begin = static_cast<std::size_t>(view.data() - text.bytes().data());
  return substring(text, begin, begin + view.size());
}

/// The first match from one side.
std::size_t search(std::string_view text, std::string_view part, Side side) {
  if (side == Side::left) {
    return find_text(text, part);
  }
  for (std::size_t end = text.size() + 1; end-- > part.size();) {
    Budget::spend_on_bytes(part.size());
    if (text.substr(0, end).ends_with(part)) {
      return end - part.size();
    }
  }
  return nowhere;
}

template <Side From>
Value strip(const Value& self, const Arguments& arguments) {
  const Value code_points = arguments.bind("chars")[0];
  const auto strips = [&](CodePoint code_point) {
    Budget::spend(1);
    return code_points.given() ? find_text(code_points.bytes(), code_point.bytes) != nowhere
                               : is_space(code_point.code);
  };
  std::string_view rest = self.bytes();
  while (From != Side::right && !rest.empty() && strips(first_code_point(rest))) {
    rest.remove_prefix(first_code_point(rest).bytes.size());
  }
  while (From != Side::left && !rest.empty() && strips(last_code_point(rest))) {
    rest.remove_suffix(last_code_point(rest).bytes.size());
  }
  return part_of(self, rest);
}

/// Takes the word on one side off `rest`, which has no white space there.
std::string_view take_word(std::string_view& rest, Side side) {
  const std::string_view whole = rest;
  while (!rest.empty()) {
    const CodePoint code_point =
        side == Side::left ? first_code_point(rest) : last_code_point(rest);
    if (is_space(code_point.code)) {
      break;
    }
    rest = rest.substr(side == Side::left ? code_point.bytes.size() : 0,
                       rest.size() - code_point.bytes.size());
  }
  return whole.substr(side == Side::left ? 0 : rest.size(), whole.size() - rest.size());
}

List split_words(const Value& text, std::int64_t splits, Side side) {
  List parts;
  const auto trim = side == Side::left ? strip_left : strip_right;
  std::string_view rest = trim(text.bytes());
  for (; !rest.empty() && splits != 0; splits -= splits > 0 ? 1 : 0) {
    parts.push(part_of(text, take_word(rest, side)));
    rest = trim(rest);
  }
  if (!rest.empty()) {
    parts.push(part_of(text, rest));
  }
  return parts;
}

List split_at(const Value& text, std::string_view separator, std::int64_t splits, Side side) {
  if (separator.empty()) {
    throw Fault("the text to split at or replace is empty");
  }
  List parts;
  std::string_view rest = text.bytes();
  for (; splits != 0; splits -= splits > 0 ? 1 : 0) {
    const std::size_t at = search(rest, separator, side);
    if (at == nowhere) {
      break;
    }
    const std::string_view before = rest.substr(0, at);
    const std::string_view after = rest.substr(at + separator.size());
    parts.push(part_of(text, side == Side::left ? before : after));
    rest = side == Side::left ? after : before;
  }
  parts.push(part_of(text, rest));
  return parts;
}

template <Side From>
Value split(const Value& self, const Arguments& arguments) {
  const auto [separator, limit] = arguments.bind("sep", "maxsplit");
  Value parts(separator.given() ? split_at(self, separator.bytes(), limit.integer_or(-1), From)
                                : split_words(self, limit.integer_or(-1), From));
  return From == Side::left ? parts : get_slice(parts, {}, {}, Value::integer(-1));
}

template <Side From>
Value partition(const Value& self, const Arguments& arguments) {
  const Value separator = arguments.bind("sep")[0];
  const std::size_t size = self.bytes().size();
  std::size_t begin = search(self.bytes(), separator.bytes(), From);
  std::size_t end = begin + separator.bytes().size();
  if (begin == nowhere) {
    begin = end = From == Side::left ? size : 0;
  }
  return Value(
      List(List::Flavor::tuple, std::array{substring(self, 0, begin), substring(self, begin, end),
                                           substring(self, end, size)}));
}

template <Side At>
bool has_affix(std::string_view text, const Value& affix) {
  Budget::spend_on_bytes(affix.bytes().size());
  return At == Side::left ? text.starts_with(affix.bytes()) : text.ends_with(affix.bytes());
}

template <Side At>
Value test_affix(const Value& self, const Arguments& arguments) {
  const Value affix = arguments.bind("affix")[0];
  return Value::boolean(std::ranges::any_of(
      affix.is(Kind::list) ? affix.as_list().items() : std::span(&affix, 1),
      [&](const Value& choice) { return has_affix<At>(self.bytes(), choice); }));
}

template <Side At>
Value remove_affix(const Value& self, const Arguments& arguments) {
  const Value affix = arguments.bind("affix")[0];
  const std::string_view text = self.bytes();
  const std::size_t cut = has_affix<At>(text, affix) ? affix.bytes().size() : 0;
  return part_of(self, text.substr(At == Side::left ? cut : 0, text.size() - cut));
}

template <Side From>
Value find(const Value& self, const Arguments& arguments) {
  const auto [part, start, end] = arguments.bind("sub", "start", "end");
  const Value window = get_slice(self, start, end, {});
  const std::size_t at = search(window.bytes(), part.bytes(), From);
  if (at == nowhere) {
    return Value::integer(-1);
  }
  const std::size_t skipped = start.given() ? length(get_slice(self, {}, start, {})) : 0;
  return Value::count(skipped + count_code_points(window.bytes().substr(0, at)));
}

Value index_of_text(const Value& self, const Arguments& arguments) {
  Value index = find<Side::left>(self, arguments);
  if (index.as_integer() < 0) {
    throw Fault("the substring is not found");
  }
  return index;
}

Value replace(const Value& self, const Arguments& arguments) {
  const auto [before, after, limit] = arguments.bind("old", "new", "count");
  return join(split_at(self, before.bytes(), limit.integer_or(-1), Side::left).items(),
              Value::string(after.marked()));
}

template <std::string (*Convert)(CodePoint)>
Value change_case(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  Text text;
  rewrite_code_points(self.marked(), text, [](CodePoint code_point, std::string& changed) {
    changed = Convert(code_point);
  });
  return Value(std::move(text));
}

template <bool (*EndsWord)(char32_t)>
Value capitalize(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return capitalize_words(self, EndsWord);
}

bool never(char32_t /*code*/) {
  return false;
}
bool is_uncased(char32_t code) {
  return !is_upper(code) && !is_lower(code);
}
bool is_alphanumeric(char32_t code) {
  return is_alphabetic(code) || is_digit(code);
}

/// Whether some code point is `Wanted` and all the others are `Ignored`.
template <bool (*Wanted)(char32_t), bool (*Ignored)(char32_t) = never>
Value consists_of(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  bool found = false;
  for (std::string_view rest = self.bytes(); !rest.empty();) {
    Budget::spend(1);
    const CodePoint code_point = first_code_point(rest);
    if (!Wanted(code_point.code) && !Ignored(code_point.code)) {
      return Value::boolean(false);
    }
    found = found || Wanted(code_point.code);
    rest.remove_prefix(code_point.bytes.size());
  }
  return Value::boolean(found);
}

Value count_text(const Value& self, const Arguments& arguments) {
  const Value part = arguments.bind("sub")[0];
  return Value::count(split_at(self, part.bytes(), -1, Side::left).items().size() - 1);
}

Value join_method(const Value& self, const Arguments& arguments) {
  return join(iterate(arguments.bind("iterable")[0]).as_list().items(), self);
}

Value split_lines_method(const Value& self, const Arguments& arguments) {
  return Value(split_lines(self, arguments.bind("keepends")[0].truth()));
}

Value count_items(const Value& self, const Arguments& arguments) {
  return Value::integer(std::ranges::count(self.as_list().items(), arguments.bind("value")[0]));
}

Value index_of_item(const Value& self, const Arguments& arguments) {
  const auto items = self.as_list().items();
  const auto found = std::ranges::find(items, arguments.bind("value")[0]);
  if (found == items.end()) {
    throw Fault("the value is not in the list");
  }
  return Value::integer(found - items.begin());
}

Value copy(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return self;
}

Value get(const Value& self, const Arguments& arguments) {
  const auto [key, fallback] = arguments.bind("key", "default");
  if (const Value* found = self.as_dict().find(key)) {
    return *found;
  }
  return fallback.defined() || arguments.positional.size() == 2 ? fallback : Value::none();
}

Value dict_items(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return Value(pairs(self.as_dict(), List::Flavor::view));
}

template <Value Dict::Entry::*Member>
Value dict_column(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  List list(List::Flavor::view);
  for (const Dict::Entry& entry : self.as_dict().entries()) {
    list.push(entry.*Member);
  }
  return Value(std::move(list));
}

constexpr auto string_methods = std::to_array<NamedFunction>({
    {"capitalize", capitalize<never>},
    {"count", count_text},
    {"endswith", test_affix<Side::right>},
    {"find", find<Side::left>},
    {"format", format_braces},
    {"index", index_of_text},
    {"isalnum", consists_of<is_alphanumeric>},
    {"isalpha", consists_of<is_alphabetic>},
    {"isdigit", consists_of<is_digit>},
    {"islower", consists_of<is_lower, is_uncased>},
    {"isspace", consists_of<is_space>},
    {"isupper", consists_of<is_upper, is_uncased>},
    {"join", join_method},
    {"lower", change_case<lower_case>},
    {"lstrip", strip<Side::left>},
    {"partition", partition<Side::left>},
    {"removeprefix", remove_affix<Side::left>},
    {"removesuffix", remove_affix<Side::right>},
    {"replace", replace},
    {"rfind", find<Side::right>},
    {"rpartition", partition<Side::right>},
    {"rsplit", split<Side::right>},
    {"rstrip", strip<Side::right>},
    {"split", split<Side::left>},
    {"splitlines", split_lines_method},
    {"startswith", test_affix<Side::left>},
    {"strip", strip<Side::both>},
    {"title", capitalize<is_uncased>},
    {"upper", change_case<upper_case>},
});

// As in the sandbox that `transformers` renders in, no method changes a list or a dict.
constexpr auto list_methods = std::to_array<NamedFunction>({
    {"copy", copy},
    {"count", count_items},
    {"index", index_of_item},
});

constexpr auto dict_methods = std::to_array<NamedFunction>({
    {"copy", copy},
    {"get", get},
    {"items", dict_items},
    {"keys", dict_column<&Dict::Entry::key>},
    {"values", dict_column<&Dict::Entry::value>},
});

}  // namespace

Function find_method(const Value& value, std::string_view name) {
  switch (value.kind()) {
    case Kind::string:
      return find_function(string_methods, name);
    case Kind::list:
      return find_function(list_methods, name);
    case Kind::dict:
      return find_function(dict_methods, name);
    default:
      return nullptr;
  }
}

Value call_method(const Value& text, std::string_view name, const Arguments& arguments) {
  return get_attribute(text, name).call(arguments);
}

std::size_t find_text(std::string_view text, std::string_view part) {
  const auto* found =
      static_cast<const char*>(memmem(text.data(), text.size(), part.data(), part.size()));
  const auto at = found == nullptr ? nowhere : static_cast<std::size_t>(found - text.data());
  Budget::spend_on_bytes(std::min(at, text.size()) + part.size());
  return at;
}

Value substring(const Value& text, std::size_t begin, std::size_t end) {
  return end - begin == text.bytes().size() ? text : Value::string(text.marked().slice(begin, end));
}

Value join(std::span<const Value> items, const Value& separator) {
  Text text;
  for (const Value& item : items) {
    if (&item != items.data()) {
      write_text(separator, text);
    }
    write_text(item, text);
  }
  return Value(std::move(text));
}

List split_lines(const Value& text, bool keep_ends) {
  constexpr std::u32string_view breaks = U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029";
  const std::string_view bytes = text.bytes();
  Budget::spend(bytes.size() / 4);
  List lines;
  std::size_t begin = 0;
  for (std::size_t at = 0; at < bytes.size();) {
    const CodePoint code_point = first_code_point(bytes.substr(at));
    const std::size_t next = at + (bytes.substr(at, 2) == "\r\n" ? 2 : code_point.bytes.size());
    if (breaks.find(code_point.code) != nowhere) {
      lines.push(substring(text, std::exchange(begin, next), keep_ends ? next : at));
    }
    at = next;
  }
  if (begin < bytes.size()) {
    lines.push(substring(text, begin, bytes.size()));
  }
  return lines;
}

Value capitalize_words(const Value& text, bool (*ends_word)(char32_t)) {
  Text result;
  bool starts_word = true;
  rewrite_code_points(text.marked(), result, [&](CodePoint code_point, std::string& changed) {
    changed = starts_word ? upper_case(code_point) : lower_case(code_point);
    starts_word = ends_word(code_point.code);
  });
  return Value(std::move(result));
}

}  // namespace kamerton::jinja
