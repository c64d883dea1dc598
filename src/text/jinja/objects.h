#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

/// The mutable things in a running template.
namespace kamerton::jinja {

/// The variables of one block. Names are views into the template.
class Scope {
 public:
  explicit Scope(std::shared_ptr<const Scope> parent) : parent_(std::move(parent)) {}

  void set(std::string_view name, Value value);
  /// Null if neither this scope nor one around it has the name.
  [[nodiscard]] const Value* find(std::string_view name) const;

 private:
  std::shared_ptr<const Scope> parent_;
  std::vector<std::pair<std::string_view, Value>> variables_;
  Allocation allocation_;
};

class Namespace final : public Object {
 public:
  explicit Namespace(Dict attributes) : attributes_(std::move(attributes)) {}

  [[nodiscard]] Value attribute(std::string_view name) override;
  void assign(std::string_view name, const Value& value) override;

 private:
  Dict attributes_;
};

/// The variable `loop`.
class Loop final : public Object {
 public:
  void start(Value list) { list_ = std::move(list); }
  void move_to(std::size_t index) { index_ = index; }
  /// Lets go of the items, which would otherwise last as long as the rendering.
  void finish() { list_ = {}; }

  [[nodiscard]] Value attribute(std::string_view name) override;

 private:
  Value list_;
  std::size_t index_ = 0;
};

/// A macro, or a function that needs the interpreter.
class Closure final : public Object {
 public:
  explicit Closure(std::function<Value(const Arguments&)> body) : body_(std::move(body)) {}

  Value call(const Arguments& arguments) override { return body_(arguments); }

 private:
  std::function<Value(const Arguments&)> body_;
};

}  // namespace kamerton::jinja
