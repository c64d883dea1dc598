#include "text/jinja/interpreter.h"

#include <algorithm>

#include "text/jinja/builtins.h"
#include "text/jinja/objects.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace kamerton::jinja {
namespace {

/// Of blocks, expressions and macro calls together. Keeps the stack within about a megabyte.
constexpr int most_depth = 600;

using ScopePointer = std::shared_ptr<Scope>;

enum class Flow { onward, next_iteration, leave_loop };

class Interpreter {
 public:
  Interpreter(const Dict& variables, int& line)
      : variables_(&variables),
        line_(&line),
        make_namespace_(create<Closure>([this](const Arguments& arguments) {
          return Value(create<Namespace>(make_dict(arguments)));
        })) {}

  /// The text of a block that runs in `scope`.
  Value capture(const Block& block, const ScopePointer& scope) {
    Text text;
    run(block, scope, text);
    return Value(std::move(text));
  }

 private:
  template <typename Type, typename... Parts>
  Type& create(Parts... parts) {
    objects_.push_back(std::make_unique<Type>(std::move(parts)...));
    return static_cast<Type&>(*objects_.back());
  }

  Flow run(const Block& block, const ScopePointer& scope, Text& output) {
    const Descent descent(depth_, most_depth);
    Budget::spend(1);
    for (const Statement& statement : block) {
      *line_ = statement.line;
      if (const Flow flow = run(statement, scope, output); flow != Flow::onward) {
        return flow;
      }
    }
    return Flow::onward;
  }

  Flow run(const Statement& statement, const ScopePointer& scope, Text& output) {
    switch (statement.kind) {
      case Statement::Kind::output:
        write_text(value_of(statement, scope), output);
        break;
      case Statement::Kind::set:
        assign(statement.expressions.front(), value_of(statement, scope), *scope);
        break;
      case Statement::Kind::branch:
        return run_branch(statement, scope, output);
      case Statement::Kind::loop:
        return run_loop(statement, scope, output);
      case Statement::Kind::macro:
        scope->set(statement.name, define_macro(statement, statement.expressions, scope));
        break;
      case Statement::Kind::call:
        run_call(statement, scope, output);
        break;
      case Statement::Kind::scope:
        return run_scope(statement, scope, output);
      case Statement::Kind::leave_loop:
        return Flow::leave_loop;
      case Statement::Kind::next_iteration:
        return Flow::next_iteration;
    }
    return Flow::onward;
  }

  Value value_of(const Statement& statement, const ScopePointer& scope) {
    if (!statement.blocks.empty()) {
      captured_ = capture(statement.blocks.front(), std::make_shared<Scope>(scope));
    }
    return evaluate(statement.expressions.back(), *scope);
  }

  Flow run_branch(const Statement& statement, const ScopePointer& scope, Text& output) {
    for (std::size_t index = 0; index < statement.blocks.size(); ++index) {
      if (index == statement.expressions.size() ||
          evaluate(statement.expressions[index], *scope).truth()) {
        return run(statement.blocks[index], scope, output);
      }
    }
    return Flow::onward;
  }

  Value items_of(const Statement& loop, const ScopePointer& scope) {
    Value list = iterate(evaluate(loop.expressions[1], *scope));
    if (loop.expressions.size() < 3) {
      return list;
    }
    List kept;
    Scope inner(scope);
    for (const Value& item : list.as_list().items()) {
      assign(loop.expressions[0], item, inner);
      if (evaluate(loop.expressions[2], inner).truth()) {
        kept.push(item);
      }
    }
    return Value(std::move(kept));
  }

  Flow run_loop(const Statement& statement, const ScopePointer& scope, Text& output) {
    const Value list = items_of(statement, scope);
    const auto items = list.as_list().items();
    if (idle_loops_.empty()) {
      idle_loops_.push_back(&create<Loop>());
    }
    Loop& loop = *idle_loops_.back();
    idle_loops_.pop_back();
    loop.start(list);
    // Jinja runs `else` unless some iteration reaches the end of the body.
    bool reached_end = false;
    Flow flow = Flow::onward;
    for (std::size_t index = 0; index < items.size() && flow != Flow::leave_loop; ++index) {
      const auto inner = std::make_shared<Scope>(scope);
      loop.move_to(index);
      inner->set("loop", Value(loop));
      assign(statement.expressions[0], items[index], *inner);
      flow = run(statement.blocks[0], inner, output);
      reached_end = reached_end || flow == Flow::onward;
    }
    loop.finish();
    idle_loops_.push_back(&loop);
    if (reached_end || statement.blocks.size() < 2) {
      return Flow::onward;
    }
    return run(statement.blocks[1], std::make_shared<Scope>(scope), output);
  }

