#include "engine/engine.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "base/error.h"

namespace kamerton {
namespace {

bool runs_whole(const Model& model) {
  return model.embedding && model.embedding->whole_sequences;
}

/// A model that has learnt its positions has none beyond them.
std::int64_t count_positions(const Model& model) {
  const auto& positions = std::get<EmbedOp>(model.program.ops.front()).positions;
  return positions ? positions->rows() : std::numeric_limits<int>::max();
}

}  // namespace

Engine::Engine(const Model& model, Placement placement)
    : model_(model),
      placement_(std::move(placement)),
      pipeline_(model.program, placement_),
      sequences_(limits().segments, limits().context, limits().pages),
      scheduler_(sequences_, limits(), runs_whole(model)),
      page_bytes_(portable_page_bytes(model.program.ops, placement_.options.cache)),
      state_bytes_(portable_state_bytes(model.program.ops)),
      step_rows_(limits().rows) {
  KAMERTON_ASSERT(state_bytes_ == 0 || limits().states >= limits().segments);
  if (model.embedding) {
    pooler_.emplace(model, limits());
  }
}

SequenceId Engine::fork(SequenceId parent) {
  const SequenceId child = sequences_.fork(parent);
  if (state_bytes_ > 0 && sequences_.cached(child) > 0) {
    pipeline_.copy_state(parent, child);
  }
  return child;
}

void Engine::release(SequenceId id) {
  scheduler_.cancel(id);
  sequences_.release(id);
}

void Engine::truncate(SequenceId id, int length) {
  scheduler_.cancel(id);
  const int cached = sequences_.cached(id);
  const bool all_or_nothing = state_bytes_ > 0 || pooler_;
  sequences_.truncate(id, all_or_nothing && length < cached ? 0 : std::min(length, cached));
}

void Engine::submit(SequenceId id, std::span<const Token> tokens, const Selection& selection,
                    int outputs) {
  check_tokens(tokens);
  if (const auto length = std::ssize(sequences_.tokens(id)) + std::ssize(tokens);
      length > count_positions(model_)) {
    throw ArgumentError("this {} model has positions for {} tokens, not {}; use a shorter text",
                        model_.family, count_positions(model_), length);
  }
  if (runs_whole(model_) && !tokens.empty()) {
    if (!sequences_.tokens(id).empty()) {
      throw ArgumentError("a {} model embeds whole texts, and cannot continue one or generate",
                          model_.family);
    }
    if (std::ssize(tokens) > step_rows_) {
      throw ArgumentError("a {} model must see all {} tokens in one step of {}; raise -ub",
                          model_.family, tokens.size(), step_rows_);
    }
  }
  sequences_.append(id, tokens);
  scheduler_.enqueue(id, pooler_ ? 0 : outputs, selection);
}

void Engine::check_tokens(std::span<const Token> tokens) const {
  for (const Token token : tokens) {
    if (token < 0 || token >= model_.vocabulary) {
      throw ArgumentError("token {} is outside the model's vocabulary of {}", token,
                          model_.vocabulary);
    }
  }
}

int Engine::longest_sequence() const {
  const auto longest = static_cast<int>(std::min<std::int64_t>(
      {limits().context, std::int64_t{limits().pages} * page_tokens, count_positions(model_)}));
  return runs_whole(model_) ? std::min(longest, limits().rows) : longest;
}

void Engine::export_page(PageId page, int tokens, std::span<std::byte> bytes) {
  pipeline_.export_page(page, bytes);
  clear_page_tail(model_.program.ops, placement_.options.cache, tokens, bytes);
}

std::span<const Output> Engine::step() {
  if (idle()) {
    return {};
  }
  const Batch batch = scheduler_.plan(step_rows_);
  if (batch.segments.empty()) {
    throw ResourceError("the KV cache of {} tokens is full; raise -c, or run fewer sequences",
                        limits().pages * page_tokens);
  }
  for (const PageCopy copy : scheduler_.copies()) {
    pipeline_.copy_page(copy);
  }
  tally_.add(batch);
  const std::span<const Output> outputs = scheduler_.commit(pipeline_.run(batch, op_seconds_));
  return pooler_ ? pooler_->pool(batch, pipeline_, sequences_) : outputs;
}

void Engine::warm_up() {
  const auto run = [&](int sequences, int length) {
    const std::vector<Token> tokens(length);
    std::vector<SequenceId> ids(sequences);
    for (SequenceId& id : ids) {
      id = create();
      submit(id, tokens);
    }
    while (!idle()) {
      step();
    }
    for (const SequenceId id : ids) {
      release(id);
    }
  };
  // A whole step of rows would keep a CPU busy for seconds, and it has nothing to load.
  const int rows = placement_.uses_gpu() ? step_rows_ : std::min(step_rows_, page_tokens / 4);
  run(1, std::min(rows, longest_sequence()));
  run(1, 1);
  run(std::min({limits().segments, limits().pages, rows}), 1);
  take_tally();
}

Tally Engine::take_tally() {
  return std::exchange(tally_, {});
}

Work Engine::work(const Tally& tally, OpRange ops) const {
  return work_of(model_.program, ops, placement_.options.cache, tally);
}

}  // namespace kamerton
