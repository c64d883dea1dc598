#include "server/model_pool.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <new>
#include <tuple>
#include <utility>

#include "base/log.h"
#include "formats/diagnosis.h"
#include "server/call.h"
#include "server/eviction.h"

namespace kamerton::server {
namespace {

/// An idle time beyond this is for ever, and would overflow a clock.
constexpr std::chrono::years longest_idle_time{10};

/// Runs `work` without the lock, and returns what it throws.
std::exception_ptr without_lock(std::unique_lock<std::mutex>& lock, const auto& work) {
  std::exception_ptr error;
  lock.unlock();
  try {
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  lock.lock();
  return error;
}

bool suits(const Offer& offer, Need need) {
  return need == Need::any || offer.is_speech() == (need == Need::speech);
}

/// Clients retry a 503, and memory may be free by then.
http::Fault load_fault(const Offer& offer, const std::exception_ptr& error) {
  const auto fault = [&](http::Status status, std::string_view reason, const char* code) {
    return http::Fault{status, fmt::format("{} cannot be loaded: {}", offer.model.name, reason),
                       code};
  };
  try {
    std::rethrow_exception(error);
  } catch (const BusyError& busy) {
    return fault(http::Status::unavailable, busy.what(), "model_busy");
  } catch (const ResourceError& lack) {
    return fault(http::Status::unavailable, lack.what(), "insufficient_memory");
  } catch (const std::bad_alloc&) {
    return fault(http::Status::unavailable, "memory ran out; lower -c", "insufficient_memory");
  } catch (const std::exception& failure) {
    return fault(http::Status::internal_error, failure.what(), "model_load_failed");
  }
}

void run_task(const ModelPool::Task& task, const Offer& offer, std::shared_ptr<const Served> served,
              const std::shared_ptr<http::Exchange>& exchange) {
  const auto both = std::make_shared<std::pair<decltype(served), std::shared_ptr<http::Exchange>>>(
      std::move(served), exchange);
  try {
    task(offer, *both->first, {both, exchange.get()});
  } catch (const std::exception&) {
    exchange->respond(fault_from(std::current_exception()).response());
  }
}

}  // namespace

/// A request for a model that is not loaded. One with no exchange asks only for the loading.
struct ModelPool::Waiter {
  std::uint64_t ticket = 0;
  std::shared_ptr<http::Exchange> exchange;
  std::optional<IdleTime> keep_alive;
  Task task;
  bool is_live = false;
  Clock::time_point since = Clock::now();

  [[nodiscard]] bool is_request() const { return exchange != nullptr; }
};

struct ModelPool::Entry {
  explicit Entry(Offer listed) : offer(std::make_shared<const Offer>(std::move(listed))) {}

  [[nodiscard]] bool is_loaded() const { return state == ModelState::loaded; }
  [[nodiscard]] bool is_wanted() const { return !is_loaded() && !waiters.empty(); }
  [[nodiscard]] bool takes_requests() const { return is_loaded() && !closed && !failure; }

  /// When it will have been idle for long enough, if it is idle from `since` on.
  [[nodiscard]] std::optional<Clock::time_point> expiry(Clock::time_point since) const {
    const std::optional<IdleTime> time = keep_alive ? keep_alive : offer->keep_alive;
    if (!is_loaded() || !time || *time > longest_idle_time) {
      return std::nullopt;
    }
    return since + std::chrono::duration_cast<Clock::duration>(*time);
  }

