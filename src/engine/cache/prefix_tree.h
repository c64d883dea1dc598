#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "program/batch.h"

namespace kamerton {

/// Random, so that processes which share a disk tier never pick the same one. The root's is 0.
using EntryId = std::uint64_t;
using SharedBytes = std::shared_ptr<const std::vector<std::byte>>;

/// What an entry stands for, which never changes. A page's parent is the full page before it. A
/// snapshot of recurrent state has no tokens, and its parent is the page that holds its last
/// position.
struct EntryLabel {
  EntryId id = 0;
  EntryId parent = 0;
  int end = 0;  ///< The position that follows it.
  std::vector<Token> tokens;

  [[nodiscard]] bool is_snapshot() const { return tokens.empty(); }
  [[nodiscard]] int begin() const { return end - static_cast<int>(tokens.size()); }
  bool operator==(const EntryLabel&) const = default;
};

/// A page or a snapshot, and the tiers that hold it.
struct CacheEntry {
  EntryLabel label;
  CacheEntry* parent = nullptr;
  std::vector<CacheEntry*> children;
  /// Nanoseconds since 1970, less its depth: so the least recently used entry is always a leaf.
  std::int64_t used = 0;

  std::optional<PageId> page;
  SharedBytes ram;
  bool on_disk = false;
  bool lasting = false;  ///< Part of a prefix long enough to keep outside the devices.
  bool awaits_disk = false;
};

/// The prefixes that the prompt cache knows, one page to a node. Tokens are compared, never hashed.
/// Siblings may hold the same tokens, rounded differently, so that a request finds again exactly
/// what it computed.
class PrefixTree {
 public:
  struct Match {
    int shared = 0;  ///< How many of the tokens some prefix has.
    int usable = 0;  ///< How many of those `entry` and its ancestors can restore.
    CacheEntry* entry = nullptr;
  };

  PrefixTree() = default;
  PrefixTree(const PrefixTree&) = delete;
  PrefixTree& operator=(const PrefixTree&) = delete;
  ~PrefixTree() = default;

  [[nodiscard]] CacheEntry& root() { return root_; }
  /// Every entry but the root.
  [[nodiscard]] std::unordered_map<EntryId, CacheEntry>& entries() { return entries_; }
  [[nodiscard]] CacheEntry* find(EntryId id);

  /// The longest start of `tokens` that is known, which with `needs_snapshot` must end at a
  /// snapshot. Of equals, the one used last.
  [[nodiscard]] Match match(std::span<const Token> tokens, bool needs_snapshot);

  /// Returns null, and adds nothing, unless the label is new and follows on from a known parent.
  CacheEntry* add(EntryLabel label);
  /// An entry and all that depend on it, children before their parents.
  [[nodiscard]] static std::vector<CacheEntry*> subtree(CacheEntry& entry);
  void erase_leaf(CacheEntry& entry);

 private:
  CacheEntry root_;
  std::unordered_map<EntryId, CacheEntry> entries_;
};

/// How many leading tokens are the same.
int shared_length(std::span<const Token> left, std::span<const Token> right);

}  // namespace kamerton
