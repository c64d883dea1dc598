#include "engine/cache/tiers.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <ranges>
#include <tuple>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton {
namespace {

/// The engine's thread may spend one part in so many of its time waiting for copies to RAM.
constexpr int waiting_parts = 50;
constexpr std::chrono::milliseconds waiting_burst{50};
/// A wait does not count towards that share if recomputing the page takes this many times as long.
constexpr int worthwhile_ratio = 16;
/// Free memory is read again whenever this much has been added to RAM.
constexpr std::uint64_t measuring_step = std::uint64_t{16} << 20U;
constexpr std::uint64_t most_unwritten_bytes = std::uint64_t{128} << 20U;
/// Bytes on their way to RAM or disk may add this share to what RAM may hold.
constexpr std::uint64_t in_transit_parts = 4;
/// Copies to RAM stay ahead of this many steps' need for pages, and of this many snapshots.
constexpr int steps_ahead = 2;
constexpr int snapshots_ahead = 2;

/// The least recently used of those that `accept` takes, or null.
CacheEntry* least_recent(std::span<CacheEntry* const> entries, const auto& accept) {
  CacheEntry* oldest = nullptr;
  for (CacheEntry* entry : entries) {
    if (accept(entry) && (oldest == nullptr || entry->used < oldest->used)) {
      oldest = entry;
    }
  }
  return oldest;
}

}  // namespace

CacheTiers::CacheTiers(Engine& engine, PrefixTree& tree, const PromptCacheOptions& options)
    : engine_(engine),
      tree_(tree),
      page_ram_{.limit = options.ram_bytes},
      snapshot_ram_{.limit = options.snapshot_bytes},
      waiting_for_copies_(waiting_parts, waiting_burst) {
  for (const CacheGroup id : cache_groups) {
    Group& group = groups_[id];
    group.bytes = engine.layout().slot_bytes(id);
    group.owners.resize(engine.limits().slots(id));
    group.ram = id == CacheGroup::recurrent ? &snapshot_ram_ : &page_ram_;
  }
  for (StateId slot = engine.limits().states - 1; slot >= engine.limits().segments; --slot) {
    free_snapshot_slots_.push_back(slot);
  }
  measure_ram();
  if (options.disk) {
    open_disk(*options.disk);
  }
}

CacheTiers::~CacheTiers() {
  for (const Move& move : moves_) {
    move.transfer->cancel();
  }
  for (const CacheGroup group : paged_groups) {
    for (const CacheEntry* entry : groups_[group].owners) {
      if (entry != nullptr && entry->slot) {
        engine_.pool(group).drop(*entry->slot);
      }
    }
  }
}

void CacheTiers::open_disk(const DiskOptions& options) {
  std::vector<DiskTier::Stored> stored;
  try {
    disk_ = std::make_unique<DiskTier>(
        options, std::min(most_unwritten_bytes, ram_ceiling_ / in_transit_parts));
    stored = disk_->list();
  } catch (const Error& error) {
    disk_.reset();
    log::warning("prompts will not be saved to disk: {}", error.what());
    return;
  }
  for (const auto& [label, used] : stored) {
    if (CacheEntry* entry = tree_.add_locked(label)) {
      entry->used = used;
      entry->on_disk = true;
      entry->lasting = true;
      clock_ = std::max(clock_, used);
    } else {
      disk_->erase(label.id);
    }
  }
}

// Entries.

void CacheTiers::hold(CacheEntry& entry, SlotId slot) {
  KAMERTON_ASSERT(!entry.slot);
  entry.slot = slot;
  entry.copied_ahead = false;
  group_of(entry).owners[slot] = &entry;
  ++group_of(entry).held;
  if (!entry.label.is_snapshot()) {
    engine_.pool(entry.label.group).retain(slot);
  }
  room_changed_ = true;
}

void CacheTiers::touch(CacheEntry& entry) {
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  const std::vector<CacheEntry*> path = PrefixTree::path_to(&entry);
  clock_ = std::max<std::int64_t>(clock_ + std::ssize(path), now.count());
  std::int64_t used = clock_;
  // An entry is of no use on a disk that cannot hold its ancestors and their window too.
  const int window = engine_.layout().window();
  const bool lasts =
      entry.label.end >= lasting_tokens || std::ranges::any_of(path, [](const CacheEntry* step) {
        return std::ranges::any_of(step->tokens, is_media);
      });
  std::uint64_t bytes = 0;
  for (CacheEntry* step : path) {
    bytes += group_of(*step).bytes + (step->label.begin < window ? groups_.windowed.bytes : 0);
    step->used = used--;
    step->lasting |= lasts;
    renew_on_disk(*step, disk_ && bytes <= disk_->capacity());
  }
}

