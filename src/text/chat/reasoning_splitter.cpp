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
    const std::string_view piece = tokenizer_->piece(token);
    tail.insert(0, piece.substr(0, piece.find_last_not_of(white_space) + 1));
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
  return tokenizer_->piece((reasoning() ? open_ : close_).value());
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
  if (after_marker_) {
    bytes.remove_prefix(std::min(bytes.find_first_not_of(white_space), bytes.size()));
    after_marker_ = bytes.empty();
  }
  if (phase_ == Phase::content) {
    return {bytes};
  }
  const std::size_t text_length = bytes.find_last_not_of(white_space) + 1;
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
