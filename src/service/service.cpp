#include "service/service.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <utility>

#include "service/batcher.h"
#include "service/cache_key.h"
#include "service/embedder.h"
#include "service/preparer.h"

namespace kamerton {
namespace {

/// Vocabularies have a handful.
constexpr int max_end_tokens = 64;
/// How long an idle engine sleeps before it hands the disk more to save.
constexpr std::chrono::milliseconds disk_patience{1};

/// Null with no projector. Its rows get an eighth of what the prompt cache may have in RAM.
std::unique_ptr<MediaEncoder> make_encoder(const Engine& engine, const ServiceOptions& options,
                                           LoadedProjector* projector) {
  if (projector == nullptr) {
    return nullptr;
  }
  const std::uint64_t spare = engine.placement().host->memory().free / 2;
  return std::make_unique<MediaEncoder>(*projector, std::min(options.cache.ram_bytes, spare) / 8);
}

}  // namespace

class Service::Implementation {
 public:
  Implementation(Engine& engine, const Tokenizer& tokenizer,
                 std::optional<ChatTemplate> chat_template, const ServiceOptions& options,
                 Engine* draft_engine, LoadedProjector* projector, Speaker* speaker)
      : engine_(engine),
        options_(options),
        preparer_(engine, tokenizer, std::move(chat_template), projector,
                  speaker != nullptr ? &speaker->vocoder() : nullptr),
        cache_(engine, cache_options(engine, options)),
        speculator_(engine, draft_engine, options.speculation),
        encoder_(make_encoder(engine, options, projector)),
        batcher_(engine, cache_, tokenizer, speculator_, encoder_.get(), speaker,
                 options.log_requests),
        embedder_(engine),
        queue_(engine.model().embeds() ? static_cast<RequestQueue&>(embedder_) : batcher_),
        most_unfinished_(std::int64_t{engine.limits().segments} + options.max_queued) {
    if (options.pooling && engine.model().embedding_width() > 0) {
      engine.set_pooling(*options.pooling);
    }
    publish_state();
  }

  [[nodiscard]] Engine& engine() const { return engine_; }
  [[nodiscard]] const Preparer& preparer() const { return preparer_; }
  [[nodiscard]] AdapterScales& adapter_scales() { return preparer_.adapter_scales(); }

  std::vector<RequestId> submit(const Request& request, std::vector<Listener> listeners) {
    {
      const std::scoped_lock lock(mutex_);
      // Before the work of preparing, which a flood must not cause.
      require_room(std::ssize(listeners));
    }
    for (Listener& listener : listeners) {
      listener = [this, inner = std::move(listener)](const Event& event) {
        if (const auto* finished = std::get_if<Finished>(&event)) {
          count(*finished);
        }
        inner(event);
      };
    }
    std::vector<PreparedJob> jobs = preparer_.prepare(request, std::move(listeners));
    std::vector<RequestId> ids;
    ids.reserve(jobs.size());
    const std::scoped_lock lock(mutex_);
    require_room(std::ssize(jobs));
    arrivals_.reserve(arrivals_.size() + jobs.size());
    for (PreparedJob& job : jobs) {
      ids.push_back(++latest_request_);
      arrivals_.emplace_back(latest_request_, std::move(job));
      ++unfinished_;
    }
    changed_.notify_one();
    return ids;
  }

  void cancel(RequestId id) {
    const std::scoped_lock lock(mutex_);
    if (unfinished_ > 0) {
      cancellations_.push_back(id);
    }
  }

  void drain() {
    const std::scoped_lock lock(mutex_);
    draining_ = true;
    changed_.notify_one();
  }

  [[nodiscard]] bool idle() const {
    const std::scoped_lock lock(mutex_);
    return unfinished_ == 0;
  }

  [[nodiscard]] ServiceCounters counters() const {
    const std::scoped_lock lock(mutex_);
    ServiceCounters counters = counters_;
    counters.running = std::min(counters.running, unfinished_);
    counters.queued = unfinished_ - counters.running;
    counters.cache_disk_bytes = cache_.tiers().disk_bytes();
    return counters;
  }

  [[nodiscard]] std::vector<RunningReply> running_replies() const {
    const std::scoped_lock lock(mutex_);
    return running_replies_;
  }