  std::shared_ptr<const Offer> offer;
  std::unique_ptr<HostedModel> host;  ///< For the loader alone. Null until it is first wanted.
  ModelState state = ModelState::unloaded;
  Served served;
  Footprint footprint;
  std::vector<Waiter> waiters;
  int leases = 0;
  int live_leases = 0;  ///< Those of them that may last for hours.
  Clock::time_point last_used;
  std::optional<IdleTime> keep_alive;
  bool closed = false;         ///< It is to be evicted once it is idle.
  std::exception_ptr failure;  ///< What stopped it while it was loaded.
  std::string error;
};

ModelPool::ModelPool(std::vector<Offer> pinned, Options options) : options_(std::move(options)) {
  for (Offer& offer : pinned) {
    entries_.push_back(std::make_shared<Entry>(std::move(offer)));
  }
}

ModelPool::~ModelPool() {
  close();
}

// For requests.

std::shared_ptr<ModelPool::Entry> ModelPool::find(Lock& lock, std::string_view name, Need need) {
  const auto named = [&] {
    const auto found = hub::find_named(
        entries_, name, [](const auto& entry) -> auto& { return entry->offer->model; });
    return found != entries_.end() ? *found : nullptr;
  };
  std::shared_ptr<Entry> entry = named();
  // What is about to be loaded must be listed as it is now, or the next look would unload it.
  const bool is_current = entry && (entry->is_loaded() || entry->is_wanted());
  if (!is_current && !name.empty() && options_.catalog) {
    if (const std::exception_ptr error = without_lock(lock, [&] { refresh(); })) {
      std::rethrow_exception(error);
    }
    entry = named();
  }
  if (entry && suits(*entry->offer, need)) {
    return entry;
  }
  // Any other name means a pinned language model, unless speech is asked for or is all there is.
  const Need kind = need == Need::any ? Need::language : need;
  for (const Need wanted : {kind, options_.catalog ? kind : need}) {
    for (const std::shared_ptr<Entry>& pinned : entries_) {
      if (pinned->offer->is_pinned() && suits(*pinned->offer, wanted)) {
        return pinned;
      }
    }
  }
  if (entry && options_.catalog) {
    throw ArgumentError("{} is {}", entry->offer->model.name,
                        need == Need::speech
                            ? "not a speech model; name a Whisper model"
                            : "a speech model; send it recordings at /v1/audio/transcriptions");
  }
  refuse_name(name, need);
}

void ModelPool::refuse_name(std::string_view name, Need need) const {
  if (!options_.catalog && need == Need::speech) {
    throw ArgumentError("the server has no speech model; start it with --speech-model FILE");
  }
  if (!options_.catalog) {
    throw ArgumentError(
        "the server has only a speech model; send recordings to /v1/audio/transcriptions");
  }
  std::vector<std::string_view> names;
  for (const std::shared_ptr<Entry>& entry : entries_) {
    if (suits(*entry->offer, need)) {
      names.push_back(entry->offer->model.name);
    }
  }
  const std::string remedy =
      names.empty()
          ? "the server has none for this route, so run `kamerton pull OWNER/NAME` on its machine"
          : fmt::format("name one of: {}", fmt::join(names, ", "));
  if (name.empty()) {
    throw ArgumentError("`model` is missing; {}", remedy);
  }
  throw Refusal({http::Status::not_found,
                 fmt::format("the model {} was not found; {}", quote(name), remedy),
                 "model_not_found"});
}

std::shared_ptr<const Served> ModelPool::lease(const std::shared_ptr<Entry>& entry, bool is_use,
                                               bool is_live) {
  struct Lease {
    Lease(ModelPool& owner, std::shared_ptr<Entry> held, bool counts, bool lasts)
        : pool(owner), entry(std::move(held)), is_use(counts), is_live(lasts) {
      ++entry->leases;
      entry->live_leases += is_live ? 1 : 0;
    }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() {
      const std::scoped_lock lock(pool.mutex_);
      if (is_use) {
        entry->last_used = Clock::now();
      }
      entry->live_leases -= is_live ? 1 : 0;
      if (--entry->leases == 0) {
        pool.wake_loader();
      }
    }

    ModelPool& pool;
    std::shared_ptr<Entry> entry;
    bool is_use;
    bool is_live;
  };
  if (is_use) {
    entry->last_used = Clock::now();
  }
  return {std::make_shared<Lease>(*this, entry, is_use, is_live), &entry->served};
}

void ModelPool::wake_loader() {
  has_news_ = true;
  changed_.notify_one();
}

void ModelPool::use(const Wish& wish, const std::shared_ptr<http::Exchange>& exchange, Task task) {
  Lock lock(mutex_);
  const std::shared_ptr<Entry> entry = find(lock, wish.name, wish.need);
  if (entry->takes_requests()) {
    entry->keep_alive = wish.keep_alive ? wish.keep_alive : entry->keep_alive;
    const std::shared_ptr<const Offer> offer = entry->offer;
    std::shared_ptr<const Served> served = lease(entry, true, wish.is_live);
    lock.unlock();
    run_task(task, *offer, std::move(served), exchange);
    return;
  }
  const std::string& name = entry->offer->model.name;
  if (entry->state == ModelState::unloaded && entry->waiters.empty() &&
      !entry->offer->is_pinned() && !wish.autoload.value_or(options_.autoload)) {
    throw Refusal({.message = fmt::format("{} is not loaded; POST its name to /models/load", name),
                   .code = "model_not_loaded"});
  }
  if (std::ssize(entry->waiters) > options_.most_waiting) {
    throw BusyError("{} requests are waiting for {} to load; try again shortly",
                    entry->waiters.size(), name);
  }
  const std::uint64_t ticket = ++tickets_;
  // Under the lock, so that the task's own replaces it.
  exchange->on_abandon([this, entry, ticket] {
    const std::scoped_lock guard(mutex_);
    std::erase_if(entry->waiters, [&](const Waiter& waiter) { return waiter.ticket == ticket; });
    wake_loader();
  });
  entry->waiters.push_back({ticket, exchange, wish.keep_alive, std::move(task), wish.is_live});
  wake_loader();
}

void ModelPool::load(std::string_view name) {
  Lock lock(mutex_);
  const std::shared_ptr<Entry> entry = find(lock, name, Need::any);
  entry->keep_alive.reset();
  entry->last_used = Clock::now();
  if (!entry->takes_requests() && std::ranges::all_of(entry->waiters, &Waiter::is_request)) {
    entry->waiters.push_back({.ticket = ++tickets_});
    entry->error.clear();
    wake_loader();
  }
}

void ModelPool::unload(std::string_view name) {
  Lock lock(mutex_);
  const std::shared_ptr<Entry> entry = find(lock, name, Need::any);
  std::erase_if(entry->waiters, std::not_fn(&Waiter::is_request));
  if (entry->is_loaded() || entry->state == ModelState::loading || !entry->waiters.empty()) {
    entry->keep_alive = IdleTime::zero();
  }
  wake_loader();
}

ModelStatus ModelPool::status_of(const std::shared_ptr<Entry>& entry) {
  ModelStatus status{.offer = entry->offer,
                     .state = entry->is_wanted() ? ModelState::loading : entry->state,
                     .footprint = entry->footprint,
                     .error = entry->error};
  const Clock::time_point now = Clock::now();
  if (const auto expiry = entry->expiry(entry->leases > 0 ? now : entry->last_used)) {
    status.time_left = *expiry - now;
  }
  if (entry->is_loaded()) {
    status.served = lease(entry, false);
  }
  return status;
}

ModelStatus ModelPool::status(std::string_view name, Need need) {
  Lock lock(mutex_);
  return status_of(find(lock, name, need));
}

std::vector<ModelStatus> ModelPool::list() {
  std::vector<ModelStatus> statuses;  // Its leases must not end under the lock.
  const std::scoped_lock lock(mutex_);
  statuses.reserve(entries_.size());
  for (const std::shared_ptr<Entry>& entry : entries_) {
    statuses.push_back(status_of(entry));
  }
  // Clients take the first for their default, and a speech model is loaded first.
  std::ranges::stable_partition(statuses,
                                [](const ModelStatus& any) { return !any.offer->is_speech(); });
  return statuses;
}

void ModelPool::refresh(bool rereads_settings) {
  if (!options_.catalog) {
    return;
  }
  const std::scoped_lock scanning(catalog_mutex_);
  std::vector<Offer> offers = options_.catalog(rereads_settings);
  const std::scoped_lock lock(mutex_);
  std::map<std::string, std::shared_ptr<Entry>> before;
  for (const std::shared_ptr<Entry>& entry : std::exchange(entries_, {})) {
    if (entry->offer->is_pinned()) {
      entries_.push_back(entry);
    } else {
      before.emplace(entry->offer->model.name, entry);
    }
  }
  for (Offer& offer : offers) {
    const auto old = before.find(offer.model.name);
    if (old != before.end() && old->second->offer->loads_like(offer)) {
      old->second->offer = std::make_shared<const Offer>(std::move(offer));
      entries_.push_back(before.extract(old).mapped());
    } else {
      entries_.push_back(std::make_shared<Entry>(std::move(offer)));
    }
  }
  for (const auto& [name, entry] : before) {
    withdrawn_.push_back(entry);
    wake_loader();
  }
}

void ModelPool::watch(const std::shared_ptr<http::Exchange>& exchange, Wording word) {
  const std::scoped_lock lock(mutex_);
  exchange->stream({});
  watchers_.emplace(exchange, word);
  exchange->on_abandon([this, exchange] {
    const std::scoped_lock guard(mutex_);
    watchers_.erase(exchange);
  });
}

void ModelPool::end_watches() {
  Lock lock(mutex_);
  const auto ended = std::exchange(watchers_, {});
  lock.unlock();
  for (const auto& [exchange, word] : ended) {
    exchange->end_stream();
  }
}

// For the loader.

void ModelPool::start() {
  refresh();
  Lock lock(mutex_);
  for (const std::shared_ptr<Entry>& entry : Entries(entries_)) {
    if (entry->offer->is_pinned()) {
      entry->host = entry->offer->host();
      if (const std::exception_ptr error = load_entry(lock, entry, true)) {
        std::rethrow_exception(error);
      }
    } else if (entry->offer->loads_at_start) {
      entry->waiters.push_back({.ticket = ++tickets_});
    }
  }
}

void ModelPool::run(const std::function<void()>& wind_down) {
  Lock lock(mutex_);
  const auto has_news = [&] { return has_news_; };
  while (!stopping_) {
    has_news_ = false;
    patience_ends_.reset();
    if (pinned_failure_) {
      wind_down();
    }
    if (unload_one(lock) || load_one(lock)) {
      continue;
    }
    if (const std::optional<Clock::time_point> expiry = next_expiry()) {
      changed_.wait_until(lock, *expiry, has_news);
    } else {
      changed_.wait(lock, has_news);
    }
  }
  if (pinned_failure_) {
    std::rethrow_exception(pinned_failure_);
  }
}

void ModelPool::stop() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  wake_loader();
}

void ModelPool::close() {
  Lock lock(mutex_);
  watchers_.clear();
  for (const std::shared_ptr<Entry>& entry : all_entries()) {
    entry->waiters.clear();
    if (entry->is_loaded()) {
      unload_entry(lock, *entry, false, ModelState::unloaded);
    }
  }
}

ModelPool::Entries ModelPool::all_entries() const {
  Entries all = entries_;
  all.insert(all.end(), withdrawn_.begin(), withdrawn_.end());
  return all;
}

std::optional<ModelPool::Clock::time_point> ModelPool::next_expiry() const {
  std::optional<Clock::time_point> next = patience_ends_;
  for (const std::shared_ptr<Entry>& entry : entries_) {
    if (const auto expiry = entry->expiry(entry->last_used); expiry && entry->leases == 0) {
      next = std::min(*expiry, next.value_or(*expiry));
    }
  }
  return next;
}

bool ModelPool::unload_one(Lock& lock) {
  for (const std::shared_ptr<Entry>& entry : all_entries()) {
    if (entry->leases > 0 || entry->is_wanted()) {
      continue;
    }
    const std::string name = entry->offer->model.name;
    const std::optional<Clock::time_point> expiry = entry->expiry(entry->last_used);
    if (const std::exception_ptr failure = entry->failure) {
      entry->error = fault_from(failure).message;
      unload_entry(lock, *entry, false, ModelState::unloaded);
    } else if (entry->waiters.empty() && std::erase(withdrawn_, entry) > 0) {
      unload_entry(lock, *entry, false, ModelState::unloaded);
    } else if (entry->state == ModelState::loading) {  // Its clients have left.
      unload_entry(lock, *entry, true, ModelState::unloaded);
    } else if (expiry && *expiry <= Clock::now()) {
      log::info("unloading {}, which is idle", name);
      unload_entry(lock, *entry, true,
                   entry->keep_alive ? ModelState::unloaded : ModelState::sleeping);
    } else {
      continue;
    }
    return true;
  }
  return false;
}

bool ModelPool::load_one(Lock& lock) {
  Entries wanted = all_entries();
  std::erase_if(wanted, [](const auto& entry) { return !entry->is_wanted(); });
  std::ranges::sort(wanted, {}, [](const auto& entry) { return entry->waiters.front().ticket; });
  if (wanted.empty()) {
    close_only({});
  }
  // While the first waits for its room, a later one may take what is free.
  return std::ranges::any_of(wanted, [&](const std::shared_ptr<Entry>& entry) {
    return try_to_load(lock, entry, entry == wanted.front());
  });
}

bool ModelPool::try_to_load(Lock& lock, const std::shared_ptr<Entry>& entry, bool may_evict) {
  if (pinned_failure_ && entry->offer->is_pinned()) {  // The server is winding down.
    fail(lock, *entry, pinned_failure_);
    return true;
  }
  if (!entry->host) {
    entry->host = entry->offer->host();
  }
  set_state(*entry, ModelState::loading);
  Footprint reclaimable;
  for (const std::shared_ptr<Entry>& other : evictable(*entry)) {
    for (const auto& [device, bytes] : other->footprint) {
      reclaimable[device] += bytes;
    }
  }
  Footprint shortfall;
  std::exception_ptr error;
  if (!reclaimable.empty()) {
    error = without_lock(lock, [&] { shortfall = entry->host->shortfall(reclaimable); });
  }
  if (!error && !entry->waiters.empty()) {
    if (const Entries victims = find_victims(*entry, shortfall); !victims.empty()) {
      return may_evict && evict(lock, victims, *entry);
    }
    if (may_evict) {
      close_only({});
    }
    log::info("loading {}", entry->offer->model.name);
    error = load_entry(lock, entry, std::ranges::none_of(entry->waiters, &Waiter::is_request));
  }
  if (error) {
    fail(lock, *entry, error);
  }
  return true;
}

ModelPool::Entries ModelPool::evictable(const Entry& newcomer) const {
  Entries others = all_entries();
  std::erase_if(others, [&](const std::shared_ptr<Entry>& other) {
    return other.get() == &newcomer || other->offer->is_pinned() || other->footprint.empty();
  });
  // One that is closed already keeps its place, or its requests would end for nothing.
  std::ranges::sort(others, {}, [](const std::shared_ptr<Entry>& other) {
    return std::tuple(other->leases > 0, other->live_leases > 0, !other->closed, other->last_used);
  });
  return others;
}

ModelPool::Entries ModelPool::find_victims(const Entry& newcomer,
                                           const Footprint& shortfall) const {
  const Entries others = evictable(newcomer);
  std::vector<Tenant> tenants;
  int loaded = 1;
  for (const std::shared_ptr<Entry>& other : others) {
    tenants.push_back({other->footprint, other->is_loaded()});
    loaded += other->is_loaded() ? 1 : 0;
  }
  const int surplus = options_.most_loaded > 0 ? loaded - options_.most_loaded : 0;
  Entries victims;
  for (const std::size_t index : choose_victims(tenants, shortfall, surplus)) {
    victims.push_back(others[index]);
  }
  return victims;
}

bool ModelPool::evict(Lock& lock, const Entries& victims, Entry& newcomer) {
  close_only(victims);
  if (std::ranges::any_of(victims, [](const auto& victim) { return victim->leases > 0; })) {
    return give_up_on(lock, victims, newcomer);
  }
  // Only the first: the lock is let go meanwhile, and what it frees is then measured.
  Entry& victim = *victims.front();
  log::info("{} {} to make room for {}",
            victim.is_loaded() ? "unloading" : "dropping the prompts of", victim.offer->model.name,
            newcomer.offer->model.name);
  // With no autoload, a sleeping model is one that a request may still wake.
  unload_entry(lock, victim, victim.is_loaded(),
               victim.state == ModelState::sleeping ? victim.state : ModelState::unloaded);
  return true;
}

bool ModelPool::give_up_on(Lock& lock, const Entries& victims, Entry& newcomer) {
  const auto busy =
      std::ranges::find_if(victims, [](const auto& victim) { return victim->live_leases > 0; });
  if (busy == victims.end()) {
    return false;
  }
  if (const auto end = newcomer.waiters.front().since + options_.patience; Clock::now() < end) {
    patience_ends_ = end;
    return false;
  }
  fail(lock, newcomer,
       std::make_exception_ptr(BusyError("{} is busy with a live upload, and has not made room in "
                                         "{:g} s; try again once that ends",
                                         (*busy)->offer->model.name,
                                         IdleTime(options_.patience).count())));
  return true;
}

void ModelPool::close_only(const Entries& closed) {
  for (const std::shared_ptr<Entry>& entry : all_entries()) {
    entry->closed = std::ranges::count(closed, entry) > 0;
    if (entry->takes_requests()) {
      start_waiters(entry);
    }
  }
}

void ModelPool::start_waiters(const std::shared_ptr<Entry>& entry) {
  for (Waiter& waiter : std::exchange(entry->waiters, {})) {
    if (waiter.exchange) {
      entry->keep_alive = waiter.keep_alive ? waiter.keep_alive : entry->keep_alive;
      // The task alone holds the lease, which must not end here, under the lock.
      waiter.exchange->offload(
          [task = std::move(waiter.task), offer = entry->offer,
           served = lease(entry, true, waiter.is_live),
           exchange = waiter.exchange] { run_task(task, *offer, served, exchange); });
    }
  }
}

std::exception_ptr ModelPool::load_entry(Lock& lock, const std::shared_ptr<Entry>& entry,
                                         bool warm_up) {
  const auto on_failure = [this, &failed = *entry](const std::exception_ptr& error) {
    const std::scoped_lock guard(mutex_);
    failed.failure = error;
    if (failed.offer->is_pinned() && !pinned_failure_) {
      pinned_failure_ = error;
    }
    wake_loader();
  };
  Served served;
  std::exception_ptr error = without_lock(lock, [&] {
    served = entry->host->load({warm_up, on_failure});
  });
  if (!error) {
    entry->served = served;
    entry->footprint = entry->host->footprint();
    entry->last_used = Clock::now();
    entry->closed = false;
    entry->error.clear();
    set_state(*entry, ModelState::loaded);
    start_waiters(entry);
  }
  return error;
}

void ModelPool::unload_entry(Lock& lock, Entry& entry, bool keeps_prompts, ModelState next) {
  entry.closed = false;
  entry.keep_alive.reset();
  set_state(entry, next);
  if (entry.host) {
    without_lock(lock, [&] {
      entry.host->unload(keeps_prompts);
      release_freed_memory();
    });
    entry.footprint = entry.host->footprint();
  }
  entry.failure = nullptr;
}

void ModelPool::fail(Lock& lock, Entry& entry, const std::exception_ptr& error) {
  const http::Fault fault = load_fault(*entry.offer, error);
  log::error("{}", fault.message);
  entry.error = fault.message;
  const std::vector<Waiter> waiters = std::exchange(entry.waiters, {});
  unload_entry(lock, entry, true, ModelState::unloaded);
  for (const Waiter& waiter : waiters) {
    if (waiter.exchange) {
      waiter.exchange->respond(fault.response());
    }
  }
}

void ModelPool::set_state(Entry& entry, ModelState state) {
  if (std::exchange(entry.state, state) != state) {
    for (const auto& [exchange, word] : watchers_) {
      exchange->stream(word(entry.offer->model.name, state));
    }
  }
}

}  // namespace kamerton::server
