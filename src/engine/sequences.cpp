#include "engine/sequences.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace kamerton {

PagePool::PagePool(int pages) : references_(pages), free_(pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

PageId PagePool::take() {
  KAMERTON_ASSERT(!free_.empty());
  const PageId page = free_.back();
  free_.pop_back();
  references_[page] = 1;
  return page;
}

void PagePool::drop(PageId page) {
  if (--references_[page] == 0) {
    free_.push_back(page);
  }
}

Sequences::Sequences(const StageLimits& limits, int window)
    : context_(limits.context), window_(window), sequences_(limits.segments) {
  for (Sequence& sequence : sequences_) {
    sequence.tokens.reserve(context_);
    sequence.adapter_scales.resize(limits.adapters);
  }
  for (const CacheGroup group : groups()) {
    pools_[group] = PagePool(limits.slots(group));
    for (Sequence& sequence : sequences_) {
      sequence.pages[group].reserve(divide_up(context_, page_tokens));
    }
  }
}

SequenceId Sequences::create() {
  const auto unused = std::ranges::find(sequences_, false, &Sequence::in_use);
  if (unused == sequences_.end()) {
    throw ResourceError("all {} sequences are in use; release one, or load the model with more",
                        sequences_.size());
  }
  unused->in_use = true;
  unused->birth = ++births_;
  unused->memory.reset();
  unused->media = nullptr;
  std::ranges::fill(unused->adapter_scales, 0.0F);
  return static_cast<SequenceId>(unused - sequences_.begin());
}

void Sequences::renew(SequenceId id) {
  at(id).birth = ++births_;
}

SequenceId Sequences::fork(SequenceId parent) {
  const Sequence& source = at(parent);
  const SequenceId id = create();
  PageTables tables;
  for (const CacheGroup group : groups()) {
    tables[group] = std::span(source.pages[group]).first(divide_up(source.cached, page_tokens));
  }
  adopt(id, std::span(source.tokens).first(source.cached), tables);
  at(id).memory = source.memory;
  at(id).media = source.media;
  at(id).adapter_scales = source.adapter_scales;
  return id;
}

void Sequences::adopt(SequenceId id, std::span<const Token> tokens, const PageTables& pages) {
  Sequence& sequence = at(id);
  KAMERTON_ASSERT(sequence.tokens.empty());
  append(id, tokens);
  sequence.cached = static_cast<int>(tokens.size());
  for (const CacheGroup group : groups()) {
    KAMERTON_ASSERT(std::ssize(pages[group]) == divide_up(sequence.cached, page_tokens));
    sequence.pages[group].assign(pages[group].begin(), pages[group].end());
    for (const PageId page : pages[group]) {
      if (page != no_page) {
        pools_[group].retain(page);
      }
    }
  }
}

void Sequences::release(SequenceId id) {
  truncate(id, 0);
  at(id).in_use = false;
}

void Sequences::append(SequenceId id, std::span<const Token> tokens) {
  std::vector<Token>& held = at(id).tokens;
  if (std::cmp_greater(held.size() + tokens.size(), context_)) {
    throw ArgumentError("{} tokens do not fit in a context of {}; raise -c",
                        held.size() + tokens.size(), context_);
  }
  held.insert(held.end(), tokens.begin(), tokens.end());
}

bool Sequences::can_truncate(SequenceId id, int length) const {
  const Sequence& sequence = at(id);
  return window_ == 0 || length == 0 || length >= sequence.cached ||
         sequence.pages.windowed[first_window_page(window_, length)] != no_page;
}

void Sequences::truncate(SequenceId id, int length) {
  Sequence& sequence = at(id);
  KAMERTON_ASSERT(length >= 0 && length <= std::ssize(sequence.tokens) && can_truncate(id, length));
  sequence.tokens.resize(length);
  sequence.cached = std::min(sequence.cached, length);
  for (const CacheGroup group : groups()) {
    std::vector<PageId>& pages = sequence.pages[group];
    for (; std::ssize(pages) > divide_up(sequence.cached, page_tokens); pages.pop_back()) {
      if (pages.back() != no_page) {
        pools_[group].drop(pages.back());
      }
    }
  }
}

const MediaSpans& Sequences::media(SequenceId id) const {
  static const MediaSpans none;
  return at(id).media != nullptr ? *at(id).media : none;
}

int Sequences::reservable(SequenceId id, int rows) const {
  for (const CacheGroup group : groups()) {
    rows = static_cast<int>(std::min<std::int64_t>(rows, room(at(id), group)));
  }
  return rows;
}

int Sequences::reserve(SequenceId id, int rows, PageCopies& copies) {
  Sequence& sequence = at(id);
  KAMERTON_ASSERT(rows > 0 && sequence.cached + rows <= context_);
  rows = reservable(id, rows);
  for (const CacheGroup group : rows > 0 ? groups() : std::span<const CacheGroup>()) {
    std::vector<PageId>& pages = sequence.pages[group];
    if (must_copy(sequence, group)) {
      PageId& partial = pages[sequence.cached / page_tokens];
      copies[group].push_back({.from = partial, .to = pools_[group].take()});
      pools_[group].drop(std::exchange(partial, copies[group].back().to));
    }
    while (std::ssize(pages) < divide_up(sequence.cached + rows, page_tokens)) {
      pages.push_back(pools_[group].take());
    }
  }
  return rows;
}

void Sequences::advance(SequenceId id, int rows) {
  KAMERTON_ASSERT(rows <= uncached(id));
  at(id).cached += rows;
}

void Sequences::slide_windows() {
  for (Sequence& sequence : window_ > 0 ? std::span(sequences_) : std::span<Sequence>()) {
    std::vector<PageId>& pages = sequence.pages.windowed;
    const int last_page_start = sequence.cached - sequence.cached % page_tokens;
    for (int index = first_window_page(window_, last_page_start) - 1;
         index >= 0 && pages[index] != no_page; --index) {
      pools_.windowed.drop(std::exchange(pages[index], no_page));
    }
  }
}

int Sequences::uncached(SequenceId id) const {
  const Sequence& sequence = at(id);
  return static_cast<int>(sequence.tokens.size()) - sequence.cached;
}

int Sequences::missing_pages(SequenceId id, int rows, CacheGroup group) const {
  const Sequence& sequence = at(id);
  rows = std::min(rows, uncached(id));
  if (rows == 0) {
    return 0;
  }
  const int needed = divide_up(sequence.cached + rows, page_tokens);
  return std::max(needed - static_cast<int>(sequence.pages[group].size()), 0) +
         (must_copy(sequence, group) ? 1 : 0);
}

const Sequences::Sequence& Sequences::at(SequenceId id) const {
  KAMERTON_ASSERT(id >= 0 && id < std::ssize(sequences_) && sequences_[id].in_use);
  return sequences_[id];
}

Sequences::Sequence& Sequences::at(SequenceId id) {
  return const_cast<Sequence&>(std::as_const(*this).at(id));
}

bool Sequences::must_copy(const Sequence& sequence, CacheGroup group) const {
  return sequence.cached % page_tokens != 0 &&
         pools_[group].shared(sequence.pages[group][sequence.cached / page_tokens]);
}

std::int64_t Sequences::room(const Sequence& sequence, CacheGroup group) const {
  const int free = pools_[group].free() - (must_copy(sequence, group) ? 1 : 0);
  return free < 0 ? 0 : (std::ssize(sequence.pages[group]) + free) * page_tokens - sequence.cached;
}

}  // namespace kamerton