  Flow run_scope(const Statement& statement, const ScopePointer& scope, Text& output) {
    const auto inner = std::make_shared<Scope>(scope);
    for (std::size_t index = 0; index < statement.expressions.size(); index += 2) {
      assign(statement.expressions[index], evaluate(statement.expressions[index + 1], *scope),
             *inner);
    }
    return run(statement.blocks[0], inner, output);
  }

  void run_call(const Statement& statement, const ScopePointer& scope, Text& output) {
    const Expression& call = statement.expressions.back();
    const auto parameters =
        std::span(statement.expressions).first(statement.expressions.size() - 1);
    const Value macro = evaluate(call.operands[0], *scope);
    Arguments arguments = arguments_of(call, *scope);
    arguments.named.emplace_back("caller", define_macro(statement, parameters, scope));
    write_text(macro.call(arguments), output);
  }

  Value define_macro(const Statement& statement, std::span<const Expression> parameters,
                     const ScopePointer& scope) {
    return Value(create<Closure>([this, &statement, parameters, scope](const Arguments& arguments) {
      const auto inner = std::make_shared<Scope>(scope);
      bind_parameters(statement.name, parameters, arguments, *inner);
      return capture(statement.blocks[0], inner);
    }));
  }

  void bind_parameters(std::string_view macro, std::span<const Expression> parameters,
                       const Arguments& arguments, Scope& scope) {
    if (arguments.positional.size() > parameters.size()) {
      throw Fault("the macro '{}' takes at most {} arguments", macro, parameters.size());
    }
    const auto unfilled = parameters.subspan(arguments.positional.size());
    Budget::spend(unfilled.size() * arguments.named.size());
    for (const auto& [name, value] : arguments.named) {
      const auto parameter = std::ranges::find(unfilled, name, &Expression::name);
      if (parameter == unfilled.end() && name != "caller") {
        throw Fault("the macro '{}' takes no further argument '{}'", macro, name);
      }
      scope.set(parameter == unfilled.end() ? "caller" : std::string_view(parameter->name), value);
    }
    for (std::size_t index = 0; index < arguments.positional.size(); ++index) {
      scope.set(parameters[index].name, arguments.positional[index]);
    }
    for (const Expression& parameter : unfilled) {
      if (std::ranges::none_of(arguments.named,
                               [&](const auto& named) { return named.first == parameter.name; })) {
        scope.set(parameter.name, parameter.operands.empty()
                                      ? undefined(parameter.name)
                                      : evaluate(parameter.operands[0], scope));
      }
    }
  }

  void assign(const Expression& target, const Value& value, Scope& scope) {
    if (target.kind == Expression::Kind::variable) {
      scope.set(target.name, value);
    } else if (target.kind == Expression::Kind::attribute) {
      evaluate(target.operands[0], scope).as_object().assign(target.name, value);
    } else {
      const Value list = iterate(value);
      const auto items = list.as_list().items();
      if (items.size() != target.operands.size()) {
        throw Fault("cannot unpack {} values into {} names", items.size(), target.operands.size());
      }
      for (std::size_t index = 0; index < items.size(); ++index) {
        assign(target.operands[index], items[index], scope);
      }
    }
  }

  static Value undefined(std::string_view name) {
    return Value::undefined(fmt::format("'{:.40}' is undefined", name));
  }

  [[nodiscard]] Value look_up(std::string_view name, const Scope& scope) const {
    const Value* value = scope.find(name);
    value = value != nullptr ? value : variables_->find(name);
    if (value != nullptr) {
      return *value;
    }
    if (const Function global = find_global(name)) {
      return Value(Method{{}, global});
    }
    return name == "namespace" ? make_namespace_ : undefined(name);
  }