  void step() {
    try {
      take_messages();
      queue_.step();
    } catch (...) {
      drain();
      take_arrivals();
      queue_.fail_all(std::current_exception());
      throw;
    }
    publish_state(1);
  }

  void warm_up() {
    engine_.warm_up();
    if (encoder_) {
      encoder_->warm_up();
    }
    if (preparer_.speaks()) {
      rehearse_speech();
    }
  }

  void run() {
    while (wait_for_work()) {
      step();
    }
    cache_.tiers().save_all();
  }

  ParkedCache park_cache() {
    ParkedCache parked = cache_.tiers().park();
    parked.model_key = cache_key(engine_, options_);
    return parked;
  }

  void unpark_cache(const ParkedCache& parked) {
    if (!parked.entries.empty() && parked.model_key == cache_key(engine_, options_)) {
      cache_.tiers().unpark(parked);
      publish_state();
    }
  }

 private:
  /// Reads a prompt of a usual length aloud, and counts none of it. A GPU captures a batch when it
  /// comes for the second time.
  void rehearse_speech() {
    latest_request_ = -1;  // No other thread submits yet, and the log leaves out request 0.
    const std::vector<Token> prompt(std::min(48, engine_.longest_sequence() / 2));
    submit({prompt, {.max_tokens = 3, .use_cache = false, .speech = SpeechOptions()}},
           {[](const Event& /*event*/) {}});
    while (!idle()) {
      step();
    }
    {
      const std::scoped_lock lock(mutex_);
      counters_ = {};
    }
    publish_state();
  }

  void require_room(std::int64_t requests) {
    if (draining_ || unfinished_ + requests > most_unfinished_) {
      ++counters_.refused;
      throw draining_
          ? BusyError("the service is shutting down; send the request again once it is back")
          : BusyError("the queue is full, with {} requests unfinished; try again shortly",
                      unfinished_);
    }
  }

  void count(const Finished& finished) {
    const std::scoped_lock lock(mutex_);
    --unfinished_;
    ++counters_.requests;
    counters_.cancelled += finished.reason == FinishReason::cancelled ? 1 : 0;
    counters_.failed += finished.reason == FinishReason::failed ? 1 : 0;
    counters_.prompt_tokens += finished.usage.prompt_tokens;
    counters_.cached_tokens += finished.usage.cached_tokens;
    counters_.generated_tokens += finished.usage.generated_tokens;
    counters_.drafted_tokens += finished.usage.drafted_tokens;
    counters_.accepted_drafts += finished.usage.accepted_drafts;
    counters_.drafting_steps += finished.usage.drafting_steps;
    std::ranges::transform(counters_.accepted_by_position, finished.usage.accepted_by_position,
                           counters_.accepted_by_position.begin(), std::plus());
    counters_.prompt_seconds += finished.usage.prompt_seconds;
    counters_.generation_seconds += finished.usage.generation_seconds;
  }

  void publish_state(int steps = 0) {
    const std::scoped_lock lock(mutex_);
    counters_.steps += steps;
    counters_.preemptions = batcher_.preemptions();
    counters_.encoded_spans = encoder_ ? encoder_->encoded_spans() : 0;
    counters_.running = queue_.running();
    batcher_.list_running(running_replies_);
    counters_.pages = engine_.limits().pages;
    counters_.free_pages = engine_.free_pages();
    counters_.cached_pages = cache_.tiers().device_pages();
    counters_.cache_ram_bytes = cache_.tiers().ram_bytes();
  }

  template <typename Messages>
  Messages take(Messages& messages) {
    const std::scoped_lock lock(mutex_);
    return std::exchange(messages, {});
  }

  void take_arrivals() {
    for (auto& [id, job] : take(arrivals_)) {
      if (auto* reply = std::get_if<ReplyJob>(&job)) {
        batcher_.add(id, std::move(reply->generation), std::move(reply->prompt));
      } else {
        embedder_.add(id, std::get<EmbeddingJob>(std::move(job)));
      }
    }
  }

  void take_messages() {
    // In this order, every request that is cancelled has arrived.
    const std::vector<RequestId> cancellations = take(cancellations_);
    take_arrivals();
    for (const RequestId id : cancellations) {
      queue_.cancel(id);
    }
  }

