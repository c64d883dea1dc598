#pragma once

#include <cstddef>
#include <list>
#include <mutex>
#include <optional>

#include "engine/cache/scope.h"
#include "text/grammar/matcher.h"

namespace kamerton {

/// A new grammar state's mask can take longer than a GPU's step, and clients send the same schema
/// again and again. So a finished reply's matcher waits here, with the masks it has found, for the
/// next reply with that grammar and cache scope: its speed would show another scope what this one
/// had sent. Any number of threads may share one pool.
class MatcherPool {
 public:
  /// Keeps a reference to `tokenizer`.
  explicit MatcherPool(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  /// A matcher at the start of its text.
  GrammarMatcher take(const Grammar& grammar, const CacheScope& scope);
  /// Keeps a matcher that has not thrown, and drops the oldest beyond the pool's bounds.
  void give_back(GrammarMatcher matcher, const CacheScope& scope);

 private:
  struct Idle {
    GrammarMatcher matcher;
    CacheScope scope;

    [[nodiscard]] std::size_t bytes() const { return matcher.peak_bytes() + scope.salt.size(); }
  };

  const Tokenizer& tokenizer_;
  std::once_flag trie_built_;
  std::optional<TokenTrie> trie_;  ///< Built for the first grammar.
  std::mutex mutex_;
  std::list<Idle> idle_;  ///< The latest first.
  std::size_t idle_bytes_ = 0;
};

}  // namespace kamerton
