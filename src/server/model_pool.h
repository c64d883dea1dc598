#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/hosted_model.h"
#include "server/http/message.h"

namespace kamerton::server {

/// What a route can use.
enum class Need : std::uint8_t { language, speech, any };

/// The model that a request asks for.
struct Wish {
  std::string name;
  Need need = Need::any;
  std::optional<bool> autoload;        ///< Unset: as the pool's options say.
  std::optional<IdleTime> keep_alive;  ///< Replaces the offer's, until the model is unloaded.
  bool is_live = false;                ///< It lasts for as long as its client goes on sending.
};

enum class ModelState : std::uint8_t { unloaded, loading, loaded, sleeping };

/// A model at one moment. If `served` is set, the model stays loaded for as long as that lasts.
struct ModelStatus {
  std::shared_ptr<const Offer> offer;
  ModelState state = ModelState::unloaded;
  std::shared_ptr<const Served> served;
  Footprint footprint;
  std::optional<IdleTime> time_left;  ///< Until it would be unloaded for being idle.
  std::string error;                  ///< Why it last failed, unless it has loaded since.
};

/// The models that a server offers, and which of them are in memory.
///
/// One thread, the loader, calls `start`, `run` and `close`, and does all loading and unloading.
/// Any other may call the rest, which never waits for that work. A request for a model that is not
/// loaded is put aside meanwhile, and takes no thread.
///
/// A model is loaded as it would be if it were alone. To make that room, the least recently used
/// are evicted, idle ones first. One that is in use takes no new requests, and goes when its last
/// has ended. Models get their room in the order that they were asked for.
class ModelPool {
 public:
  struct Options {
    int most_loaded = 0;  ///< 0: as many as fit.
    bool autoload = true;
    int most_waiting = 256;  ///< Requests, for each model.
    /// How long a model waits for room that a live request holds, before its requests get a 503.
    std::chrono::milliseconds patience = std::chrono::seconds(120);
    /// Lists what is offered besides the pinned models, or is null. With `true`, it also reads its
    /// settings again. It is called on any thread, but on one at a time.
    std::function<std::vector<Offer>(bool)> catalog;
  };

  /// Its exchange keeps the model loaded for as long as anything holds it. What it throws becomes
  /// the answer.
  using Task = std::function<void(const Offer&, const Served&, std::shared_ptr<http::Exchange>)>;

  /// Pinned models are loaded in the order given.
  ModelPool(std::vector<Offer> pinned, Options options);
  ModelPool(const ModelPool&) = delete;
  ModelPool& operator=(const ModelPool&) = delete;
  /// It must outlive every exchange that it has given a task.
  ~ModelPool();

  [[nodiscard]] const Options& options() const { return options_; }

  /// Loads the pinned models, and throws if one fails.
  void start();
  /// Loads and unloads until `stop` is called. If a pinned model stops working, it calls
  /// `wind_down`, which must lead to that without waiting for it, and in the end throws the cause.
  void run(const std::function<void()>& wind_down);
  void stop();
  /// Unloads everything, and lets go of every exchange. No task may run from here on.
  void close();

  // Those that take a name throw Refusal or ArgumentError unless it finds a model.

  /// Runs `task` at once if the model is loaded, and otherwise on a worker once it is. If it cannot
  /// be loaded, the exchange is told why. Throws BusyError if too many requests wait for it.
  void use(const Wish& wish, const std::shared_ptr<http::Exchange>& exchange, Task task);
  /// These return at once. A model is unloaded as soon as no request uses it.
  void load(std::string_view name);
  void unload(std::string_view name);

  /// These load nothing, and do not count as a use.
  [[nodiscard]] ModelStatus status(std::string_view name, Need need = Need::any);
  [[nodiscard]] std::vector<ModelStatus> list();
  /// Takes in what the catalog lists now. A model that has changed or gone is unloaded once idle.
  void refresh(bool rereads_settings = false);

  /// Streams `word(name, state)` to the exchange at each change, until `end_watches` is called.
  using Wording = std::string (*)(std::string_view name, ModelState state);
  void watch(const std::shared_ptr<http::Exchange>& exchange, Wording word);
  void end_watches();

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;
  struct Entry;
  struct Waiter;
  using Entries = std::vector<std::shared_ptr<Entry>>;

  // All of these need the lock. Those that are given it release it for a while.

  std::shared_ptr<Entry> find(Lock& lock, std::string_view name, Need need);
  [[noreturn]] void refuse_name(std::string_view name, Need need) const;
  std::shared_ptr<const Served> lease(const std::shared_ptr<Entry>& entry, bool is_use,
                                      bool is_live = false);
  ModelStatus status_of(const std::shared_ptr<Entry>& entry);
  void wake_loader();

  [[nodiscard]] Entries all_entries() const;

  // Each of these returns whether it changed anything.
  bool unload_one(Lock& lock);
  bool load_one(Lock& lock);
  bool try_to_load(Lock& lock, const std::shared_ptr<Entry>& entry, bool may_evict);
  bool evict(Lock& lock, const Entries& victims, Entry& newcomer);
  /// Fails the newcomer if it has waited too long for one of them that a live request holds.
  bool give_up_on(Lock& lock, const Entries& victims, Entry& newcomer);

  /// The models that could make room for this one, in the order that they would go.
  [[nodiscard]] Entries evictable(const Entry& newcomer) const;
  [[nodiscard]] Entries find_victims(const Entry& newcomer, const Footprint& shortfall) const;
  /// Keeps new requests from these models alone, and starts those that wait for any other.
  void close_only(const Entries& closed);
  void start_waiters(const std::shared_ptr<Entry>& entry);
  /// Returns what the model threw.
  std::exception_ptr load_entry(Lock& lock, const std::shared_ptr<Entry>& entry, bool warm_up);
  void unload_entry(Lock& lock, Entry& entry, bool keeps_prompts, ModelState next);
  void fail(Lock& lock, Entry& entry, const std::exception_ptr& error);
  void set_state(Entry& entry, ModelState state);
  [[nodiscard]] std::optional<Clock::time_point> next_expiry() const;

  Options options_;
  std::mutex catalog_mutex_;  ///< Taken before the other.

  std::mutex mutex_;  ///< Guards the rest, and the entries.
  std::condition_variable changed_;
  bool has_news_ = false;
  bool stopping_ = false;
  std::exception_ptr pinned_failure_;
  std::optional<Clock::time_point> patience_ends_;  ///< Of the model that waits for room.
  Entries entries_;
  Entries withdrawn_;  ///< No longer offered, but not yet unloaded.
  std::uint64_t tickets_ = 0;
  std::map<std::shared_ptr<http::Exchange>, Wording> watchers_;
};

}  // namespace kamerton::server
