#include "text/jinja/objects.h"

#include "text/jinja/operators.h"

namespace kamerton::jinja {
namespace {

Value cycle(const Value& index, const Arguments& arguments) {
  if (arguments.positional.empty()) {
    throw Fault("loop.cycle needs values to cycle through");
  }
  const auto position = static_cast<std::size_t>(index.as_integer());
  return arguments.positional[position % arguments.positional.size()];
}

}  // namespace

void Scope::set(std::string_view name, Value value) {
  Budget::spend(variables_.size() / 8);
  for (auto& variable : variables_) {
    if (variable.first == name) {
      variable.second = std::move(value);
      return;
    }
  }
  allocation_.grow(sizeof(variables_.front()));
  variables_.emplace_back(name, std::move(value));
}

const Value* Scope::find(std::string_view name) const {
  Budget::spend(variables_.size() / 8);
  for (const auto& variable : variables_) {
    if (variable.first == name) {
      return &variable.second;
    }
  }
  return parent_ ? parent_->find(name) : nullptr;
}

Value Namespace::attribute(std::string_view name) {
  const Value* found = attributes_.find(name);
  return found == nullptr ? Value() : *found;
}

void Namespace::assign(std::string_view name, const Value& value) {
  attributes_.set(name, value);
}

Value Loop::attribute(std::string_view name) {
  if (index_ >= length(list_)) {
    throw Fault("'loop' is used after its loop has ended");
  }
  const auto items = list_.as_list().items();
  const std::size_t remaining = items.size() - index_ - 1;
  if (name == "index0" || name == "index") {
    return Value::count(name == "index" ? index_ + 1 : index_);
  }
  if (name == "revindex0" || name == "revindex") {
    return Value::count(name == "revindex" ? remaining + 1 : remaining);
  }
  if (name == "first" || name == "last") {
    return Value::boolean((name == "first" ? index_ : remaining) == 0);
  }
  if (name == "length") {
    return Value::count(items.size());
  }
  if (name == "previtem" && index_ > 0) {
    return items[index_ - 1];
  }
  if (name == "nextitem" && remaining > 0) {
    return items[index_ + 1];
  }
  return name == "cycle" ? Value(Method{Value::count(index_), cycle}) : Value();
}

}  // namespace kamerton::jinja
