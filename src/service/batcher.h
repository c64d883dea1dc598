#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "engine/cache/prompt_cache.h"
#include "service/generation.h"
#include "service/media/media_encoder.h"
#include "service/media/media_reader.h"
#include "service/prompt_pacer.h"
#include "service/request_queue.h"
#include "service/speculation/speculator.h"
#include "service/speculation/verification.h"
#include "service/voice/speaker.h"

namespace kamerton {

/// Continuous batching of replies. A request starts when a sequence and the pages for its prompt
/// are to be had, and callers take turns. If pages run out later, the youngest goes back to the
/// head of the queue, and leaves its work in the cache.
///
/// A prompt's last token always runs in a step of its own, after the rest. Kernels for decode and
/// for prompts round differently, and this way a cached prompt reaches its first logits just as it
/// did cold.
///
/// A span is encoded when the prefill comes within a step of it, so one that the cache covers never
/// is, and its rows are let go once it has run.
///
/// Tokens are chosen, and requests admitted, between two steps. Their text is parsed and reported,
/// and the cache copies pages out, while the devices run the next batch.
class Batcher : public RequestQueue {
 public:
  /// `encoder` is null if no prompt will have media, and `speaker` if no reply will speak.
  Batcher(Engine& engine, PromptCache& cache, const Tokenizer& tokenizer, Speculator& speculator,
          MediaEncoder* encoder, Speaker* speaker, bool log_requests);
  ~Batcher() override;

  void add(RequestId id, std::unique_ptr<Generation> generation, EncodedPrompt prompt);
  void cancel(RequestId id) override;
  void step() override;
  void fail_all(const std::exception_ptr& error) override;
  [[nodiscard]] int running() const override { return static_cast<int>(running_.size()); }
  [[nodiscard]] std::int64_t preemptions() const { return preemptions_; }
  /// Replaces the list's contents.
  void list_running(std::vector<RunningReply>& replies) const;

 private:
  struct ReservedSnapshot {
    int length = 0;
    StateId slot = 0;
  };

  struct Job {
    RequestId id = 0;
    std::unique_ptr<Generation> generation;
    /// To evaluate before it can generate: the prompt, and after a pre-emption the reply so far.
    std::vector<Token> tokens;
    std::unique_ptr<PromptMedia> media;  ///< The engine views it, wherever the job moves.
    ScopeKeys keys;
    /// Orders the queue. A caller's requests get successive turns, from the current one on.
    std::int64_t turn = 0;
    std::exception_ptr error;  ///< From reporting its text. It ends the job after the step.

    // While it runs:
    SequenceId sequence = 0;
    std::optional<Restoration> restoration;  ///< Set until its cached prefix is on the devices.
    std::vector<int> pauses;  ///< Positions at which prefill has yet to pause, the next one last.
    std::deque<ReservedSnapshot> snapshots;  ///< Earlier pauses, which steps pass without stopping.
    /// For a model with windows: positions whose windows are to last, the next one last.
    std::vector<int> window_ends;
    PositionRange computed;  ///< Of `tokens`, in this sequence's prefill.
    int stored = 0;          ///< How many tokens it has given to the cache, or got from it.
    bool has_rows = true;    ///< Cleared while it waits for the tower.
    Draft draft;             ///< Its tokens are those of the step in progress.
    Verification verification;

    [[nodiscard]] std::span<const Token> prefill() const {
      return std::span(tokens).first(tokens.size() - 1);
    }
    [[nodiscard]] bool uses_cache() const { return generation->options().use_cache; }
    [[nodiscard]] bool generating() const { return !restoration && pauses.empty() && has_rows; }
  };
  using Running = std::vector<Job>::iterator;

  void admit();
  /// Whether a running request is about to cache a good part of this one's prompt.
  [[nodiscard]] bool gains_by_waiting(const Job& job) const;
  [[nodiscard]] bool fits(const Job& job);
  void restore(Job& job, bool from_cache);
  /// Starts the job's prefill if its prefix has arrived.
  void check_restoration(Job& job);
  void report_hit(const Job& job, const CacheHit& hit) const;
  /// Gives a turn of the tower to the prompts whose next step needs it.
  void encode_media();
  /// Submits the tokens up to the next pause, or else the last one. It stops before a span with no
  /// rows, and waits for them if the next step could reach it.
  void feed(Job& job);
  /// The rows of the next step: fewer than the engine's limit if prompts would stall generation.
  [[nodiscard]] int step_rows() const;
  [[nodiscard]] int generating() const;
  /// Lets a step of that many rows take snapshots on its way, as far as there are slots for them.
  void reserve_snapshots(int rows);
  /// What the next step takes from a group's pool, if it has no drafts.
  [[nodiscard]] int missing_pages(CacheGroup group, int step_rows) const;
  void secure_pages(int step_rows);
  /// Returns how many rows that adds to the step.
  int add_drafts(int step_rows);
  /// Lists in `drafts_` the replies that may have drafts, each with as many as there are pages and
  /// room for logit adjustments for.
  void bound_drafts(int step_rows, int spare_rows);
  /// `decode_rows` counts the generating rows, drafts too.
  void run_step(int decode_rows);
  [[nodiscard]] int prompt_rows_left() const;
  void report_texts();
  static void report_text(Job& job);
  void continue_prefill(Job& job);
  void store(Job& job, Prefix prefix);
  /// Reports the scores in the job's own outputs, which come first. Returns how many those are.
  static std::size_t score_prompt(Job& job, std::span<const Output> outputs);
  /// Takes a token from each output, for as long as those are the drafts that came before the next.
  void advance(Running job, std::span<const Output> outputs);
  /// Makes a frame for each reply whose state the last batch has given, which is its next input.
  void speak();
  /// Submits a token after which the reply goes on: by that selection, unless it speaks next.
  void submit_next(Job& job, Token token, const Selection& selection);
  void finish(Running job, FinishReason reason);
  void release(Job& job);
  /// Takes a job off the engine, with its work cached.
  Job stop(Running job);

  Engine& engine_;
  PromptCache& cache_;
  const Tokenizer& tokenizer_;
  Speculator& speculator_;
  MediaEncoder* encoder_;
  Speaker* speaker_;
  bool log_requests_;
  PromptPacer pacer_;
  std::int64_t turn_ = 0;  ///< Of the request that started last.
  std::deque<Job> waiting_;
  std::vector<Job> running_;  ///< In the order in which they started.
  std::vector<Draft*> drafts_;
  std::int64_t preemptions_ = 0;
};

}  // namespace kamerton
