#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "engine/engine.h"
#include "service/options.h"
#include "service/request.h"
#include "text/chat/chat_template.h"

namespace kamerton {

class AdapterScales;
class Speaker;
class Tokenizer;
struct LoadedProjector;
struct ParkedCache;

using RequestId = std::int64_t;

/// Totals since the service started, and then its state after the latest step.
struct ServiceCounters {
  std::int64_t requests = 0;  ///< Finished, for any reason.
  std::int64_t cancelled = 0;
  std::int64_t failed = 0;
  std::int64_t refused = 0;  ///< With a BusyError.
  std::int64_t preemptions = 0;
  std::int64_t steps = 0;
  std::int64_t prompt_tokens = 0;  ///< The cached ones too.
  std::int64_t cached_tokens = 0;
  std::int64_t generated_tokens = 0;
  std::int64_t drafted_tokens = 0;
  std::int64_t accepted_drafts = 0;
  std::int64_t drafting_steps = 0;
  std::array<std::int64_t, max_decode_rows - 1> accepted_by_position{};
  double prompt_seconds = 0;
  double generation_seconds = 0;

  std::int64_t encoded_spans = 0;  ///< The images, tiles and recordings that a tower has run on.

  int running = 0;
  int queued = 0;
  int pages = 0;
  int free_pages = 0;
  int cached_pages = 0;  ///< That the prompt cache holds. At rest, every page that is not free.
  std::uint64_t cache_ram_bytes = 0;  ///< Snapshots too.
  std::uint64_t cache_disk_bytes = 0;
};

/// A reply that has a sequence.
struct RunningReply {
  RequestId id = 0;
  SequenceId sequence = 0;
  std::shared_ptr<const ReplyOptions> options;
  Usage usage;
  int evaluated_tokens = 0;  ///< Of the prompt and the reply, the cached ones too.
};

/// One request in, one stream of events out. It runs as many requests at a time as the engine has
/// sequences and pages for, and queues the rest. What they evaluate goes into the prompt cache.
///
/// One thread, the engine's, calls `step` or `run`. Any thread may call the rest, except where it
/// says otherwise.
class Service {
 public:
  /// Takes the engine for itself. The engine and the tokenizer must outlive the service, and so
  /// must `draft_engine`, which holds a draft model, and `projector`, unless they are null.
  Service(Engine& engine, const Tokenizer& tokenizer, std::optional<ChatTemplate> chat_template,
          const ServiceOptions& options = {}, Engine* draft_engine = nullptr,
          LoadedProjector* projector = nullptr, Speaker* speaker = nullptr);
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  /// Drops unfinished requests without a last event.
  ~Service();

  /// A Capacity::adjustments that suffices for such replies, before the tokenizer is known.
  static int adjustments_for(const ReplyOptions& options, int context);

  /// Renders, tokenizes and checks a request on the calling thread, which can take milliseconds,
  /// and queues it. Its events may start before this returns, and always end with Finished. Throws,
  /// and there are then no events: ContextOverflowError; ArgumentError or UnsupportedError for any
  /// other request that cannot run; and BusyError.
  RequestId submit(const Request& request, Listener listener);
  /// The same for several replies to one request, one for each listener. The prompt is rendered,
  /// tokenized and checked once, and either all are queued or none. Reply i adds i to the seed.
  std::vector<RequestId> submit_several(const Request& request, std::vector<Listener> listeners);
  /// Makes a request finish before the next step, unless it has. What it has evaluated stays
  /// cached.
  void cancel(RequestId id);

  /// The text that a conversation becomes. Throws ArgumentError.
  [[nodiscard]] MarkedText render(const Conversation& conversation) const;
  /// The tokens that a prompt for a reply becomes, with a stand-in for those of attachments. Text
  /// may exceed the context. Throws as `submit`.
  [[nodiscard]] std::vector<Token> encode(const Prompt& prompt) const;
  /// The scales for requests that choose none.
  [[nodiscard]] AdapterScales& adapter_scales();
  /// The elements of an embedding, or 0 if the model generates text instead.
  [[nodiscard]] int embedding_width() const;
  /// Whether a conversation may have attachments of this kind.
  [[nodiscard]] bool takes(MediaKind kind) const;
  /// Whether a reply may have speech.
  [[nodiscard]] bool speaks() const;
  [[nodiscard]] ServiceCounters counters() const;
  /// As of the latest step.
  [[nodiscard]] std::vector<RunningReply> running_replies() const;

  /// Runs each kind of step once, so that the first request finds everything paged in and
  /// captured. For the engine's thread, before any request.
  void warm_up();
  /// Evaluates a prompt into the cache, for every scope to reuse, and returns when that is done.
  /// For the engine's thread. Throws as `submit` does, or what made the request fail.
  Usage warm_prompt(const Prompt& prompt);

  /// What the prompt cache holds, in a form that outlasts the engine. For the engine's thread, or
  /// any once `run` has returned. Every request must have finished.
  [[nodiscard]] ParkedCache park_cache();
  /// Takes that back, unless it is of another model or other cache formats. For the engine's
  /// thread, before any request.
  void unpark_cache(const ParkedCache& parked);

  /// Whether every request has finished.
  [[nodiscard]] bool idle() const;
  /// Runs one batch and delivers its events. One request's failure ends that request alone. If a
  /// device fails, every request finishes with the error, which is then thrown.
  void step();
  /// Steps, and sleeps when there is nothing to do, until `drain` has been called, every request
  /// has finished and the disk tier is up to date. Throws as `step` does.
  void run();
  /// Makes `submit` refuse from now on. Requests that it has accepted still run.
  void drain();

 private:
  class Implementation;

  std::unique_ptr<Implementation> implementation_;
};

}  // namespace kamerton
