#include "text/jinja/printing.h"

#include <algorithm>
#include <cmath>

#include "text/jinja/code_points.h"

namespace kamerton::jinja {
namespace {

using Kind = Value::Kind;

std::string spell_real(const Value& value) {
  if (!value.real_spelling().empty()) {
    return std::string(value.real_spelling());
  }
  // Both fmt and Python write the shortest digits, and use an exponent outside [1e-4, 1e16).
  std::string text = fmt::format("{}", value.as_real());
  if (text.find_first_not_of("-0123456789") == std::string::npos) {
    text += ".0";
  }
  return text;
}

/// The escapes that Python and JSON share. Empty for any other code point.
std::string common_escape(char32_t code, char quote) {
  switch (code) {
    case '\n':
      return "\\n";
    case '\r':
      return "\\r";
    case '\t':
      return "\\t";
    case '\\':
      return "\\\\";
    default:
      return code == static_cast<char32_t>(quote) ? std::string{'\\', quote} : std::string();
  }
}

void write_python_string(const Value& value, Text& output) {
  const auto has = [&](char byte) { return value.bytes().find(byte) != std::string_view::npos; };
  const std::string_view quote = has('\'') && !has('"') ? "\"" : "'";
  output.append(quote);
  rewrite_code_points(value.marked(), output, [&](CodePoint code_point, std::string& escape) {
    escape = common_escape(code_point.code, quote.front());
    if (!escape.empty() || is_printable(code_point.code)) {
      return;
    }
    const auto code = static_cast<std::uint32_t>(code_point.code);
    if (code < 0x100) {
      escape = fmt::format("\\x{:02x}", code);
    } else {
      escape = code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
    }
  });
  output.append(quote);
}

void write_python_list(const List& list, Text& output) {
  const bool tuple = list.flavor() == List::Flavor::tuple;
  output.append(tuple ? "(" : "[");
  std::string_view separator;
  for (const Value& item : list.items()) {
    output.append(std::exchange(separator, ", "));
    write_representation(item, output);
  }
  if (tuple && list.items().size() == 1) {
    output.append(",");
  }
  output.append(tuple ? ")" : "]");
}

void write_python_dict(const Dict& dict, Text& output) {
  output.append("{");
  std::string_view separator;
  for (const auto& [key, value] : dict.entries()) {
    output.append(std::exchange(separator, ", "));
    write_representation(key, output);
    output.append(": ");
    write_representation(value, output);
  }
  output.append("}");
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Text& output) : style_(&style), output_(&output) {}

  void write(const Value& value, int level) {
    if (value.is(Kind::string)) {
      write_string(value.marked());
    } else if (value.is(Kind::list)) {
      const auto items = value.as_list().items();
      write_container("[]", items.size(), level,
                      [&](std::size_t index) { write(items[index], level + 1); });
    } else if (value.is(Kind::dict)) {
      write_dict(value.as_dict(), level);
    } else {
      output_->append(spell_scalar(value));
    }
  }

 private:
  static std::string spell_scalar(const Value& value) {
    switch (value.kind()) {
      case Kind::none:
        return "null";
      case Kind::boolean:
        return value.truth() ? "true" : "false";
      case Kind::integer:
        return std::to_string(value.as_integer());
      case Kind::real:
        if (std::isinf(value.as_real())) {
          return value.as_real() < 0 ? "-Infinity" : "Infinity";
        }
        return std::isnan(value.as_real()) ? "NaN" : spell_real(value);
      default:
        value.reject("a value that JSON can hold");
    }
  }

  void write_string(const MarkedText& text) {
    output_->append("\"");
    rewrite_code_points(text, *output_, [&](CodePoint code_point, std::string& escape) {
      const auto code = static_cast<std::uint32_t>(code_point.code);
      escape = common_escape(code, '"');
      if (!escape.empty() || (code >= ' ' && (code <= '~' || !style_->ensure_ascii))) {
        return;
      }
      if (code == '\b' || code == '\f') {
        escape = code == '\b' ? "\\b" : "\\f";
      } else if (code < 0x10000) {
        escape = fmt::format("\\u{:04x}", code);
      } else {
        escape = fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10U), 0xDC00 + code % 0x400);
      }
    });
    output_->append("\"");
  }

  void write_dict(const Dict& dict, int level) {
    std::vector<const Dict::Entry*> entries;
    for (const Dict::Entry& entry : dict.entries()) {
      entries.push_back(&entry);
    }
    if (style_->sort_keys) {
      std::ranges::stable_sort(entries, [](const Dict::Entry* left, const Dict::Entry* right) {
        return std::is_lt(left->key.compare(right->key));
      });
    }
    write_container("{}", entries.size(), level, [&](std::size_t index) {
      const auto& [key, value] = *entries[index];
      write(key.is(Kind::string) ? key : Value::string(spell_scalar(key)), level);
      output_->append(style_->key_separator);
      write(value, level + 1);
    });
  }

  template <typename WriteItem>
  void write_container(std::string_view brackets, std::size_t count, int level,
                       const WriteItem& write_item) {
    output_->append(brackets.substr(0, 1));
    for (std::size_t index = 0; index < count; ++index) {
      if (index > 0) {
        output_->append(style_->item_separator);
      }
      break_line(level + 1);
      write_item(index);
    }
    if (count > 0) {
      break_line(level);
    }
    output_->append(brackets.substr(1));
  }

  void break_line(int level) {
    if (style_->indent) {
      output_->append("\n");
      for (int step = 0; step < level; ++step) {
        output_->append(*style_->indent);
      }
    }
  }

  const JsonStyle* style_;
  Text* output_;
};

