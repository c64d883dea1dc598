#include "service/batcher.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <new>
#include <utility>

#include "base/arithmetic.h"
#include "base/log.h"
#include "service/prefill_plan.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

/// Returns what `work` throws, if that is a reason to fail one request and not the whole service.
std::exception_ptr catch_request_error(const auto& work) {
  try {
    work();
  } catch (const Error&) {
    return std::current_exception();
  } catch (const std::bad_alloc&) {
    return std::current_exception();
  }
  return nullptr;
}

}  // namespace

Batcher::Batcher(Engine& engine, PromptCache& cache, const Tokenizer& tokenizer,
                 Speculator& speculator, MediaEncoder* encoder, Speaker* speaker, bool log_requests)
    : engine_(engine),
      cache_(cache),
      tokenizer_(tokenizer),
      speculator_(speculator),
      encoder_(encoder),
      speaker_(speaker),
      log_requests_(log_requests),
      pacer_(engine.limits().rows) {
  drafts_.reserve(max_decode_rows);
}

Batcher::~Batcher() {
  for (Job& job : running_) {
    release(job);
  }
}

void Batcher::add(RequestId id, std::unique_ptr<Generation> generation, EncodedPrompt prompt) {
  const ReplyOptions& options = generation->options();
  std::int64_t turn = turn_ + 1;
  for (const Job& other : waiting_) {
    if (other.generation->options().caller == options.caller) {
      turn = std::max(turn, other.turn + 1);
    }
  }
  const auto later =
      std::ranges::find_if(waiting_, [&](const Job& job) { return job.turn > turn; });
  waiting_.insert(later, {.id = id,
                          .generation = std::move(generation),
                          .tokens = std::move(prompt.tokens),
                          .media = std::make_unique<PromptMedia>(std::move(prompt.media)),
                          .keys = cache_.keys_of(options.cache_scope),
                          .turn = turn});
}

void Batcher::cancel(RequestId id) {
  if (const auto running = std::ranges::find(running_, id, &Job::id); running != running_.end()) {
    stop(running).generation->finish(FinishReason::cancelled);
  } else if (const auto waiting = std::ranges::find(waiting_, id, &Job::id);
             waiting != waiting_.end()) {
    const std::unique_ptr<Generation> generation = std::move(waiting->generation);
    waiting_.erase(waiting);
    generation->finish(FinishReason::cancelled);
  }
}

void Batcher::step() {
  admit();
  for (Job& job : running_) {
    check_restoration(job);
  }
  encode_media();
  const int rows = step_rows();
  reserve_snapshots(rows);
  secure_pages(rows);
  if (engine_.idle()) {
    if (!running_.empty() && std::ranges::all_of(running_, &Job::has_rows)) {
      running_.front().restoration.value().wait();
    }
    cache_.tiers().save_some();
    return;
  }
  const int drafts = add_drafts(rows);
  engine_.set_step_rows(std::min(rows + drafts, engine_.limits().rows));
  run_step(generating() + drafts);
  for (Job& job : running_) {
    if (!job.pauses.empty()) {
      continue_prefill(job);
    }
  }
}

void Batcher::fail_all(const std::exception_ptr& error) {
  for (Job& job : std::exchange(running_, {})) {
    release(job);
    waiting_.push_front(std::move(job));
  }
  for (const Job& job : std::exchange(waiting_, {})) {
    job.generation->finish(FinishReason::failed, error);
  }
}

void Batcher::list_running(std::vector<RunningReply>& replies) const {
  replies.clear();
  for (const Job& job : running_) {
    replies.push_back({.id = job.id,
                       .sequence = job.sequence,
                       .options = job.generation->shared_options(),
                       .usage = job.generation->usage(),
                       .evaluated_tokens = engine_.sequences().cached(job.sequence)});
  }
}

