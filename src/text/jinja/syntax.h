#pragma once

#include <string>
#include <vector>

#include "text/jinja/value.h"

/// A parsed template.
namespace kamerton::jinja {

struct Expression {
  /// Each comment lists the operands.
  enum class Kind {
    constant,
    variable,
    list,         ///< The items.
    tuple,        ///< The items.
    dict,         ///< Keys and values in turn.
    attribute,    ///< The value.
    item,         ///< The value, the key.
    slice,        ///< The value, start, stop, step.
    call,         ///< The function, the arguments.
    filter,       ///< The value, the arguments.
    test,         ///< The value, the arguments.
    keyword,      ///< A named argument: the value.
    negation,     ///< The value.
    logical_not,  ///< The value.
    logical_and,  ///< Left, right.
    logical_or,   ///< Left, right.
    arithmetic,   ///< Left, right.
    comparison,   ///< The first value, then a keyword for each operator and the value after it.
    conditional,  ///< The value if true, the condition, the value if false.
    captured,     ///< The text of the enclosing `set` or `filter` block.
  };

  Kind kind = Kind::constant;
  int line = 0;
  std::string name;  ///< Of the variable, attribute, filter, test, keyword or operator.
  std::vector<Expression> operands;
  Value constant;
  int height = 1;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  /// Each comment lists the expressions, then the blocks.
  enum class Kind {
    output,  ///< The value; a block that it may capture.
    set,     ///< The target, the value; a block that it may capture.
    branch,  ///< The conditions; a block for each, and perhaps one for `else`.
    loop,    ///< The target, the sequence, any condition; the body, any `else` block.
    macro,   ///< A keyword for each parameter, with its default if any; the body.
    call,    ///< As for a macro, then the call that gets it as `caller`; the body.
    scope,   ///< Targets and values in turn; the body.
    leave_loop,
    next_iteration,
  };

  Kind kind = Kind::output;
  int line = 0;
  std::string name;  ///< Of the macro.
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

}  // namespace kamerton::jinja
