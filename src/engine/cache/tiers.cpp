#include "engine/cache/tiers.h"

#include <algorithm>
#include <chrono>
#include <ranges>
#include <tuple>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton {
namespace {

constexpr int hasty_copying_parts = 50;
constexpr std::chrono::milliseconds hasty_copying_burst{50};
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
      pages_{.bytes = engine.page_bytes(),
             .owners = std::vector<CacheEntry*>(engine.limits().pages),
             .ram_limit = options.ram_bytes},
      snapshots_{.bytes = engine.state_bytes(),
                 .owners = std::vector<CacheEntry*>(engine.limits().states),
                 .ram_limit = options.snapshot_bytes},
      hasty_copying_(hasty_copying_parts, hasty_copying_burst) {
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
  for (const CacheEntry* entry : pages_.owners) {
    if (entry != nullptr && entry->slot) {
      engine_.pool().drop(*entry->slot);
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

CacheTiers::Kind& CacheTiers::kind_of(const CacheEntry& entry) {
  return entry.label.is_snapshot() ? snapshots_ : pages_;
}

// Entries.

void CacheTiers::hold(CacheEntry& entry, int slot) {
  KAMERTON_ASSERT(!entry.slot);
  entry.slot = slot;
  entry.copied_ahead = false;
  kind_of(entry).owners[slot] = &entry;
  if (!entry.label.is_snapshot()) {
    engine_.pool().retain(slot);
    ++device_pages_;
  }
  room_changed_ = true;
}

bool CacheTiers::hold_in_ram(CacheEntry& entry, SequenceId id) {
  return export_now(entry, id);
}

void CacheTiers::touch(CacheEntry& entry) {
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  const std::vector<CacheEntry*> path = PrefixTree::path_to(&entry);
  clock_ = std::max<std::int64_t>(clock_ + std::ssize(path), now.count());
  std::int64_t used = clock_;
  std::uint64_t bytes = 0;  // An entry is of no use on a disk that cannot hold its ancestors too.
  for (CacheEntry* step : path) {
    bytes += kind_of(*step).bytes;
    step->used = used--;
    step->lasting |= entry.label.end >= lasting_tokens;
    if (step->on_disk) {
      disk_->touch(step->label.id, step->used);
    } else if (disk_ && step->lasting && bytes <= disk_->capacity() &&
               !std::exchange(step->awaits_disk, true)) {
      unsaved_.push_back(step->label.id);
    }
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

void CacheTiers::forget_if_nowhere(CacheEntry& entry) {
  if (!entry.slot && !entry.ram && !entry.on_disk) {
    forget(entry);
  }
}

// Transfers.

void CacheTiers::load_page(CacheEntry& entry) {
  const PageId page = engine_.pool().take();
  hold(entry, page);
  engine_.pool().drop(page);
  entry.loading = load(entry, page);
}

std::shared_ptr<Transfer> CacheTiers::load_state(CacheEntry& entry, SequenceId id) {
  return load(entry, id);
}

std::shared_ptr<Transfer> CacheTiers::load(const CacheEntry& entry, int slot) {
  // Snapshots are large, so only one loader's buffer grows to hold them.
  const std::size_t turn = entry.label.is_snapshot() ? 0 : entry.label.begin / page_tokens;
  Loader& loader = loaders_.at(turn % loaders_.size());
  auto transfer =
      loader.queue.add([this, &buffer = loader.buffer, slot, label = entry.label,
                        key = entry.key.cipher, ram = entry.ram, size = kind_of(entry).bytes] {
        if (!ram) {
          buffer.resize(std::max(buffer.size(), size));
          if (!disk_->read(label, key, std::span(buffer).first(size))) {
            return false;
          }
        }
        const auto bytes = std::span(ram ? *ram : buffer).first(size);
        if (label.is_snapshot()) {
          engine_.import_state(slot, bytes);
        } else {
          engine_.import_page(slot, bytes);
        }
        return true;
      });
  moves_.push_back({.id = entry.label.id, .transfer = transfer});
  return transfer;
}

std::function<bool()> CacheTiers::exporter(const CacheEntry& entry, int slot,
                                           std::shared_ptr<Bytes> bytes) {
  return [this, slot, label = entry.label, size = kind_of(entry).bytes, bytes = std::move(bytes)] {
    bytes->resize(size);
    if (label.is_snapshot()) {
      engine_.export_state(slot, *bytes);
    } else {
      engine_.export_page(slot, label.end - label.begin, *bytes);
    }
    return true;
  };
}

bool CacheTiers::export_now(CacheEntry& entry, int slot) {
  const auto bytes = std::make_shared<Bytes>();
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
  const auto bytes = std::make_shared<Bytes>();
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

// Room on the devices.

bool CacheTiers::evictable(const CacheEntry* entry) const {
  return entry != nullptr &&
         (entry->label.is_snapshot() || !engine_.pool().shared(entry->slot.value()));
}

bool CacheTiers::needs_copy(const CacheEntry& entry) const {
  // What is on disk is not copied again: the system keeps recent files in RAM by itself.
  if (entry.ram || entry.on_disk) {
    return false;
  }
  if (!entry.label.is_snapshot()) {
    return entry.lasting && (pages_.ram_limit > 0 || disk_);
  }
  // If the devices hold more snapshots than RAM may, RAM would add little but traffic.
  const std::uint64_t slots = engine_.limits().states - engine_.limits().segments;
  return slots * snapshots_.bytes < snapshots_.ram_limit;
}

bool CacheTiers::make_room(int pages, Haste haste) {
  room_changed_ |= engine_.free_pages() < pages;
  while (engine_.free_pages() < pages) {
    CacheEntry* oldest =
        least_recent(pages_.owners, [&](const CacheEntry* entry) { return evictable(entry); });
    if (oldest == nullptr) {
      return false;
    }
    const auto start = TimeShare::Clock::now();
    const bool keep = haste == Haste::none || hasty_copying_.allows(start);
    if (!keep) {
      cancel_copies_ahead();
    }
    evict(*oldest, keep);
    if (haste == Haste::generation) {
      hasty_copying_.spend(start, TimeShare::Clock::now());
    }
  }
  return true;
}

void CacheTiers::disown(PageId page) {
  while (owner(page) != nullptr) {
    evict(*owner(page), true);
  }
}

int CacheTiers::spare_pages() const {
  return static_cast<int>(std::ranges::count_if(
      pages_.owners, [&](const CacheEntry* entry) { return evictable(entry); }));
}

std::optional<StateId> CacheTiers::take_snapshot_slot() {
  collect();
  if (free_snapshot_slots_.empty()) {
    CacheEntry* oldest = least_recent(snapshots_.owners, [](const CacheEntry* entry) {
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
    std::ignore = export_now(entry, entry.slot.value());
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
  kind_of(entry).owners[slot] = nullptr;
  if (entry.label.is_snapshot()) {
    return_snapshot_slot(slot);
  } else {
    engine_.pool().drop(slot);
    --device_pages_;
  }
}

void CacheTiers::copy_ahead() {
  // A page's room cannot be taken during its copy, so slow copies would hold up generation too.
  if (room_changed_ && hasty_copying_.allows(TimeShare::Clock::now())) {
    room_changed_ = false;
    const int step_pages = divide_up(engine_.limits().rows, page_tokens);
    copy_ahead(pages_, steps_ahead * step_pages - engine_.free_pages());
    copy_ahead(snapshots_, snapshots_ahead - static_cast<int>(free_snapshot_slots_.size()));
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

void CacheTiers::copy_ahead(Kind& kind, int count) {
  if (count <= 0 || kind.bytes == 0) {
    return;
  }
  std::vector<CacheEntry*> next;
  std::ranges::copy_if(kind.owners, std::back_inserter(next),
                       [&](const CacheEntry* entry) { return evictable(entry); });
  const std::uint64_t affordable =
      std::min(kind.ram_limit, ram_ceiling_) / in_transit_parts / kind.bytes;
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
  Kind& kind = kind_of(entry);
  if (SharedBytes old = std::exchange(entry.ram, std::move(bytes))) {
    kind.ram_used -= kind.bytes;
    if (kind.bytes >= measuring_step) {
      // Handing so much back to the system takes longer than a GPU's step.
      exports_.add([old = std::move(old)] { return true; });
    }
  }
  if (entry.ram) {
    kind.ram_used += kind.bytes;
    unmeasured_bytes_ += kind.bytes;
  }
}

void CacheTiers::measure_ram() {
  ram_ceiling_ = (ram_bytes() + engine_.placement().host->memory().free) / 2;
  unmeasured_bytes_ = 0;
}

void CacheTiers::trim_ram() {
  if (unmeasured_bytes_ >= measuring_step) {
    measure_ram();
  }
  const auto too_full = [&](const Kind& kind) {
    return kind.ram_used > kind.ram_limit || ram_bytes() > ram_ceiling_;
  };
  while (too_full(pages_) || too_full(snapshots_)) {
    CacheEntry* oldest = nullptr;
    for (auto& [id, entry] : tree_.entries()) {
      if (entry.ram && too_full(kind_of(entry)) &&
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