const Value& format_argument(std::span<const Value> values, std::size_t index) {
  if (index >= values.size()) {
    throw Fault("the format needs more than {} values", values.size());
  }
  return values[index];
}

const Value& find_field(std::string_view field, const Arguments& arguments, std::size_t& next) {
  for (const auto& [name, value] : arguments.named) {
    if (name == field) {
      return value;
    }
  }
  if (field.empty()) {
    return format_argument(arguments.positional, next++);
  }
  const std::optional<std::int64_t> index = read_integer(field);
  if (!index) {
    throw Fault("the format field {{{}}} is unknown or not supported", field);
  }
  return format_argument(arguments.positional, static_cast<std::size_t>(*index));
}

}  // namespace

void write_text(const Value& value, Text& output) {
  if (value.is(Kind::string)) {
    output.append(value.marked());
  } else if (value.defined()) {
    write_representation(value, output);
  }
}

Value to_text(const Value& value) {
  if (value.is(Kind::string)) {
    return value;
  }
  Text text;
  write_text(value, text);
  return Value(std::move(text));
}

void write_representation(const Value& value, Text& output) {
  switch (value.kind()) {
    case Kind::undefined:
      return output.append("Undefined");
    case Kind::none:
      return output.append("None");
    case Kind::boolean:
      return output.append(value.truth() ? "True" : "False");
    case Kind::integer:
      return output.append(std::to_string(value.as_integer()));
    case Kind::real:
      return output.append(spell_real(value));
    case Kind::string:
      return write_python_string(value, output);
    case Kind::list:
      return write_python_list(value.as_list(), output);
    case Kind::dict:
      return write_python_dict(value.as_dict(), output);
    case Kind::method:
    case Kind::object:
      return output.append(fmt::format("<{}>", value.description()));
  }
}

Value to_json(const Value& value, const JsonStyle& style) {
  Text text;
  JsonWriter(style, text).write(value, 0);
  return Value(std::move(text));
}

Value escape_html(const Value& value) {
  Value source = to_text(value);
  if (source.as_text().safe()) {
    return source;
  }
  Text text;
  rewrite_code_points(source.marked(), text, [](CodePoint code_point, std::string& escape) {
    static constexpr std::array escapes{"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (const std::size_t index = std::u32string_view(U"&<>'\"").find(code_point.code);
        index < escapes.size()) {
      escape = escapes.at(index);
    }
  });
  text.set_safe();
  return Value(std::move(text));
}

Value format_percent(const Value& pattern, std::span<const Value> values) {
  const std::string_view bytes = pattern.bytes();
  Text text;
  std::size_t used = 0;
  std::size_t done = 0;
  for (std::size_t at = bytes.find('%'); at != std::string_view::npos; at = bytes.find('%', done)) {
    text.append(pattern.marked().slice(done, at));
    const std::string_view conversion = bytes.substr(at, 2);
    done = at + conversion.size();
    if (conversion == "%%") {
      text.append("%");
    } else if (conversion == "%s") {
      write_text(format_argument(values, used++), text);
    } else if (conversion == "%r") {
      write_representation(format_argument(values, used++), text);
    } else if (conversion == "%d" || conversion == "%i") {
      text.append(std::to_string(format_argument(values, used++).as_integer()));
    } else {
      throw Fault("the format conversion '{}' is not supported", conversion);
    }
  }
  if (used < values.size()) {
    throw Fault("the format takes {} values, not {}", used, values.size());
  }
  text.append(pattern.marked().slice(done, bytes.size()));
  return Value(std::move(text));
}

Value format_braces(const Value& pattern, const Arguments& arguments) {
  const std::string_view bytes = pattern.bytes();
  Text text;
  std::size_t next = 0;
  std::size_t done = 0;
  for (std::size_t at = bytes.find_first_of("{}"); at != std::string_view::npos;
       at = bytes.find_first_of("{}", done)) {
    const bool doubled = at + 1 < bytes.size() && bytes[at + 1] == bytes[at];
    const std::size_t end = doubled ? at + 1 : bytes.find('}', at);
    if (end == at || end == std::string_view::npos) {
      throw Fault("the format has a single '{}'", bytes[at]);
    }
    text.append(pattern.marked().slice(done, doubled ? end : at));
    if (!doubled) {
      write_text(find_field(bytes.substr(at + 1, end - at - 1), arguments, next), text);
    }
    done = end + 1;
  }
  text.append(pattern.marked().slice(done, bytes.size()));
  return Value(std::move(text));
}

}  // namespace kamerton::jinja
