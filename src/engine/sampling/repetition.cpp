#include "engine/sampling/repetition.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "engine/media_span.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

/// Copies up to `count` of the last tokens, the latest first, and leaves out those of media.
void copy_latest(std::span<const Token> history, std::span<const Token> pending, std::size_t count,
                 std::vector<Token>& latest) {
  latest.clear();
  for (const std::span<const Token> part : {pending, history}) {
    const auto last = part.last(std::min(part.size(), count - latest.size()));
    latest.insert(latest.end(), last.rbegin(), last.rend());
  }
  std::erase_if(latest, is_media);
}

}  // namespace

Penalties::Penalties(const SamplingOptions& options, int context)
    : options_(options), window_(options.window(SamplerKind::penalties, context)) {
  recent_.reserve(window_);
  adjustments_.reserve(window_);
}

void Penalties::update(std::span<const Token> history, std::span<const Token> pending) {
  copy_latest(history, pending, window_, recent_);
  std::ranges::sort(recent_);
  adjustments_.clear();
  for (const Token token : recent_) {
    if (adjustments_.empty() || adjustments_.back().token != token) {
      adjustments_.push_back({.token = token,
                              .repeat_penalty = options_.repeat_penalty,
                              .penalty = options_.presence_penalty});
    }
    adjustments_.back().penalty += options_.frequency_penalty;
  }
}

Dry::Dry(const SamplingOptions& options, const Tokenizer* tokenizer, int context)
    : options_(options), tokenizer_(tokenizer), window_(options.window(SamplerKind::dry, context)) {
  if (window_ == 0) {
    return;
  }
  KAMERTON_ASSERT(tokenizer != nullptr);
  if (options.dry_base < 1) {
    throw ArgumentError("DRY's base is {}, but must be at least 1", options.dry_base);
  }
  for (const std::string& breaker : options.dry_breakers) {
    if (!breaker.empty()) {
      breakers_.emplace_back(breaker.rbegin(), breaker.rend());
    }
  }
  constexpr std::size_t usual_text_bytes = 4096;
  text_.reserve(usual_text_bytes);
  recent_.reserve(window_);
  matches_.reserve(window_);
  longest_.assign(tokenizer->size(), -1);
  adjustments_.reserve(window_);
}

void Dry::update(std::span<const Token> history, std::span<const Token> pending) {
  // As good as a ban, and it leaves the later samplers room below infinity.
  constexpr double largest_penalty = 1e12;
  adjustments_.clear();
  copy_latest(history, pending, window_, recent_);
  const int allowed = options_.dry_allowed_length;
  if (std::ssize(recent_) <= allowed) {
    return;
  }
  const int limit = tokens_since_breaker(find_matches());
  for (std::size_t start = 1; limit >= allowed && start < recent_.size(); ++start) {
    if (matches_[start] >= allowed) {
      const Token next = recent_[start - 1];
      if (longest_[next] < 0) {
        adjustments_.push_back({.token = next});
      }
      longest_[next] = std::max(longest_[next], std::min(matches_[start], limit));
    }
  }
  for (LogitAdjustment& adjustment : adjustments_) {
    const int excess = std::exchange(longest_[adjustment.token], -1) - allowed;
    adjustment.penalty = static_cast<float>(
        std::clamp(options_.dry_multiplier * std::pow(double{options_.dry_base}, excess),
                   -largest_penalty, largest_penalty));
  }
  std::erase_if(adjustments_, [&](const auto& each) { return holds_breaker(each.token); });
  std::ranges::sort(adjustments_, {}, &LogitAdjustment::token);
}

int Dry::find_matches() {
  // The Z function. Inside the match that reaches furthest, the text repeats its own start, whose
  // matches are known. So no token is found equal twice.
  const auto size = static_cast<int>(recent_.size());
  matches_.resize(size);
  int furthest_start = 0;
  int furthest_end = 0;
  int longest = 0;
  for (int start = 1; start < size; ++start) {
    int length =
        start < furthest_end ? std::min(matches_[start - furthest_start], furthest_end - start) : 0;
    while (start + length < size && recent_[length] == recent_[start + length]) {
      ++length;
    }
    matches_[start] = length;
    longest = std::max(longest, length);
    if (start + length > furthest_end) {
      furthest_start = start;
      furthest_end = start + length;
    }
  }
  return longest;
}

int Dry::tokens_since_breaker(int most) {
  text_.clear();
  std::size_t spelled = 0;
  const auto spell_until = [&](std::size_t bytes) {
    while (text_.size() < bytes && spelled < recent_.size()) {
      const std::string_view piece = tokenizer_->piece(recent_[spelled++]);
      text_.append(piece.rbegin(), piece.rend());
    }
  };
  std::size_t offset = 0;
  for (int count = 0; count < most; ++count) {
    const std::size_t bytes = tokenizer_->piece(recent_[count]).size();
    for (const std::string& breaker : breakers_) {
      // A breaker that ends in this token may start in earlier ones.
      const std::size_t reach = bytes + breaker.size() - 1;
      spell_until(offset + reach);
      if (std::string_view(text_).substr(offset, reach).find(breaker) != std::string_view::npos) {
        return count;
      }
    }
    offset += bytes;
  }
  return most;
}

bool Dry::holds_breaker(Token token) const {
  const std::string_view piece = tokenizer_->piece(token);
  return std::ranges::any_of(options_.dry_breakers, [&](const std::string& breaker) {
    return !breaker.empty() && piece.find(breaker) != std::string_view::npos;
  });
}

}  // namespace kamerton
