#include "engine/sequences.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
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

Sequences::Sequences(int sequences, int context, int pages)
    : context_(context), sequences_(sequences), pool_(pages) {
  for (Sequence& sequence : sequences_) {
    sequence.tokens.reserve(context);
    sequence.pages.reserve(divide_up(context, page_tokens));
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
  return static_cast<SequenceId>(unused - sequences_.begin());
}

SequenceId Sequences::fork(SequenceId parent) {
  const Sequence& source = at(parent);
  const SequenceId id = create();
  adopt(id, std::span(source.tokens).first(source.cached),
        std::span(source.pages).first(divide_up(source.cached, page_tokens)));
  return id;
}

void Sequences::adopt(SequenceId id, std::span<const Token> tokens, std::span<const PageId> pages) {
  Sequence& sequence = at(id);
  const auto length = static_cast<int>(tokens.size());
  KAMERTON_ASSERT(sequence.tokens.empty() && std::ssize(pages) == divide_up(length, page_tokens));
  append(id, tokens);
  sequence.cached = length;
  sequence.pages.assign(pages.begin(), pages.end());
  for (const PageId page : pages) {
    pool_.retain(page);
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

void Sequences::truncate(SequenceId id, int length) {
  Sequence& sequence = at(id);
  KAMERTON_ASSERT(length >= 0 && length <= std::ssize(sequence.tokens));
  sequence.tokens.resize(length);
  sequence.cached = std::min(sequence.cached, length);
  while (std::ssize(sequence.pages) > divide_up(sequence.cached, page_tokens)) {
    pool_.drop(sequence.pages.back());
    sequence.pages.pop_back();
  }
}

int Sequences::reserve(SequenceId id, int rows, std::vector<PageCopy>& copies) {
  KAMERTON_ASSERT(rows > 0 && rows <= uncached(id));
  Sequence& sequence = at(id);
  if (must_copy(sequence)) {
    if (pool_.free() == 0) {
      return 0;
    }
    PageId& partial = sequence.pages[sequence.cached / page_tokens];
    copies.push_back({.from = partial, .to = pool_.take()});
    pool_.drop(std::exchange(partial, copies.back().to));
  }
  const int needed = divide_up(sequence.cached + rows, page_tokens);
  while (std::ssize(sequence.pages) < needed && pool_.free() > 0) {
    sequence.pages.push_back(pool_.take());
  }
  return std::min(rows, static_cast<int>(sequence.pages.size()) * page_tokens - sequence.cached);
}

void Sequences::advance(SequenceId id, int rows) {
  KAMERTON_ASSERT(rows <= uncached(id));
  at(id).cached += rows;
}

int Sequences::uncached(SequenceId id) const {
  const Sequence& sequence = at(id);
  return static_cast<int>(sequence.tokens.size()) - sequence.cached;
}

int Sequences::missing_pages(SequenceId id, int rows) const {
  const Sequence& sequence = at(id);
  rows = std::min(rows, uncached(id));
  if (rows == 0) {
    return 0;
  }
  const int needed = divide_up(sequence.cached + rows, page_tokens);
  return std::max(needed - static_cast<int>(sequence.pages.size()), 0) +
         (must_copy(sequence) ? 1 : 0);
}

const Sequences::Sequence& Sequences::at(SequenceId id) const {
  KAMERTON_ASSERT(id >= 0 && id < std::ssize(sequences_) && sequences_[id].in_use);
  return sequences_[id];
}

Sequences::Sequence& Sequences::at(SequenceId id) {
  return const_cast<Sequence&>(std::as_const(*this).at(id));
}

bool Sequences::must_copy(const Sequence& sequence) const {
  return sequence.cached % page_tokens != 0 &&
         pool_.shared(sequence.pages[sequence.cached / page_tokens]);
}

}  // namespace kamerton
