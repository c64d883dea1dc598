#include "service/matcher_pool.h"

#include <algorithm>
#include <utility>

namespace kamerton {
namespace {

constexpr std::size_t most_idle = 64;
constexpr std::size_t most_idle_bytes = std::size_t{128} << 20U;
/// Below the size at which a matcher forgets, so that one which has outgrown its cache is dropped.
constexpr std::size_t most_bytes_each = std::size_t{16} << 20U;

}  // namespace

GrammarMatcher MatcherPool::take(const Grammar& grammar, const CacheScope& scope) {
  std::call_once(trie_built_, [&] { trie_.emplace(tokenizer_); });
  std::unique_lock lock(mutex_);
  const auto found = std::ranges::find_if(idle_, [&](const Idle& idle) {
    return idle.scope == scope && idle.matcher.grammar() == grammar;
  });
  if (found == idle_.end()) {
    lock.unlock();
    return {grammar, trie_.value()};
  }
  idle_bytes_ -= found->bytes();
  GrammarMatcher matcher = std::move(found->matcher);
  idle_.erase(found);
  lock.unlock();
  matcher.restart();
  return matcher;
}

void MatcherPool::give_back(GrammarMatcher matcher, const CacheScope& scope) {
  if (matcher.peak_bytes() > most_bytes_each) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  idle_.push_front({std::move(matcher), scope});
  idle_bytes_ += idle_.front().bytes();
  while (idle_.size() > most_idle || idle_bytes_ > most_idle_bytes) {
    idle_bytes_ -= idle_.back().bytes();
    idle_.pop_back();
  }
}

}  // namespace kamerton
