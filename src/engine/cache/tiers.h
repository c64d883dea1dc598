#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "engine/cache/disk_tier.h"
#include "engine/cache/prefix_tree.h"
#include "engine/cache/transfer.h"
#include "engine/engine.h"
#include "engine/time_share.h"

namespace kamerton {

struct PromptCacheOptions {
  std::uint64_t ram_bytes = 0;       ///< For pages that have left the devices.
  std::uint64_t snapshot_bytes = 0;  ///< For recurrent states that have.
  std::optional<DiskOptions> disk;
};

/// On a fast GPU, copying a page to RAM takes as long as a step, and a large batch fills a page
/// every few steps. So with `generation` waiting, the engine's thread waits for such copies for
/// only a small share of the time, and beyond that drops the pages.
enum class Haste { none, generation };

/// Decides where the entries of a tree are held: on the devices, in RAM or on disk. In each tier
/// the least recently used goes first. Other threads move the bytes while batches run, but every
/// call is for the engine's thread. A call that frees room may remove entries from the tree.
class CacheTiers {
 public:
  /// A shorter prefix is cheaper to compute again than to move, so its pages never leave the
  /// devices.
  static constexpr int lasting_tokens = 256;

  /// Adds to the tree what is on disk. A disk tier that cannot be opened is left out, with a
  /// warning.
  CacheTiers(Engine& engine, PrefixTree& tree, const PromptCacheOptions& options);
  CacheTiers(const CacheTiers&) = delete;
  CacheTiers& operator=(const CacheTiers&) = delete;
  ~CacheTiers();

  /// Null if there is none.
  [[nodiscard]] const DiskTier* disk() const { return disk_.get(); }

  // Entries.

  /// The entry that a page on the devices belongs to, or null.
  [[nodiscard]] CacheEntry* owner(PageId page) const { return pages_.owners[page]; }
  /// Gives an entry a share of a page, or a slot from `take_snapshot_slot`.
  void hold(CacheEntry& entry, int slot);
  /// Copies a sequence's state to RAM as a new snapshot's. Returns false if memory runs out.
  [[nodiscard]] bool hold_in_ram(CacheEntry& entry, SequenceId id);
  /// Marks an entry and its ancestors as just used, and due for the disk if they are long enough.
  void touch(CacheEntry& entry);
  /// Removes an entry, and all that depend on it, from every tier and from the tree.
  void forget(CacheEntry& entry);

  /// Starts to bring a page's entry back to the devices, which must have a free page.
  void load_page(CacheEntry& entry);
  /// Starts to copy a snapshot from RAM or disk into a sequence's state.
  std::shared_ptr<Transfer> load_state(CacheEntry& entry, SequenceId id);

  // Room.

  /// Gives up pages that no sequence uses until `pages` are free. Returns whether they are.
  bool make_room(int pages, Haste haste = Haste::none);
  /// Gives up the cache's share of a page, so that a sequence can write to it without a copy.
  void disown(PageId page);
  /// The pages that `make_room` could free.
  [[nodiscard]] int spare_pages() const;
  /// A slot for a snapshot on the devices, if they have one that is not busy.
  std::optional<StateId> take_snapshot_slot();
  void return_snapshot_slot(StateId slot) { free_snapshot_slots_.push_back(slot); }

  // Work in the background.

  /// Takes note of the transfers that are over and of the files that are gone, and trims RAM.
  /// Throws what a device threw.
  void collect();
  /// Starts to copy to RAM what will soon have to leave the devices.
  void copy_ahead();
  /// Whether anything has yet to be handed to the disk tier.
  [[nodiscard]] bool unsaved() const { return !unsaved_.empty() || saving_to_disk_; }
  /// Hands over what it can without waiting.
  void save_some();
  /// Returns when the disk tier is up to date.
  void save_all();

  [[nodiscard]] int device_pages() const { return device_pages_; }
  [[nodiscard]] std::uint64_t ram_bytes() const { return pages_.ram_used + snapshots_.ram_used; }
  /// Any thread may ask.
  [[nodiscard]] std::uint64_t disk_bytes() const { return disk_ ? disk_->bytes() : 0; }

 private:
  /// Pages or snapshots.
  struct Kind {
    std::size_t bytes = 0;            ///< Of each.
    std::vector<CacheEntry*> owners;  ///< By slot.
    std::uint64_t ram_limit = 0;
    std::uint64_t ram_used = 0;
  };

  enum class Destination { device, ram, disk };

  /// A transfer whose outcome has yet to be noted.
  struct Move {
    EntryId id = 0;
    Destination destination = Destination::device;
    std::shared_ptr<Transfer> transfer;
    std::shared_ptr<Bytes> bytes;  ///< What it copies out of the devices.
  };

  struct Loader {
    Bytes buffer;  ///< For the queue's thread.
    TransferQueue queue;
  };

  void open_disk(const DiskOptions& options);
  [[nodiscard]] Kind& kind_of(const CacheEntry& entry);

  std::shared_ptr<Transfer> load(const CacheEntry& entry, int slot);
  /// A function that copies an entry's slot into `bytes`, on any thread.
  [[nodiscard]] std::function<bool()> exporter(const CacheEntry& entry, int slot,
                                               std::shared_ptr<Bytes> bytes);
  [[nodiscard]] bool export_now(CacheEntry& entry, int slot);
  void start_export(CacheEntry& entry, Destination destination);
  void finish(const Move& move);
  void write_to_disk(CacheEntry& entry, SharedBytes bytes);

  [[nodiscard]] bool evictable(const CacheEntry* entry) const;
  /// Whether it would be missed, were it to leave the devices with no copy.
  [[nodiscard]] bool needs_copy(const CacheEntry& entry) const;
  void copy_ahead(Kind& kind, int count);
  void cancel_copies_ahead();
  /// Frees an entry's slot, unless it first has to end a transfer, which may change the tree.
  /// Without `keep`, an entry that is nowhere else is lost.
  void evict(CacheEntry& entry, bool keep);
  void release_slot(CacheEntry& entry);

  void set_ram(CacheEntry& entry, SharedBytes bytes);
  void measure_ram();
  void trim_ram();
  void forget_if_nowhere(CacheEntry& entry);

  Engine& engine_;
  PrefixTree& tree_;
  Kind pages_;
  Kind snapshots_;
  int device_pages_ = 0;
  std::vector<StateId> free_snapshot_slots_;
  bool room_changed_ = false;  ///< Since `copy_ahead` last looked.
  TimeShare hasty_copying_;
  std::int64_t clock_ = 0;

  std::uint64_t ram_ceiling_ = 0;  ///< For both kinds together, from what the machine has free.
  std::uint64_t unmeasured_bytes_ = 0;

  std::unique_ptr<DiskTier> disk_;
  std::deque<EntryId> unsaved_;  ///< Parents first.
  bool saving_to_disk_ = false;

  std::vector<Move> moves_;
  /// Two, so that one decrypts a page while the other hands one to the devices.
  std::array<Loader, 2> loaders_;
  /// Apart, so that a request's prefix never queues behind housekeeping.
  TransferQueue exports_;
};

}  // namespace kamerton