void Batcher::admit() {
  for (auto job = waiting_.begin();
       job != waiting_.end() && running() < engine_.limits().segments;) {
    if (gains_by_waiting(*job)) {
      ++job;
      continue;
    }
    if (!running_.empty() && !fits(*job)) {
      return;  // Letting smaller ones pass could starve it.
    }
    turn_ = std::max(turn_, job->turn);
    job->sequence = engine_.create();
    engine_.set_adapters(job->sequence, job->generation->options().adapters);
    engine_.set_media(job->sequence, job->media->spans);
    job->generation->start();
    running_.push_back(std::move(*job));
    job = waiting_.erase(job);
    restore(running_.back(), running_.back().uses_cache());
  }
}

bool Batcher::gains_by_waiting(const Job& job) const {
  return job.uses_cache() && std::ranges::any_of(running_, [&](const Job& other) {
           return !other.generating() && other.uses_cache() && other.keys.own == job.keys.own &&
                  shared_length(job.prefill(), other.prefill()) >= other.stored + page_tokens;
         });
}

bool Batcher::fits(const Job& job) {
  // A spare page for each request keeps a pre-empted one from coming straight back.
  const auto pages_for = [](const Job& any) {
    return divide_up(static_cast<int>(any.tokens.size()), page_tokens);
  };
  int needed =
      pages_for(job) + 1 - (job.uses_cache() ? cache_.pages_in_use(job.keys, job.prefill()) : 0);
  for (const Job& other : running_) {
    const auto held = static_cast<int>(engine_.sequences().pages(other.sequence).size());
    needed += std::max(pages_for(other) - held, 0) + 1;
  }
  return needed <= engine_.free_pages() ||
         needed <= engine_.free_pages() + cache_.tiers().spare_pages();
}

void Batcher::restore(Job& job, bool from_cache) {
  engine_.truncate(job.sequence, 0);
  job.restoration =
      from_cache ? cache_.restore(job.sequence, job.keys, job.prefill()) : Restoration();
  job.stored = job.restoration->hit().restored;
}

void Batcher::check_restoration(Job& job) {
  using Status = Restoration::Status;
  if (!job.restoration) {
    return;
  }
  for (Status status = job.restoration->poll(); status != Status::complete;
       status = job.restoration->poll()) {
    if (status == Status::pending) {
      return;
    }
    restore(job, /*from_cache=*/status == Status::lost);
  }
  const CacheHit hit = std::exchange(job.restoration, std::nullopt)->hit();
  if (job.generation->set_cached_tokens(hit.restored)) {
    report_hit(job, hit);
  }
  const auto last = static_cast<int>(job.prefill().size());
  job.computed = {hit.restored, last};
  job.media->start_at(hit.restored);
  if (last > hit.restored) {
    job.pauses = {last};
  }
  if (job.uses_cache() && (engine_.recurrent() || engine_.layout().window() > 0)) {
    // A state can be taken only as it passes, but a window's pages are still there after the step.
    std::vector<int>& positions = engine_.recurrent() ? job.pauses : job.window_ends;
    positions = snapshot_positions(job.tokens, tokenizer_.end_tokens(), hit);
    std::ranges::reverse(positions);
  }
  feed(job);
}

void Batcher::report_hit(const Job& job, const CacheHit& hit) const {
  if (!log_requests_ || job.id == 0) {
    return;
  }
  constexpr std::array tiers{"on the device", "in RAM", "on disk"};
  std::string line = fmt::format("request {}: {} prompt tokens, {} cached", job.id,
                                 job.tokens.size(), hit.restored);
  if (hit.restored > 0) {
    line += fmt::format(" {}", tiers.at(static_cast<std::size_t>(hit.tier)));
  }
  if (!job.uses_cache()) {
    line += "; it asks for no cache";
  } else if (hit.shared < std::ssize(job.prefill())) {
    const auto turns = std::ranges::count_if(job.prefill().first(hit.shared), [&](Token token) {
      return tokenizer_.ends_generation(token);
    });
    line += fmt::format("; it diverges from the cache at token {}", hit.shared);
    line += turns > 0 ? fmt::format(", in turn {}", turns + 1) : "";
  }
  if (hit.restored < hit.shared && (engine_.recurrent() || engine_.layout().window() > 0)) {
    line += fmt::format("; {} more match, but have no {}", hit.shared - hit.restored,
                        engine_.recurrent() ? "snapshot" : "window");
  }
  log::info("{}", line);
}

