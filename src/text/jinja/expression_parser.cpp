#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <array>

#include "text/jinja/code_points.h"

namespace kamerton::jinja {
namespace {

using ExpressionKind = Expression::Kind;

/// A long chain such as `a + b + c` makes a tall tree without any brackets.
constexpr int most_height = 400;

/// From the loosest binding to the tightest.
constexpr std::array<std::array<std::string_view, 4>, 4> arithmetic_levels{
    {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};

constexpr std::array<std::string_view, 7> comparison_symbols{
    "==", "!=", "<", "<=", ">", ">=", "in"};

}  // namespace

ExpressionParser::ExpressionParser(std::vector<Lexeme> lexemes, int& line)
    : lexemes_(std::move(lexemes)), line_(&line) {}

const Lexeme& ExpressionParser::peek(std::size_t ahead) const {
  return lexemes_[std::min(position_ + ahead, lexemes_.size() - 1)];
}

const Lexeme& ExpressionParser::take() {
  const Lexeme& lexeme = peek();
  ++position_;
  *line_ = lexeme.line;
  return lexeme;
}

bool ExpressionParser::at(std::string_view text, std::size_t ahead) const {
  const Lexeme& next = peek(ahead);
  return (next.kind == Lexeme::Kind::symbol || next.kind == Lexeme::Kind::name) &&
         next.text == text;
}

bool ExpressionParser::skip(std::string_view text) {
  const bool found = at(text);
  if (found) {
    take();
  }
  return found;
}

void ExpressionParser::expect(std::string_view text) {
  if (!skip(text)) {
    fail(fmt::format("'{}'", text));
  }
}

const std::string& ExpressionParser::expect(Lexeme::Kind kind, std::string_view description) {
  if (peek().kind != kind) {
    fail(description);
  }
  return take().text;
}

void ExpressionParser::fail(std::string_view wanted) const {
  *line_ = peek().line;
  if (peek().kind == Lexeme::Kind::end) {
    throw Fault("expected {}, found {}", wanted, peek().text);
  }
  throw Fault("expected {}, found '{:.40}'", wanted, peek().text);
}

void ExpressionParser::adopt(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > most_height) {
    throw Fault("the expression chains more than {} operations", most_height);
  }
  parent.operands.push_back(std::move(operand));
}

Expression ExpressionParser::constant(Value value) const {
  return {.line = *line_, .constant = std::move(value)};
}

template <typename ReadItem>
void ExpressionParser::items_until(std::string_view closer, const ReadItem& read_item) {
  while (!skip(closer)) {
    read_item();
    if (!at(closer) && !skip(",")) {
      fail(fmt::format("',' or '{}'", closer));
    }
  }
}

Expression ExpressionParser::tuple(bool with_conditional) {
  const auto item = [&] { return with_conditional ? expression() : logical(true); };
  Expression first = item();
  if (!at(",")) {
    return first;
  }
  Expression result = node(ExpressionKind::tuple, {}, std::move(first));
  while (skip(",") && !at(")") && peek().kind != Lexeme::Kind::close) {
    adopt(result, item());
  }
  return result;
}

Expression ExpressionParser::target() {
  const Descent descent = descend();
  Expression result = node(ExpressionKind::tuple);
  bool several = false;
  do {
    if (skip("(")) {
      adopt(result, target());
      expect(")");
    } else {
      Expression name = node(ExpressionKind::variable, expect(Lexeme::Kind::name, "a name"));
      adopt(result,
            skip(".") ? node(ExpressionKind::attribute, expect(Lexeme::Kind::name, "a name"), name)
                      : name);
    }
    several = several || at(",");
  } while (skip(",") && !at("in") && !at("=") && !at(")"));
  return several ? result : result.operands.front();
}

Expression ExpressionParser::expression() {
  const Descent descent = descend();
  Expression value = logical(true);
  while (skip("if")) {
    Expression condition = logical(true);
    Expression otherwise = skip("else") ? expression() : constant({});
    value = node(ExpressionKind::conditional, {}, std::move(value), std::move(condition),
                 std::move(otherwise));
  }
  return value;
}

Expression ExpressionParser::logical(bool disjunction) {
  const auto operand = [&] { return disjunction ? logical(false) : logical_not(); };
  Expression left = operand();
  while (skip(disjunction ? "or" : "and")) {
    left = node(disjunction ? ExpressionKind::logical_or : ExpressionKind::logical_and, {},
                std::move(left), operand());
  }
  return left;
}

Expression ExpressionParser::logical_not() {
  if (!skip("not")) {
    return comparison();
  }
  const Descent descent = descend();
  return node(ExpressionKind::logical_not, {}, logical_not());
}

Expression ExpressionParser::comparison() {
  Expression chain = node(ExpressionKind::comparison, {}, arithmetic(0));
  while ((at("not") && at("in", 1)) ||
         std::ranges::any_of(comparison_symbols, [&](auto symbol) { return at(symbol); })) {
    std::string symbol = skip("not") ? "not " : "";
    symbol += take().text;
    adopt(chain, node(ExpressionKind::keyword, symbol, arithmetic(0)));
  }
  return std::move(chain.operands.size() == 1 ? chain.operands.front() : chain);
}

Expression ExpressionParser::arithmetic(std::size_t level) {
  if (level == arithmetic_levels.size()) {
    return unary(true);
  }
  Expression left = arithmetic(level + 1);
  while (
      std::ranges::any_of(arithmetic_levels.at(level), [&](auto symbol) { return at(symbol); })) {
    left = node(ExpressionKind::arithmetic, take().text, std::move(left));
    adopt(left, arithmetic(level + 1));
  }
  return left;
}

Expression ExpressionParser::unary(bool with_filters) {
  Expression value;
  if (at("-") || at("+")) {
    const Descent descent = descend();
    value = take().text == "-" ? node(ExpressionKind::negation, {}, unary(false)) : unary(false);
  } else {
    value = postfix(primary());
  }
  while (with_filters) {
    if (skip("|")) {
      value = filter(std::move(value));
    } else if (skip("is")) {
      value = test(std::move(value));
    } else {
      break;
    }
  }
  return value;
}

Expression ExpressionParser::primary() {
  if (skip("true") || skip("True")) {
    return constant(Value::boolean(true));
  }
  if (skip("false") || skip("False")) {
    return constant(Value::boolean(false));
  }
  if (skip("none") || skip("None")) {
    return constant(Value::none());
  }
  if (peek().kind == Lexeme::Kind::number) {
    return number();
  }
  if (peek().kind == Lexeme::Kind::string) {
    Text text;
    while (peek().kind == Lexeme::Kind::string) {
      text.append(take().text);
    }
    return constant(Value(std::move(text)));
  }
  if (skip("(")) {
    Expression inner = at(")") ? node(ExpressionKind::tuple) : tuple();
    expect(")");
    return inner;
  }
  if (skip("[")) {
    Expression list = node(ExpressionKind::list);
    items_until("]", [&] { adopt(list, expression()); });
    return list;
  }
  if (skip("{")) {
    Expression dict = node(ExpressionKind::dict);
    items_until("}", [&] {
      adopt(dict, expression());
      expect(":");
      adopt(dict, expression());
    });
    return dict;
  }
  return node(ExpressionKind::variable, expect(Lexeme::Kind::name, "an expression"));
}

Expression ExpressionParser::number() {
  const std::string& text = take().text;
  if (const auto integer = read_integer(text)) {
    return constant(Value::integer(*integer));
  }
  const std::optional<double> real = read_real(text);
  if (!real || text.find_first_of(".eE") == std::string::npos) {
    throw Fault("the number {:.40} is too large", text);
  }
  return constant(Value::real(*real));
}

Expression ExpressionParser::postfix(Expression value) {
  while (true) {
    if (skip(".")) {
      value = peek().kind == Lexeme::Kind::number
                  ? node(ExpressionKind::item, {}, std::move(value), number())
                  : node(ExpressionKind::attribute, expect(Lexeme::Kind::name, "a name"),
                         std::move(value));
    } else if (skip("[")) {
      value = subscript(std::move(value));
      expect("]");
    } else if (at("(")) {
      value = with_arguments(node(ExpressionKind::call, {}, std::move(value)));
    } else {
      return value;
    }
  }
}

Expression ExpressionParser::subscript(Expression value) {
  const auto bound = [&] { return at(":") || at("]") ? constant({}) : expression(); };
  Expression start = at(":") ? constant({}) : expression();
  if (!skip(":")) {
    return node(ExpressionKind::item, {}, std::move(value), std::move(start));
  }
  Expression slice = node(ExpressionKind::slice, {}, std::move(value), std::move(start), bound());
  adopt(slice, skip(":") ? bound() : constant({}));
  return slice;
}

Expression ExpressionParser::filter(Expression value) {
  const std::string& name = expect(Lexeme::Kind::name, "a filter's name");
  return with_arguments(node(ExpressionKind::filter, name, std::move(value)));
}

Expression ExpressionParser::test(Expression value) {
  const bool negated = skip("not");
  const std::string& name = expect(Lexeme::Kind::name, "a test's name");
  Expression result = node(ExpressionKind::test, name, std::move(value));
  // One argument needs no brackets: `x is divisibleby 3`.
  const Lexeme::Kind next = peek().kind;
  if (next == Lexeme::Kind::string || next == Lexeme::Kind::number || at("[") || at("{") ||
      (next == Lexeme::Kind::name && !at("else") && !at("or") && !at("and"))) {
    adopt(result, postfix(primary()));
  } else {
    result = with_arguments(std::move(result));
  }
  return negated ? node(ExpressionKind::logical_not, {}, std::move(result)) : result;
}

Expression ExpressionParser::with_arguments(Expression call) {
  if (skip("(")) {
    items_until(")", [&] {
      if (peek().kind == Lexeme::Kind::name && at("=", 1)) {
        const std::string& name = take().text;
        take();
        adopt(call, node(ExpressionKind::keyword, name, expression()));
      } else {
        adopt(call, expression());
      }
    });
  }
  return call;
}

}  // namespace kamerton::jinja
