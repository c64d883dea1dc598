#include "engine/cache/prompt_cache.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace kamerton {
namespace {

constexpr int hasty_copying_parts = 50;
constexpr std::chrono::milliseconds hasty_copying_burst{50};

std::mt19937_64 seeded_generator() {
  std::random_device source;
  std::seed_seq seeds{source(), source(), source(), source()};
  return std::mt19937_64(seeds);
}

/// An entry and its ancestors, from the first page on.
std::vector<CacheEntry*> path_to(CacheEntry* entry) {
  std::vector<CacheEntry*> path;
  for (; entry != nullptr && entry->parent != nullptr; entry = entry->parent) {
    path.push_back(entry);
  }
  std::ranges::reverse(path);
  return path;
}

/// References that keep pages on the devices for a while.
class Pins {
 public:
  explicit Pins(PagePool& pool) : pool_(pool) {}
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;
  ~Pins() {
    for (const PageId page : pages_) {
      pool_.drop(page);
    }
  }

  void add(PageId page) {
    pages_.push_back(page);
    pool_.retain(page);
  }
  [[nodiscard]] std::span<const PageId> pages() const { return pages_; }

 private:
  PagePool& pool_;
  std::vector<PageId> pages_;
};

}  // namespace

PromptCache::PromptCache(Engine& engine, const PromptCacheOptions& options)
    : engine_(engine),
      owners_(engine.limits().pages),
      pages_{.limit = options.ram_bytes},
      snapshots_{.limit = options.snapshot_bytes},
      hasty_copying_(hasty_copying_parts, hasty_copying_burst),
      random_(seeded_generator()) {
  if (options.disk) {
    open_disk(*options.disk);
  }
}

PromptCache::~PromptCache() {
  for (const CacheEntry* entry : owners_) {
    if (entry != nullptr && entry->page) {
      engine_.pool().drop(*entry->page);
    }
  }
}

void PromptCache::open_disk(const DiskOptions& options) {
  try {
    disk_ = std::make_unique<DiskTier>(options);
  } catch (const Error& error) {
    log::warning("prompts will not be saved to disk: {}", error.what());
    return;
  }
  for (const auto& [label, used] : disk_->list()) {
    if (CacheEntry* entry = tree_.add(label)) {
      entry->used = used;
      entry->on_disk = true;
      entry->lasting = true;
      clock_ = std::max(clock_, used);
    } else {
      disk_->erase(label.id);
    }
  }
}

// Restoring.

CacheHit PromptCache::restore(SequenceId id, std::span<const Token> tokens) {
  note_lost_files();
  while (true) {
    const PrefixTree::Match match = tree_.match(tokens, recurrent());
    CacheHit hit{.shared = match.shared, .restored = match.usable};
    const std::size_t known = tree_.entries().size();
    if (match.usable == 0 || restore_match(id, tokens.first(match.usable), match, hit.tier)) {
      return hit;
    }
    if (tree_.entries().size() == known) {
      return {.shared = match.shared};  // Nothing was lost, so the devices have no room.
    }
  }
}

bool PromptCache::restore_match(SequenceId id, std::span<const Token> tokens,
                                const PrefixTree::Match& match, CacheTier& tier) {
  touch(*match.entry);
  // Making room may forget entries, so they are held by id from here on.
  std::vector<EntryId> path;
  Pins present(engine_.pool());
  for (const CacheEntry* entry : path_to(match.entry)) {
    path.push_back(entry->label.id);
    if (entry->page) {
      present.add(*entry->page);
    }
  }
  Pins pages(engine_.pool());
  for (const EntryId page : std::span(path).first(path.size() - (recurrent() ? 1 : 0))) {
    if (!bring_to_device(page, tier)) {
      return false;
    }
    pages.add(tree_.find(page)->page.value());
  }
  std::optional<std::span<const std::byte>> state = std::span<const std::byte>();
  if (recurrent()) {
    CacheEntry* snapshot = tree_.find(path.back());
    state = snapshot != nullptr ? fetch(*snapshot, tier) : std::nullopt;
  }
  if (state) {
    engine_.adopt(id, tokens, pages.pages(), *state);
  }
  return state.has_value();
}

bool PromptCache::bring_to_device(EntryId id, CacheTier& tier) {
  if (const CacheEntry* entry = tree_.find(id); entry == nullptr || entry->page) {
    return entry != nullptr;
  }
  CacheEntry* entry = make_room(1) ? tree_.find(id) : nullptr;
  const auto bytes = entry != nullptr ? fetch(*entry, tier) : std::nullopt;
  if (!bytes) {
    return false;
  }
  const PageId page = engine_.pool().take();
  set_page(*entry, page);
  engine_.pool().drop(page);
  engine_.import_page(page, *bytes);
  set_ram(*entry, nullptr);
  return true;
}

