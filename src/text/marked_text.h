#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kamerton {

/// Who wrote a piece of a prompt.
enum class Origin {
  markup,  ///< The chat template, or a raw prompt: may spell control tokens.
  user,    ///< Content from a request: stays text, whatever it spells.
};

/// Text that remembers which of its bytes came from the user, so that a message containing
/// "<|im_end|>" cannot end its turn.
class MarkedText {
 public:
  struct Range {
    std::size_t begin;
    std::size_t end;

    bool operator==(const Range&) const = default;
  };

  MarkedText() = default;
  MarkedText(std::string_view text, Origin origin) { append(text, origin); }

  void append(std::string_view text, Origin origin);
  void append(const MarkedText& other);

  /// The bytes [begin, end), with their marks.
  [[nodiscard]] MarkedText slice(std::size_t begin, std::size_t end) const;

  [[nodiscard]] const std::string& text() const { return text_; }
  /// The user's bytes: ascending, not empty and not touching.
  [[nodiscard]] std::span<const Range> user_ranges() const { return user_ranges_; }

 private:
  void mark(Range range);

  std::string text_;
  std::vector<Range> user_ranges_;
};

}  // namespace kamerton