void Batcher::encode_media() {
  for (std::ptrdiff_t index = 0; index < std::ssize(running_); ++index) {
    Job& job = running_[index];
    if (job.restoration || job.has_rows) {
      continue;
    }
    const int cached = engine_.sequences().cached(job.sequence);
    job.error = catch_request_error([&] {
      encoder_->encode(*job.media, cached, cached + engine_.limits().rows, job.uses_cache(),
                       PromptPacer::tolerable_delay);
    });
    if (job.error) {
      finish(running_.begin() + index--, FinishReason::failed);
    } else {
      feed(job);
    }
  }
}

void Batcher::feed(Job& job) {
  const std::optional<int> unencoded = job.media->first_unencoded();
  job.has_rows =
      !unencoded || *unencoded >= engine_.sequences().cached(job.sequence) + engine_.limits().rows;
  if (!job.has_rows) {
    return;
  }
  const auto rest = std::span<const Token>(job.tokens).subspan(engine_.tokens(job.sequence).size());
  if (job.pauses.empty()) {
    speculator_.begin(job.sequence, job.generation->options().cache_scope, job.uses_cache());
    submit_next(job, rest.back(), job.generation->selection(job.tokens, {}));
    return;
  }
  const int end = std::min(job.pauses.back(), unencoded.value_or(job.pauses.back()));
  const auto part = rest.first(end - engine_.tokens(job.sequence).size());
  if (const int unscored = job.generation->unscored_tokens(); unscored > 0) {
    // Without the cache there is one pause, before the last token.
    engine_.submit_scored(job.sequence, part, std::span(job.tokens).last(unscored),
                          std::max(job.generation->options().probabilities.value(), 1));
  } else {
    engine_.submit(job.sequence, part, {}, 0);
  }
}

int Batcher::step_rows() const {
  const int limit = engine_.limits().rows;
  const std::optional<MediaUse>& media = engine_.model().media;
  int prompt_rows = pacer_.prompt_rows();
  for (const Job& job : running_) {
    if (media && job.media->spans.at(engine_.sequences().cached(job.sequence)) != nullptr) {
      prompt_rows = std::max(prompt_rows, media->longest_span);
    }
  }
  return generating() == 0 ? limit : std::min(limit, generating() + prompt_rows);
}

int Batcher::generating() const {
  return static_cast<int>(std::ranges::count_if(running_, &Job::generating));
}

void Batcher::reserve_snapshots(int rows) {
  for (Job& job : running_) {
    const int cached = engine_.sequences().cached(job.sequence);
    while (job.pauses.size() > 1 && job.pauses.back() <= cached + rows) {
      const std::optional<StateId> slot = cache_.tiers().take_snapshot_slot();
      if (!slot) {
        return;
      }
      engine_.take_snapshot(job.sequence, job.pauses.back(), *slot);
      job.snapshots.push_back({job.pauses.back(), *slot});
      job.pauses.pop_back();
      feed(job);
    }
    rows -= engine_.sequences().uncached(job.sequence);
  }
}

int Batcher::add_drafts(int step_rows) {
  // With a small -ub, prompts keep half of the step.
  const int most_rows = engine_.limits().rows / (generating() < running() ? 2 : 1);
  const int spare_rows = std::min(max_decode_rows, most_rows) - generating();
  if (!speculator_.active() || spare_rows <= 0) {
    return 0;
  }
  bound_drafts(step_rows, spare_rows);
  speculator_.draft(drafts_, generating(), spare_rows);
  int added = 0;
  for (Job& job : running_) {
    std::vector<Token>& tokens = job.draft.tokens;
    std::span<const Selection> selections;
    if (!tokens.empty() && !job.error) {
      job.error = catch_request_error([&] {
        selections =
            job.verification.prepare(*job.generation, engine_.tokens(job.sequence), tokens);
      });
    }
    if (selections.size() > 1) {
      engine_.submit_drafts(job.sequence, tokens, selections);
      added += static_cast<int>(tokens.size());
    } else {
      tokens.clear();
    }
  }
  return added;
}