std::optional<std::span<const std::byte>> PromptCache::fetch(CacheEntry& entry, CacheTier& tier) {
  tier = std::max(tier, entry.ram ? CacheTier::ram : CacheTier::disk);
  if (entry.ram) {
    return *entry.ram;
  }
  const std::size_t size = entry.label.is_snapshot() ? engine_.state_bytes() : engine_.page_bytes();
  read_buffer_.resize(std::max(read_buffer_.size(), size));
  const auto bytes = std::span(read_buffer_).first(size);
  if (disk_->read(entry.label, bytes)) {
    return bytes;
  }
  log::info("the cache's file for token {} is missing or damaged; computing it again",
            entry.label.begin());
  forget(entry);
  return std::nullopt;
}

int PromptCache::pages_in_use(std::span<const Token> tokens) {
  const PrefixTree::Match match = tree_.match(tokens, recurrent());
  return static_cast<int>(std::ranges::count_if(path_to(match.entry), [&](const CacheEntry* entry) {
    return entry->page && engine_.pool().shared(*entry->page) &&
           entry->label.begin() + page_tokens <= match.usable;
  }));
}

// Storing.

void PromptCache::store(SequenceId id, int length, PositionRange exact) {
  const Sequences& sequences = engine_.sequences();
  KAMERTON_ASSERT(recurrent() ? length == sequences.cached(id) : length <= sequences.cached(id));
  if (length < (recurrent() ? first_snapshot : 1)) {
    return;
  }
  note_lost_files();
  CacheEntry* entry = &tree_.root();
  for (int begin = 0; begin < length; begin += page_tokens) {
    const auto tokens = sequences.tokens(id).subspan(begin, std::min(page_tokens, length - begin));
    entry = &page_entry(*entry, tokens, sequences.pages(id)[begin / page_tokens], exact);
  }
  touch(recurrent() ? snapshot_entry(*entry, id, length) : *entry);
  trim_ram();
}

CacheEntry& PromptCache::page_entry(CacheEntry& parent, std::span<const Token> tokens, PageId page,
                                    PositionRange exact) {
  if (owners_[page] != nullptr) {
    return *owners_[page];
  }
  const int begin = parent.label.end;
  const int end = begin + static_cast<int>(tokens.size());
  const bool must_be_own = std::max(begin, exact.begin) < std::min(end, exact.end);
  std::vector<CacheEntry*> outgrown;
  for (CacheEntry* sibling : parent.children) {
    const int reach = begin + shared_length(sibling->label.tokens, tokens);
    if (reach == end && !must_be_own) {
      return *sibling;
    }
    if (!sibling->label.is_snapshot() && reach == sibling->label.end && reach < end &&
        sibling->children.empty()) {
      outgrown.push_back(sibling);
    }
  }
  for (CacheEntry* sibling : outgrown) {
    forget(*sibling);
  }
  CacheEntry& entry = add(parent, end, tokens);
  set_page(entry, page);
  return entry;
}

CacheEntry& PromptCache::snapshot_entry(CacheEntry& parent, SequenceId id, int position) {
  for (CacheEntry* child : parent.children) {
    if (child->label.is_snapshot() && child->label.end == position) {
      return *child;
    }
  }
  auto bytes = std::make_shared<std::vector<std::byte>>(engine_.state_bytes());
  engine_.export_state(id, *bytes);
  CacheEntry& entry = add(parent, position, {});
  set_ram(entry, std::move(bytes));
  return entry;
}

CacheEntry& PromptCache::add(CacheEntry& parent, int end, std::span<const Token> tokens) {
  CacheEntry* entry = tree_.add({.id = random_(),
                                 .parent = parent.label.id,
                                 .end = end,
                                 .tokens = {tokens.begin(), tokens.end()}});
  KAMERTON_ASSERT(entry != nullptr);
  return *entry;
}

void PromptCache::touch(CacheEntry& entry) {
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  const std::vector<CacheEntry*> path = path_to(&entry);
  clock_ = std::max<std::int64_t>(clock_ + std::ssize(path), now.count());
  std::int64_t used = clock_;
  for (CacheEntry* step : path) {
    step->used = used--;
    step->lasting |= entry.label.end >= lasting_tokens;
    if (step->on_disk) {
      disk_->touch(step->label.id, step->used);
    } else if (disk_ && step->lasting && !std::exchange(step->awaits_disk, true)) {
      unsaved_.push_back(step->label.id);
    }
  }
}

// Moving between the tiers.