void CacheTiers::touch_window_page(CacheEntry& entry, bool last) {
  const CacheEntry& page = *entry.parent;
  entry.used = page.used - 1;
  entry.lasting |= last && page.lasting;
  renew_on_disk(entry, page.on_disk || page.awaits_disk);
}

void CacheTiers::renew_on_disk(CacheEntry& entry, bool fits) {
  if (entry.on_disk) {
    disk_->touch(entry.label.id, entry.used);
  } else if (entry.lasting && fits && !std::exchange(entry.awaits_disk, true)) {
    unsaved_.push_back(entry.label.id);
  }
}

void CacheTiers::forget(CacheEntry& entry) {
  for (CacheEntry* item : PrefixTree::subtree(entry)) {
    release_slot(*item);
    set_ram(*item, nullptr);
    if (item->on_disk) {
      disk_->erase(item->label.id);
    }
    tree_.erase_leaf(*item);
  }
}

bool CacheTiers::is_kept(const CacheEntry& entry) const {
  // No budget bounds the pages that are empty, so RAM holds only those that lead somewhere.
  const bool dead_end = groups_[entry.label.group].bytes == 0 && entry.children.empty();
  return entry.slot || entry.on_disk || (entry.ram && !dead_end);
}

void CacheTiers::forget_if_nowhere(CacheEntry& entry) {
  for (CacheEntry* next = &entry; next != &tree_.root() && !is_kept(*next);) {
    forget(*std::exchange(next, next->parent));
  }
}

// Transfers.

void CacheTiers::load_page(CacheEntry& entry) {
  PagePool& pool = engine_.pool(entry.label.group);
  const PageId page = pool.take();
  hold(entry, page);
  pool.drop(page);
  entry.loading = load(entry, page);
}

std::shared_ptr<Transfer> CacheTiers::load(const CacheEntry& entry, SlotId slot) {
  // Snapshots are large, so only one loader's buffer grows to hold them.
  const std::size_t turn = entry.label.is_snapshot() ? 0 : entry.label.begin / page_tokens;
  Loader& loader = loaders_.at(turn % loaders_.size());
  auto transfer =
      loader.queue.add([this, &buffer = loader.buffer, slot, label = entry.label,
                        key = entry.key.cipher, ram = entry.ram, size = group_of(entry).bytes] {
        if (!ram) {
          buffer.resize(std::max(buffer.size(), size));
          if (!disk_->read(label, key, std::span(buffer).first(size))) {
            return false;
          }
        }
        engine_.import_slot({label.group, slot}, std::span(ram ? *ram : buffer).first(size));
        return true;
      });
  moves_.push_back({.id = entry.label.id, .transfer = transfer});
  return transfer;
}

std::function<bool()> CacheTiers::exporter(const CacheEntry& entry, SlotId slot,
                                           std::shared_ptr<Bytes> bytes) {
  return [this, slot, label = entry.label, size = group_of(entry).bytes, bytes = std::move(bytes)] {
    bytes->resize(size);
    engine_.export_slot({label.group, slot}, label.end - label.begin, *bytes);
    return true;
  };
}

bool CacheTiers::hold_in_ram(CacheEntry& entry, SlotId slot) {
  const std::shared_ptr<Bytes> bytes = group_of(entry).buffers.take();
  Transfer transfer(exporter(entry, slot, bytes));
  transfer.run();
  const bool done = transfer.outcome() == Transfer::Outcome::done;
  if (done) {
    set_ram(entry, bytes);
  } else {
    measure_ram();
  }
  return done;
}

void CacheTiers::start_export(CacheEntry& entry, Destination destination) {
  const std::shared_ptr<Bytes> bytes = group_of(entry).buffers.take();
  entry.saving = exports_.add(exporter(entry, entry.slot.value(), bytes));
  moves_.push_back({entry.label.id, destination, entry.saving, bytes});
}