  /// Saves pages while there is no request. Returns false once drained.
  bool wait_for_work() {
    const auto has_news = [&] { return unfinished_ > 0 || draining_; };
    std::unique_lock lock(mutex_);
    while (!has_news()) {
      lock.unlock();
      cache_.tiers().save_some();
      lock.lock();
      if (!cache_.tiers().unsaved()) {
        changed_.wait(lock, has_news);
      } else {
        changed_.wait_for(lock, disk_patience, has_news);
      }
    }
    return unfinished_ > 0;
  }

  // The engine's thread alone changes these.
  Engine& engine_;
  ServiceOptions options_;
  Preparer preparer_;
  PromptCache cache_;
  Speculator speculator_;
  std::unique_ptr<MediaEncoder> encoder_;
  Batcher batcher_;
  Embedder embedder_;
  RequestQueue& queue_;
  std::int64_t most_unfinished_;

  mutable std::mutex mutex_;  ///< Guards the rest.
  std::condition_variable changed_;
  std::vector<std::pair<RequestId, PreparedJob>> arrivals_;
  std::vector<RequestId> cancellations_;
  RequestId latest_request_ = 0;
  int unfinished_ = 0;
  bool draining_ = false;
  ServiceCounters counters_;
  std::vector<RunningReply> running_replies_;
};

Service::Service(Engine& engine, const Tokenizer& tokenizer,
                 std::optional<ChatTemplate> chat_template, const ServiceOptions& options,
                 Engine* draft_engine, LoadedProjector* projector, Speaker* speaker)
    : implementation_(std::make_unique<Implementation>(engine, tokenizer, std::move(chat_template),
                                                       options, draft_engine, projector, speaker)) {
}

Service::~Service() = default;

int Service::adjustments_for(const ReplyOptions& options, int context) {
  return options.sampling.max_adjustments(context) + (options.ignore_end ? max_end_tokens : 0);
}

RequestId Service::submit(const Request& request, Listener listener) {
  return submit_several(request, {std::move(listener)}).front();
}

std::vector<RequestId> Service::submit_several(const Request& request,
                                               std::vector<Listener> listeners) {
  return implementation_->submit(request, std::move(listeners));
}

void Service::cancel(RequestId id) {
  implementation_->cancel(id);
}

MarkedText Service::render(const Conversation& conversation) const {
  return implementation_->preparer().encoder().render(conversation);
}

std::vector<Token> Service::encode(const Prompt& prompt) const {
  const Engine& engine = implementation_->engine();
  return implementation_->preparer()
      .encoder()
      .encode(prompt, {.max_tokens = 0}, engine.longest_sequence())
      .as_text(engine.model());
}

AdapterScales& Service::adapter_scales() {
  return implementation_->adapter_scales();
}

int Service::embedding_width() const {
  return implementation_->preparer().embedding_width();
}

bool Service::takes(MediaKind kind) const {
  return implementation_->preparer().encoder().takes(kind);
}

bool Service::speaks() const {
  return implementation_->preparer().speaks();
}

ServiceCounters Service::counters() const {
  return implementation_->counters();
}

std::vector<RunningReply> Service::running_replies() const {
  return implementation_->running_replies();
}

void Service::warm_up() {
  implementation_->warm_up();
}

Usage Service::warm_prompt(const Prompt& prompt) {
  std::optional<Finished> last;
  submit({prompt, {.max_tokens = 0, .cache_scope = {.shared = true}}}, [&](const Event& event) {
    if (const auto* finished = std::get_if<Finished>(&event)) {
      last = *finished;
    }
  });
  while (!last) {
    step();
  }
  if (last->error) {
    std::rethrow_exception(last->error);
  }
  return last->usage;
}

ParkedCache Service::park_cache() {
  return implementation_->park_cache();
}

void Service::unpark_cache(const ParkedCache& parked) {
  implementation_->unpark_cache(parked);
}

bool Service::idle() const {
  return implementation_->idle();
}

void Service::step() {
  implementation_->step();
}

void Service::run() {
  implementation_->run();
}

void Service::drain() {
  implementation_->drain();
}

}  // namespace kamerton
