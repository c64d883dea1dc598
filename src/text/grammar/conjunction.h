#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/json_type.h"

namespace kamerton::grammar {

using Schemas = std::vector<const Json*>;

/// The value that `schema` gives a keyword. Null if there is none, or if it is malformed.
const Json* find_valid(const Json& schema, std::string_view keyword);

/// A whole schema, what to do about its faults, and limits on the work that it may cause.
class Document {
 public:
  /// A loose document does without a keyword for which a strict one throws.
  enum class Mode { strict, loose };

  static constexpr std::size_t most_steps = 20'000'000;
  static constexpr std::size_t most_regex_steps = 40'000'000;

  explicit Document(const Json& root, Mode mode = Mode::strict, std::size_t steps = most_steps);

  [[nodiscard]] const Json& root() const { return *root_; }
  [[nodiscard]] bool strict() const { return mode_ == Mode::strict; }

  /// Throws the UnsupportedError for a keyword, if strict. `circumstance` goes on from "enforced".
  void refuse(std::string_view keyword, std::string_view circumstance = {},
              std::string_view remedy = "leave it out") const;
  /// Throws ArgumentError for a malformed part, if strict.
  void reject(std::string_view message) const;

  /// Throws ArgumentError once the limit is passed.
  void spend(std::size_t steps);
  /// The steps that are left for `Dfa::build`.
  std::size_t& regex_allowance() { return regex_allowance_; }

 private:
  const Json* root_;
  Mode mode_;
  std::size_t steps_left_;
  std::size_t regex_allowance_ = most_regex_steps;
};

/// Schemas that one value must satisfy together. `$ref` and `allOf` add members, and choosing a
/// branch of `anyOf` or `oneOf` adds that, so no schema is ever merged or copied.
class Conjunction {
 public:
  /// Tells the document of what is malformed, or cannot be enforced for any type.
  Conjunction(Document& document, const Schemas& schemas);

  /// One conjunction for each branch of the first open `anyOf` or `oneOf`, if there is one.
  [[nodiscard]] std::optional<std::vector<Conjunction>> branches() const;

  [[nodiscard]] const Schemas& members() const { return members_; }
  /// The values that the members give a keyword.
  [[nodiscard]] Schemas all(std::string_view keyword) const;
  /// The tightest of the members' counts.
  [[nodiscard]] std::uint32_t least(std::string_view keyword) const;
  [[nodiscard]] std::uint32_t most(std::string_view keyword) const;

  [[nodiscard]] Types types() const;
  /// The same, or if that is all of them, those that the keywords are about: `properties` is about
  /// objects.
  [[nodiscard]] Types likely_types() const;
  /// The keywords that constrain values of these types.
  [[nodiscard]] std::vector<std::string_view> keywords_about(Types types) const;
  /// What `enum`, `const` and `type` leave, if there is one of the first two.
  [[nodiscard]] std::optional<Schemas> values() const;

  [[nodiscard]] Conjunction property(const std::string& name) const;
  /// How many items have schemas of their own.
  [[nodiscard]] std::size_t prefix_length() const;
  [[nodiscard]] Conjunction item(std::size_t index) const;
  [[nodiscard]] std::vector<std::string> required() const;
  /// Those in `properties`, and then any others that are required.
  [[nodiscard]] std::vector<std::string> property_names() const;
  [[nodiscard]] bool lists(const std::string& property) const;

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
