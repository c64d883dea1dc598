#include "engine/cache/prefix_tree.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace kamerton {

int shared_length(std::span<const Token> left, std::span<const Token> right) {
  return static_cast<int>(std::ranges::mismatch(left, right).in1 - left.begin());
}

CacheEntry* PrefixTree::find(EntryId id) {
  if (id == 0) {
    return &root_;
  }
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : &found->second;
}

PrefixTree::Match PrefixTree::match(std::span<const Token> tokens, bool needs_snapshot) {
  Match best;
  const auto consider = [&](CacheEntry* entry, int length) {
    if (length > best.usable || (length == best.usable && entry->used > best.entry->used)) {
      best.usable = length;
      best.entry = entry;
    }
  };
  std::vector<CacheEntry*> open = root_.children;
  while (!open.empty()) {
    CacheEntry* page = open.back();
    open.pop_back();
    const int begin = page->label.begin();
    const int reach = begin + shared_length(page->label.tokens, tokens.subspan(begin));
    if (reach == begin) {
      continue;
    }
    best.shared = std::max(best.shared, reach);
    if (!needs_snapshot) {
      consider(page, reach);
    }
    for (CacheEntry* child : page->children) {
      if (child->label.begin() > reach) {
        continue;
      }
      if (!child->label.is_snapshot()) {
        open.push_back(child);
      } else if (needs_snapshot) {
        consider(child, child->label.end);
      }
    }
  }
  return best;
}

CacheEntry* PrefixTree::add(EntryLabel label) {
  CacheEntry* parent = find(label.parent);
  if (parent == nullptr || find(label.id) != nullptr || label.end <= 0 ||
      (parent != &root_ && parent->label.is_snapshot())) {
    return nullptr;
  }
  const EntryLabel& before = parent->label;
  const bool follows = label.is_snapshot()
                           ? before.begin() < label.end && label.end <= before.end
                           : label.begin() == before.end && before.end % page_tokens == 0;
  if (!follows) {
    return nullptr;
  }
  CacheEntry& entry = entries_[label.id];
  entry.label = std::move(label);
  entry.parent = parent;
  parent->children.push_back(&entry);
  return &entry;
}

std::vector<CacheEntry*> PrefixTree::subtree(CacheEntry& entry) {
  std::vector<CacheEntry*> found{&entry};
  for (std::size_t index = 0; index < found.size(); ++index) {
    const std::vector<CacheEntry*>& children = found[index]->children;
    found.insert(found.end(), children.begin(), children.end());
  }
  std::ranges::reverse(found);
  return found;
}

void PrefixTree::erase_leaf(CacheEntry& entry) {
  KAMERTON_ASSERT(entry.children.empty());
  std::erase(entry.parent->children, &entry);
  entries_.erase(EntryId{entry.label.id});
}

}  // namespace kamerton
