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
  /// Adds a page that was free, of which there must be one.
  PageId take() { return pages_.emplace_back(pool_.take()); }
  [[nodiscard]] std::span<const PageId> pages() const { return pages_; }

 private:
  PagePool& pool_;
  std::vector<PageId> pages_;
};

}  // namespace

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
    : engine_(engine), tiers_(engine, tree_, options), random_(seeded_generator()) {}

ScopeKeys PromptCache::keys_of(const CacheScope& scope) const {
  return tiers_.disk() != nullptr ? tiers_.disk()->keys_of(scope) : derive_scope_keys({}, 0, scope);
}

// Restoring.

Restoration PromptCache::restore(SequenceId id, const ScopeKeys& keys,
                                 std::span<const Token> tokens) {
  tiers_.collect();
  while (true) {
    const PrefixTree::Match match = tree_.match(keys, tokens, recurrent());
    const std::size_t known = tree_.entries().size();
    Restoration restoration;
    restoration.hit_ = {.shared = match.shared, .restored = match.usable};
    if (match.usable == 0 ||
        restore_path(id, tokens.first(match.usable), *match.entry, restoration)) {
      return restoration;
    }
    if (tree_.entries().size() == known) {  // Nothing was lost, so the devices have no room.
      Restoration none;
      none.hit_.shared = match.shared;
      return none;
    }
  }
}

bool PromptCache::restore_path(SequenceId id, std::span<const Token> tokens, CacheEntry& last,
                               Restoration& restoration) {
  tiers_.touch(last);
  // Making room may forget entries, so they are held by id from here on.
  const EntryId last_id = last.label.id;
  std::vector<EntryId> path;
  Pins present(engine_.pool());
  for (const CacheEntry* entry : PrefixTree::path_to(&last)) {
    restoration.hit_.tier = std::max(restoration.hit_.tier, nearest_tier(*entry));
    if (!entry->label.is_snapshot()) {
      path.push_back(entry->label.id);
      if (entry->slot) {
        present.add(*entry->slot);
      }
    }
  }
  Pins pages(engine_.pool());
  for (const EntryId page : path) {
    const CacheEntry* before = tree_.find(page);
    const bool has_room = before != nullptr && (before->slot || tiers_.make_room(1));
    CacheEntry* entry = has_room ? tree_.find(page) : nullptr;
    if (entry == nullptr) {
      return false;
    }
    if (!entry->slot) {
      tiers_.load_page(*entry);
    }
    if (entry->loading) {
      restoration.loads_.push_back(entry->loading);
    }
    pages.add(entry->slot.value());
  }
  if (recurrent()) {
    CacheEntry* snapshot = tree_.find(last_id);
    if (snapshot == nullptr) {
      return false;
    }
    if (snapshot->slot) {
      engine_.copy_state(*snapshot->slot, id);
    } else {
      restoration.state_load_ = restoration.loads_.emplace_back(tiers_.load_state(*snapshot, id));
    }
  }
  std::ranges::reverse(restoration.loads_);
  engine_.adopt(id, tokens, pages.pages());
  return true;
}

int PromptCache::pages_in_use(const ScopeKeys& keys, std::span<const Token> tokens) {
  const PrefixTree::Match match = tree_.match(keys, tokens, recurrent());
  const auto in_use = [&](const CacheEntry* entry) {
    return !entry->label.is_snapshot() && entry->slot && engine_.pool().shared(*entry->slot) &&
           entry->label.begin + page_tokens <= match.usable;
  };
  return static_cast<int>(std::ranges::count_if(PrefixTree::path_to(match.entry), in_use));
}

// Storing.

void PromptCache::store(const ScopeKeys& keys, const Prefix& prefix) {
  const Sequences& sequences = engine_.sequences();
  const int cached = sequences.cached(prefix.sequence);
  KAMERTON_ASSERT(recurrent() && !prefix.snapshot ? prefix.length == cached
                                                  : prefix.length <= cached);
  if (prefix.length < (recurrent() ? first_snapshot : 1)) {
    KAMERTON_ASSERT(!prefix.snapshot);
    return;
  }
  // All that makes room comes first, since it may forget entries.
  tiers_.collect();
  Prefix whole = prefix;
  if (recurrent() && !whole.snapshot) {
    whole.snapshot = tiers_.take_snapshot_slot();
    if (whole.snapshot) {
      engine_.copy_state(prefix.sequence, *whole.snapshot);
    }
  }
  PageId last_page = sequences.pages(prefix.sequence)[(prefix.length - 1) / page_tokens];
  Pins copy(engine_.pool());
  // The sequence has written on in that page. A prefix on disk is found only by an entry that ends
  // where it does.
  if (prefix.length < cached && prefix.length % page_tokens != 0) {
    if (!tiers_.make_room(1)) {
      if (whole.snapshot) {
        tiers_.return_snapshot_slot(*whole.snapshot);
      }
      return;
    }
    const PageId own = copy.take();
    engine_.copy_page({.from = std::exchange(last_page, own), .to = own});
  }

  CacheEntry& page = store_pages(keys, whole, last_page);
  CacheEntry* snapshot = recurrent() ? snapshot_entry(page, keys, whole) : nullptr;
  tiers_.touch(snapshot != nullptr ? *snapshot : page);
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

CacheEntry& PromptCache::page_entry(CacheEntry& parent, const ScopeKeys& keys,
                                    std::span<const Token> tokens, PageId page,
                                    PositionRange exact) {
  if (CacheEntry* owner = tiers_.owner(page)) {
    return *owner;
  }
  const int begin = parent.label.end;
  const int end = begin + static_cast<int>(tokens.size());
  const bool must_be_own = std::max(begin, exact.begin) < std::min(end, exact.end);
  std::vector<CacheEntry*> outgrown;
  for (CacheEntry* sibling : parent.children) {
    if (sibling->label.is_snapshot() || !sibling->open_to(keys)) {
      continue;
    }
    const int reach = begin + shared_length(sibling->tokens, tokens);
    if (reach == end && !must_be_own) {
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
  CacheEntry& entry = tree_.add(parent, random_(), keys.own, end, tokens);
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
  CacheEntry& entry = tree_.add(parent, random_(), keys.own, prefix.length, {});
  if (prefix.snapshot) {
    tiers_.hold(entry, *prefix.snapshot);
  } else if (!tiers_.hold_in_ram(entry, prefix.sequence)) {
    tiers_.forget(entry);
    return nullptr;
  }
  return &entry;
}

}  // namespace kamerton
