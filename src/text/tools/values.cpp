#include "text/tools/values.h"

#include <fmt/format.h>

#include <cctype>
#include <nlohmann/json.hpp>

#include "text/tools/tool_set.h"

namespace kamerton::tools {
namespace {

/// Deeper brackets become strings.
constexpr int most_depth = 100;

bool is_one_of(int byte, std::string_view bytes) {
  return byte != TextStream::end && bytes.find(static_cast<char>(byte)) != std::string_view::npos;
}

bool is_name_byte(int byte) {
  return std::isalnum(byte) != 0 || byte >= 0x80 || is_one_of(byte, "_-./");
}

/// Takes nothing unless it finds all the hexadecimal digits.
Parse read_code(TextStream& text, std::size_t digits, int& code) {
  const std::size_t start = text.position();
  while (text.since(start).size() < digits) {
    const int next = co_await text.peek();
    if (std::isxdigit(next) == 0) {
      text.rewind(start);
      co_return false;
    }
    text.take();
  }
  code = std::stoi(std::string(text.since(start)), nullptr, 16);
  co_return true;
}

/// At the `u` or `x` of an escape. Half of a surrogate pair, which many readers of JSON refuse,
/// becomes U+FFFD.
Parse read_escaped_code_point(TextStream& text, std::string& json) {
  constexpr int half_mask = 0xFC00;
  constexpr int first_half = 0xD800;
  constexpr int second_half = 0xDC00;
  const char kind = text.take();
  const std::size_t start = text.position();
  int code = 0;
  if (!co_await read_code(text, kind == 'u' ? 4 : 2, code)) {
    json += {'\\', '\\', kind};
    co_return false;
  }
  bool whole = (code & half_mask) != second_half;
  if ((code & half_mask) == first_half) {
    const std::size_t after_first = text.position();
    if (co_await text.accept("\\u")) {
      co_await read_code(text, 4, code);
    }
    whole = (code & half_mask) == second_half;
    text.rewind(whole ? text.position() : after_first);
  }
  json += fmt::format("\\u{:0>4}", whole ? text.since(start) : "fffd");
  co_return true;
}

/// After a backslash.
Parse read_escape(TextStream& text, std::string& json) {
  const int next = co_await text.peek();
  if (next == 'u' || next == 'x') {
    co_await read_escaped_code_point(text, json);
  } else if (is_one_of(next, "\"\\/bfnrt")) {
    json += {'\\', text.take()};
  } else if (next != TextStream::end) {
    json += next == '\'' ? std::string(1, text.take()) : "\\\\";
  }
  co_return true;
}

/// Whether what comes next ends a list of Python calls, or starts its next argument or call.
Parse continues_calls(TextStream& text) {
  bool comma = co_await accept_after_space(text, ",");
  const bool call_ended = co_await accept_after_space(text, ")");
  if (call_ended) {
    comma = co_await accept_after_space(text, ",");
  }
  co_await accept_after_space(text, "]");
  if (co_await accept_after_space(text, "<|")) {
    co_return true;
  }
  co_await skip_space(text);
  std::string name;
  co_await read_name(text, name);
  if (name.empty()) {
    co_return co_await text.peek() == TextStream::end;
  }
  if (!comma) {
    co_return false;
  }
  co_return co_await accept_after_space(text, call_ended ? "(" : "=");
}

/// Templates write single-quoted strings unescaped, so such a quote closes one only before
/// punctuation. An argument of a Python call often holds code, and needs more than that.
Parse closes_string(TextStream& text, bool is_argument) {
  const std::size_t start = text.position();
  co_await skip_space(text);
  const int next = co_await text.peek();
  bool closes = next == TextStream::end || is_one_of(next, ",:)]}");
  if (closes && is_argument) {
    closes = co_await continues_calls(text);
  }
  text.rewind(start);
  co_return closes;
}

Parse read_string(TextStream& text, std::string& json, bool is_argument = false) {
  const char delimiter = text.take();
  json += '"';
  for (int next = co_await text.peek(); next != TextStream::end; next = co_await text.peek()) {
    text.take();
    bool closed = next == delimiter;
    if (closed && delimiter == '\'') {
      closed = co_await closes_string(text, is_argument);
    }
    if (closed) {
      json += '"';
      co_return true;
    }
    if (next == '\\') {
      co_await read_escape(text, json);
    } else {
      append_escaped(json, static_cast<char>(next));
    }
  }
  co_return false;
}

/// After Gemma's quote. Nothing inside is escaped.
Parse read_raw_string(TextStream& text, std::string& json) {
  json += '"';
  // GCC 12 miscompiles a coroutine that awaits in a condition and has no variable around that.
  for (int next = co_await text.peek(); next != TextStream::end; next = co_await text.peek()) {
    if (co_await text.accept(gemma_quote)) {
      json += '"';
      co_return true;
    }
    append_escaped(json, text.take());
  }
  co_return false;
}

/// Takes nothing.
Parse starts_raw_string(TextStream& text) {
  const std::size_t start = text.position();
  const bool found = co_await text.accept(gemma_quote);
  text.rewind(start);
  co_return found;
}

/// At least one byte, and any more up to punctuation.
Parse read_bare_key(TextStream& text, std::string& json) {
  std::string key(1, text.take());
  for (int next = co_await text.peek();
       next != TextStream::end && !is_one_of(next, ":=,\"'([{)]}<\n");
       next = co_await text.peek()) {
    key += text.take();
  }
  json += quote(key.erase(key.find_last_not_of(" \t\r") + 1));
  co_return true;
}

/// A number, a constant, or else a string without its quotes. It may be empty.
Parse read_word(TextStream& text, std::string& json) {
  std::string word;
  int next = co_await text.peek();
  for (; next != TextStream::end && !is_one_of(next, ",)]}<\n"); next = co_await text.peek()) {
    word += text.take();
  }
  word.erase(word.find_last_not_of(" \t\r") + 1);
  if (word == "True" || word == "False") {
    json += word == "True" ? "true" : "false";
  } else if (word == "None" || word.empty()) {
    json += "null";
  } else {
    json += is_json(word) ? word : quote(word);
  }
  co_return next != TextStream::end;
}

Parse read_key(TextStream& text, std::string& json) {
  const int next = co_await text.peek();
  if (is_one_of(next, "\"'")) {
    co_await read_string(text, json);
  } else if (co_await text.accept(gemma_quote)) {
    co_await read_raw_string(text, json);
  } else {
    co_await read_bare_key(text, json);
  }
  co_await skip_space(text);
  const int separator = co_await text.peek();
  if (is_one_of(separator, ":=")) {
    text.take();
  }
  json += separator != TextStream::end ? ": " : "";
  co_return separator != TextStream::end;
}

/// Up to and including `closer`. Another closing bracket or a tag ends the items too, but stays.
Parse read_items(TextStream& text, std::string& json, char closer, bool keyed, int depth) {
  json += keyed ? '{' : '[';
  for (std::string_view separator;;) {
    co_await skip_space(text);
    const int next = co_await text.peek();
    if (next == TextStream::end) {
      co_return false;
    }
    if (next == ',' || next == closer) {
      text.take();
    }
    bool ends = is_one_of(next, ")]}<");
    if (next == '<') {
      ends = !co_await starts_raw_string(text);
    }
    if (ends) {
      json += keyed ? '}' : ']';
      co_return true;
    }
    if (next != ',') {
      json += std::exchange(separator, ", ");
      if (keyed) {
        co_await read_key(text, json);
      }
      co_await skip_space(text);
      const int opening = co_await text.peek();
      if (keyed && closer == ')' && opening == '\'') {
        co_await read_string(text, json, true);
      } else {
        co_await read_value(text, json, depth + 1);
      }
    }
  }
}

}  // namespace

Parse skip_space(TextStream& text) {
  for (int next = co_await text.peek(); is_one_of(next, " \t\r\n"); next = co_await text.peek()) {
    text.take();
  }
  co_return true;
}

Parse accept_after_space(TextStream& text, std::string_view word) {
  if (word.empty()) {
    co_return false;
  }
  const std::size_t start = text.position();
  co_await skip_space(text);
  const bool found = co_await text.accept(word);
  text.rewind(found ? text.position() : start);
  co_return found;
}

Parse read_name(TextStream& text, std::string& name) {
  for (int next = co_await text.peek(); is_name_byte(next); next = co_await text.peek()) {
    name += text.take();
  }
  co_return !name.empty();
}

bool is_name(std::string_view text) {
  return !text.empty() &&
         std::ranges::all_of(text, [](unsigned char byte) { return is_name_byte(byte); });
}

Parse read_value(TextStream& text, std::string& json, int depth) {
  co_await skip_space(text);
  const int next = co_await text.peek();
  if (next == TextStream::end) {
    co_return false;
  }
  if (is_one_of(next, "\"'")) {
    co_return co_await read_string(text, json);
  }
  if (co_await text.accept(gemma_quote)) {
    co_return co_await read_raw_string(text, json);
  }
  if (is_one_of(next, "{[(") && depth < most_depth) {
    text.take();
    const char closer = next == '(' ? ')' : static_cast<char>(next + 2);
    co_return co_await read_items(text, json, closer, next == '{', depth);
  }
  co_return co_await read_word(text, json);
}

Parse read_members(TextStream& text, std::string& json, char closer) {
  return read_items(text, json, closer, true, 0);
}

bool is_json(std::string_view text) {
  // The library skips a byte-order mark, and stops at a null.
  return !text.starts_with("\xEF\xBB\xBF") && text.find('\0') == std::string_view::npos &&
         nlohmann::json::accept(text);
}

void append_escaped(std::string& json, char byte) {
  constexpr std::string_view named = "\"\\\n\r\t";
  if (const std::size_t index = named.find(byte); index != std::string_view::npos) {
    json += {'\\', "\"\\nrt"[index]};
  } else if (static_cast<unsigned char>(byte) < ' ') {
    json += fmt::format("\\u{:04x}", static_cast<int>(byte));
  } else {
    json += byte;
  }
}

std::string quote(std::string_view text) {
  std::string json = "\"";
  for (const char byte : text) {
    append_escaped(json, byte);
  }
  return json + '"';
}

}  // namespace kamerton::tools
