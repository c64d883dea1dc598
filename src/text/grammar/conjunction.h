#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kamerton::grammar {

using Json = nlohmann::ordered_json;
using Schemas = std::vector<const Json*>;

/// A set of JSON's types, with numbers parted into integers and the rest.
using Types = unsigned;
namespace type {
inline constexpr Types null = 1;
inline constexpr Types boolean = 2;
inline constexpr Types integer = 4;
inline constexpr Types fraction = 8;
inline constexpr Types number = integer | fraction;
inline constexpr Types string = 16;
inline constexpr Types array = 32;
inline constexpr Types object = 64;
inline constexpr Types any = 127;
}  // namespace type

Types type_of(const Json& value);

/// Throws the UnsupportedError for a keyword. `circumstance` is empty or starts with a space.
[[noreturn]] void refuse(std::string_view keyword, std::string_view circumstance,
                         std::string_view remedy = "leave it out");

/// A whole schema, and a limit on the work that it may cause.
class Document {
 public:
  explicit Document(const Json& root) : root_(&root) {}

  [[nodiscard]] const Json& root() const { return *root_; }
  /// Throws ArgumentError once the limit is passed.
  void spend(std::size_t steps);

 private:
  const Json* root_;
  std::size_t steps_ = 0;
};

/// Schemas that one value must satisfy together. `$ref` and `allOf` add members, and choosing a
/// branch of `anyOf` or `oneOf` adds that, so no schema is ever merged or copied.
class Conjunction {
 public:
  /// Throws for a keyword that is unknown, not enforced or malformed.
  Conjunction(Document& document, const Schemas& schemas);

  /// One conjunction for each branch of the first open `anyOf` or `oneOf`, if there is one.
  [[nodiscard]] std::optional<std::vector<Conjunction>> branches() const;

  /// The values that the members give a keyword.
  [[nodiscard]] Schemas all(std::string_view keyword) const;
  /// The tightest of the members' counts.
  [[nodiscard]] std::uint32_t least(std::string_view keyword) const;
  [[nodiscard]] std::uint32_t most(std::string_view keyword) const;

  [[nodiscard]] Types types() const;
  /// The types that the keywords are about: `properties` is about objects.
  [[nodiscard]] Types implied_types() const;
  /// The keywords that constrain values of these types.
  [[nodiscard]] std::vector<std::string_view> keywords_about(Types types) const;
  /// What `enum`, `const` and `type` leave, if there is one of the first two.
  [[nodiscard]] std::optional<Schemas> values() const;

  [[nodiscard]] Conjunction property(const std::string& name) const;
  [[nodiscard]] Conjunction item(std::size_t index) const;
  [[nodiscard]] std::vector<std::string> required() const;

  auto operator<=>(const Conjunction&) const = default;

 private:
  void add(Schemas schemas);
  /// Whether it is certain that no value satisfies both.
  [[nodiscard]] bool excludes(const Conjunction& other, bool by_properties) const;

  Document* document_;
  Schemas members_;
  Schemas decided_;  ///< The lists of `anyOf` and `oneOf` from which a branch is a member.
};

}  // namespace kamerton::grammar
