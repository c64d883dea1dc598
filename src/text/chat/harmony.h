#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/token.h"

/// Harmony, the format of gpt-oss. A reply is several messages, each with a header that names a
/// channel and perhaps a tool:
///
///     <|channel|>analysis<|message|>Reasoning<|end|>
///     <|start|>assistant<|channel|>commentary to=functions.f<|message|>{"x": 1}<|call|>
namespace kamerton {

class Tokenizer;

namespace harmony {
inline constexpr std::string_view start = "<|start|>";
inline constexpr std::string_view channel = "<|channel|>";
inline constexpr std::string_view constrain = "<|constrain|>";
inline constexpr std::string_view message = "<|message|>";
inline constexpr std::string_view end = "<|end|>";
inline constexpr std::string_view reply_start = "<|start|>assistant";
inline constexpr std::string_view analysis_header = "<|channel|>analysis<|message|>";
inline constexpr std::string_view recipient = " to=";
inline constexpr std::string_view functions = "functions.";
}  // namespace harmony

/// Follows a reply's messages as tokens arrive.
class HarmonyReader {
 public:
  enum class Part { header, reasoning, content };

  /// Where `prompt` leaves the reply, or nothing if it is not in this format. Keeps a reference to
  /// `tokenizer`.
  static std::optional<HarmonyReader> after(const Tokenizer& tokenizer,
                                            std::span<const Token> prompt);

  /// Returns what the token adds to `part()`, which is valid until the next call. Headers add
  /// nothing, unless they address a tool and calls are shown.
  std::string_view push(Token token);

  /// A call is then content, with its whole header, for a ToolCallParser.
  void show_calls(bool shows) { shows_calls_ = shows; }

  [[nodiscard]] Part part() const { return part_; }
  [[nodiscard]] Token end_token() const { return end_; }

 private:
  HarmonyReader(const Tokenizer& tokenizer, Token end) : tokenizer_(&tokenizer), end_(end) {}

  std::string_view open_message();

  const Tokenizer* tokenizer_;
  Token end_;
  bool shows_calls_ = false;
  Part part_ = Part::header;
  std::string header_;
};

}  // namespace kamerton