void CacheTiers::collect() {
  const auto over = std::ranges::stable_partition(
      moves_, [](const Move& move) { return !move.transfer->over(); });
  const std::vector<Move> finished(std::make_move_iterator(over.begin()),
                                   std::make_move_iterator(over.end()));
  moves_.erase(over.begin(), over.end());
  for (const Move& move : finished) {
    finish(move);
  }
  for (const EntryId id : disk_ ? disk_->take_lost() : std::vector<EntryId>()) {
    if (CacheEntry* entry = tree_.find(id); entry != nullptr && entry->on_disk) {
      entry->on_disk = false;
      forget_if_nowhere(*entry);
    }
  }
  trim_ram();
}

void CacheTiers::finish(const Move& move) {
  using Outcome = Transfer::Outcome;
  const Outcome outcome = move.transfer->outcome();
  saving_to_disk_ = saving_to_disk_ && move.destination != Destination::disk;
  CacheEntry* entry = tree_.find(move.id);
  if (entry == nullptr) {
    return;
  }
  if (move.destination == Destination::device) {
    const bool is_page = std::exchange(entry->loading, nullptr) != nullptr;
    if (outcome == Outcome::damaged) {
      log::info("the cache's file for token {} is missing or damaged; computing it again",
                entry->label.begin);
      forget(*entry);
    } else if (is_page && outcome == Outcome::done) {
      set_ram(*entry, nullptr);
    } else if (is_page) {
      release_slot(*entry);
      forget_if_nowhere(*entry);
    }
    return;
  }
  entry->saving = nullptr;
  if (outcome == Outcome::starved) {
    entry->awaits_disk = false;
    measure_ram();
  } else if (outcome == Outcome::done && move.destination == Destination::ram) {
    set_ram(*entry, move.bytes);
  } else if (outcome == Outcome::done) {
    write_to_disk(*entry, move.bytes);
  } else if (move.destination == Destination::disk) {
    unsaved_.push_front(move.id);
  }
}

void CacheTiers::save_some() {
  collect();
  while (!unsaved_.empty() && !saving_to_disk_ && disk_->has_room()) {
    CacheEntry* entry = tree_.find(unsaved_.front());
    if (entry != nullptr && entry->awaits_disk) {
      if (entry->ram) {
        write_to_disk(*entry, entry->ram);
      } else if (entry->loading || entry->saving) {
        return;
      } else {
        start_export(*entry, Destination::disk);
        saving_to_disk_ = true;
      }
    }
    unsaved_.pop_front();
  }
}

void CacheTiers::save_all() {
  if (!disk_) {
    return;
  }
  while (unsaved()) {
    save_some();
    if (moves_.empty()) {
      disk_->wait();
    } else {
      moves_.front().transfer->wait();
    }
  }
  disk_->wait();
}

void CacheTiers::write_to_disk(CacheEntry& entry, SharedBytes bytes) {
  disk_->write(entry.label, entry.key.cipher, entry.used, std::move(bytes));
  entry.on_disk = true;
  entry.awaits_disk = false;
}

// Outlasting the engine.

ParkedCache CacheTiers::park() {
  for (const Move& move : moves_) {
    move.transfer->wait();
  }
  collect();
  measure_ram();
  // From the most recently used, so that parents come before their children.
  std::multimap<std::int64_t, EntryId, std::greater<>> held;
  for (const auto& [id, entry] : tree_.entries()) {
    const bool passing =
        entry.label.group == CacheGroup::windowed && !entry.lasting && entry.parent->lasting;
    if (entry.slot && !entry.ram && !entry.on_disk && !passing) {
      held.emplace(entry.used, id);
    }
  }
  for (const auto& [used, id] : held) {
    CacheEntry* entry = tree_.find(id);
    if (entry != nullptr && group_of(*entry).ram->limit > 0 &&
        hold_in_ram(*entry, entry->slot.value())) {
      trim_ram();
      // It was the oldest there, and the rest are older.
      if (entry = tree_.find(id); entry != nullptr && !entry->ram && !entry->label.is_snapshot()) {
        break;
      }
    }
  }

  ParkedCache parked;
  std::vector<const CacheEntry*> open{&tree_.root()};
  while (!open.empty()) {
    const CacheEntry* parent = open.back();
    open.pop_back();
    for (const CacheEntry* entry : parent->children) {
      if (entry->scope && (entry->ram || entry->on_disk)) {
        const SharedBytes bytes = entry->on_disk ? nullptr : entry->ram;
        parked.entries.push_back({entry->label, entry->used, *entry->scope, entry->key,
                                  entry->tokens, entry->lasting, bytes});
        parked.bytes += bytes ? bytes->size() : 0;
        open.push_back(entry);
      }
    }
  }
  return parked;
}

