#include "engine/sequences.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kamerton {

Sequences::Sequences(int sequences, int context, int pages)
    : context_(context), sequences_(sequences), references_(pages), free_pages_(pages) {
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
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
  return static_cast<SequenceId>(unused - sequences_.begin());
}

SequenceId Sequences::fork(SequenceId parent) {
  const Sequence& source = at(parent);
  const SequenceId id = create();
  Sequence& child = at(id);
  child.cached = source.cached;
  child.tokens.assign(source.tokens.begin(), source.tokens.begin() + source.cached);
  child.pages.assign(source.pages.begin(),
                     source.pages.begin() + divide_up(source.cached, page_tokens));
  for (const PageId page : child.pages) {
    ++references_[page];
  }
  return id;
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
    drop_page(sequence.pages.back());
    sequence.pages.pop_back();
  }
}

int Sequences::reserve(SequenceId id, int rows, std::vector<PageCopy>& copies) {
  KAMERTON_ASSERT(rows > 0 && rows <= uncached(id));
  Sequence& sequence = at(id);
  if (sequence.cached % page_tokens != 0) {
    PageId& partial = sequence.pages[sequence.cached / page_tokens];
    if (references_[partial] > 1) {
      if (free_pages_.empty()) {
        return 0;
      }
      copies.push_back({.from = partial, .to = take_page()});
      drop_page(std::exchange(partial, copies.back().to));
    }
  }
  const int needed = divide_up(sequence.cached + rows, page_tokens);
  while (std::ssize(sequence.pages) < needed && !free_pages_.empty()) {
    sequence.pages.push_back(take_page());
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

const Sequences::Sequence& Sequences::at(SequenceId id) const {
  KAMERTON_ASSERT(id >= 0 && id < std::ssize(sequences_) && sequences_[id].in_use);
  return sequences_[id];
}

Sequences::Sequence& Sequences::at(SequenceId id) {
  return const_cast<Sequence&>(std::as_const(*this).at(id));
}

PageId Sequences::take_page() {
  const PageId page = free_pages_.back();
  free_pages_.pop_back();
  references_[page] = 1;
  return page;
}

void Sequences::drop_page(PageId page) {
  if (--references_[page] == 0) {
    free_pages_.push_back(page);
  }
}

}  // namespace kamerton
