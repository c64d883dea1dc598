#include "text/jinja/lexer.h"

#include <algorithm>
#include <array>
#include <optional>

#include "text/jinja/code_points.h"

namespace kamerton::jinja {
namespace {

using LexemeKind = Lexeme::Kind;
constexpr std::size_t not_found = std::string_view::npos;

/// Jinja reads every line ending as "\n", and drops the last.
std::string normalize_lines(std::string_view source) {
  std::string text;
  for (std::size_t index = 0; index < source.size(); ++index) {
    if (source.substr(index, 2) != "\r\n") {
      text += source[index] == '\r' ? '\n' : source[index];
    }
  }
  if (text.ends_with('\n')) {
    text.pop_back();
  }
  return text;
}

bool is_name_code_point(char32_t code) {
  return code == '_' || is_alphabetic(code) || is_digit(code);
}

/// Where the words end, if `text` starts with the block tag `{% word`.
std::optional<std::size_t> match_bare_tag(std::string_view text, std::string_view word) {
  if (!text.starts_with("{%")) {
    return std::nullopt;
  }
  std::string_view rest = text.substr(2);
  rest = strip_left(rest.substr(rest.starts_with('-') || rest.starts_with('+') ? 1 : 0));
  if (!rest.starts_with(word)) {
    return std::nullopt;
  }
  rest = strip_left(rest.substr(word.size()));
  const bool closes = rest.starts_with("%}") || rest.starts_with("-%}") || rest.starts_with("+%}");
  return closes ? std::optional(text.size() - rest.size()) : std::nullopt;
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : rest_(source), line_(&line) {}

  std::vector<Lexeme> run() && {
    while (!rest_.empty()) {
      std::size_t tag = rest_.find('{');
      while (tag != not_found && rest_.substr(tag + 1, 1).find_first_of("{%#") == not_found) {
        tag = rest_.find('{', tag + 1);
      }
      take_text(std::min(tag, rest_.size()));
      if (rest_.starts_with("{#")) {
        skip_comment();
      } else if (const auto words = match_bare_tag(rest_, "raw")) {
        take_raw(*words);
      } else if (!rest_.empty()) {
        take_tag();
      }
    }
    emit(LexemeKind::end, "the end of the template");
    return std::move(lexemes_);
  }

 private:
  void emit(LexemeKind kind, std::string_view text) {
    lexemes_.push_back({kind, std::string(text), *line_});
  }

  std::string_view advance(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    *line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    at_line_start_ = taken.empty() ? at_line_start_ : taken.back() == '\n';
    return taken;
  }

  bool skip(std::string_view text) {
    return rest_.starts_with(text) && !advance(text.size()).empty();
  }
  void skip_space() { advance(rest_.size() - strip_left(rest_).size()); }

  /// Takes the text in front of a tag, less the white space that the tag removes.
  void take_text(std::size_t length) {
    std::string_view text = rest_.substr(0, length);
    const std::string_view tag = rest_.substr(length, 3);
    if (tag.ends_with('-')) {
      text = strip_right(text);
    } else if (!tag.empty() && !tag.ends_with('+') && !tag.starts_with("{{")) {
      const std::size_t line_start = text.rfind('\n') + 1;
      if ((line_start > 0 || at_line_start_) && strip_left(text.substr(line_start)).empty()) {
        text = text.substr(0, line_start);
      }
    }
    if (!text.empty()) {
      emit(LexemeKind::text, text);
    }
    advance(length);
  }

  /// Takes `closer`, if it is next, with the white space that it removes.
  bool skip_closer(const std::string& closer, bool trims_newline) {
    if (skip("-" + closer)) {
      skip_space();
      return true;
    }
    if (closer != "}}" && skip("+" + closer)) {
      return true;
    }
    const bool found = skip(closer);
    if (found && trims_newline) {
      skip("\n");
    }
    return found;
  }

  void skip_opener() {
    advance(2);
    if (!skip("-")) {
      skip("+");
    }
  }

  void skip_comment() {
    skip_opener();
    const std::size_t end = rest_.find("#}");
    if (end == not_found) {
      throw Fault("the comment is not closed");
    }
    advance(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
    skip_closer("#}", true);
  }

  void take_raw(std::size_t words) {
    advance(words);
    skip_closer("%}", false);
    for (std::size_t tag = rest_.find("{%"); tag != not_found; tag = rest_.find("{%", tag + 1)) {
      if (const auto end_words = match_bare_tag(rest_.substr(tag), "endraw")) {
        take_text(tag);
        advance(*end_words);
        skip_closer("%}", true);
        return;
      }
    }
    throw Fault("the raw block is not closed");
  }

  void take_tag() {
    const bool block = rest_.starts_with("{%");
    const std::string closer = block ? "%}" : "}}";
    emit(block ? LexemeKind::open_block : LexemeKind::open_output, rest_.substr(0, 2));
    skip_opener();
    open_braces_ = 0;
    for (skip_space(); !rest_.empty(); skip_space()) {
      const int line = *line_;
      if (open_braces_ == 0 && skip_closer(closer, block)) {
        lexemes_.push_back({LexemeKind::close, closer, line});
        return;
      }
      const char32_t code = first_code_point(rest_).code;
      if (code == '"' || code == '\'') {
        take_string();
      } else if (code >= '0' && code <= '9') {
        take_number();
      } else if (is_name_code_point(code)) {
        emit(LexemeKind::name, advance(name_length()));
      } else {
        take_symbol();
      }
    }
    throw Fault("expected '{}', found the end of the template", closer);
  }

  [[nodiscard]] std::size_t name_length() const {
    std::string_view after = rest_;
    while (!after.empty() && is_name_code_point(first_code_point(after).code)) {
      after.remove_prefix(first_code_point(after).bytes.size());
    }
    return rest_.size() - after.size();
  }

  void take_number() {
    const auto digit_at = [&](std::size_t index) {
      return index < rest_.size() && rest_[index] >= '0' && rest_[index] <= '9';
    };
    const auto digits_end = [&](std::size_t start) {
      return std::min(rest_.find_first_not_of("0123456789_", start), rest_.size());
    };
    std::size_t end = digits_end(0);
    // In `pair.0.1` the digits are indices.
    if (lexemes_.back().kind != LexemeKind::symbol || lexemes_.back().text != ".") {
      if (rest_.substr(end, 1) == "." && digit_at(end + 1)) {
        end = digits_end(end + 1);
      }
      if (rest_.substr(end, 1).find_first_of("eE") == 0) {
        const std::size_t digits =
            end + (rest_.substr(end + 1, 1).find_first_of("+-") == 0 ? 2 : 1);
        end = digit_at(digits) ? digits_end(digits) : end;
      }
    }
    emit(LexemeKind::number, advance(end));
    std::erase(lexemes_.back().text, '_');
  }

  void take_string() {
    const std::string_view quote = advance(1);
    const int line = *line_;
    std::string text;
    while (!skip(quote)) {
      if (rest_.empty()) {
        *line_ = line;
        throw Fault("the string is not closed");
      }
      text += skip("\\") ? take_escape() : std::string(advance(1));
    }
    emit(LexemeKind::string, text);
  }

  std::string take_escape() {
    constexpr std::string_view names = "abfnrtv\\'\"";
    constexpr std::string_view meanings = "\a\b\f\n\r\t\v\\'\"";
    const std::string_view next = rest_.substr(0, 1);
    if (next.empty() || skip("\n")) {
      return "";
    }
    if (const std::size_t index = names.find(next); index != not_found) {
      advance(1);
      return {meanings[index]};
    }
    if (const std::size_t index = std::string_view("xuU").find(next); index != not_found) {
      advance(1);
      return take_code(std::size_t{2} << index, 16);
    }
    const std::size_t octal =
        std::min<std::size_t>(rest_.substr(0, 3).find_first_not_of("01234567"), 3);
    return octal > 0 ? take_code(octal, 8) : "\\";
  }

  std::string take_code(std::size_t digits, int base) {
    const std::string_view text = advance(digits);
    const std::optional<std::int64_t> code = read_integer(text, base);
    if (!code || *code < 0 || *code > 0x10FFFF) {
      throw Fault("'{}' is not the code of a letter", text);
    }
    return encode_code_point(static_cast<char32_t>(*code));
  }

  void take_symbol() {
    static constexpr std::array<std::string_view, 6> pairs{"//", "**", "==", "!=", "<=", ">="};
    const bool pair = std::ranges::find(pairs, rest_.substr(0, 2)) != pairs.end();
    if (!pair && std::string_view("+-*/%~[](){}<>=.:|,").find(rest_.front()) == not_found) {
      throw Fault("unexpected character '{}'", first_code_point(rest_).bytes);
    }
    open_braces_ += static_cast<int>(rest_.front() == '{') - static_cast<int>(rest_.front() == '}');
    emit(LexemeKind::symbol, advance(pair ? 2 : 1));
  }

  std::string_view rest_;
  int* line_;
  bool at_line_start_ = true;
  int open_braces_ = 0;  ///< Inside a dict, "}}" does not close the tag.
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source, int& line) {
  return Lexer(normalize_lines(source), line).run();
}

}  // namespace kamerton::jinja
