#include "text/chat/reasoning_splitter.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

constexpr std::string_view white_space = " \t\r\n";

struct MarkerSpellings {
  std::string_view open;
  std::string_view close;
  std::string_view label;
};

constexpr auto marker_spellings = std::to_array<MarkerSpellings>({
    {"<|channel>", "<channel|>", "thought\n"},
    {"<think>", "</think>"},
    {"[THINK]", "[/THINK]"},
    {"<seed:think>", "</seed:think>"},
    {"<|START_THINKING|>", "<|END_THINKING|>"},
});

constexpr std::string_view spelled_open = "<think>";
constexpr std::string_view spelled_close = "</think>";

std::string_view without_trailing_space(std::string_view text) {
  return text.substr(0, text.find_last_not_of(white_space) + 1);
}

bool ends_by_spelling_open(const Tokenizer& tokenizer, std::span<const Token> prompt) {
  std::string tail;
  for (const Token token : std::views::reverse(prompt)) {
    const std::string_view piece = tokenizer.piece(token);
    tail.insert(0, tail.empty() ? without_trailing_space(piece) : piece);
    if (tail.size() >= spelled_open.size()) {
      break;
    }
  }
  return tail.ends_with(spelled_open);
}

/// How much of the closing marker ends the text.
std::size_t begun_close(std::string_view text) {
  const std::size_t start = text.rfind('<');
  return start != std::string_view::npos && spelled_close.starts_with(text.substr(start))
             ? text.size() - start
             : 0;
}

}  // namespace

std::optional<ReasoningMarkers> find_reasoning_markers(const Tokenizer& tokenizer) {
  for (const auto& [open, close, label] : marker_spellings) {
    if (tokenizer.find(open) && tokenizer.find(close)) {
      return ReasoningMarkers{*tokenizer.find(open), *tokenizer.find(close), label};
    }
  }
  return std::nullopt;
}

ReasoningSplitter::ReasoningSplitter(const Tokenizer& tokenizer, std::span<const Token> prompt,
                                     bool continues_reasoning)
    : tokenizer_(&tokenizer), harmony_(HarmonyReader::after(tokenizer, prompt)) {
  if (harmony_) {
    close_ = harmony_->end_token();
    phase_ = harmony_->part() == HarmonyReader::Part::reasoning ? Phase::reasoning : Phase::content;
  } else if (const auto markers = find_reasoning_markers(tokenizer)) {
    open_ = markers->open;
    close_ = markers->close;
    label_ = continues_reasoning ? "" : markers->label;
    phase_ = continues_reasoning ? Phase::reasoning : Phase::start;
    follow_prompt(prompt);
  } else if (ends_by_spelling_open(tokenizer, prompt)) {
    spelled_ = true;
    enter(Phase::reasoning);
  }
}

void ReasoningSplitter::follow_prompt(std::span<const Token> prompt) {
  // A marker before any other text may be part of a user's message.
  std::string tail;
  for (const Token token : std::views::reverse(prompt)) {
    if (token == open_ && (tail.empty() || tail == label_.substr(0, label_.find('\n')))) {
      label_ = tail.empty() ? label_ : "";
      enter(Phase::reasoning);
    } else if (token == close_ && tail.empty()) {
      enter(Phase::content);
    }
    tail.insert(0, without_trailing_space(tokenizer_->piece(token)));
    if (tail.size() > label_.size()) {
      return;
    }
  }
}

void ReasoningSplitter::show_calls(bool shows) {
  if (harmony_) {
    harmony_->show_calls(shows);
  }
}

std::string_view ReasoningSplitter::latest_tag() const {
  // Harmony's template refuses a history that has its own markers in the content.
  if (harmony_) {
    return reasoning() ? "<think>" : "</think>";
  }
  // A whole reply already has the earlier tokens of a spelled-out marker.
  return tokenizer_->piece(spelled_ ? latest_ : (reasoning() ? open_ : close_).value());
}

std::optional<Token> ReasoningSplitter::closing_token() const {
  std::optional<Token> token = close_;
  std::string_view rest = spelled_ ? spelled_close.substr(begun_close(held_)) : "";
  for (; !token && !rest.empty(); rest.remove_suffix(1)) {
    token = tokenizer_->find(rest);
  }
  return token;
}

ReplyPiece ReasoningSplitter::push_spelled(std::string_view bytes) {
  released_.assign(held_).append(bytes);
  std::string_view text = released_;
  if (const std::size_t start = text.find(spelled_close); start != std::string_view::npos) {
    // The marker takes several tokens, so the reasoning before it has been released.
    enter(Phase::content);
    text.remove_prefix(start + spelled_close.size());
    return {skip_space_after_marker(text)};
  }
  const std::string_view sure =
      without_trailing_space(text.substr(0, text.size() - begun_close(text)));
  held_ = text.substr(sure.size());
  return {sure, true};
}

std::string_view ReasoningSplitter::skip_space_after_marker(std::string_view bytes) {
  if (after_marker_) {
    bytes.remove_prefix(std::min(bytes.find_first_not_of(white_space), bytes.size()));
    after_marker_ = bytes.empty();
  }
  return bytes;
}

std::string_view ReasoningSplitter::skip_label(std::string_view bytes) {
  const std::size_t shared = std::ranges::mismatch(bytes, label_).in1 - bytes.begin();
  const bool fits = shared == std::min(bytes.size(), label_.size());
  label_.remove_prefix(fits ? shared : label_.size());
  return bytes.substr(fits ? shared : 0);
}

ReplyPiece ReasoningSplitter::push(Token token) {
  if (harmony_) {
    const std::string_view bytes = harmony_->push(token);
    phase_ = harmony_->part() == HarmonyReader::Part::reasoning ? Phase::reasoning : Phase::content;
    return {bytes, reasoning()};
  }
  if (phase_ == Phase::start && token == open_) {
    enter(Phase::reasoning);
    return {.reasoning = true};
  }
  if (phase_ != Phase::content && token == close_) {
    enter(Phase::content);
    return {};
  }
  std::string_view bytes = tokenizer_->is_control(token) ? "" : tokenizer_->piece(token);
  if (reasoning()) {
    bytes = skip_label(bytes);
  }
  bytes = skip_space_after_marker(bytes);
  if (phase_ == Phase::content) {
    return {bytes};
  }
  if (spelled_) {
    latest_ = token;
    return push_spelled(bytes);
  }
  const std::size_t text_length = without_trailing_space(bytes).size();
  if (text_length == 0) {
    held_ += bytes;
    return {.reasoning = reasoning()};
  }
  if (phase_ == Phase::start) {
    phase_ = Phase::content;
  }
  const std::size_t release_length = reasoning() ? text_length : bytes.size();
  released_.assign(held_).append(bytes.substr(0, release_length));
  held_ = bytes.substr(release_length);
  return {released_, reasoning()};
}

void ReasoningSplitter::enter(Phase phase) {
  phase_ = phase;
  after_marker_ = true;
  held_.clear();
}

}  // namespace kamerton