void CacheTiers::unpark(const ParkedCache& parked) {
  for (const ParkedCache::Entry& kept : parked.entries) {
    CacheEntry* entry = tree_.find(kept.label.id);
    if (entry == nullptr && kept.bytes) {
      entry = tree_.add_locked(kept.label);
    }
    if (entry != nullptr && entry->label == kept.label) {
      entry->used = std::max(entry->used, kept.used);
      entry->scope = kept.scope;
      entry->key = kept.key;
      entry->tokens = kept.tokens;
      entry->lasting |= kept.lasting;
      set_ram(*entry, kept.bytes);
      clock_ = std::max(clock_, entry->used);
    }
  }
  measure_ram();
  trim_ram();
}

// Room on the devices.

bool CacheTiers::evictable(const CacheEntry* entry) const {
  return entry != nullptr && (entry->label.is_snapshot() ||
                              !engine_.pool(entry->label.group).shared(entry->slot.value()));
}

bool CacheTiers::needs_copy(const CacheEntry& entry) const {
  // What is on disk is not copied again: the system keeps recent files in RAM by itself.
  if (entry.ram || entry.on_disk) {
    return false;
  }
  if (!entry.label.is_snapshot()) {
    return entry.lasting && (page_ram_.limit > 0 || disk_);
  }
  // If the devices hold more snapshots than RAM may, RAM would add little but traffic.
  const std::uint64_t slots = engine_.limits().states - engine_.limits().segments;
  return slots * groups_.recurrent.bytes < snapshot_ram_.limit;
}

CacheEntry* CacheTiers::next_to_evict(CacheGroup group) const {
  const std::span<CacheEntry* const> owners = groups_[group].owners;
  // A long prompt leaves many window pages behind, which must not push out the few that last.
  CacheEntry* dispensable =
      group != CacheGroup::windowed ? nullptr : least_recent(owners, [&](const CacheEntry* entry) {
        return evictable(entry) && !needs_copy(*entry);
      });
  return dispensable != nullptr
             ? dispensable
             : least_recent(owners, [&](const CacheEntry* entry) { return evictable(entry); });
}

bool CacheTiers::make_room(CacheGroup group, int pages, Eviction eviction) {
  using Clock = TimeShare::Clock;
  const PagePool& pool = engine_.pool(group);
  room_changed_ |= pool.free() < pages;
  while (pool.free() < pages) {
    CacheEntry* oldest = next_to_evict(group);
    if (oldest == nullptr) {
      return false;
    }
    const Clock::time_point start = Clock::now();
    const bool keep = eviction == Eviction::keeps_all || waiting_for_copies_.allows(start);
    if (!keep) {
      cancel_copies_ahead();
    }
    evict(*oldest, keep);
    const auto excess = Clock::now() - start - page_compute_time_ / worthwhile_ratio;
    if (eviction == Eviction::may_drop && excess > excess.zero()) {
      waiting_for_copies_.spend(start, start + std::chrono::duration_cast<Clock::duration>(excess));
    }
  }
  return true;
}

void CacheTiers::disown(CacheSlot page) {
  while (owner(page) != nullptr) {
    evict(*owner(page), true);
  }
}

int CacheTiers::spare_pages() const {
  return static_cast<int>(std::ranges::count_if(
      groups_.full.owners, [&](const CacheEntry* entry) { return evictable(entry); }));
}

std::optional<StateId> CacheTiers::take_snapshot_slot() {
  collect();
  if (free_snapshot_slots_.empty()) {
    CacheEntry* oldest = least_recent(groups_.recurrent.owners, [](const CacheEntry* entry) {
      return entry != nullptr && !entry->saving;
    });
    if (oldest == nullptr) {
      return std::nullopt;
    }
    evict(*oldest, true);
  }
  const StateId slot = free_snapshot_slots_.back();
  free_snapshot_slots_.pop_back();
  return slot;
}

void CacheTiers::evict(CacheEntry& entry, bool keep) {
  if (const std::shared_ptr<Transfer> busy = entry.loading ? entry.loading : entry.saving) {
    busy->cancel();
    collect();
    return;
  }
  if (keep && needs_copy(entry)) {
    std::ignore = hold_in_ram(entry, entry.slot.value());
  }
  release_slot(entry);
  forget_if_nowhere(entry);
  trim_ram();
}