void Batcher::bound_drafts(int step_rows, int spare_rows) {
  const Sequences& sequences = engine_.sequences();
  const auto row_adjustments = [&](const Job& job) {
    return job.generation->options().sampling.max_adjustments(sequences.cached(job.sequence) +
                                                              max_decode_rows);
  };
  std::int64_t spare_adjustments = engine_.limits().adjustments;
  for (const Job& job : running_) {
    spare_adjustments -= job.generating() ? row_adjustments(job) : 0;
  }
  drafts_.clear();
  int new_pages = 0;
  for (Job& job : running_) {
    const int each = row_adjustments(job);
    const auto affordable =
        each > 0 ? std::min<std::int64_t>(spare_rows, spare_adjustments / each) : spare_rows;
    int most = std::min(static_cast<int>(affordable), job.generation->room_for_drafts());
    if (!job.generating() || spare_adjustments < 0 || most <= 0) {
      continue;
    }
    const int rest_of_page = page_tokens - 1 - sequences.cached(job.sequence) % page_tokens;
    const auto has_another_page = [&](CacheGroup group) {
      return cache_.tiers().make_room(group, missing_pages(group, step_rows) + new_pages + 1);
    };
    if (most > rest_of_page && std::ranges::all_of(sequences.groups(), has_another_page)) {
      ++new_pages;
    } else {
      most = std::min(most, rest_of_page);
    }
    spare_adjustments -= std::int64_t{most} * each;
    job.draft.sequence = job.sequence;
    job.draft.most = most;
    drafts_.push_back(&job.draft);
  }
}

void Batcher::run_step(int decode_rows) {
  const int before = prompt_rows_left();
  const auto start = std::chrono::steady_clock::now();
  engine_.launch();
  report_texts();
  cache_.tiers().copy_ahead();
  cache_.tiers().save_some();
  while (engine_.busy()) {
    for (std::span<const Output> outputs = engine_.wait(); !outputs.empty();) {
      const auto job = std::ranges::find(running_, outputs.front().sequence, &Job::sequence);
      if (!job->generating()) {
        outputs = outputs.subspan(score_prompt(*job, outputs));
        continue;
      }
      const std::size_t own = job->draft.tokens.size() + 1;
      if (SpokenReply* speech = job->generation->speech_next()) {
        speaker_->add(job->sequence, *speech, outputs.front().embedding);
      } else {
        advance(job, outputs.first(own));
      }
      outputs = outputs.subspan(own);
    }
    if (const int rows = std::exchange(decode_rows, 0);
        rows > 0 && rows <= max_decode_rows && before == 0) {
      speculator_.record_batch(rows, std::chrono::steady_clock::now() - start);
    }
    speak();
    if (engine_.busy()) {
      report_texts();
    }
  }
  pacer_.record(before - prompt_rows_left(), std::chrono::steady_clock::now() - start);
  cache_.tiers().set_time_to_compute_page(pacer_.time_per_row() * page_tokens);
}

int Batcher::prompt_rows_left() const {
  int rows = 0;
  for (const Job& job : running_) {
    rows += job.generating() ? 0 : engine_.sequences().uncached(job.sequence);
  }
  return rows;
}

void Batcher::report_texts() {
  for (Job& job : running_) {
    report_text(job);
  }
}

void Batcher::report_text(Job& job) {
  if (!job.error) {
    job.error = catch_request_error([&] { job.generation->report_text(); });
  }
}

