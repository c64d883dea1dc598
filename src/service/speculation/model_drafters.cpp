#include "service/speculation/model_drafters.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/arithmetic.h"

namespace kamerton {
namespace {

/// Before any trial. It is high enough that a drafter gets some.
constexpr float first_rate = 0.7F;
constexpr float reply_memory = 0.97F;
constexpr float scope_memory = 0.997F;
/// What is left of a rate's weight after each step.
constexpr float reply_fading = 0.99F;
constexpr float scope_fading = 0.995F;

/// A follower and its fork may each copy a page that they share, and the fork may start another.
constexpr int spare_follower_pages = 3;
/// Guesses that are made one by one are too seldom right beyond this.
constexpr int usual_network_depth = 8;
/// A reply is taken to go on for as many steps as it has had, and this many more.
constexpr int usual_steps = 64;

/// Slow batches are the exception: the first of a shape, or one that another program held up.
void record_time(Seconds& usual, Seconds time) {
  if (usual == Seconds::zero() || time < usual / 2) {
    usual = time;
  }
  usual += (std::min(time, 2 * usual) - usual) / 8;
}

}  // namespace

void LearningDrafter::begin(SequenceId sequence, const CacheScope& scope, bool /*may_reuse*/) {
  Record& record = records_[sequence];
  record.in_reply = {};
  if (record.scope != scope) {
    record = {.scope = scope};
  }
}

Forecast LearningDrafter::forecast(SequenceId sequence) {
  std::array<float, 2> estimates{};
  for (std::size_t kind = 0; kind < estimates.size(); ++kind) {
    records_[sequence].in_reply.at(kind).fade(reply_fading);
    records_[sequence].in_scope.at(kind).fade(scope_fading);
    const float prior =
        records_[sequence].in_scope.at(kind).estimate(kind == 0 ? first_rate : estimates[0]);
    estimates.at(kind) = records_[sequence].in_reply.at(kind).estimate(prior);
  }
  Forecast forecast{.count = max_drafts};
  float chance = 1;
  for (int depth = 0; depth < forecast.count; ++depth) {
    forecast.chances.at(depth) = chance *= estimates.at(std::min(depth, 1));
  }
  return forecast;
}

void LearningDrafter::learn(const Draft& draft, int accepted) {
  for (int depth = 0; depth <= accepted && depth < std::ssize(draft.tokens); ++depth) {
    const int kind = std::min(depth, 1);
    records_[draft.sequence].in_reply.at(kind).record(depth < accepted, reply_memory);
    records_[draft.sequence].in_scope.at(kind).record(depth < accepted, scope_memory);
  }
}

void LearningDrafter::record_failure(SequenceId sequence) {
  records_[sequence].in_reply[0].record(false, reply_memory);
}

NetworkDrafter::NetworkDrafter(const Engine& target, float least_probability)
    : LearningDrafter(target.limits().segments),
      target_(target),
      least_probability_(least_probability) {}

int NetworkDrafter::usual_depth() const {
  return usual_network_depth;
}

void NetworkDrafter::draft(std::span<Draft* const> drafts) {
  std::array<Draft*, max_decode_rows> active{};
  std::array<SequenceId, max_decode_rows> sequences{};
  std::array<Token, max_decode_rows> tokens{};
  std::size_t count = 0;
  for (Draft* draft : drafts) {
    const Readiness readiness = prepare(draft->sequence);
    if (readiness == Readiness::out_of_room) {
      record_failure(draft->sequence);
    } else if (readiness == Readiness::ready) {
      active.at(count) = draft;
      sequences.at(count) = draft->sequence;
      tokens.at(count++) = target_.tokens(draft->sequence).back();
    }
  }
  for (int depth = 0; count > 0; ++depth) {
    const auto start = std::chrono::steady_clock::now();
    const std::span<const Prediction> predictions =
        guess(std::span(sequences).first(count), std::span(tokens).first(count), depth);
    record_time(time_per_token_, std::chrono::steady_clock::now() - start);
    // Rows keep their places, so one that has stopped runs on for as long as a later one does.
    count = 0;
    for (std::size_t row = 0; const auto& [candidates, log_denominator, logits] : predictions) {
      Draft& draft = *active.at(row);
      if (std::ssize(draft.tokens) == depth && !candidates.empty() &&
          candidates[0].token < target_.model().vocabulary &&
          std::exp(candidates[0].logit - log_denominator) >= least_probability_) {
        draft.tokens.push_back(tokens.at(row) = candidates[0].token);
        count = depth + 1 < draft.most ? row + 1 : count;
      }
      ++row;
    }
  }
  finish();
}

Capacity ModelDrafter::capacity_for(const Capacity& target) {
  return {.context = target.context,
          .sequences = 2 * target.sequences,
          .pages = target.pages + spare_follower_pages * target.sequences};
}

ModelDrafter::ModelDrafter(const Engine& target, Engine& engine, float least_probability)
    : NetworkDrafter(target, least_probability),
      target_(target),
      engine_(engine),
      followers_(target.limits().segments) {
  for (Follower& follower : followers_) {
    follower.text = engine.create();
  }
  backlog_.reserve(engine.limits().rows + 1);
}

void ModelDrafter::begin(SequenceId sequence, const CacheScope& scope, bool may_reuse) {
  NetworkDrafter::begin(sequence, scope, may_reuse);
  Follower& follower = followers_[sequence];
  const std::span<const Token> own = engine_.tokens(follower.text);
  const auto shared = std::ranges::mismatch(own, target_.tokens(sequence)).in1 - own.begin();
  const bool reuses = may_reuse && follower.scope == scope;
  engine_.truncate(follower.text, reuses ? static_cast<int>(shared) : 0);
  follower.scope = may_reuse ? std::optional(scope) : std::nullopt;
  follower.steps = 0;
}

Forecast ModelDrafter::forecast(SequenceId sequence) {
  Follower& follower = followers_[sequence];
  const auto behind =
      std::ssize(target_.tokens(sequence)) - std::ssize(engine_.tokens(follower.text));
  Forecast forecast = NetworkDrafter::forecast(sequence);
  // The first guess takes a few rows along, and its time counts those.
  if (behind > max_decode_rows) {
    forecast.overhead = behind * time_per_row_ / (usual_steps + follower.steps);
  }
  ++follower.steps;
  return forecast;
}

NetworkDrafter::Readiness ModelDrafter::prepare(SequenceId sequence) {
  Follower& follower = followers_[sequence];
  const auto length = static_cast<int>(target_.tokens(sequence).size());
  if (length + max_drafts > engine_.longest_sequence()) {
    return Readiness::out_of_room;
  }
  const int pages = divide_up(length, page_tokens) + spare_follower_pages -
                    static_cast<int>(engine_.sequences().pages(follower.text).size());
  const auto has_room = [&] { return promised_pages_ + pages <= engine_.free_pages(); };
  for (SequenceId other = 0; other < std::ssize(followers_) && !has_room(); ++other) {
    if (!target_.sequences().in_use(other)) {
      engine_.truncate(followers_[other].text, 0);
    }
  }
  if (!has_room()) {
    return Readiness::out_of_room;
  }
  // A long prompt is taken a step at a time, so that no reply stalls for it.
  const auto followed = static_cast<int>(engine_.tokens(follower.text).size());
  const int reached = std::min(length - 1, followed + engine_.limits().rows);
  if (length - followed > max_decode_rows) {
    const auto start = std::chrono::steady_clock::now();
    feed(sequence, reached, 0);
    while (!engine_.idle()) {
      engine_.step();
    }
    record_time(time_per_row_, (std::chrono::steady_clock::now() - start) / (reached - followed));
  }
  promised_pages_ += pages;
  return length - std::ssize(engine_.tokens(follower.text)) <= max_decode_rows
             ? Readiness::ready
             : Readiness::catching_up;
}

void ModelDrafter::feed(SequenceId sequence, int length, int outputs) {
  const SequenceId own = followers_[sequence].text;
  backlog_.clear();
  for (const Token token :
       target_.tokens(sequence).first(length).subspan(engine_.tokens(own).size())) {
    // Vocabularies may differ in their padding, and a draft model sees no images.
    backlog_.push_back(!is_media(token) && token < engine_.model().vocabulary ? token : 0);
  }
  engine_.submit(own, backlog_, {}, outputs);
}

std::span<const Prediction> ModelDrafter::guess(std::span<const SequenceId> sequences,
                                                std::span<const Token> tokens, int depth) {
  std::array<SequenceId, max_decode_rows> running{};
  for (std::size_t row = 0; row < sequences.size(); ++row) {
    Follower& follower = followers_[sequences[row]];
    if (depth == 0) {
      feed(sequences[row], static_cast<int>(target_.tokens(sequences[row]).size()), 1);
    } else {
      if (!follower.guesses) {
        follower.guesses = engine_.fork(follower.text);
      }
      const Token token = tokens[row] < engine_.model().vocabulary ? tokens[row] : 0;
      engine_.submit(*follower.guesses, {&token, 1});
    }
    running.at(row) = follower.guesses.value_or(follower.text);
  }
  while (!engine_.idle()) {
    for (const Output& output : engine_.step()) {
      const auto row = std::ranges::find(running, output.sequence) - running.begin();
      const std::span<const Candidate> found = output.prediction.candidates;
      std::ranges::copy(found, &best_.at(row));
      predictions_.at(row) = {{&best_.at(row), found.size()}, output.prediction.log_denominator};
    }
  }
  return std::span(predictions_).first(sequences.size());
}

void ModelDrafter::finish() {
  promised_pages_ = 0;
  for (Follower& follower : followers_) {
    if (const std::optional<SequenceId> fork = std::exchange(follower.guesses, std::nullopt)) {
      engine_.release(*fork);
    }
  }
}

}  // namespace kamerton