  Arguments arguments_of(const Expression& call, const Scope& scope) {
    Arguments arguments;
    for (const Expression& operand : std::span(call.operands).subspan(1)) {
      if (operand.kind == Expression::Kind::keyword) {
        arguments.named.emplace_back(operand.name, evaluate(operand.operands[0], scope));
      } else {
        arguments.positional.push_back(evaluate(operand, scope));
      }
    }
    *line_ = call.line;
    return arguments;
  }

  Value evaluate_container(const Expression& expression, const Scope& scope) {
    const auto& operands = expression.operands;
    if (expression.kind == Expression::Kind::dict) {
      Dict dict;
      for (std::size_t index = 0; index < operands.size(); index += 2) {
        Value key = evaluate(operands[index], scope);
        dict.set(std::move(key), evaluate(operands[index + 1], scope));
      }
      return Value(std::move(dict));
    }
    List list(expression.kind == Expression::Kind::list ? List::Flavor::list : List::Flavor::tuple);
    for (const Expression& operand : operands) {
      list.push(evaluate(operand, scope));
    }
    return Value(std::move(list));
  }

  bool evaluate_comparison(const Expression& chain, Value left, const Scope& scope) {
    for (const Expression& link : std::span(chain.operands).subspan(1)) {
      Value right = evaluate(link.operands[0], scope);
      if (!holds(link.name, left, right)) {
        return false;
      }
      left = std::move(right);
    }
    return true;
  }

  /// The operations that start by evaluating their first operand.
  Value operate(const Expression& expression, const Value& first, const Scope& scope) {
    using enum Expression::Kind;
    if (expression.kind == logical_and || expression.kind == logical_or) {
      const bool decided = first.truth() == (expression.kind == logical_or);
      return decided ? first : evaluate(expression.operands[1], scope);
    }
    if (expression.kind == comparison) {
      return Value::boolean(evaluate_comparison(expression, first, scope));
    }
    const Arguments arguments = arguments_of(expression, scope);
    const std::vector<Value>& rest = arguments.positional;
    switch (expression.kind) {
      case attribute:
        return get_attribute(first, expression.name);
      case item:
        return get_item(first, rest[0]);
      case slice:
        return get_slice(first, rest[0], rest[1], rest[2]);
      case filter:
        return apply_filter(expression.name, first, arguments);
      case test:
        return Value::boolean(apply_test(expression.name, first, arguments));
      case negation:
        return negate(first);
      case logical_not:
        return Value::boolean(!first.truth());
      case arithmetic:
        return calculate(expression.name, first, rest[0]);
      default:
        KAMERTON_ASSERT(expression.kind == call);
        return first.call(arguments);
    }
  }

  Value evaluate(const Expression& expression, const Scope& scope) {
    const Descent descent(depth_, most_depth);
    Budget::spend(2);
    const auto& operands = expression.operands;
    switch (expression.kind) {
      case Expression::Kind::constant:
        return expression.constant;
      case Expression::Kind::variable:
        return look_up(expression.name, scope);
      case Expression::Kind::captured:
        return std::exchange(captured_, {});
      case Expression::Kind::list:
      case Expression::Kind::tuple:
      case Expression::Kind::dict:
        return evaluate_container(expression, scope);
      case Expression::Kind::conditional:
        return evaluate(operands[evaluate(operands[1], scope).truth() ? 0 : 2], scope);
      default:
        return operate(expression, evaluate(operands[0], scope), scope);
    }
  }

  const Dict* variables_;
  int* line_;
  int depth_ = 0;
  std::vector<std::unique_ptr<Object>> objects_;
  std::vector<Loop*> idle_loops_;  ///< Used again, so that memory does not grow with the steps.
  Value make_namespace_;
  Value captured_;  ///< The innermost operand of the expression that is about to be evaluated.
};

}  // namespace

MarkedText interpret(const Block& block, const Dict& variables, int& line) {
  const Budget budget;
  Interpreter interpreter(variables, line);
  return interpreter.capture(block, std::make_shared<Scope>(nullptr)).marked();
}

}  // namespace kamerton::jinja
