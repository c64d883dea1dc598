#pragma once

#include <memory>
#include <optional>
#include <random>
#include <span>
#include <vector>

#include "engine/cache/prefix_tree.h"
#include "engine/cache/scope.h"
#include "engine/cache/tiers.h"
#include "engine/engine.h"

namespace kamerton {

/// Nearest first.
enum class CacheTier { device, ram, disk };

struct CacheHit {
  int shared = 0;    ///< Where the tokens part from everything cached.
  int restored = 0;  ///< Less than that if the cache has no snapshot or window there.
  CacheTier tier = CacheTier::device;  ///< The furthest that had to be read.
};

/// A prefix that a sequence has been given. Parts of it may still be on their way to the devices,
/// and until they are there the sequence must not run.
class Restoration {
 public:
  enum class Status { pending, complete, lost, starved };

  [[nodiscard]] const CacheHit& hit() const { return hit_; }
  /// After either failure, empty the sequence. If a part was `lost`, another prefix may be
  /// restored.
  [[nodiscard]] Status poll();
  /// Returns once another part has arrived or failed, or after a moment.
  void wait() const;
  /// Returns once nothing more will be written to the sequence, so that it can be released.
  void abandon() const;

 private:
  friend class PromptCache;

  CacheHit hit_;
  std::vector<std::shared_ptr<Transfer>> loads_;  ///< The prefix's first page is the last.
  std::shared_ptr<Transfer> state_load_;
};

/// The positions [begin, end).
struct PositionRange {
  int begin = 0;
  int end = 0;
};

/// A start of a sequence, for the cache to keep.
struct Prefix {
  SequenceId sequence = 0;
  int length = 0;
  /// These are kept as the sequence computed them, even if the cache has their tokens already.
  PositionRange exact;
  /// For a recurrent model: a slot from CacheTiers::take_snapshot_slot that holds the state after
  /// `length` tokens, and passes to the cache. Without one, the sequence must have cached no more.
  std::optional<StateId> snapshot;
  /// A later prompt is likely to go on from its end, so its window is kept beyond the devices.
  bool resumable = true;
};

/// Keeps what sequences have computed for later ones that start the same way, and have the same
/// scope. Its pages stay on the devices, shared with sequences, until their room is needed; then
/// they last in RAM and on disk. For the engine's thread alone.
class PromptCache {
 public:
  /// No snapshot of text alone is kept before this position, since it would save too little.
  static constexpr int first_snapshot = page_tokens;

  PromptCache(Engine& engine, const PromptCacheOptions& options);

  [[nodiscard]] CacheTiers& tiers() { return tiers_; }
  [[nodiscard]] const CacheTiers& tiers() const { return tiers_; }
  [[nodiscard]] ScopeKeys keys_of(const CacheScope& scope) const;

  /// Gives an empty sequence as long a start of `tokens` as the cache can.
  Restoration restore(SequenceId id, const ScopeKeys& keys, std::span<const Token> tokens);
  /// What there is no memory for is left out.
  void store(const ScopeKeys& keys, const Prefix& prefix);

  /// The whole pages that `restore` would share with sequences in use.
  [[nodiscard]] int pages_in_use(const ScopeKeys& keys, std::span<const Token> tokens);

 private:
  class Pins;

  /// Returns false if the devices have no room, or if an entry on the way was lost.
  bool restore_path(SequenceId id, const ScopeKeys& keys, std::span<const Token> tokens,
                    CacheEntry& last, Restoration& restoration);
  /// Brings these entries of one group to the devices, and appends their pages. Fails likewise.
  bool restore_pages(std::span<const EntryId> entries, Pins& pins, std::vector<PageId>& pages,
                     Restoration& restoration);

  /// Returns the entry of the prefix's last page. `last_page` stands in for the sequence's own.
  CacheEntry& store_pages(const ScopeKeys& keys, const Prefix& prefix, PageId last_page);
  CacheEntry& page_entry(CacheEntry& parent, const ScopeKeys& keys, std::span<const Token> tokens,
                         PageId page, PositionRange exact);
  /// Adds the window pages that the sequence still has to `last` and its ancestors.
  void store_window(CacheEntry& last, const ScopeKeys& keys, const Prefix& prefix,
                    PageId last_page);
  /// Null if there is no memory for it.
  CacheEntry* snapshot_entry(CacheEntry& parent, const ScopeKeys& keys, const Prefix& prefix);

  Engine& engine_;
  PrefixTree tree_;
  CacheTiers tiers_;
  std::mt19937_64 random_;
};

}  // namespace kamerton