bool PromptCache::make_room(int pages, Haste haste) {
  while (engine_.free_pages() < pages) {
    CacheEntry* oldest = nullptr;
    for (PageId page = 0; page < std::ssize(owners_); ++page) {
      CacheEntry* entry = owners_[page];
      if (entry != nullptr && !engine_.pool().shared(page) &&
          (oldest == nullptr || entry->used < oldest->used)) {
        oldest = entry;
      }
    }
    if (oldest == nullptr) {
      return false;
    }
    const auto start = TimeShare::Clock::now();
    leave_device(*oldest, haste == Haste::none || hasty_copying_.allows(start));
    if (haste == Haste::generation) {
      hasty_copying_.spend(start, TimeShare::Clock::now());
    }
  }
  return true;
}

void PromptCache::disown(PageId page) {
  if (owners_[page] != nullptr) {
    leave_device(*owners_[page], true);
  }
}

int PromptCache::spare_pages() const {
  int count = 0;
  for (PageId page = 0; page < std::ssize(owners_); ++page) {
    count += owners_[page] != nullptr && !engine_.pool().shared(page) ? 1 : 0;
  }
  return count;
}

bool PromptCache::save_one() {
  while (!unsaved_.empty() && disk_->has_room()) {
    CacheEntry* entry = tree_.find(unsaved_.front());
    unsaved_.pop_front();
    if (entry != nullptr && entry->awaits_disk) {
      write_to_disk(*entry, bytes_of(*entry));
      return true;
    }
  }
  return false;
}

void PromptCache::save_all() {
  if (!disk_) {
    return;
  }
  while (unsaved()) {
    if (!save_one()) {
      disk_->wait();
    }
  }
  disk_->wait();
}

PromptCache::Budget& PromptCache::budget_of(const CacheEntry& entry) {
  return entry.label.is_snapshot() ? snapshots_ : pages_;
}

void PromptCache::set_page(CacheEntry& entry, std::optional<PageId> page) {
  if (entry.page) {
    owners_[*entry.page] = nullptr;
    engine_.pool().drop(*entry.page);
    --device_pages_;
  }
  entry.page = page;
  if (page) {
    owners_[*page] = &entry;
    engine_.pool().retain(*page);
    ++device_pages_;
  }
}

void PromptCache::set_ram(CacheEntry& entry, SharedBytes bytes) {
  budget_of(entry).used -= entry.ram ? entry.ram->size() : 0;
  entry.ram = std::move(bytes);
  budget_of(entry).used += entry.ram ? entry.ram->size() : 0;
}

SharedBytes PromptCache::bytes_of(const CacheEntry& entry) {
  if (entry.ram) {
    return entry.ram;
  }
  auto bytes = std::make_shared<std::vector<std::byte>>(engine_.page_bytes());
  engine_.export_page(entry.page.value(), *bytes);
  return bytes;
}

void PromptCache::write_to_disk(CacheEntry& entry, SharedBytes bytes) {
  disk_->write(entry.label, entry.used, std::move(bytes));
  entry.on_disk = true;
  entry.awaits_disk = false;
}

void PromptCache::leave_device(CacheEntry& entry, bool keep) {
  // A page that is on disk is not copied again: the system keeps recent files in RAM by itself.
  if (keep && entry.lasting && !entry.on_disk && (pages_.limit > 0 || disk_)) {
    set_ram(entry, bytes_of(entry));
  }
  set_page(entry, std::nullopt);
  forget_if_nowhere(entry);
  trim_ram();
}

void PromptCache::trim_ram() {
  for (const Budget* budget : {&pages_, &snapshots_}) {
    while (budget->used > budget->limit) {
      CacheEntry* oldest = nullptr;
      for (auto& [id, entry] : tree_.entries()) {
        if (entry.ram && &budget_of(entry) == budget &&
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
}

void PromptCache::note_lost_files() {
  if (!disk_) {
    return;
  }
  for (const EntryId id : disk_->take_lost()) {
    if (CacheEntry* entry = tree_.find(id); entry != nullptr && entry->on_disk) {
      entry->on_disk = false;
      forget_if_nowhere(*entry);
    }
  }
}

void PromptCache::forget_if_nowhere(CacheEntry& entry) {
  if (!entry.page && !entry.ram && !entry.on_disk) {
    forget(entry);
  }
}

void PromptCache::forget(CacheEntry& entry) {
  for (CacheEntry* item : PrefixTree::subtree(entry)) {
    set_page(*item, std::nullopt);
    set_ram(*item, nullptr);
    if (item->on_disk) {
      disk_->erase(item->label.id);
    }
    tree_.erase_leaf(*item);
  }
}

}  // namespace kamerton
