#pragma once

#include <span>
#include <vector>

#include "program/batch.h"

namespace kamerton {

using SequenceId = int;

struct PageCopy {
  PageId from = 0;
  PageId to = 0;
};

/// The tokens of every sequence and the cache pages that hold them. Pages are counted references:
/// forks share them until one writes. This is bookkeeping alone, and allocates only when built.
class Sequences {
 public:
  /// Room for `sequences` of up to `context` tokens, drawing on `pages` pages.
  Sequences(int sequences, int context, int pages);

  /// An empty sequence. Throws ResourceError if all are in use.
  SequenceId create();
  /// A sequence with the cached tokens of `parent`. Throws as `create` does.
  SequenceId fork(SequenceId parent);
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
  [[nodiscard]] int free_pages() const { return static_cast<int>(free_pages_.size()); }

 private:
  struct Sequence {
    bool in_use = false;
    int cached = 0;
    std::vector<Token> tokens;
    std::vector<PageId> pages;
  };

  [[nodiscard]] const Sequence& at(SequenceId id) const;
  Sequence& at(SequenceId id);
  PageId take_page();
  void drop_page(PageId page);

  int context_;
  std::vector<Sequence> sequences_;
  std::vector<int> references_;     ///< By page.
  std::vector<PageId> free_pages_;  ///< A stack, so that memory already touched is reused first.
};

}  // namespace kamerton