void Batcher::continue_prefill(Job& job) {
  const int cached = engine_.sequences().cached(job.sequence);
  const auto whole_pages = [](int length) { return length - length % page_tokens; };
  while (!job.snapshots.empty() && job.snapshots.front().length <= cached) {
    const ReservedSnapshot taken = job.snapshots.front();
    job.snapshots.pop_front();
    store(job, {.length = taken.length, .snapshot = taken.slot});
  }
  for (; !job.window_ends.empty() && whole_pages(job.window_ends.back()) <= cached;
       job.window_ends.pop_back()) {
    store(job, {.length = whole_pages(job.window_ends.back())});
  }
  // Whole pages are shared as they fill, which costs nothing. A state is shared only at a pause.
  // The end of a prompt costs a page, but on disk a repeat can find nothing longer, and a window
  // will have moved on when the reply ends.
  const bool paused = cached == job.pauses.back();
  const bool lasts = cache_.tiers().disk() != nullptr &&
                     (cached >= CacheTiers::lasting_tokens || !job.media->sources.empty());
  if (paused && (engine_.recurrent() || engine_.layout().window() > 0 || lasts)) {
    store(job, {.length = cached});
  } else if (!engine_.recurrent()) {
    store(job, {.length = whole_pages(cached), .resumable = false});
  }
  job.media->advance_to(cached);
  if (paused) {
    job.pauses.pop_back();
  }
  if (paused || !job.media->sources.empty()) {
    feed(job);
  }
}

void Batcher::store(Job& job, Prefix prefix) {
  // Pages that it has stored already may only now turn out to be a window that must last.
  const bool marks_window = prefix.resumable && prefix.length == job.stored && !job.restoration &&
                            engine_.layout().window() > 0 && !engine_.recurrent();
  if (job.uses_cache() && (prefix.length > job.stored || marks_window)) {
    prefix.sequence = job.sequence;
    prefix.exact = job.computed;
    cache_.store(job.keys, prefix);
    job.stored = prefix.length;
  }
}

int Batcher::missing_pages(CacheGroup group, int step_rows) const {
  // Generation takes its rows first; prompts then share one step's worth.
  const Sequences& sequences = engine_.sequences();
  int pages = 0;
  for (const Job& job : running_) {
    pages += sequences.missing_pages(job.sequence, std::max(step_rows, 1), group);
    step_rows -= sequences.uncached(job.sequence) > 1 ? sequences.uncached(job.sequence) : 0;
  }
  return pages;
}

void Batcher::secure_pages(int step_rows) {
  engine_.slide_windows();
  const Sequences& sequences = engine_.sequences();
  const auto makes_room = [&](CacheGroup group) {
    return cache_.tiers().make_room(group, missing_pages(group, step_rows));
  };
  while (!std::ranges::all_of(sequences.groups(), makes_room)) {
    if (running_.size() == 1) {
      // It has every page, and lacks only one for copying a page that it shares with the cache.
      const SequenceId only = running_.front().sequence;
      for (const CacheGroup group : sequences.groups()) {
        if (!makes_room(group)) {
          cache_.tiers().disown(
              {group, sequences.pages(only, group)[sequences.cached(only) / page_tokens]});
        }
      }
      return;
    }
    const auto youngest = std::prev(running_.end());
    report_text(*youngest);
    if (const std::optional<FinishReason> reason =
            youngest->error ? FinishReason::failed : youngest->generation->report_text()) {
      finish(youngest, *reason);
      continue;
    }
    if (youngest->generating()) {
      const std::span<const Token> so_far = engine_.tokens(youngest->sequence);
      youngest->tokens.assign(so_far.begin(), so_far.end());
    }
    log::info("request {} pauses, since the KV cache is full; raise -c to avoid that",
              youngest->id);
    waiting_.push_front(stop(youngest));
    ++preemptions_;
  }
}

std::size_t Batcher::score_prompt(Job& job, std::span<const Output> outputs) {
  std::size_t count = 0;
  for (; count < outputs.size() && outputs[count].sequence == job.sequence; ++count) {
    if (const Output& output = outputs[count]; !job.error) {
      job.error = catch_request_error([&] {
        job.generation->score_prompt_token(job.tokens[output.position + 1], output.prediction);
      });
    }
  }
  return count;
}

