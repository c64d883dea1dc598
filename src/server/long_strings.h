#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kamerton::server {

/// An agent sends all its screenshots with every turn, as megabytes of base64, and a JSON parser
/// reads a byte at a time. So long string values that need no decoding go around the parser, which
/// gets a short ticket in the place of each.
class LongStrings {
 public:
  /// `json` need not be valid, and must outlive this.
  explicit LongStrings(std::string_view json);

  [[nodiscard]] bool empty() const { return strings_.empty(); }
  /// Unless this is empty: the JSON with tickets, which is valid just if the original is.
  [[nodiscard]] std::string_view shortened() const { return shortened_; }
  /// The string that a parsed value stands for, if it is a ticket.
  [[nodiscard]] std::optional<std::string_view> redeem(std::string_view value) const;

 private:
  std::string prefix_;  ///< Of every ticket. It is random, so that no other string has it.
  std::vector<std::string_view> strings_;
  std::string shortened_;
};

}  // namespace kamerton::server
