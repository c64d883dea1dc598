#include "engine/cache/prefix_tree.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/error.h"
#include "engine/media_span.h"
#include "engine/sequences.h"

namespace kamerton {
namespace {

/// Unlocks those children of `parent` that hold their stretch of `tokens` for `scope`.
void unlock_children(CacheEntry& parent, const Key& scope, std::span<const Token> tokens) {
  // Most siblings cover the same positions, so one key tests them all.
  std::map<std::tuple<int, int>, EntryKey> keys;
  for (CacheEntry* child : parent.children) {
    const EntryLabel& label = child->label;
    if (child->scope || label.end > std::ssize(tokens)) {
      continue;
    }
    const auto own = tokens.first(label.end).subspan(label.begin);
    const auto [key, is_new] = keys.try_emplace({label.begin, label.end});
    if (is_new) {
      key->second = derive_entry_key(scope, parent.key, label.end, own);
    }
    if (key->second.fingerprint == label.fingerprint) {
      child->scope = scope;
      child->key = key->second;
      child->tokens.assign(own.begin(), own.end());
    }
  }
}

bool follows(const EntryLabel& label, const EntryLabel& parent) {
  switch (label.group) {
    case CacheGroup::full:
      return label.begin == parent.end && parent.end % page_tokens == 0 &&
             label.begin < label.end && label.end - label.begin <= page_tokens;
    case CacheGroup::windowed:
      return label.begin == parent.begin && label.end == parent.end && label.begin < label.end;
    case CacheGroup::recurrent:
      return label.begin == label.end && parent.begin < label.end && label.end <= parent.end;
  }
  return false;  // A damaged file can name any group.
}

/// A span's token holds only 31 bits of its hash, so a match of its first few proves too little.
/// Returns `length`, or else where that span begins.
int trusted_length(std::span<const Token> tokens, int length) {
  constexpr int least_proof = 4;
  int matched = 0;
  while (matched < std::min(length, least_proof) && is_media(tokens[length - 1 - matched])) {
    ++matched;
  }
  const bool goes_on = length < std::ssize(tokens) && is_media(tokens[length]);
  return goes_on && matched < least_proof ? length - matched : length;
}

}  // namespace

CacheEntry* CacheEntry::window_page(const ScopeKeys& keys) const {
  const auto found = std::ranges::find_if(children, [&](const CacheEntry* child) {
    return child->label.group == CacheGroup::windowed && child->open_to(keys);
  });
  return found != children.end() ? *found : nullptr;
}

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

PrefixTree::Match PrefixTree::match(const ScopeKeys& keys, std::span<const Token> tokens) {
  Match best;
  const auto consider = [&](CacheEntry& entry, const CacheEntry& page, int length) {
    if ((length > best.usable || (length == best.usable && entry.used > best.entry->used)) &&
        has_window(page, keys, length)) {
      best.usable = length;
      best.entry = &entry;
    }
  };
  std::vector<CacheEntry*> open;
  const auto follow = [&](CacheEntry& parent, int reach) {
    const auto agreed = reach < parent.label.end ? tokens.first(reach) : tokens;
    unlock_children(parent, keys.own, agreed);
    unlock_children(parent, keys.shared, agreed);
    for (CacheEntry* child : parent.children) {
      if (child->label.begin > reach || !child->open_to(keys)) {
        continue;
      }
      if (child->label.group == CacheGroup::full) {
        open.push_back(child);
      } else if (child->label.is_snapshot() && needs_snapshot_ &&
                 trusted_length(tokens, child->label.end) == child->label.end) {
        consider(*child, parent, child->label.end);
      }
    }
  };
  follow(root_, 0);
  while (!open.empty()) {
    CacheEntry& page = *open.back();
    open.pop_back();
    const int begin = page.label.begin;
    const int reach = begin + shared_length(page.tokens, tokens.subspan(begin));
    if (reach == begin) {
      continue;
    }
    best.shared = std::max(best.shared, reach);
    follow(page, reach);
    if (const int trusted = trusted_length(tokens, reach); !needs_snapshot_ && trusted > begin) {
      consider(page, page, trusted);
    }
  }
  return best;
}

bool PrefixTree::has_window(const CacheEntry& page, const ScopeKeys& keys, int length) const {
  const int start = first_window_page(window_, length) * page_tokens;
  for (const CacheEntry* step = &page; window_ > 0 && step->label.end > start;
       step = step->parent) {
    if (step->window_page(keys) == nullptr) {
      return false;
    }
  }
  return true;
}

CacheEntry& PrefixTree::add(CacheEntry& parent, CacheGroup group, EntryId id, const Key& scope,
                            int end, std::span<const Token> tokens) {
  const EntryKey key = derive_entry_key(scope, parent.key, end, tokens);
  CacheEntry* entry = add_locked({.id = id,
                                  .parent = parent.label.id,
                                  .begin = end - static_cast<int>(tokens.size()),
                                  .end = end,
                                  .fingerprint = key.fingerprint,
                                  .group = group});
  KAMERTON_ASSERT(entry != nullptr);
  entry->scope = scope;
  entry->key = key;
  entry->tokens.assign(tokens.begin(), tokens.end());
  return *entry;
}

CacheEntry* PrefixTree::add_locked(const EntryLabel& label) {
  CacheEntry* parent = find(label.parent);
  if (parent == nullptr || find(label.id) != nullptr || parent->label.group != CacheGroup::full ||
      !follows(label, parent->label)) {
    return nullptr;
  }
  CacheEntry& entry = entries_[label.id];
  entry.label = label;
  entry.parent = parent;
  parent->children.push_back(&entry);
  return &entry;
}

std::vector<CacheEntry*> PrefixTree::path_to(CacheEntry* entry) {
  std::vector<CacheEntry*> path;
  for (; entry != nullptr && entry->parent != nullptr; entry = entry->parent) {
    path.push_back(entry);
  }
  std::ranges::reverse(path);
  return path;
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
