#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "engine/cache/disk_tier.h"
#include "engine/cache/prefix_tree.h"
#include "engine/engine.h"
#include "engine/time_share.h"

namespace kamerton {

struct PromptCacheOptions {
  std::uint64_t ram_bytes = 0;       ///< For pages that have left the devices.
  std::uint64_t snapshot_bytes = 0;  ///< For recurrent states.
  std::optional<DiskOptions> disk;
};

/// Nearest first.
enum class CacheTier { device, ram, disk };

struct CacheHit {
  int shared = 0;    ///< Where the tokens part from everything cached.
  int restored = 0;  ///< Less than that if a recurrent model has no snapshot there.
  CacheTier tier = CacheTier::device;  ///< The furthest that had to be read.
};

/// On a fast GPU, copying a page to RAM takes as long as a step, and a large batch fills a page
/// every few steps. So with `generation` waiting, pages are copied out for only a small share of
/// the time, and beyond that dropped.
enum class Haste { none, generation };

/// The positions [begin, end).
struct PositionRange {
  int begin = 0;
  int end = 0;
};

/// Keeps what sequences have computed for later ones that start the same way. Its pages stay on the
/// devices, shared with sequences, until their room is needed; then they last in RAM and on disk.
/// In each tier the least recently used goes first. For the engine's thread alone.
class PromptCache {
 public:
  /// A shorter prefix is cheaper to compute again than to move, so it never leaves the devices.
  static constexpr int lasting_tokens = 256;
  /// No snapshot is taken before this position.
  static constexpr int first_snapshot = page_tokens;

  /// A disk tier that cannot be opened is left out, with a warning.
  PromptCache(Engine& engine, const PromptCacheOptions& options);
  PromptCache(const PromptCache&) = delete;
  PromptCache& operator=(const PromptCache&) = delete;
  ~PromptCache();

  /// Gives an empty sequence as long a start of `tokens` as the cache can.
  CacheHit restore(SequenceId id, std::span<const Token> tokens);
  /// Keeps the first `length` tokens of a sequence. For a recurrent model they must be all that it
  /// has cached, and its state is kept too. Positions in `exact` are kept as this sequence computed
  /// them, even if the cache has those tokens already.
  void store(SequenceId id, int length, PositionRange exact);

  /// Gives up pages that no sequence uses until `pages` are free. Returns whether they are.
  bool make_room(int pages, Haste haste = Haste::none);
  /// Gives up the cache's share of a page, so that a sequence can write to it without a copy.
  void disown(PageId page);
  /// The pages that `make_room` could free.
  [[nodiscard]] int spare_pages() const;
  /// The whole pages that `restore` would share with sequences in use.
  [[nodiscard]] int pages_in_use(std::span<const Token> tokens);

  /// Whether anything has yet to be handed to the disk tier.
  [[nodiscard]] bool unsaved() const { return !unsaved_.empty(); }
  /// Hands over one page or snapshot. Returns false if there is none, or the disk is behind.
  bool save_one();
  /// Returns when the disk tier is up to date.
  void save_all();

  [[nodiscard]] int device_pages() const { return device_pages_; }
  [[nodiscard]] std::uint64_t ram_bytes() const { return pages_.used + snapshots_.used; }
  [[nodiscard]] std::uint64_t disk_bytes() const { return disk_ ? disk_->bytes() : 0; }

 private:
  struct Budget {
    std::uint64_t limit = 0;
    std::uint64_t used = 0;
  };

  void open_disk(const DiskOptions& options);
  [[nodiscard]] bool recurrent() const { return engine_.state_bytes() > 0; }
  [[nodiscard]] Budget& budget_of(const CacheEntry& entry);

  /// Returns false if an entry on the way was lost, so that another match may do.
  bool restore_match(SequenceId id, std::span<const Token> tokens, const PrefixTree::Match& match,
                     CacheTier& tier);
  bool bring_to_device(EntryId id, CacheTier& tier);
  /// An entry's bytes, valid until the next call. If they are lost, so is the entry.
  std::optional<std::span<const std::byte>> fetch(CacheEntry& entry, CacheTier& tier);

  CacheEntry& page_entry(CacheEntry& parent, std::span<const Token> tokens, PageId page,
                         PositionRange exact);
  CacheEntry& snapshot_entry(CacheEntry& parent, SequenceId id, int position);
  CacheEntry& add(CacheEntry& parent, int end, std::span<const Token> tokens);
  /// Marks an entry and its ancestors as just used.
  void touch(CacheEntry& entry);

  void set_page(CacheEntry& entry, std::optional<PageId> page);
  void set_ram(CacheEntry& entry, SharedBytes bytes);
  [[nodiscard]] SharedBytes bytes_of(const CacheEntry& entry);
  void write_to_disk(CacheEntry& entry, SharedBytes bytes);
  /// Without `keep`, a page that is nowhere else is lost.
  void leave_device(CacheEntry& entry, bool keep);
  void trim_ram();
  void note_lost_files();
  void forget_if_nowhere(CacheEntry& entry);
  void forget(CacheEntry& entry);

  Engine& engine_;
  PrefixTree tree_;
  std::vector<CacheEntry*> owners_;  ///< By page.
  int device_pages_ = 0;
  Budget pages_;
  Budget snapshots_;
  TimeShare hasty_copying_;
  std::unique_ptr<DiskTier> disk_;
  std::deque<EntryId> unsaved_;  ///< Parents first.
  std::vector<std::byte> read_buffer_;
  std::int64_t clock_ = 0;
  std::mt19937_64 random_;
};

}  // namespace kamerton
