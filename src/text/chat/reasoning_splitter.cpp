#include "text/chat/reasoning_splitter.h"

#include <algorithm>
#include <array>
#include <utility>

#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

constexpr std::string_view white_space = " \t\r\n";

constexpr std::array<std::pair<std::string_view, std::string_view>, 4> marker_spellings{{
    {"<think>", "</think>"},
    {"[THINK]", "[/THINK]"},
    {"<seed:think>", "</seed:think>"},
    {"<|START_THINKING|>", "<|END_THINKING|>"},
}};

}  // namespace

std::optional<ReasoningMarkers> find_reasoning_markers(const Tokenizer& tokenizer) {
  for (const auto& [open, close] : marker_spellings) {
    if (tokenizer.find(open) && tokenizer.find(close)) {
      return ReasoningMarkers{*tokenizer.find(open), *tokenizer.find(close)};
    }
  }
  return std::nullopt;
}

ReasoningSplitter::ReasoningSplitter(const Tokenizer& tokenizer, std::span<const Token> prompt,
                                     bool continues_reasoning)
    : tokenizer_(&tokenizer) {
  if (const auto markers = find_reasoning_markers(tokenizer)) {
    open_ = markers->open;
    close_ = markers->close;
    phase_ = continues_reasoning ? Phase::reasoning : Phase::start;
  }
  // A marker further back may be part of a user's message.
  const auto last = std::ranges::find_if(prompt.rbegin(), prompt.rend(), [&](Token token) {
    return tokenizer.piece(token).find_first_not_of(white_space) != std::string_view::npos;
  });
  if (last != prompt.rend() && *last == open_) {
    enter(Phase::reasoning);
  } else if (last != prompt.rend() && *last == close_) {
    enter(Phase::content);
  }
}

ReplyPiece ReasoningSplitter::push(Token token) {
  if (phase_ == Phase::start && token == open_) {
    enter(Phase::reasoning);
    return {.reasoning = true};
  }
  if (phase_ != Phase::content && token == close_) {
    enter(Phase::content);
    return {};
  }
  std::string_view bytes = tokenizer_->is_control(token) ? "" : tokenizer_->piece(token);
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
