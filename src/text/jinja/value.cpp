#include "text/jinja/value.h"

#include <algorithm>

namespace kamerton::jinja {
namespace {

/// What a shared, heap-allocated value takes beyond its contents.
constexpr std::size_t overhead_bytes = 128;

int height_above(const Value& child) {
  if (child.height() >= most_nesting) {
    throw Fault("a value nests more than {} levels deep", most_nesting);
  }
  return child.height() + 1;
}

bool equal_dicts(const Dict& left, const Dict& right) {
  return left.entries().size() == right.entries().size() &&
         std::ranges::all_of(left.entries(), [&](const Dict::Entry& entry) {
           const Value* other = right.find(entry.key);
           return other != nullptr && *other == entry.value;
         });
}

}  // namespace

Text::Text() {
  allocation_.grow(overhead_bytes);
}

void Text::append(std::string_view text, Origin origin) {
  const std::size_t ranges = marked_.user_ranges().size();
  allocation_.grow(text.size());
  marked_.append(text, origin);
  allocation_.grow((marked_.user_ranges().size() - ranges) * sizeof(MarkedText::Range));
}

void Text::append(const MarkedText& text) {
  allocation_.grow(text.text().size() + text.user_ranges().size_bytes());
  marked_.append(text);
}

Value::Value(Text text) : data_(std::make_shared<const Text>(std::move(text))) {}
Value::Value(List list) : data_(std::make_shared<const List>(std::move(list))) {}
Value::Value(Dict dict) : data_(std::make_shared<const Dict>(std::move(dict))) {}
Value::Value(Method method) : data_(std::make_shared<const Method>(std::move(method))) {}

Value Value::undefined(std::string cause) {
  Value value;
  value.data_ = Undefined{std::move(cause)};
  return value;
}

Value Value::none() {
  Value value;
  value.data_.emplace<std::nullptr_t>();
  return value;
}

Value Value::boolean(bool value) {
  Value result;
  result.data_.emplace<bool>(value);
  return result;
}

Value Value::integer(std::int64_t value) {
  Value result;
  result.data_.emplace<std::int64_t>(value);
  return result;
}

Value Value::real(double value, std::string spelling) {
  Value result;
  result.data_ = Real{value, std::move(spelling)};
  return result;
}

Value Value::string(std::string_view text, Origin origin) {
  Text result;
  result.append(text, origin);
  return Value(std::move(result));
}

Value Value::string(const MarkedText& text) {
  Text result;
  result.append(text);
  return Value(std::move(result));
}

bool Value::truth() const {
  switch (kind()) {
    case Kind::undefined:
    case Kind::none:
      return false;
    case Kind::boolean:
    case Kind::integer:
    case Kind::real:
      return as_real() != 0;
    case Kind::string:
      return !bytes().empty();
    case Kind::list:
      return !as_list().items().empty() || as_list().flavor() == List::Flavor::iterator;
    case Kind::dict:
      return !as_dict().entries().empty();
    default:
      return true;
  }
}

template <typename Alternative>
const Alternative& Value::require(std::string_view wanted) const {
  const auto* alternative = std::get_if<Alternative>(&data_);
  if (alternative == nullptr) {
    reject(wanted);
  }
  return *alternative;
}

std::int64_t Value::as_integer() const {
  return is(Kind::boolean) ? static_cast<std::int64_t>(std::get<bool>(data_))
                           : require<std::int64_t>("an integer");
}

double Value::as_real() const {
  return is_integral() ? static_cast<double>(as_integer()) : require<Real>("a number").value;
}

const Text& Value::as_text() const {
  return *require<std::shared_ptr<const Text>>("a string");
}
const List& Value::as_list() const {
  return *require<std::shared_ptr<const List>>("a list");
}
const Dict& Value::as_dict() const {
  return *require<std::shared_ptr<const Dict>>("a dict");
}
Object& Value::as_object() const {
  return *require<Object*>("a namespace");
}

Value Value::call(const Arguments& arguments) const {
  if (is(Kind::object)) {
    return as_object().call(arguments);
  }
  const Method& method = *require<std::shared_ptr<const Method>>("a function");
  return method.function(method.self, arguments);
}

std::string_view Value::description() const {
  static constexpr std::array<std::string_view, 10> descriptions{
      "an undefined value", "none",   "a boolean", "an integer", "a float",
      "a string",           "a list", "a dict",    "a function", "an object"};
  return descriptions.at(data_.index());
}

void Value::reject(std::string_view wanted) const {
  if (const auto* missing = std::get_if<Undefined>(&data_);
      missing != nullptr && !missing->cause.empty()) {
    throw Fault("{}", missing->cause);
  }
  throw Fault("expected {}, found {}", wanted, description());
}

int Value::height() const {
  switch (kind()) {
    case Kind::list:
      return as_list().height();
    case Kind::dict:
      return as_dict().height();
    case Kind::method:
      return std::get<std::shared_ptr<const Method>>(data_)->self.height();
    default:
      return 0;
  }
}

bool Value::operator==(const Value& other) const {
  Budget::spend(1);
  if (is_number() && other.is_number()) {
    return std::is_eq(compare(other));
  }
  if (kind() != other.kind()) {
    return false;
  }
  switch (kind()) {
    case Kind::string:
      return bytes().size() == other.bytes().size() && std::is_eq(compare(other));
    case Kind::list:
      return as_list().flavor() == other.as_list().flavor() &&
             std::ranges::equal(as_list().items(), other.as_list().items());
    case Kind::dict:
      return equal_dicts(as_dict(), other.as_dict());
    case Kind::object:
      return &as_object() == &other.as_object();
    default:
      return !is(Kind::method);
  }
}

std::partial_ordering Value::compare(const Value& other) const {
  if (is_integral() && other.is_integral()) {
    return as_integer() <=> other.as_integer();
  }
  if (is(Kind::string)) {
    Budget::spend_on_bytes(bytes().size());
    return bytes() <=> other.bytes();
  }
  if (is(Kind::list)) {
    const auto left = as_list().items();
    const auto right = other.as_list().items();
    const auto [mine, theirs] = std::ranges::mismatch(left, right);
    if (mine == left.end() || theirs == right.end()) {
      return left.size() <=> right.size();
    }
    return mine->compare(*theirs);
  }
  return as_real() <=> other.as_real();
}

List::List(Flavor flavor, std::span<const Value> items) : flavor_(flavor) {
  allocation_.grow(overhead_bytes);
  for (const Value& item : items) {
    push(item);
  }
}

void List::push(Value item) {
  allocation_.grow(2 * sizeof(Value));  // A vector may be half empty.
  height_ = std::max(height_, height_above(item));
  items_.push_back(std::move(item));
}

Dict::Dict() {
  allocation_.grow(overhead_bytes);
}

void Dict::set(Value key, Value value) {
  height_ = std::max({height_, height_above(key), height_above(value)});
  const std::size_t index = locate(key);
  if (index < entries_.size()) {
    entries_[index].value = std::move(value);
    return;
  }
  allocation_.grow(sizeof(Entry) + overhead_bytes);
  if (key.is(Value::Kind::string)) {
    string_keys_.emplace(key.bytes(), index);
  }
  entries_.push_back({std::move(key), std::move(value)});
}

const Value* Dict::find(const Value& key) const {
  const std::size_t index = locate(key);
  return index < entries_.size() ? &entries_[index].value : nullptr;
}

const Value* Dict::find(std::string_view key) const {
  const std::size_t index = locate(key);
  return index < entries_.size() ? &entries_[index].value : nullptr;
}

std::size_t Dict::locate(const Value& key) const {
  if (key.is(Value::Kind::string)) {
    return locate(key.bytes());
  }
  return static_cast<std::size_t>(std::ranges::find(entries_, key, &Entry::key) - entries_.begin());
}

std::size_t Dict::locate(std::string_view key) const {
  Budget::spend_on_bytes(key.size());
  const auto found = string_keys_.find(key);
  return found == string_keys_.end() ? entries_.size() : found->second;
}

Function find_function(std::span<const NamedFunction> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &NamedFunction::name);
  return found == table.end() ? nullptr : found->function;
}

Object::Object() {
  allocation_.grow(overhead_bytes);
}

Value Object::attribute(std::string_view /*name*/) {
  return {};
}

void Object::assign(std::string_view name, const Value& /*value*/) {
  throw Fault("cannot set '{}' on something that is not a namespace", name);
}

Value Object::call(const Arguments& /*arguments*/) {
  throw Fault("expected a function, found an object");
}

void Arguments::bind_into(std::span<const std::string_view> names, std::span<Value> values) const {
  if (positional.size() > names.size()) {
    throw Fault("expected at most {} arguments, found {}", names.size(), positional.size());
  }
  std::ranges::copy(positional, values.begin());
  for (const auto& [name, value] : named) {
    const auto index = static_cast<std::size_t>(std::ranges::find(names, name) - names.begin());
    if (index == names.size() || index < positional.size()) {
      throw Fault("unexpected argument '{}'", name);
    }
    values[index] = value;
  }
}

}  // namespace kamerton::jinja
