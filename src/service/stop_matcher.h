#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kamerton {

/// Ends a stream of text at the first stop string to be completed, and holds back text that may be
/// the start of one. The result is the same wherever the stream is cut.
class StopMatcher {
 public:
  /// Throws ArgumentError for a stop string that is empty or not UTF-8.
  explicit StopMatcher(std::vector<std::string> stops);

  /// Appends to `released` what can no longer be part of a stop string. Returns true at a stop
  /// string, which is dropped with all that follows it.
  bool push(std::string_view text, std::string& released);
  /// Ends the stream, releasing what was held.
  void finish(std::string& released);
  /// The stop string that `push` met, or nothing.
  [[nodiscard]] std::string_view matched() const { return matched_; }

 private:
  std::vector<std::string> stops_;  ///< Longest first.
  std::string held_;
  std::string_view matched_;
};

}  // namespace kamerton
