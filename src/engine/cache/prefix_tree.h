#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/cache/sealing.h"
#include "engine/cache/transfer.h"
#include "engine/cache_contents.h"
#include "program/batch.h"
#include "program/cache_layout.h"

namespace kamerton {

/// Random, so that processes which share a disk tier never pick the same one. The root's is 0.
using EntryId = std::uint64_t;

/// An entry's place in the tree, which never changes, and is all that its file shows.
///
/// - A *page* of the full group holds the positions [begin, end). Its parent is the whole page
///   before it.
/// - A *window page* holds the same positions as its parent, for the windowed group.
/// - A *snapshot* of recurrent state holds none. Its parent is the page with the last position
///   before `end`.
struct EntryLabel {
  EntryId id = 0;
  EntryId parent = 0;
  std::int32_t begin = 0;
  std::int32_t end = 0;
  Key fingerprint{};
  CacheGroup group = CacheGroup::full;
  std::int32_t padding = 0;

  [[nodiscard]] bool is_snapshot() const { return group == CacheGroup::recurrent; }
  bool operator==(const EntryLabel&) const = default;
};

/// A slot of any group, and the tiers that hold it.
struct CacheEntry {
  EntryLabel label;
  CacheEntry* parent = nullptr;
  std::vector<CacheEntry*> children;
  /// Nanoseconds since 1970, less its depth: so the least recently used entry is always a leaf.
  std::int64_t used = 0;

  /// An entry from an earlier run is locked, and has none of these, until a prompt matches it
  /// whole.
  std::optional<Key> scope;
  EntryKey key;
  std::vector<Token> tokens;

  std::optional<SlotId> slot;  ///< On the devices.
  SharedBytes ram;
  bool on_disk = false;
  std::shared_ptr<Transfer> loading;  ///< Fills its page, if set.
  std::shared_ptr<Transfer> saving;   ///< Reads its slot, if set.
  bool lasting = false;               ///< Worth keeping outside the devices.
  bool awaits_disk = false;
  bool copied_ahead = false;  ///< Since it last came to the devices.

  [[nodiscard]] bool open_to(const ScopeKeys& keys) const {
    return scope == keys.own || scope == keys.shared;
  }
  /// A page's window page for those scopes, or null.
  [[nodiscard]] CacheEntry* window_page(const ScopeKeys& keys) const;
};

/// The prefixes that the prompt cache knows, one page to a node. Siblings may hold the same tokens:
/// for different scopes, or rounded differently, so that a request finds again exactly what it
/// computed.
class PrefixTree {
 public:
  struct Match {
    int shared = 0;  ///< How many of the tokens some prefix has.
    int usable = 0;  ///< How many of those `entry` and its ancestors can restore.
    CacheEntry* entry = nullptr;
  };

  /// The layout says what a prefix needs besides its pages: a snapshot, a window, both or neither.
  explicit PrefixTree(const CacheLayout& layout)
      : needs_snapshot_(needs_snapshots(layout)), window_(layout.window()) {}
  PrefixTree(const PrefixTree&) = delete;
  PrefixTree& operator=(const PrefixTree&) = delete;
  ~PrefixTree() = default;

  [[nodiscard]] CacheEntry& root() { return root_; }
  /// Every entry but the root.
  [[nodiscard]] std::unordered_map<EntryId, CacheEntry>& entries() { return entries_; }
  [[nodiscard]] CacheEntry* find(EntryId id);

  /// The longest start of `tokens` that those scopes have all that is needed for. Of equals, the
  /// one used last. It unlocks the entries that the tokens spell.
  [[nodiscard]] Match match(const ScopeKeys& keys, std::span<const Token> tokens);

  /// Adds an entry that ends at `end`. A snapshot has no tokens.
  CacheEntry& add(CacheEntry& parent, CacheGroup group, EntryId id, const Key& scope, int end,
                  std::span<const Token> tokens);
  /// Returns null, and adds nothing, unless the label is new and follows on from a known parent.
  CacheEntry* add_locked(const EntryLabel& label);
  void erase_leaf(CacheEntry& entry);

  /// An entry and its ancestors, from the first page on. Empty for null.
  [[nodiscard]] static std::vector<CacheEntry*> path_to(CacheEntry* entry);
  /// An entry and all that depend on it, children before their parents.
  [[nodiscard]] static std::vector<CacheEntry*> subtree(CacheEntry& entry);

 private:
  /// Whether the window pages are there for a prefix of `length` that ends in `page`.
  [[nodiscard]] bool has_window(const CacheEntry& page, const ScopeKeys& keys, int length) const;

  bool needs_snapshot_;
  int window_;
  CacheEntry root_;
  std::unordered_map<EntryId, CacheEntry> entries_;
};

/// How many leading tokens are the same.
int shared_length(std::span<const Token> left, std::span<const Token> right);

}  // namespace kamerton
