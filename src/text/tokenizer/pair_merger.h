#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/token.h"

namespace kamerton {

/// What two neighbouring symbols would become. Lower ranks merge first.
struct Merge {
  static constexpr std::uint32_t never = std::numeric_limits<std::uint32_t>::max();

  std::uint32_t rank = never;
  Token token = 0;
};

/// The loop that byte-level BPE and SentencePiece share: merge the best-ranked pair of neighbours,
/// the leftmost among equals, until none is left. A heap over a linked list makes that O(n log n).
/// Reuse one merger for many words, and it stops allocating.
class PairMerger {
 public:
  /// A symbol takes about 40 bytes, so with no bound one request could take gigabytes.
  static constexpr std::size_t most_symbols = std::size_t{1} << 22U;

  /// Adds the next `length` bytes of the word as a symbol. Throws ArgumentError for one too many.
  void add(std::size_t length, Token token) {
    if (symbols_.size() == most_symbols) {
      throw ArgumentError("the text has a word of over {} bytes; break it up with spaces",
                          most_symbols);
    }
    const auto index = static_cast<std::uint32_t>(symbols_.size());
    const std::uint32_t begin = symbols_.empty() ? 0 : symbols_.back().end;
    symbols_.push_back(
        {begin, begin + static_cast<std::uint32_t>(length), index - 1, index + 1, token, {}});
  }

  /// Merges the symbols added for `word`, hands over what is left and forgets them.
  /// `find_merge(bytes, left_length)` returns the Merge of two neighbours that spell `bytes`;
  /// `emit(bytes, token)` receives each final symbol in order.
  template <typename FindMerge, typename Emit>
  void merge(std::string_view word, const FindMerge& find_merge, const Emit& emit) {
    const auto count = static_cast<std::uint32_t>(symbols_.size());
    const auto offer = [&](std::uint32_t index) {
      Symbol& left = symbols_[index];
      left.with_next = {};
      if (left.next < count) {
        const std::uint32_t length = symbols_[left.next].end - left.begin;
        left.with_next = find_merge(word.substr(left.begin, length), left.end - left.begin);
      }
      if (left.with_next.rank != Merge::never) {
        heap_.push_back(std::uint64_t{left.with_next.rank} << 32U | index);
        std::ranges::push_heap(heap_, std::greater());
      }
    };
    for (std::uint32_t index = 0; index < count; ++index) {
      offer(index);
    }
    while (!heap_.empty()) {
      std::ranges::pop_heap(heap_, std::greater());
      const auto index = static_cast<std::uint32_t>(heap_.back());
      const auto rank = static_cast<std::uint32_t>(heap_.back() >> 32U);
      heap_.pop_back();
      // An offer is stale once either of its symbols has merged with another.
      if (symbols_[index].with_next.rank == rank) {
        absorb_next(index);
        offer(index);
        if (index > 0) {
          offer(symbols_[index].previous);
        }
      }
    }
    for (std::uint32_t index = 0; index < count; index = symbols_[index].next) {
      const Symbol& symbol = symbols_[index];
      emit(word.substr(symbol.begin, symbol.end - symbol.begin), symbol.token);
    }
    symbols_.clear();
  }

 private:
  struct Symbol {
    std::uint32_t begin;
    std::uint32_t end;
    std::uint32_t previous;
    std::uint32_t next;
    Token token;
    Merge with_next;
  };

  void absorb_next(std::uint32_t index) {
    Symbol& left = symbols_[index];
    Symbol& right = symbols_[left.next];
    left.token = left.with_next.token;
    left.end = right.end;
    left.next = right.next;
    right.with_next = {};
    if (left.next < symbols_.size()) {
      symbols_[left.next].previous = index;
    }
  }

  std::vector<Symbol> symbols_;
  std::vector<std::uint64_t> heap_;  ///< Rank in the high half, the left symbol in the low.
};

}  // namespace kamerton
