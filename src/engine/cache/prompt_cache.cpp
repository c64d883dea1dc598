#include "engine/cache/prompt_cache.h"

#include <algorithm>
#include <chrono>
#include <tuple>
#include <utility>

#include "base/error.h"

namespace kamerton {
namespace {

std::mt19937_64 seeded_generator() {
  std::random_device source;
  std::seed_seq seeds{source(), source(), source(), source()};
  return std::mt19937_64(seeds);
}

CacheTier nearest_tier(const CacheEntry& entry) {
  if (entry.slot) {
    return CacheTier::device;
  }
  return entry.ram ? CacheTier::ram : CacheTier::disk;
}

}  // namespace

/// References that keep pages on the devices for a while.
class PromptCache::Pins {
 public:
  explicit Pins(Engine& engine) : engine_(engine) {}
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;
  ~Pins() {
    for (const auto& [group, page] : pages_) {
      engine_.pool(group).drop(page);
    }
  }

  void add(CacheSlot page) {
    pages_.push_back(page);
    engine_.pool(page.group).retain(page.id);
  }
  /// Adds a page that was free, of which there must be one.
  PageId take(CacheGroup group) {
    return pages_.emplace_back(CacheSlot{group, engine_.pool(group).take()}).id;
  }

 private:
  Engine& engine_;
  std::vector<CacheSlot> pages_;
};

Restoration::Status Restoration::poll() {
  for (; !loads_.empty(); loads_.pop_back()) {
    if (!loads_.back()->over()) {
      return Status::pending;
    }
    if (const auto outcome = loads_.back()->outcome(); outcome != Transfer::Outcome::done) {
      abandon();
      return outcome == Transfer::Outcome::starved ? Status::starved : Status::lost;
    }
  }
  return Status::complete;
}

void Restoration::wait() const {
  if (!loads_.empty()) {
    std::ignore = loads_.back()->over(std::chrono::milliseconds(2));
  }
}

void Restoration::abandon() const {
  // Pages belong to the cache, and other sequences may be waiting for them.
  if (state_load_) {
    state_load_->cancel();
  }
}

PromptCache::PromptCache(Engine& engine, const PromptCacheOptions& options)
    : engine_(engine),
      tree_(engine.layout()),
      tiers_(engine, tree_, options),
      random_(seeded_generator()) {}

ScopeKeys PromptCache::keys_of(const CacheScope& scope) const {
  return tiers_.disk() != nullptr ? tiers_.disk()->keys_of(scope) : derive_scope_keys({}, 0, scope);
}

// Restoring.

Restoration PromptCache::restore(SequenceId id, const ScopeKeys& keys,
                                 std::span<const Token> tokens) {
  tiers_.collect();
  while (true) {
    const PrefixTree::Match match = tree_.match(keys, tokens);
    const std::size_t known = tree_.entries().size();
    Restoration restoration;
    restoration.hit_ = {.shared = match.shared, .restored = match.usable};
    if (match.usable == 0 ||
        restore_path(id, keys, tokens.first(match.usable), *match.entry, restoration)) {
      return restoration;
    }
    if (tree_.entries().size() == known) {  // Nothing was lost, so the devices have no room.
      Restoration none;
      none.hit_.shared = match.shared;
      return none;
    }
  }
}

bool PromptCache::restore_path(SequenceId id, const ScopeKeys& keys, std::span<const Token> tokens,
                               CacheEntry& last, Restoration& restoration) {
  tiers_.touch(last);
  // Making room may forget entries, so they are held by id from here on.
  const EntryId last_id = last.label.id;
  ByGroup<std::vector<EntryId>> entries;
  Pins pins(engine_);
  const auto need = [&](const CacheEntry& entry) {
    restoration.hit_.tier = std::max(restoration.hit_.tier, nearest_tier(entry));
    entries[entry.label.group].push_back(entry.label.id);
    if (entry.slot && !entry.label.is_snapshot()) {
      pins.add({entry.label.group, *entry.slot});
    }
  };
  const int window = engine_.layout().window();
  const int behind = first_window_page(window, static_cast<int>(tokens.size()));
  for (const CacheEntry* entry : PrefixTree::path_to(&last)) {
    need(*entry);
    if (window > 0 && !entry->label.is_snapshot() && entry->label.begin >= behind * page_tokens) {
      CacheEntry& window_page = *entry->window_page(keys);
      tiers_.touch_window_page(window_page, true);
      need(window_page);
    }
  }

  ByGroup<std::vector<PageId>> pages{.windowed = std::vector(behind, no_page)};
  for (const CacheGroup group : paged_groups) {
    if (!restore_pages(entries[group], pins, pages[group], restoration)) {
      return false;
    }
  }
  if (engine_.recurrent()) {
    CacheEntry* snapshot = tree_.find(last_id);
    if (snapshot == nullptr) {
      return false;
    }
    if (snapshot->slot) {
      engine_.copy_slot(CacheGroup::recurrent, {*snapshot->slot, id});
    } else {
      restoration.state_load_ = restoration.loads_.emplace_back(tiers_.load(*snapshot, id));
    }
  }
  std::ranges::reverse(restoration.loads_);
  engine_.adopt(id, tokens, {.full = pages.full, .windowed = pages.windowed});
  return true;
}

bool PromptCache::restore_pages(std::span<const EntryId> entries, Pins& pins,
                                std::vector<PageId>& pages, Restoration& restoration) {
  for (const EntryId id : entries) {
    const CacheEntry* before = tree_.find(id);
    // Conversations that take turns on the devices each come back, so none is dropped for another.
    const bool has_room =
        before != nullptr &&
        (before->slot || tiers_.make_room(before->label.group, 1, CacheTiers::Eviction::keeps_all));
    CacheEntry* entry = has_room ? tree_.find(id) : nullptr;
    if (entry == nullptr) {
      return false;
    }
    if (!entry->slot) {
      tiers_.load_page(*entry);
    }
    if (entry->loading) {
      restoration.loads_.push_back(entry->loading);
    }
    pins.add({entry->label.group, pages.emplace_back(entry->slot.value())});
  }
  return true;
}

int PromptCache::pages_in_use(const ScopeKeys& keys, std::span<const Token> tokens) {
  const PrefixTree::Match match = tree_.match(keys, tokens);
  const auto in_use = [&](const CacheEntry* entry) {
    return !entry->label.is_snapshot() && entry->slot &&
           engine_.pool(CacheGroup::full).shared(*entry->slot) &&
           entry->label.begin + page_tokens <= match.usable;
  };
  return static_cast<int>(std::ranges::count_if(PrefixTree::path_to(match.entry), in_use));
}

// Storing.

void PromptCache::store(const ScopeKeys& keys, const Prefix& prefix) {
  const Sequences& sequences = engine_.sequences();
  const int cached = sequences.cached(prefix.sequence);
  KAMERTON_ASSERT(engine_.recurrent() && !prefix.snapshot ? prefix.length == cached
                                                          : prefix.length <= cached);
  if (prefix.length < (engine_.recurrent() ? first_snapshot : 1) &&
      std::ranges::none_of(engine_.tokens(prefix.sequence).first(prefix.length), is_media)) {
    KAMERTON_ASSERT(!prefix.snapshot);
    return;
  }
  // All that makes room comes first, since it may forget entries.
  Prefix whole = prefix;
  if (engine_.recurrent() && !whole.snapshot) {
    whole.snapshot = tiers_.take_snapshot_slot();
    if (whole.snapshot) {
      engine_.copy_slot(CacheGroup::recurrent, {prefix.sequence, *whole.snapshot});
    }
  }
  ByGroup<PageId> last_pages;
  Pins copies(engine_);
  for (const CacheGroup group : sequences.groups()) {
    PageId& page = last_pages[group];
    page = sequences.pages(prefix.sequence, group)[(prefix.length - 1) / page_tokens];
    // The sequence has written on in that page. A prefix on disk is found only by an entry that
    // ends where it does.
    if (prefix.length < cached && prefix.length % page_tokens != 0) {
      if (!tiers_.make_room(group, 1)) {
        if (whole.snapshot) {
          tiers_.return_snapshot_slot(*whole.snapshot);
        }
        return;
      }
      const PageId own = copies.take(group);
      engine_.copy_slot(group, {.from = std::exchange(page, own), .to = own});
    }
  }

  CacheEntry& page = store_pages(keys, whole, last_pages.full);
  CacheEntry* snapshot = engine_.recurrent() ? snapshot_entry(page, keys, whole) : nullptr;
  tiers_.touch(snapshot != nullptr ? *snapshot : page);
  if (sequences.window() > 0) {
    store_window(page, keys, whole, last_pages.windowed);
  }
  tiers_.collect();
}

CacheEntry& PromptCache::store_pages(const ScopeKeys& keys, const Prefix& prefix,
                                     PageId last_page) {
  const auto tokens = engine_.tokens(prefix.sequence).first(prefix.length);
  const auto pages = engine_.sequences().pages(prefix.sequence);
  CacheEntry* entry = &tree_.root();
  for (int begin = 0; begin < prefix.length; begin += page_tokens) {
    const int end = std::min(begin + page_tokens, prefix.length);
    entry =
        &page_entry(*entry, keys, tokens.first(end).subspan(begin),
                    end == prefix.length ? last_page : pages[begin / page_tokens], prefix.exact);
  }
  return *entry;
}

void PromptCache::store_window(CacheEntry& last, const ScopeKeys& keys, const Prefix& prefix,
                               PageId last_page) {
  const auto pages = engine_.sequences().pages(prefix.sequence, CacheGroup::windowed);
  const int first_lasting =
      first_window_page(engine_.layout().window(), prefix.length - prefix.length % page_tokens);
  for (CacheEntry* page : PrefixTree::path_to(&last)) {
    const int index = page->label.begin / page_tokens;
    const CacheSlot own{CacheGroup::windowed, page == &last ? last_page : pages[index]};
    CacheEntry* entry = own.id != no_page ? page->window_page(keys) : nullptr;
    // The page's entry may be another sequence's, and go on beyond this one.
    if (entry == nullptr && own.id != no_page && tiers_.owner(own) == nullptr &&
        page->label.end <= prefix.length) {
      entry = &tree_.add(*page, own.group, random_(), keys.own, page->label.end, page->tokens);
      tiers_.hold(*entry, own.id);
    }
    if (entry != nullptr) {
      tiers_.touch_window_page(*entry, prefix.resumable && index >= first_lasting);
    }
  }
}

CacheEntry& PromptCache::page_entry(CacheEntry& parent, const ScopeKeys& keys,
                                    std::span<const Token> tokens, PageId page,
                                    PositionRange exact) {
  if (CacheEntry* owner = tiers_.owner({CacheGroup::full, page})) {
    return *owner;
  }
  const int begin = parent.label.end;
  const int end = begin + static_cast<int>(tokens.size());
  const bool must_be_own = std::max(begin, exact.begin) < std::min(end, exact.end);
  std::vector<CacheEntry*> outgrown;
  for (CacheEntry* sibling : parent.children) {
    if (sibling->label.group != CacheGroup::full || !sibling->open_to(keys)) {
      continue;
    }
    const int reach = begin + shared_length(sibling->tokens, tokens);
    // A longer page stands in for this one only if it has its window page already.
    const bool serves = sibling->label.end == end || engine_.layout().window() == 0 ||
                        sibling->window_page(keys) != nullptr;
    if (reach == end && serves && !must_be_own) {
      return *sibling;
    }
    // On disk, a longer entry could not stand in for it.
    const bool marks_an_end = sibling->on_disk || sibling->awaits_disk;
    if (reach == sibling->label.end && reach < end && sibling->children.empty() &&
        sibling->scope == keys.own && !marks_an_end) {
      outgrown.push_back(sibling);
    }
  }
  for (CacheEntry* sibling : outgrown) {
    tiers_.forget(*sibling);
  }
  CacheEntry& entry = tree_.add(parent, CacheGroup::full, random_(), keys.own, end, tokens);
  tiers_.hold(entry, page);
  return entry;
}

CacheEntry* PromptCache::snapshot_entry(CacheEntry& parent, const ScopeKeys& keys,
                                        const Prefix& prefix) {
  for (CacheEntry* child : parent.children) {
    if (child->label.is_snapshot() && child->label.end == prefix.length && child->open_to(keys)) {
      if (prefix.snapshot) {
        tiers_.return_snapshot_slot(*prefix.snapshot);
      }
      return child;
    }
  }
  CacheEntry& entry =
      tree_.add(parent, CacheGroup::recurrent, random_(), keys.own, prefix.length, {});
  if (prefix.snapshot) {
    tiers_.hold(entry, *prefix.snapshot);
  } else if (!tiers_.hold_in_ram(entry, prefix.sequence)) {
    tiers_.forget(entry);
    return nullptr;
  }
  return &entry;
}

}  // namespace kamerton
