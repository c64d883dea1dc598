#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "program/batch.h"

namespace kamerton {

using SequenceId = int;

struct PageCopy {
  PageId from = 0;
  PageId to = 0;
};

/// Counted references to the cache's pages.
class PagePool {
 public:
  explicit PagePool(int pages);

  /// A free page, of which there must be one, with one reference.
  PageId take();
  void retain(PageId page) { ++references_[page]; }
  void drop(PageId page);

  [[nodiscard]] bool shared(PageId page) const { return references_[page] > 1; }
  [[nodiscard]] int free() const { return static_cast<int>(free_.size()); }

 private:
  std::vector<int> references_;  ///< By page.
  std::vector<PageId> free_;     ///< A stack, so that memory already touched is reused first.
};

/// The tokens of every sequence and the cache pages that hold them. Sequences share pages with each
/// other and with the prompt cache until one writes. This is bookkeeping alone, and allocates only
/// when built.
class Sequences {
 public:
  /// Room for `sequences` of up to `context` tokens, drawing on `pages` pages.
  Sequences(int sequences, int context, int pages);

  /// An empty sequence. Throws ResourceError if all are in use.
  SequenceId create();
  /// A sequence with the cached tokens of `parent`. Throws as `create` does.
  SequenceId fork(SequenceId parent);
  /// Makes an empty sequence hold `tokens`, which `pages` have cached already.
  void adopt(SequenceId id, std::span<const Token> tokens, std::span<const PageId> pages);
  void release(SequenceId id);

  /// Adds tokens that are yet to be cached. Throws ArgumentError if they overflow the context.
  void append(SequenceId id, std::span<const Token> tokens);
  /// Keeps the first `length` tokens.
  void truncate(SequenceId id, int length);

  /// Gives the next `rows` uncached tokens pages of the sequence's own, as far as free pages allow,
  /// and returns how many got one. Appends to `copies` what the device must copy before it writes.
  int reserve(SequenceId id, int rows, std::vector<PageCopy>& copies);
  /// Records that `rows` reserved tokens are now in the cache.
  void advance(SequenceId id, int rows);

  [[nodiscard]] std::span<const Token> tokens(SequenceId id) const { return at(id).tokens; }
  [[nodiscard]] std::span<const PageId> pages(SequenceId id) const { return at(id).pages; }
  /// How many of the tokens are in the cache.
  [[nodiscard]] int cached(SequenceId id) const { return at(id).cached; }
  [[nodiscard]] int uncached(SequenceId id) const;
  /// The free pages that reserving up to `rows` uncached tokens would take.
  [[nodiscard]] int missing_pages(SequenceId id, int rows) const;
  /// Lower for a sequence that was created earlier.
  [[nodiscard]] std::int64_t birth(SequenceId id) const { return at(id).birth; }
  [[nodiscard]] PagePool& pool() { return pool_; }
  [[nodiscard]] const PagePool& pool() const { return pool_; }

 private:
  struct Sequence {
    bool in_use = false;
    std::int64_t birth = 0;
    int cached = 0;
    std::vector<Token> tokens;
    std::vector<PageId> pages;
  };

  [[nodiscard]] const Sequence& at(SequenceId id) const;
  Sequence& at(SequenceId id);
  [[nodiscard]] bool must_copy(const Sequence& sequence) const;

  int context_;
  std::vector<Sequence> sequences_;
  PagePool pool_;
  std::int64_t births_ = 0;
};

}  // namespace kamerton
