#include "service/batcher.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/arithmetic.h"
#include "base/log.h"
#include "service/prefill_plan.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton {

Batcher::Batcher(Engine& engine, PromptCache& cache, const Tokenizer& tokenizer, bool log_requests)
    : engine_(engine), cache_(cache), tokenizer_(tokenizer), log_requests_(log_requests) {}

Batcher::~Batcher() {
  for (const Job& job : running_) {
    engine_.release(job.sequence);
  }
}

void Batcher::add(RequestId id, std::unique_ptr<Generation> generation, std::vector<Token> prompt) {
  waiting_.push_back({.id = id, .generation = std::move(generation), .tokens = std::move(prompt)});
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
  secure_pages();
  for (const Output& output : engine_.step()) {
    advance(std::ranges::find(running_, output.sequence, &Job::sequence), output.prediction);
  }
  for (Job& job : running_) {
    if (!job.pauses.empty()) {
      continue_prefill(job);
    }
  }
}

void Batcher::fail_all(const std::exception_ptr& error) {
  for (Job& job : std::exchange(running_, {})) {
    engine_.release(job.sequence);
    waiting_.push_front(std::move(job));
  }
  for (const Job& job : std::exchange(waiting_, {})) {
    job.generation->finish(FinishReason::failed, error);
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
    job->sequence = engine_.create();
    running_.push_back(std::move(*job));
    job = waiting_.erase(job);
    start(running_.back());
  }
}

bool Batcher::gains_by_waiting(const Job& job) const {
  return job.uses_cache() && std::ranges::any_of(running_, [&](const Job& other) {
           return !other.pauses.empty() && other.uses_cache() &&
                  shared_length(job.prefill(), other.prefill()) >= other.stored + page_tokens;
         });
}

bool Batcher::fits(const Job& job) {
  // A spare page for each request keeps a pre-empted one from coming straight back.
  const auto pages_for = [](const Job& any) {
    return divide_up(static_cast<int>(any.tokens.size()), page_tokens);
  };
  int needed = pages_for(job) + 1 - (job.uses_cache() ? cache_.pages_in_use(job.prefill()) : 0);
  for (const Job& other : running_) {
    const auto held = static_cast<int>(engine_.sequences().pages(other.sequence).size());
    needed += std::max(pages_for(other) - held, 0) + 1;
  }
  return needed <= engine_.free_pages() || needed <= engine_.free_pages() + cache_.spare_pages();
}

void Batcher::start(Job& job) {
  const bool resumed = !job.generation->start();
  const CacheHit hit = job.uses_cache() ? cache_.restore(job.sequence, job.prefill()) : CacheHit();
  if (!resumed) {
    job.generation->set_cached_tokens(hit.restored);
    report_hit(job, hit);
  }
  const auto last = static_cast<int>(job.prefill().size());
  job.computed = {hit.restored, last};
  job.stored = hit.restored;
  job.pauses.clear();
  if (engine_.state_bytes() > 0 && job.uses_cache()) {
    job.pauses = snapshot_positions(job.tokens, tokenizer_.end_tokens(), hit);
    std::ranges::reverse(job.pauses);
  } else if (last > hit.restored) {
    job.pauses.push_back(last);
  }
  feed(job);
}

void Batcher::report_hit(const Job& job, const CacheHit& hit) const {
  if (!log_requests_) {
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
  if (hit.restored < hit.shared && engine_.state_bytes() > 0) {
    line += fmt::format("; {} more match, but have no snapshot", hit.shared - hit.restored);
  }
  log::info("{}", line);
}

void Batcher::feed(Job& job) {
  const auto rest = std::span<const Token>(job.tokens).subspan(engine_.tokens(job.sequence).size());
  if (job.pauses.empty()) {
    engine_.submit(job.sequence, rest, job.generation->selection(job.tokens, {}));
  } else {
    engine_.submit(job.sequence,
                   rest.first(job.pauses.back() - engine_.tokens(job.sequence).size()), {}, 0);
  }
}

void Batcher::continue_prefill(Job& job) {
  const int cached = engine_.sequences().cached(job.sequence);
  const bool paused = cached == job.pauses.back();
  // Whole pages are shared as they fill, which costs nothing. A state is shared only at a pause.
  const int shareable =
      engine_.state_bytes() == 0 ? cached - cached % page_tokens : (paused ? cached : 0);
  if (job.uses_cache() && shareable > job.stored) {
    cache_.store(job.sequence, shareable, job.computed);
    job.stored = shareable;
  }
  if (paused) {
    job.pauses.pop_back();
    feed(job);
  }
}

void Batcher::secure_pages() {
  const Sequences& sequences = engine_.sequences();
  const auto room_is_made = [&] {
    // Generation takes its rows first; prompts then share one step's worth, oldest first.
    int rows = engine_.limits().rows;
    int pages = 0;
    for (const Job& job : running_) {
      pages += sequences.missing_pages(job.sequence, std::max(rows, 1));
      rows -= sequences.uncached(job.sequence) > 1 ? sequences.uncached(job.sequence) : 0;
    }
    return cache_.make_room(pages, rows == engine_.limits().rows ? Haste::generation : Haste::none);
  };
  while (!room_is_made()) {
    if (running_.size() == 1) {
      // It has every page, and lacks only one for copying a page that it shares with the cache.
      const SequenceId only = running_.front().sequence;
      cache_.disown(sequences.pages(only)[sequences.cached(only) / page_tokens]);
      return;
    }
    const auto youngest = std::prev(running_.end());
    if (youngest->pauses.empty()) {
      const std::span<const Token> so_far = engine_.tokens(youngest->sequence);
      youngest->tokens.assign(so_far.begin(), so_far.end());
    }
    log::info("request {} pauses, since the KV cache is full; raise -c to avoid that",
              youngest->id);
    waiting_.push_front(stop(youngest));
    ++preemptions_;
  }
}

void Batcher::advance(Running job, const Prediction& prediction) {
  FinishReason reason = FinishReason::failed;
  std::exception_ptr error;
  try {
    const auto next = job->generation->advance(prediction);
    if (const Token* token = std::get_if<Token>(&next)) {
      engine_.submit(job->sequence, {token, 1},
                     job->generation->selection(engine_.tokens(job->sequence), {token, 1}));
      return;
    }
    reason = std::get<FinishReason>(next);
  } catch (const Error&) {
    error = std::current_exception();
    engine_.truncate(job->sequence, 0);  // What it computed may be the cause.
  }
  stop(job).generation->finish(reason, error);
}

Batcher::Job Batcher::stop(Running job) {
  const int cached = engine_.sequences().cached(job->sequence);
  if (job->uses_cache() && cached > job->stored) {
    cache_.store(job->sequence, cached, job->computed);
  }
  engine_.release(job->sequence);
  Job stopped = std::move(*job);
  running_.erase(job);
  return stopped;
}

}  // namespace kamerton
