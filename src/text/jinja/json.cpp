#include "text/jinja/json.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "base/utf8.h"

namespace kamerton::jinja {
namespace {

/// Builds values straight from the parser's events, which keeps the order of keys and the digits
/// of large integers.
class Reader {
 public:
  explicit Reader(Origin origin) : origin_(origin) {}

  [[nodiscard]] const Value& result() const { return result_; }

  bool null() { return add(Value::none()); }
  bool boolean(bool value) { return add(Value::boolean(value)); }
  bool number_integer(std::int64_t value) { return add(Value::integer(value)); }
  bool number_unsigned(std::uint64_t value) {
    return value <= std::numeric_limits<std::int64_t>::max()
               ? add(Value::count(value))
               : number_float(static_cast<double>(value), std::to_string(value));
  }
  bool number_float(double value, const std::string& spelling) {
    const bool integer = spelling.find_first_of(".eE") == std::string::npos;
    return add(Value::real(value, integer ? spelling : ""));
  }
  bool string(const std::string& text) { return add(Value::string(text, origin_)); }
  bool key(const std::string& text) { return string(text); }
  static bool binary(const nlohmann::json::binary_t& /*bytes*/) { return false; }

  bool start_array(std::size_t /*count*/) {
    if (open_.size() >= most_nesting / 2) {
      throw Fault("it nests more than {} levels deep", open_.size());
    }
    open_.emplace_back();
    return true;
  }
  bool start_object(std::size_t count) { return start_array(count); }

  bool end_array() { return close(Value(List(List::Flavor::list, open_.back()))); }
  bool end_object() {
    Dict dict;
    for (std::size_t index = 0; index < open_.back().size(); index += 2) {
      dict.set(open_.back()[index], open_.back()[index + 1]);
    }
    return close(Value(std::move(dict)));
  }

  static bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                          const std::exception& error) {
    const std::string_view message = error.what();
    throw Fault("{}", repair_utf8(message.substr(message.find(']') + 2, 200)));
  }

 private:
  bool close(Value container) {
    open_.pop_back();
    return add(std::move(container));
  }

  bool add(Value value) {
    (open_.empty() ? result_ : open_.back().emplace_back()) = std::move(value);
    return true;
  }

  Origin origin_;
  std::vector<std::vector<Value>> open_;  ///< An object's keys and values alternate.
  Value result_;
};

}  // namespace

Value parse_json(std::string_view json, Origin origin, std::string_view name) {
  Reader reader(origin);
  try {
    nlohmann::json::sax_parse(json, &reader);
  } catch (const Fault& fault) {
    throw ArgumentError("{} is not usable JSON: {}", name, fault.what());
  }
  return reader.result();
}

}  // namespace kamerton::jinja
