#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace kamerton::jinja {

/// A cursor over a template's lexemes that reads expressions by recursive descent. Everything
/// throws Fault, and leaves in `line` where.
class ExpressionParser {
 public:
  ExpressionParser(std::vector<Lexeme> lexemes, int& line);

  [[nodiscard]] const Lexeme& peek(std::size_t ahead = 0) const;
  const Lexeme& take();
  /// Whether a symbol or a name with this text is next.
  [[nodiscard]] bool at(std::string_view text, std::size_t ahead = 0) const;
  bool skip(std::string_view text);
  void expect(std::string_view text);
  const std::string& expect(Lexeme::Kind kind, std::string_view description);
  [[noreturn]] void fail(std::string_view wanted) const;

  Expression expression();
  /// An expression, or several with commas as a tuple. A `for` reads its own `if`.
  Expression tuple(bool with_conditional = true);
  /// What may be assigned to: a name, a namespace's attribute or a tuple of names.
  Expression target();
  /// A filter's name and arguments.
  Expression filter(Expression value);

  template <typename... Operands>
  [[nodiscard]] Expression node(Expression::Kind kind, std::string name = {},
                                Operands... operands) const {
    Expression parent{.kind = kind, .line = *line_, .name = std::move(name)};
    (adopt(parent, std::move(operands)), ...);
    return parent;
  }
  [[nodiscard]] Expression constant(Value value) const;

  [[nodiscard]] Descent descend() { return {depth_, most_nesting}; }

 private:
  static void adopt(Expression& parent, Expression operand);

  Expression logical(bool disjunction);
  Expression logical_not();
  Expression comparison();
  Expression arithmetic(std::size_t level);
  Expression unary(bool with_filters);
  Expression primary();
  Expression number();
  Expression postfix(Expression value);
  Expression subscript(Expression value);
  Expression test(Expression value);
  Expression with_arguments(Expression call);
  /// Reads `read_item` and a comma until `closer`.
  template <typename ReadItem>
  void items_until(std::string_view closer, const ReadItem& read_item);

  std::vector<Lexeme> lexemes_;
  std::size_t position_ = 0;
  int* line_;
  int depth_ = 0;
};

}  // namespace kamerton::jinja
