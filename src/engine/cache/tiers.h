#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "engine/cache/buffer_pool.h"
#include "engine/cache/disk_tier.h"
#include "engine/cache/parked_cache.h"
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

  /// The entry that a slot on the devices belongs to, or null.
  [[nodiscard]] CacheEntry* owner(CacheSlot slot) const {
    return groups_[slot.group].owners[slot.id];
  }
  /// Gives an entry a share of a page, or a slot from `take_snapshot_slot`.
  void hold(CacheEntry& entry, SlotId slot);
  /// Copies a slot, such as a sequence's state, to RAM as the entry's. Returns false if memory runs
  /// out.
  [[nodiscard]] bool hold_in_ram(CacheEntry& entry, SlotId slot);
  /// Marks an entry and its ancestors as just used, and due for the disk if they are long enough.
  void touch(CacheEntry& entry);
  /// The same for a window page whose parent has just been touched. With `last`, it follows its
  /// parent to RAM and disk. Otherwise it is kept only while the devices have room for it.
  void touch_window_page(CacheEntry& entry, bool last);
  /// Removes an entry, and all that depend on it, from every tier and from the tree.
  void forget(CacheEntry& entry);

  /// Starts to bring a page's entry back to the devices, which must have a free page.
  void load_page(CacheEntry& entry);
  /// Starts to copy an entry from RAM or disk into a slot, such as a sequence's state.
  std::shared_ptr<Transfer> load(const CacheEntry& entry, SlotId slot);

  // Room.

  enum class Eviction { may_drop, keeps_all };

  /// Gives up pages that no sequence uses until `pages` are free. Returns whether they are.
  ///
  /// Most have been copied to RAM or disk by then. The others are copied now, unless copies have
  /// been holding up the engine and `eviction` lets them be dropped.
  bool make_room(CacheGroup group, int pages, Eviction eviction = Eviction::may_drop);
  void set_time_to_compute_page(std::chrono::duration<double> time) { page_compute_time_ = time; }
  /// Gives up the cache's share of a page, so that a sequence can write to it without a copy.
  void disown(CacheSlot page);
  /// The pages of the full group that `make_room` could free.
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
  /// Collects, and hands over what it can without waiting.
  void save_some();
  /// Returns when the disk tier is up to date.
  void save_all();

  // Outlasting the engine.

  /// Copies to RAM what only the devices hold, as far as its budget goes, and returns all that is
  /// then in RAM or on disk. No sequence may be in use.
  [[nodiscard]] ParkedCache park();
  /// Adds those entries, before anything else is stored. The engine must hold the same model.
  void unpark(const ParkedCache& parked);

  /// Of the full group.
  [[nodiscard]] int device_pages() const { return groups_.full.held; }
  [[nodiscard]] std::uint64_t ram_bytes() const { return page_ram_.used + snapshot_ram_.used; }
  /// Any thread may ask.
  [[nodiscard]] std::uint64_t disk_bytes() const { return disk_ ? disk_->bytes() : 0; }

 private:
  struct RamBudget {
    std::uint64_t limit = 0;
    std::uint64_t used = 0;
  };

  struct Group {
    std::size_t bytes = 0;            ///< Of each slot.
    std::vector<CacheEntry*> owners;  ///< By slot.
    int held = 0;                     ///< How many slots have an owner.
    RamBudget* ram = nullptr;
    BufferPool buffers;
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
  [[nodiscard]] Group& group_of(const CacheEntry& entry) { return groups_[entry.label.group]; }
  /// Notes an entry's time of use on disk, or has it saved there if it `fits`.
  void renew_on_disk(CacheEntry& entry, bool fits);

  /// A function that copies an entry's slot into `bytes`, on any thread.
  [[nodiscard]] std::function<bool()> exporter(const CacheEntry& entry, SlotId slot,
                                               std::shared_ptr<Bytes> bytes);
  void start_export(CacheEntry& entry, Destination destination);
  void finish(const Move& move);
  void write_to_disk(CacheEntry& entry, SharedBytes bytes);

  [[nodiscard]] bool evictable(const CacheEntry* entry) const;
  /// Whether it would be missed, were it to leave the devices with no copy.
  [[nodiscard]] bool needs_copy(const CacheEntry& entry) const;
  /// Null if sequences use them all.
  [[nodiscard]] CacheEntry* next_to_evict(CacheGroup group) const;
  void copy_ahead(Group& group, int count);
  void cancel_copies_ahead();
  /// Frees an entry's slot, unless it first has to end a transfer, which may change the tree.
  /// Without `keep`, an entry that is nowhere else is lost.
  void evict(CacheEntry& entry, bool keep);
  void release_slot(CacheEntry& entry);

  void set_ram(CacheEntry& entry, SharedBytes bytes);
  void measure_ram();
  void trim_ram();
  [[nodiscard]] bool is_kept(const CacheEntry& entry) const;
  /// Likewise for the ancestors that were kept only for it.
  void forget_if_nowhere(CacheEntry& entry);

  Engine& engine_;
  PrefixTree& tree_;
  RamBudget page_ram_;
  RamBudget snapshot_ram_;
  ByGroup<Group> groups_;
  std::vector<StateId> free_snapshot_slots_;
  bool room_changed_ = false;  ///< Since `copy_ahead` last looked.
  TimeShare waiting_for_copies_;
  std::chrono::duration<double> page_compute_time_{};
  std::int64_t clock_ = 0;

  std::uint64_t ram_ceiling_ = 0;  ///< For all groups together, from what the machine has free.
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
