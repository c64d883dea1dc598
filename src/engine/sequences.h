#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backends/backend.h"
#include "base/arithmetic.h"
#include "engine/media_span.h"

namespace kamerton {

using SequenceId = int;

/// The first page of the windowed group that a sequence needs, to go on from this length.
constexpr int first_window_page(int window, int length) {
  return std::max(0, length - window) / page_tokens;
}

/// The most window pages that a sequence keeps. There is one more than the window needs, because
/// the disk cache matches whole pages, so a sequence may resume from the start of its last page.
constexpr int pages_in_window(int window) {
  return divide_up(window, page_tokens) + 1;
}

/// Counted references to one group's pages.
class PagePool {
 public:
  PagePool() = default;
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
  using PageTables = ByGroup<std::span<const PageId>>;
  using PageCopies = ByGroup<std::vector<SlotCopy>>;

  /// There is a sequence for each of the limits' segments. `window` is that of the windowed group,
  /// or 0 if there is none.
  explicit Sequences(const StageLimits& limits, int window = 0);

  /// The groups in which sequences have pages.
  [[nodiscard]] std::span<const CacheGroup> groups() const {
    return std::span(paged_groups).first(window_ > 0 ? 2 : 1);
  }
  [[nodiscard]] int window() const { return window_; }

  /// An empty sequence. Throws ResourceError if all are in use.
  SequenceId create();
  /// A sequence with the cached tokens and the memory of `parent`. Throws as `create` does.
  SequenceId fork(SequenceId parent);
  /// Makes an empty sequence hold `tokens`, which `pages` have cached already.
  void adopt(SequenceId id, std::span<const Token> tokens, const PageTables& pages);
  void release(SequenceId id);
  /// Gives a sequence another for its cross attention to see, which must outlast it.
  void set_memory(SequenceId id, SequenceId memory) { at(id).memory = memory; }

  /// Gives a sequence, and its later forks, spans that must outlast them.
  void set_media(SequenceId id, const MediaSpans& spans) { at(id).media = &spans; }
  /// A new sequence has none.
  [[nodiscard]] const MediaSpans& media(SequenceId id) const;

  /// A new sequence has 0 for each adapter, and a fork has its parent's.
  [[nodiscard]] std::span<float> adapter_scales(SequenceId id) { return at(id).adapter_scales; }

  /// Adds tokens that are yet to be cached. Throws ArgumentError if they overflow the context.
  void append(SequenceId id, std::span<const Token> tokens);
  /// Whether it still has the window that ends at `length`.
  [[nodiscard]] bool can_truncate(SequenceId id, int length) const;
  /// Keeps the first `length` tokens.
  void truncate(SequenceId id, int length);

  /// How many of the next `rows` uncached tokens the free pages have room for.
  [[nodiscard]] int reservable(SequenceId id, int rows) const;
  /// Gives the next `rows` uncached tokens pages of the sequence's own, as far as free pages allow,
  /// and returns how many got them. Appends to `copies` what the device must copy before it writes.
  int reserve(SequenceId id, int rows, PageCopies& copies);
  /// Records that `rows` reserved tokens are now in the cache.
  void advance(SequenceId id, int rows);
  /// Lets go of the pages that have fallen behind each sequence's window.
  void slide_windows();

  [[nodiscard]] std::span<const Token> tokens(SequenceId id) const { return at(id).tokens; }
  /// The windowed group's table is as long as the other, but may start with `no_page`.
  [[nodiscard]] std::span<const PageId> pages(SequenceId id,
                                              CacheGroup group = CacheGroup::full) const {
    return at(id).pages[group];
  }
  [[nodiscard]] std::optional<SequenceId> memory(SequenceId id) const { return at(id).memory; }
  [[nodiscard]] bool in_use(SequenceId id) const { return sequences_[id].in_use; }
  /// How many of the tokens are in the cache.
  [[nodiscard]] int cached(SequenceId id) const { return at(id).cached; }
  [[nodiscard]] int uncached(SequenceId id) const;
  /// The free pages that reserving up to `rows` uncached tokens would take.
  [[nodiscard]] int missing_pages(SequenceId id, int rows,
                                  CacheGroup group = CacheGroup::full) const;
  /// Lower for a sequence that was created, or renewed, earlier.
  [[nodiscard]] std::int64_t birth(SequenceId id) const { return at(id).birth; }
  void renew(SequenceId id);
  [[nodiscard]] PagePool& pool(CacheGroup group = CacheGroup::full) { return pools_[group]; }
  [[nodiscard]] const PagePool& pool(CacheGroup group = CacheGroup::full) const {
    return pools_[group];
  }

 private:
  struct Sequence {
    bool in_use = false;
    std::int64_t birth = 0;
    std::optional<SequenceId> memory;
    const MediaSpans* media = nullptr;
    std::vector<float> adapter_scales;
    int cached = 0;
    std::vector<Token> tokens;
    ByGroup<std::vector<PageId>> pages;
  };

  [[nodiscard]] const Sequence& at(SequenceId id) const;
  Sequence& at(SequenceId id);
  [[nodiscard]] bool must_copy(const Sequence& sequence, CacheGroup group) const;
  /// How many more tokens the group's free pages have room for.
  [[nodiscard]] std::int64_t room(const Sequence& sequence, CacheGroup group) const;

  int context_;
  int window_;
  std::vector<Sequence> sequences_;
  ByGroup<PagePool> pools_;
  std::int64_t births_ = 0;
};

}  // namespace kamerton
