#include "engine/engine.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "program/op_traits.h"

namespace kamerton {
namespace {

/// Whether the model has a draft head with no cache of its own.
bool has_borrowing_head(const Program& program) {
  const EntryPoint* entry = program.find(EntryPoint::Yield::first_drafts);
  return entry != nullptr && std::ranges::any_of(program.slice(entry->ops), [](const Op& op) {
           const auto* attention = std::get_if<AttentionOp>(&op);
           return attention != nullptr && attention->cache.borrowed;
         });
}

/// Loads the placement, or else replaces it with its fallback.
Pipeline load_pipeline(const Program& program, Placement& placement) {
  try {
    return {program, placement};
  } catch (const ResourceError& error) {
    if (!placement.fallback) {
      throw;
    }
    log::warning("{}. The CPU will multiply the weights that do not fit, which is slower",
                 error.what());
  }
  placement = Placement(*placement.fallback);
  return {program, placement};
}

}  // namespace

Engine::Engine(const Model& model, Placement placement)
    : model_(model),
      placement_(std::move(placement)),
      layout_(model.program, placement_.options.cache),
      blank_state_(recurrent() ? 0 : layout_.slot_bytes(CacheGroup::recurrent)),
      pipeline_(load_pipeline(model.program, placement_)),
      sequences_(limits(), layout_.window()),
      scheduler_(sequences_, limits(), model.media),
      runs_whole_(model.program.needs_whole_sequences(model.text().ops)),
      head_borrows_(has_borrowing_head(model.program)),
      positions_(
          model.program.positions(model.text().ops).value_or(std::numeric_limits<int>::max())),
      unaccepted_(limits().segments),
      step_rows_(limits().rows) {
  KAMERTON_ASSERT(!recurrent() || limits().states >= limits().segments);
  KAMERTON_ASSERT(limits().adapters == std::ssize(model.adapters));
  in_flight_.reserve(2);
  for (const CacheGroup group : paged_groups) {
    draft_copies_[group].reserve(max_decode_rows);
  }
  if (model.media) {
    states_.reserve(static_cast<std::size_t>(limits().outputs) * model.media->width);
  }
  if (model.embeds()) {
    pooler_.emplace(model, limits());
  }
  if (model.reranker && !model.text().inputs.empty()) {
    token_types_.emplace(*model.reranker, limits());
  }
}

SequenceId Engine::create() {
  const SequenceId id = sequences_.create();
  std::ranges::transform(model_.adapters, sequences_.adapter_scales(id).begin(),
                         [](const AttachedAdapter& adapter) { return adapter.file.scale; });
  return id;
}

void Engine::set_adapters(SequenceId id, std::span<const AdapterScale> scales) {
  KAMERTON_ASSERT(tokens(id).empty());
  const std::span<float> own = sequences_.adapter_scales(id);
  std::ranges::fill(own, 0.0F);
  for (const auto& [adapter, scale] : scales) {
    KAMERTON_ASSERT(adapter >= 0 && adapter < std::ssize(own));
    own[adapter] = scale;
  }
}

void Engine::set_media(SequenceId id, const MediaSpans& spans) {
  KAMERTON_ASSERT(tokens(id).empty() && (model_.media || spans.all().empty()));
  sequences_.set_media(id, spans);
}

SequenceId Engine::fork(SequenceId parent) {
  const SequenceId child = sequences_.fork(parent);
  if (layout_.slot_bytes(CacheGroup::recurrent) > 0 && sequences_.cached(child) > 0) {
    copy_slot(CacheGroup::recurrent, {parent, child});
  }
  return child;
}

void Engine::release(SequenceId id) {
  scheduler_.cancel(id);
  unaccepted_[id].reset();
  sequences_.release(id);
}

void Engine::truncate(SequenceId id, int length) {
  scheduler_.cancel(id);
  KAMERTON_ASSERT(!unaccepted_[id] || length == 0);
  unaccepted_[id].reset();
  const int cached = sequences_.cached(id);
  const bool all_or_nothing = recurrent() || pooler_ || !sequences_.can_truncate(id, length);
  sequences_.truncate(id, all_or_nothing && length < cached ? 0 : std::min(length, cached));
  if (sequences_.cached(id) < cached) {
    clear_drafters_state(id);
  }
}

void Engine::adopt(SequenceId id, std::span<const Token> tokens,
                   const Sequences::PageTables& pages) {
  sequences_.adopt(id, tokens, pages);
  clear_drafters_state(id);
}

void Engine::clear_drafters_state(SequenceId id) {
  if (!blank_state_.empty() && sequences_.cached(id) > 0) {
    pipeline_.import_slot({CacheGroup::recurrent, id}, blank_state_);
  }
}

void Engine::submit(SequenceId id, std::span<const Token> tokens, const Selection& selection,
                    int outputs) {
  check_tokens(tokens, sequences_.media(id), static_cast<int>(sequences_.tokens(id).size()));
  KAMERTON_ASSERT(!unaccepted_[id]);
  if (const auto length = std::ssize(sequences_.tokens(id)) + std::ssize(tokens);
      length > positions_) {
    throw ArgumentError("this {} model has positions for {} tokens, not {}; use a shorter text",
                        model_.family, positions_, length);
  }
  if (runs_whole_ && !tokens.empty()) {
    if (!sequences_.tokens(id).empty()) {
      throw ArgumentError("a {} model embeds whole texts, and cannot continue one or generate",
                          model_.family);
    }
    if (std::ssize(tokens) > step_rows_) {
      throw ArgumentError("a {} model must see all {} tokens in one step of {}; raise -ub",
                          model_.family, tokens.size(), step_rows_);
    }
  }
  if (token_types_) {
    token_types_->set_document_start(id, TokenTypes::no_document);
  }
  sequences_.append(id, tokens);
  scheduler_.enqueue(id, {.entry = &model_.text(),
                          .whole = runs_whole_,
                          .outputs = pooler_ ? 0 : outputs,
                          .selection = selection});
}

void Engine::submit_for_state(SequenceId id, std::span<const Token> tokens) {
  KAMERTON_ASSERT(model_.media.has_value());
  submit(id, tokens, {}, 0);
  scheduler_.enqueue(id, {.entry = &model_.text(), .outputs = 1, .yields_state = true});
}

void Engine::submit_pair(SequenceId id, std::span<const Token> tokens, int second_type) {
  submit(id, tokens);
  if (token_types_) {
    token_types_->set_document_start(id, second_type);
  }
}

void Engine::submit_scored(SequenceId id, std::span<const Token> tokens,
                           std::span<const Token> targets, int candidates) {
  check_tokens(targets);
  submit(id, tokens, {}, 0);
  scheduler_.enqueue(id, {.entry = &model_.text(),
                          .outputs = static_cast<int>(targets.size()),
                          .selection = {.candidates = candidates, .most_logits = 1},
                          .targets = targets});
}

void Engine::submit_drafts(SequenceId id, std::span<const Token> drafts,
                           std::span<const Selection> selections) {
  KAMERTON_ASSERT(limits().drafts && sequences_.uncached(id) == 1 && !drafts.empty() &&
                  selections.size() == drafts.size() + 1);
  check_tokens(drafts);
  sequences_.append(id, drafts);
  scheduler_.enqueue(id, {.entry = &model_.text(),
                          .whole = true,
                          .outputs = static_cast<int>(selections.size()),
                          .selections = selections});
}

void Engine::accept(SequenceId id, int length) {
  Segment kept = std::exchange(unaccepted_[id], std::nullopt).value();
  KAMERTON_ASSERT(length > kept.position && length <= kept.position + kept.rows);
  kept.rows = length - kept.position;
  pipeline_.accept(kept);
  sequences_.truncate(id, length);
}

std::span<const Prediction> Engine::draft(std::span<const SequenceId> ids,
                                          std::span<const Token> tokens, int depth) {
  KAMERTON_ASSERT(model_.has_draft_head() &&
                  std::ranges::all_of(ids, [&](SequenceId id) { return can_draft(id); }));
  std::array<DraftRows, max_decode_rows> parts;
  for (std::size_t index = 0; index < ids.size(); ++index) {
    parts.at(index) = {ids[index], 1};
  }
  using enum EntryPoint::Yield;
  return run_drafter(*model_.program.find(depth == 0 ? first_drafts : later_drafts),
                     std::span(parts).first(ids.size()), head_borrows_ ? -1 : depth, tokens, 1);
}

std::span<const Prediction> Engine::draft_blocks(std::span<const DraftRows> blocks,
                                                 std::span<float> gates) {
  const BlockDrafting& drafting = model_.block_drafting.value();
  std::array<Token, max_decode_rows> block_tokens{};
  block_tokens.fill(drafting.mask);
  int row = 0;
  for (const auto& [id, rows] : blocks) {
    block_tokens.at(row) = tokens(id).back();
    row += rows;
  }
  const EntryPoint& entry = *model_.program.find(EntryPoint::Yield::block_drafts);
  const std::span<const Prediction> predictions =
      run_drafter(entry, blocks, 0, std::span(block_tokens).first(row),
                  drafting.selector ? drafting.selector->candidates : 1);
  if (drafting.selector) {
    pipeline_.read(entry.output, gates);
  }
  return predictions;
}

std::span<const Prediction> Engine::run_drafter(const EntryPoint& entry,
                                                std::span<const DraftRows> parts, int skipped,
                                                std::span<const Token> tokens, int candidates) {
  KAMERTON_ASSERT(!busy() && tokens.size() <= max_decode_rows);
  std::array<Segment, max_decode_rows> segments;
  std::array<Place, max_decode_rows> places{};
  for (int index = 0, row = 0; const auto& [id, rows] : parts) {
    for (int own = 0; own < rows; ++own) {
      places.at(row + own) = sequences_.media(id).place_of(sequences_.cached(id) + skipped + own);
    }
    if (const int uncached = skipped + rows; uncached > 0) {
      const int reserved = sequences_.reserve(id, uncached, draft_copies_);
      KAMERTON_ASSERT(reserved == uncached);
    }
    segments.at(index++) = {.first_row = std::exchange(row, row + rows),
                            .rows = rows,
                            .position = sequences_.cached(id) + skipped,
                            .pages = sequences_.pages(id),
                            .state = id,
                            .window_pages = sequences_.pages(id, CacheGroup::windowed),
                            .adapter_scales = sequences_.adapter_scales(id)};
  }
  // A GPU replays only batches whose rows are all outputs.
  std::array<OutputRequest, max_decode_rows> outputs;
  for (int row = 0; OutputRequest & output : outputs) {
    output = {row++, {.candidates = candidates}};
  }
  try {
    for (const CacheGroup group : paged_groups) {
      pipeline_.copy_slots(group, draft_copies_[group]);
      draft_copies_[group].clear();
    }
    pipeline_.submit({.tokens = tokens,
                      .segments = std::span(segments).first(parts.size()),
                      .outputs = std::span(outputs).first(tokens.size()),
                      .phase = Phase::decode,
                      .places = std::span(places).first(model_.media ? tokens.size() : 0)},
                     entry.ops);
    return pipeline_.wait();
  } catch (...) {
    abandon_batches();
    throw;
  }
}

void Engine::submit_memory(SequenceId id, const EntryPoint& entry, std::span<const float> rows) {
  KAMERTON_ASSERT(entry.yield == EntryPoint::Yield::memory && sequences_.tokens(id).empty());
  const int width = model_.program.activations[entry.inputs.at(0)].width;
  for (Token position = 0; position < std::ssize(rows) / width; ++position) {
    sequences_.append(id, {&position, 1});
  }
  sequences_.renew(id);  // Memories are reused, and must wait their turn each time.
  scheduler_.enqueue(id, {.entry = &entry, .whole = true, .input = rows});
}

void Engine::probe(SequenceId id, std::span<const Token> tokens, std::span<const Tap> taps) {
  const auto rows = static_cast<int>(tokens.size());
  KAMERTON_ASSERT(!busy() && sequences_.tokens(id).empty() && rows <= limits().rows);
  const int reserved = sequences_.reserve(id, rows, draft_copies_);
  KAMERTON_ASSERT(reserved == rows);
  const SequenceId heard = sequences_.memory(id).value();
  const Segment segment{.rows = rows, .pages = sequences_.pages(id), .state = id};
  const Segment memory{.rows = rows,
                       .position = sequences_.cached(heard),
                       .pages = sequences_.pages(heard),
                       .state = heard};
  try {
    for (int begin = model_.text().ops.begin; const Tap& tap : taps) {
      pipeline_.submit({.tokens = tokens, .segments = {&segment, 1}, .memories = {&memory, 1}},
                       {std::exchange(begin, tap.op), tap.op});
      pipeline_.wait();
      pipeline_.read(tap.activation, tap.rows);
    }
  } catch (...) {
    abandon_batches();
    throw;
  }
}

void Engine::check_tokens(std::span<const Token> tokens, const MediaSpans& spans,
                          int position) const {
  for (const Token token : tokens) {
    const bool in_span = spans.at(position++) != nullptr;
    if (!in_span && (token < 0 || token >= model_.vocabulary)) {
      throw ArgumentError("token {} is outside the model's vocabulary of {}", token,
                          model_.vocabulary);
    }
  }
}

int Engine::longest_sequence() const {
  const auto longest = static_cast<int>(std::min<std::int64_t>(
      {limits().context, std::int64_t{limits().pages} * page_tokens, positions_}));
  return runs_whole_ ? std::min(longest, limits().rows) : longest;
}

void Engine::export_slot(CacheSlot slot, int tokens, std::span<std::byte> bytes) {
  pipeline_.export_slot(slot, bytes);
  layout_.clear_tail(slot.group, tokens, bytes);
}

std::span<const Output> Engine::step() {
  if (idle()) {
    return {};
  }
  launch_first_batch();
  return wait();
}

void Engine::launch() {
  launch_first_batch();
  prompts_deferred_ = scheduler_.prompts_follow() && in_flight_.front()->states() > 0;
  if (scheduler_.prompts_follow() && !prompts_deferred_) {
    launch_batch();
  }
}

void Engine::launch_first_batch() {
  KAMERTON_ASSERT(!busy());
  slide_windows();
  // The prompts that a call of `step` left over may have been withdrawn since.
  if (!(scheduler_.prompts_follow() && launch_batch()) && !launch_batch()) {
    throw ResourceError("the KV cache of {} tokens is full; raise -c, or run fewer sequences",
                        limits().pages * page_tokens);
  }
}

bool Engine::launch_batch() {
  PlannedBatch* planned = scheduler_.plan(step_rows_);
  if (planned == nullptr) {
    return false;
  }
  try {
    for (const CacheGroup group : paged_groups) {
      pipeline_.copy_slots(group, planned->copies[group]);
    }
    for (const ActivationId input : planned->entry->inputs) {
      pipeline_.write(input,
                      token_types_ ? token_types_->rows_for(planned->batch()) : planned->input);
    }
    const OpRange ops = planned->entry->ops;
    pipeline_.submit(planned->batch(), {ops.begin, planned->only_states() ? output_op() : ops.end},
                     op_seconds_, planned->media_rows);
  } catch (...) {
    abandon_batches();
    throw;
  }
  tally_.add(planned->batch());
  in_flight_.push_back(planned);
  return true;
}

std::span<const Output> Engine::wait() {
  KAMERTON_ASSERT(busy());
  if (in_flight_.empty() && std::exchange(prompts_deferred_, false) && !launch_batch()) {
    return {};
  }
  PlannedBatch& planned = *in_flight_.front();
  in_flight_.erase(in_flight_.begin());
  try {
    const std::span<const Output> outputs = scheduler_.commit(planned, pipeline_.wait());
    if (planned.states() > 0) {
      read_states(planned);
    }
    for (const Segment& segment : planned.segments) {
      if (planned.batch().is_tentative(segment)) {
        unaccepted_[segment.state] = {
            segment.first_row, segment.rows, segment.position, {}, segment.state};
      }
    }
    return pooler_ ? pooler_->pool(planned.batch(), pipeline_, sequences_) : outputs;
  } catch (...) {
    abandon_batches();
    throw;
  }
}

void Engine::read_states(PlannedBatch& planned) {
  const ActivationId state = std::get<LinearOp>(model_.program.ops[output_op()]).input;
  const std::size_t width = model_.program.activations[state].width;
  states_.resize(planned.outputs.size() * width);
  pipeline_.read(state, states_);
  for (std::size_t index = 0; index < planned.outputs.size(); ++index) {
    if (planned.yields_state[index]) {
      planned.outputs[index].embedding = std::span(states_).subspan(index * width, width);
    }
  }
}

void Engine::abandon_batches() noexcept {
  prompts_deferred_ = false;
  pipeline_.abandon();
  in_flight_.clear();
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
