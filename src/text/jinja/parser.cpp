#include "text/jinja/parser.h"

#include <algorithm>
#include <initializer_list>

#include "text/jinja/expression_parser.h"

namespace kamerton::jinja {
namespace {

using StatementKind = Statement::Kind;

class Parser {
 public:
  Parser(std::string_view source, int& line) : input_(lex(source, line), line) {}

  /// Reads statements up to a block tag that starts with one of `enders`, and stops at that word.
  /// With no enders, reads to the end of the template.
  Block statements(std::initializer_list<std::string_view> enders) {
    const Descent descent = input_.descend();
    Block block;
    while (input_.peek().kind != Lexeme::Kind::end) {
      const Lexeme& lexeme = input_.take();
      Statement statement{.line = lexeme.line};
      if (lexeme.kind == Lexeme::Kind::text) {
        statement.expressions.push_back(input_.constant(Value::string(lexeme.text)));
      } else if (lexeme.kind == Lexeme::Kind::open_output) {
        statement.expressions.push_back(input_.tuple());
        input_.expect(Lexeme::Kind::close, "'}}'");
      } else if (std::ranges::any_of(enders, [&](auto word) { return input_.at(word); })) {
        return block;
      } else {
        read_tag(statement);
        close();
      }
      block.push_back(std::move(statement));
    }
    if (enders.size() > 0) {
      input_.fail(fmt::format("'{}'", *enders.begin()));
    }
    return block;
  }

 private:
  void close() { input_.expect(Lexeme::Kind::close, "'%}'"); }

  void read_body(Statement& statement, std::initializer_list<std::string_view> enders) {
    input_.skip(":");
    close();
    statement.blocks.push_back(statements(enders));
  }

  void read_last_body(Statement& statement, std::string_view ender) {
    read_body(statement, {ender});
    input_.take();
  }

  /// A body whose text becomes a value, so that `break` cannot leave it.
  void read_captured_body(Statement& statement, std::string_view ender) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    read_last_body(statement, ender);
    in_loop_ = was_in_loop;
  }

  void read_tag(Statement& statement) {
    const std::string& word = input_.expect(Lexeme::Kind::name, "a tag's name");
    if (word == "if") {
      read_branch(statement);
    } else if (word == "for") {
      read_loop(statement);
    } else if (word == "set") {
      read_set(statement);
    } else if (word == "macro") {
      statement.kind = StatementKind::macro;
      statement.name = input_.expect(Lexeme::Kind::name, "the macro's name");
      read_parameters(statement);
      read_captured_body(statement, "endmacro");
    } else if (word == "call") {
      read_call(statement);
    } else if (word == "filter") {
      read_filters(statement, input_.filter(input_.node(Expression::Kind::captured)), "endfilter");
    } else if (word == "with" || word == "generation") {
      read_scope(statement, "end" + word);
    } else if (word == "break" || word == "continue") {
      if (!in_loop_) {
        throw Fault("'{}' is outside a loop", word);
      }
      statement.kind = word == "break" ? StatementKind::leave_loop : StatementKind::next_iteration;
    } else {
      throw Fault("the tag '{}' is out of place, unknown or not supported", word);
    }
  }

  void read_branch(Statement& statement) {
    statement.kind = StatementKind::branch;
    do {
      statement.expressions.push_back(input_.tuple());
      read_body(statement, {"endif", "elif", "else"});
    } while (input_.skip("elif"));
    if (input_.take().text == "else") {
      read_last_body(statement, "endif");
    }
  }

  void read_loop(Statement& statement) {
    statement.kind = StatementKind::loop;
    statement.expressions.push_back(input_.target());
    input_.expect("in");
    statement.expressions.push_back(input_.tuple(false));
    if (input_.skip("if")) {
      statement.expressions.push_back(input_.expression());
    }
    const bool was_in_loop = std::exchange(in_loop_, true);
    read_body(statement, {"endfor", "else"});
    in_loop_ = was_in_loop;
    if (input_.take().text == "else") {
      read_last_body(statement, "endfor");
    }
  }

  void read_set(Statement& statement) {
    statement.kind = StatementKind::set;
    statement.expressions.push_back(input_.target());
    if (input_.skip("=")) {
      statement.expressions.push_back(input_.tuple());
    } else {
      read_filters(statement, input_.node(Expression::Kind::captured), "endset");
    }
  }

  void read_filters(Statement& statement, Expression value, std::string_view ender) {
    while (input_.skip("|")) {
      value = input_.filter(std::move(value));
    }
    statement.expressions.push_back(std::move(value));
    read_captured_body(statement, ender);
  }

  void read_parameters(Statement& statement) {
    input_.expect("(");
    while (!input_.skip(")")) {
      const std::string& name = input_.expect(Lexeme::Kind::name, "a parameter's name");
      statement.expressions.push_back(
          input_.skip("=") ? input_.node(Expression::Kind::keyword, name, input_.expression())
                           : input_.node(Expression::Kind::keyword, name));
      if (!input_.at(")")) {
        input_.expect(",");
      }
    }
  }

  void read_call(Statement& statement) {
    statement.kind = StatementKind::call;
    statement.name = "caller";
    if (input_.at("(")) {
      read_parameters(statement);
    }
    statement.expressions.push_back(input_.expression());
    if (statement.expressions.back().kind != Expression::Kind::call) {
      input_.fail("a macro's arguments");
    }
    read_captured_body(statement, "endcall");
  }

  /// `generation` marks the assistant's text for training, and otherwise only opens a scope.
  void read_scope(Statement& statement, std::string_view ender) {
    statement.kind = StatementKind::scope;
    while (input_.peek().kind != Lexeme::Kind::close) {
      if (!statement.expressions.empty()) {
        input_.expect(",");
      }
      statement.expressions.push_back(input_.target());
      input_.expect("=");
      statement.expressions.push_back(input_.expression());
    }
    read_last_body(statement, ender);
  }

  ExpressionParser input_;
  bool in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source, int& line) {
  return Parser(source, line).statements({});
}

}  // namespace kamerton::jinja