void Batcher::advance(Running job, std::span<const Output> outputs) {
  Generation& generation = *job->generation;
  const auto drafted = static_cast<int>(job->draft.tokens.size());
  int accepted = 0;
  std::optional<FinishReason> reason;
  Token token = 0;
  Selection selection;
  // Returns whether the next output is the one that this token would have led to.
  const auto take_token = [&](const Output& output) {
    const auto next = generation.advance(output.prediction);
    if (const auto* ending = std::get_if<FinishReason>(&next)) {
      reason = *ending;
    } else if (!engine_.asynchronous()) {
      // Where nothing would run beside it, reporting first spares a step at a stop string.
      reason = generation.report_text();
    }
    if (reason) {
      return false;
    }
    token = std::get<Token>(next);
    selection =
        generation.selection(engine_.tokens(job->sequence).first(output.position + 1), {&token, 1});
    return accepted < drafted && speculator_.accepts(job->draft, accepted, token) &&
           job->verification.foresaw(accepted + 1, selection);
  };
  if (!job->error) {
    job->error = catch_request_error([&] {
      while (take_token(outputs[accepted])) {
        ++accepted;
      }
    });
  }
  if (drafted > 0) {
    engine_.accept(job->sequence, outputs[accepted].position + 1);
    speculator_.learn(job->draft, accepted);
    generation.count_drafts(drafted, accepted);
    job->draft.tokens.clear();
  }
  if (!job->error && !reason) {
    job->error = catch_request_error([&] { submit_next(*job, token, selection); });
  }
  if (job->error || reason) {
    finish(job, job->error ? FinishReason::failed : *reason);
  }
}

void Batcher::speak() {
  if (speaker_ == nullptr) {
    return;
  }
  for (const Speaker::Speech& speech : speaker_->speak()) {
    const auto job = std::ranges::find(running_, speech.sequence, &Job::sequence);
    std::optional<FinishReason> reason;
    const auto take_frame = [&] {
      reason = job->generation->advance(speech.frame, speech.spectra);
      if (!reason) {
        const std::span<const Token> so_far = engine_.tokens(job->sequence);
        job->media->spans.add(
            {.begin = static_cast<int>(so_far.size()), .length = 1, .rows = speech.row});
        submit_next(*job, speech.token, job->generation->selection(so_far, {&speech.token, 1}));
      }
    };
    if (!job->error) {
      job->error = speech.error ? speech.error : catch_request_error(take_frame);
    }
    if (job->error || reason) {
      finish(job, job->error ? FinishReason::failed : *reason);
    }
  }
}

void Batcher::submit_next(Job& job, Token token, const Selection& selection) {
  if (job.generation->speech_next() != nullptr) {
    engine_.submit_for_state(job.sequence, {&token, 1});
  } else {
    engine_.submit(job.sequence, {&token, 1}, selection);
  }
}

void Batcher::finish(Running job, FinishReason reason) {
  if (job->error) {
    engine_.truncate(job->sequence, 0);  // What it computed may be the cause.
  }
  const Job stopped = stop(job);
  stopped.generation->finish(reason, stopped.error);
}

void Batcher::release(Job& job) {
  if (const auto restoration = std::exchange(job.restoration, std::nullopt)) {
    restoration->abandon();
  }
  for (const ReservedSnapshot& unused : std::exchange(job.snapshots, {})) {
    cache_.tiers().return_snapshot_slot(unused.slot);
  }
  if (!std::exchange(job.has_rows, true)) {
    encoder_->abandon(*job.media);
  }
  job.pauses.clear();
  job.window_ends.clear();
  engine_.release(job.sequence);
}

Batcher::Job Batcher::stop(Running job) {
  report_text(*job);
  store(*job, {.length = engine_.sequences().cached(job->sequence)});
  release(*job);
  Job stopped = std::move(*job);
  running_.erase(job);
  return stopped;
}

}  // namespace kamerton