void CacheTiers::release_slot(CacheEntry& entry) {
  if (!entry.slot) {
    return;
  }
  for (const std::shared_ptr<Transfer>& busy : {entry.loading, entry.saving}) {
    if (busy) {
      busy->cancel();
    }
  }
  const int slot = *entry.slot;
  entry.slot.reset();
  group_of(entry).owners[slot] = nullptr;
  --group_of(entry).held;
  if (entry.label.is_snapshot()) {
    return_snapshot_slot(slot);
  } else {
    engine_.pool(entry.label.group).drop(slot);
  }
}

void CacheTiers::copy_ahead() {
  // A page's room cannot be taken during its copy, so slow copies would hold up the engine too.
  if (room_changed_ && waiting_for_copies_.allows(TimeShare::Clock::now())) {
    room_changed_ = false;
    const int step_pages = divide_up(engine_.limits().rows, page_tokens);
    for (const CacheGroup group : engine_.sequences().groups()) {
      copy_ahead(groups_[group], steps_ahead * step_pages - engine_.pool(group).free());
    }
    copy_ahead(groups_.recurrent, snapshots_ahead - static_cast<int>(free_snapshot_slots_.size()));
  }
}

void CacheTiers::cancel_copies_ahead() {
  // From the last, so that none begins while an earlier one is waited for.
  for (const Move& move : std::views::reverse(moves_)) {
    if (move.destination == Destination::ram) {
      move.transfer->cancel();
    }
  }
}

void CacheTiers::copy_ahead(Group& group, int count) {
  if (count <= 0 || group.bytes == 0) {
    return;
  }
  std::vector<CacheEntry*> next;
  std::ranges::copy_if(group.owners, std::back_inserter(next),
                       [&](const CacheEntry* entry) { return evictable(entry); });
  const std::uint64_t affordable =
      std::min(group.ram->limit, ram_ceiling_) / in_transit_parts / group.bytes;
  const auto soon = std::span(next).first(
      std::min<std::uint64_t>({static_cast<std::uint64_t>(count), affordable, next.size()}));
  std::ranges::partial_sort(next, next.begin() + std::ssize(soon), {}, &CacheEntry::used);
  for (CacheEntry* entry : soon) {
    if (needs_copy(*entry) && !entry->loading && !entry->saving &&
        !std::exchange(entry->copied_ahead, true)) {
      start_export(*entry, Destination::ram);
    }
  }
}

// Room in RAM.

void CacheTiers::set_ram(CacheEntry& entry, SharedBytes bytes) {
  Group& group = group_of(entry);
  if (SharedBytes old = std::exchange(entry.ram, std::move(bytes))) {
    group.ram->used -= group.bytes;
    if (group.bytes >= measuring_step) {
      // Handing so much back to the system takes longer than a GPU's step.
      exports_.add([old = std::move(old)] { return true; });
    }
  }
  if (entry.ram) {
    group.ram->used += group.bytes;
    unmeasured_bytes_ += group.bytes;
  }
}

void CacheTiers::measure_ram() {
  ram_ceiling_ = (ram_bytes() + engine_.placement().host->memory().free) / 2;
  unmeasured_bytes_ = 0;
  for (const CacheGroup id : cache_groups) {
    Group& group = groups_[id];
    group.buffers.set_limit(std::min(group.ram->limit, ram_ceiling_) / in_transit_parts);
  }
}

void CacheTiers::trim_ram() {
  if (unmeasured_bytes_ >= measuring_step) {
    measure_ram();
  }
  const auto too_full = [&](const Group& group) {
    return group.ram->used > group.ram->limit || ram_bytes() > ram_ceiling_;
  };
  while (too_full(groups_.full) || too_full(groups_.recurrent)) {
    CacheEntry* oldest = nullptr;
    for (auto& [id, entry] : tree_.entries()) {
      if (entry.ram && too_full(group_of(entry)) &&
          (oldest == nullptr || entry.used < oldest->used)) {
        oldest = &entry;
      }
    }
    KAMERTON_ASSERT(oldest != nullptr);
    if (oldest->awaits_disk && disk_->has_room()) {
      write_to_disk(*oldest, oldest->ram);
    }
    set_ram(*oldest, nullptr);
    forget_if_nowhere(*oldest);
  }
}

}  // namespace kamerton
