#include "text/grammar/matcher.h"

#include <algorithm>
#include <unordered_map>

#include "base/error.h"
#include "text/grammar/recognizer.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

using grammar::Recognizer;
using State = Recognizer::State;
using Mask = std::vector<std::uint32_t>;

/// Beyond this, states and masks are forgotten and found again as needed.
constexpr std::size_t most_cached_bytes = std::size_t{32} << 20U;

/// A negative token sets nothing. No branch, because a walk could not predict it.
void allow(Mask& mask, Token token) {
  const auto index = static_cast<std::uint32_t>(std::max(token, 0));
  mask[index / 32] |= static_cast<std::uint32_t>(token >= 0) << (index % 32);
}

}  // namespace

class GrammarMatcher::Implementation {
 public:
  Implementation(Grammar grammar, const TokenTrie& tokens)
      : grammar_(std::move(grammar)),
        tokens_(&tokens),
        recognizer_(grammar_.automaton(), tokens.height()),
        state_(recognizer_.start()),
        mask_words_((static_cast<std::size_t>(tokens.tokenizer().size()) + 31) / 32) {
    for (const std::string_view marker : grammar_.markers()) {
      const std::optional<Token> token =
          marker.empty() ? std::nullopt : tokens.tokenizer().find(marker);
      if (token && tokens.tokenizer().is_control(*token)) {
        markers_.push_back(*token);
      }
    }
  }

  std::span<const std::uint32_t> allowed() { return mask_at(state_); }

  std::span<const std::uint32_t> allowed_after(std::span<const Token> tokens) {
    try {
      State state = looks_ahead_ ? state_ : Recognizer::rejected;
      for (const Token token : tokens) {
        state = state == Recognizer::rejected ? state : state_after(state, token);
      }
      if (state != Recognizer::rejected) {
        recognizer_.count_token();
        return mask_at(state);
      }
    } catch (const ArgumentError&) {
      // The text may never go that way, so its allowance is restored. To bound the work that is
      // forgiven like this, the reply looks ahead no more.
      recognizer_.forgive_work();
      looks_ahead_ = false;
    }
    return {};
  }

  void accept(Token token) {
    const State next = state_after(state_, token);
    if (next == Recognizer::rejected) {
      throw ArgumentError("the grammar does not allow token {} here", token);
    }
    state_ = next;
    recognizer_.count_token();
    if (cached_bytes() > most_cached_bytes) {
      forgotten_bytes_ = cached_bytes();
      masks_.clear();
      state_ = recognizer_.keep_only(state_);
    }
  }

  [[nodiscard]] bool complete() const { return recognizer_.accepts(state_); }

  void restart() {
    state_ = recognizer_.restart();
    looks_ahead_ = true;
  }
  [[nodiscard]] const Grammar& grammar() const { return grammar_; }
  [[nodiscard]] std::size_t peak_bytes() const {
    return std::span(grammar_.automaton().nodes).size_bytes() +
           std::max(cached_bytes(), forgotten_bytes_);
  }

 private:
  [[nodiscard]] std::size_t cached_bytes() const {
    return recognizer_.cached_bytes() + masks_.size() * mask_words_ * sizeof(std::uint32_t);
  }

  std::span<const std::uint32_t> mask_at(State exact) {
    const State state = recognizer_.relaxed(exact);
    auto cached = masks_.find(state);
    if (cached == masks_.end()) {
      cached = masks_.emplace(state, find_mask(state)).first;
    }
    return cached->second;
  }

  State state_after(State state, Token token) {
    if (!tokens_->contains(token) && std::ranges::count(markers_, token) == 0) {
      return recognizer_.accepts(state) && tokens_->tokenizer().ends_generation(token)
                 ? state
                 : Recognizer::rejected;
    }
    return state_after_text(state, token);
  }

  State state_after_text(State state, Token token) {
    for (const char byte : tokens_->tokenizer().piece(token)) {
      state = recognizer_.step(state, static_cast<std::uint8_t>(byte));
    }
    return state;
  }

  Mask find_mask(State state) {
    Mask mask(mask_words_);
    const std::span<const TokenTrie::Node> nodes = tokens_->nodes();
    std::vector<State> path(tokens_->height() + 1, state);  // The state after so many bytes.
    for (std::size_t index = 0; index < nodes.size();) {
      const TokenTrie::Node& node = nodes[index];
      const State next = recognizer_.step(path[node.depth], node.byte);
      if (next == Recognizer::rejected) {
        index = node.subtree_end;
        continue;
      }
      path[node.depth + 1] = next;
      allow(mask, node.token);
      ++index;
    }
    for (const Token token : markers_) {
      allow(mask, state_after_text(state, token) != Recognizer::rejected ? token : -1);
    }
    if (recognizer_.accepts(state)) {
      for (const Token token : tokens_->tokenizer().end_tokens()) {
        allow(mask, token);
      }
    }
    if (std::ranges::all_of(mask, [](std::uint32_t word) { return word == 0; })) {
      throw ArgumentError("this model has no token for what the grammar needs next; change it");
    }
    return mask;
  }

  Grammar grammar_;
  const TokenTrie* tokens_;
  std::vector<Token> markers_;
  Recognizer recognizer_;
  State state_;
  bool looks_ahead_ = true;
  std::size_t mask_words_;
  std::unordered_map<State, Mask> masks_;
  std::size_t forgotten_bytes_ = 0;
};

GrammarMatcher::GrammarMatcher(Grammar grammar, const TokenTrie& tokens)
    : implementation_(std::make_unique<Implementation>(std::move(grammar), tokens)) {}

GrammarMatcher::GrammarMatcher(GrammarMatcher&& other) noexcept = default;
GrammarMatcher& GrammarMatcher::operator=(GrammarMatcher&& other) noexcept = default;
GrammarMatcher::~GrammarMatcher() = default;

std::span<const std::uint32_t> GrammarMatcher::allowed() {
  return implementation_->allowed();
}

std::span<const std::uint32_t> GrammarMatcher::allowed_after(std::span<const Token> tokens) {
  return implementation_->allowed_after(tokens);
}

void GrammarMatcher::accept(Token token) {
  implementation_->accept(token);
}

void GrammarMatcher::restart() {
  implementation_->restart();
}

const Grammar& GrammarMatcher::grammar() const {
  return implementation_->grammar();
}

std::size_t GrammarMatcher::peak_bytes() const {
  return implementation_->peak_bytes();
}

bool GrammarMatcher::complete() const {
  return implementation_->complete();
}

}  // namespace kamerton
