#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace kamerton {

Engine::Engine(const Model& model, Placement placement)
    : model_(model),
      placement_(std::move(placement)),
      pipeline_(model.program, placement_),
      sequences_(limits().segments, limits().context, limits().pages),
      scheduler_(sequences_, limits()),
      step_rows_(limits().rows) {}

void Engine::release(SequenceId id) {
  scheduler_.cancel(id);
  sequences_.release(id);
}

void Engine::truncate(SequenceId id, int length) {
  scheduler_.cancel(id);
  sequences_.truncate(id, std::min(length, sequences_.cached(id)));
}

void Engine::submit(SequenceId id, std::span<const Token> tokens, const Selection& selection,
                    int outputs) {
  for (const Token token : tokens) {
    if (token < 0 || token >= model_.vocabulary) {
      throw ArgumentError("token {} is outside the model's vocabulary of {}", token,
                          model_.vocabulary);
    }
  }
  sequences_.append(id, tokens);
  scheduler_.enqueue(id, outputs, selection);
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
  return scheduler_.commit(pipeline_.run(batch, op_seconds_));
}

Tally Engine::take_tally() {
  return std::exchange(tally_, {});
}

Work Engine::work(const Tally& tally, OpRange ops) const {
  return work_of(model_.program, ops, placement_.options.cache, tally);
}

}  // namespace kamerton
