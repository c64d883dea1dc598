#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "text/jinja/budget.h"
#include "text/marked_text.h"

namespace kamerton::jinja {

class Arguments;
class Dict;
class List;
class Object;
struct Method;

/// A string: marked text, charged to the Budget as it grows.
class Text {
 public:
  Text();

  void append(std::string_view text, Origin origin = Origin::markup);
  void append(const MarkedText& text);

  [[nodiscard]] const MarkedText& marked() const { return marked_; }

  /// Jinja's `Markup`: `escape` leaves it alone, and `+` escapes the other operand.
  void set_safe() { safe_ = true; }
  [[nodiscard]] bool safe() const { return safe_; }

 private:
  MarkedText marked_;
  Allocation allocation_;
  bool safe_ = false;
};

/// A Python value. Immutable, so copies share their contents. An accessor throws Fault if the value
/// is of another kind.
class Value {
 public:
  enum class Kind { undefined, none, boolean, integer, real, string, list, dict, method, object };

  Value() = default;
  explicit Value(Text text);
  explicit Value(List list);
  explicit Value(Dict dict);
  explicit Value(Method method);
  explicit Value(Object& object) : data_(&object) {}

  /// `cause` is the message for using it: "'x' is undefined".
  static Value undefined(std::string cause);
  static Value none();
  static Value boolean(bool value);
  static Value integer(std::int64_t value);
  static Value count(std::size_t value) { return integer(static_cast<std::int64_t>(value)); }
  /// `spelling` holds the digits of an integer that is too large for 64 bits.
  static Value real(double value, std::string spelling = {});
  static Value string(std::string_view text, Origin origin = Origin::markup);
  static Value string(const MarkedText& text);

  [[nodiscard]] Kind kind() const { return static_cast<Kind>(data_.index()); }
  [[nodiscard]] bool is(Kind wanted) const { return kind() == wanted; }
  [[nodiscard]] bool defined() const { return !is(Kind::undefined); }
  /// Neither undefined nor none, as an optional argument that was given.
  [[nodiscard]] bool given() const { return defined() && !is(Kind::none); }
  /// Booleans count, as in Python.
  [[nodiscard]] bool is_integral() const { return is(Kind::integer) || is(Kind::boolean); }
  [[nodiscard]] bool is_number() const { return is_integral() || is(Kind::real); }

  [[nodiscard]] bool truth() const;
  [[nodiscard]] std::int64_t as_integer() const;
  [[nodiscard]] std::int64_t integer_or(std::int64_t fallback) const {
    return given() ? as_integer() : fallback;
  }
  [[nodiscard]] double as_real() const;
  [[nodiscard]] std::string_view real_spelling() const { return std::get<Real>(data_).spelling; }
  [[nodiscard]] const Text& as_text() const;
  [[nodiscard]] const MarkedText& marked() const { return as_text().marked(); }
  [[nodiscard]] std::string_view bytes() const { return marked().text(); }
  [[nodiscard]] const List& as_list() const;
  [[nodiscard]] const Dict& as_dict() const;
  [[nodiscard]] Object& as_object() const;

  [[nodiscard]] Value call(const Arguments& arguments) const;

  /// "a string", for messages.
  [[nodiscard]] std::string_view description() const;
  /// Throws the Fault for finding this value where `wanted` was needed.
  [[noreturn]] void reject(std::string_view wanted) const;

  /// How many containers deep the value is. At most `most_nesting`, which bounds every recursion.
  [[nodiscard]] int height() const;

  bool operator==(const Value& other) const;
  /// Throws Fault for values that Python does not order.
  [[nodiscard]] std::partial_ordering compare(const Value& other) const;

 private:
  struct Undefined {
    std::string cause;
  };
  struct Real {
    double value;
    std::string spelling;
  };

  template <typename Alternative>
  const Alternative& require(std::string_view wanted) const;

  std::variant<Undefined, std::nullptr_t, bool, std::int64_t, Real, std::shared_ptr<const Text>,
               std::shared_ptr<const List>, std::shared_ptr<const Dict>,
               std::shared_ptr<const Method>, Object*>
      data_;
};

class List {
 public:
  enum class Flavor {
    list,
    tuple,
    view,      ///< Of a dict's keys, values or items: not a sequence.
    iterator,  ///< From a filter such as `map`: not a sequence, and true even when empty.
  };

  explicit List(Flavor flavor = Flavor::list, std::span<const Value> items = {});

  void push(Value item);

  [[nodiscard]] Flavor flavor() const { return flavor_; }
  [[nodiscard]] std::span<const Value> items() const { return items_; }
  [[nodiscard]] int height() const { return height_; }

 private:
  std::vector<Value> items_;
  Allocation allocation_;
  Flavor flavor_;
  int height_ = 1;
};

/// Keeps its keys in the order in which they were first set.
class Dict {
 public:
  struct Entry {
    Value key;
    Value value;
  };

  Dict();

  void set(Value key, Value value);
  void set(std::string_view key, Value value) { set(Value::string(key), std::move(value)); }
  /// Null if the key is absent.
  [[nodiscard]] const Value* find(const Value& key) const;
  [[nodiscard]] const Value* find(std::string_view key) const;

  [[nodiscard]] std::span<const Entry> entries() const { return entries_; }
  [[nodiscard]] int height() const { return height_; }

 private:
  /// The number of entries if the key is absent.
  [[nodiscard]] std::size_t locate(const Value& key) const;
  [[nodiscard]] std::size_t locate(std::string_view key) const;

  std::vector<Entry> entries_;
  std::map<std::string_view, std::size_t> string_keys_;  ///< Views into the keys' shared text.
  Allocation allocation_;
  int height_ = 1;
};

/// A filter, a test, a method, or (with `self` undefined) a global function.
using Function = Value (*)(const Value& self, const Arguments& arguments);

struct NamedFunction {
  std::string_view name;
  Function function;
};

/// Null if `table` has no such name.
Function find_function(std::span<const NamedFunction> table, std::string_view name);

/// A function bound to its value: `text.strip`.
struct Method {
  Value self;
  Function function;
};

/// A value with identity: a namespace, a loop or a macro. The interpreter owns them all, so they
/// may refer to each other freely.
class Object {
 public:
  Object();
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() = default;

  /// Undefined if there is no such attribute.
  [[nodiscard]] virtual Value attribute(std::string_view name);
  virtual void assign(std::string_view name, const Value& value);
  virtual Value call(const Arguments& arguments);

 private:
  Allocation allocation_;
};

/// The arguments of one call.
class Arguments {
 public:
  std::vector<Value> positional;
  std::vector<std::pair<std::string_view, Value>> named;

  /// The values of the parameters with these names, undefined where the call has none. Throws Fault
  /// for an argument that is left over.
  template <typename... Names>
  [[nodiscard]] std::array<Value, sizeof...(Names)> bind(const Names&... names) const {
    std::array<Value, sizeof...(Names)> values;
    bind_into(std::array<std::string_view, sizeof...(Names)>{names...}, values);
    return values;
  }

  void expect_none() const { bind_into({}, {}); }

 private:
  void bind_into(std::span<const std::string_view> names, std::span<Value> values) const;
};

}  // namespace kamerton::jinja
