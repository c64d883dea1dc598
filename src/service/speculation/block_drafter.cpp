#include "service/speculation/block_drafter.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace kamerton {

BlockDrafter::BlockDrafter(Engine& engine, float least_probability, int warm_ups)
    : LearningDrafter(engine.limits().segments),
      engine_(engine),
      drafting_(engine.model().block_drafting.value()),
      least_probability_(least_probability),
      costs_(warm_ups),
      rank_(drafting_.selector ? drafting_.selector->successors.columns() : 0),
      gates_(max_decode_rows * rank_),
      query_(rank_),
      successor_(rank_) {}

Forecast BlockDrafter::forecast(SequenceId sequence) {
  Forecast forecast = LearningDrafter::forecast(sequence);
  forecast.count = drafting_.most_drafts;
  return forecast;
}

Seconds BlockDrafter::time_for(int depth, int sequences) const {
  return costs_.of(std::min(sequences * (depth + 1), max_decode_rows));
}

void BlockDrafter::draft(std::span<Draft* const> drafts) {
  const auto start = std::chrono::steady_clock::now();
  std::array<Engine::DraftRows, max_decode_rows> blocks;
  int rows = 0;
  for (std::size_t index = 0; const Draft* draft : drafts) {
    blocks.at(index++) = {draft->sequence, 1 + draft->most};
    rows += 1 + draft->most;
  }
  const std::span<const Prediction> predictions = engine_.draft_blocks(
      std::span(blocks).first(drafts.size()), std::span(gates_).first(rows * rank_));
  costs_.record(rows, std::chrono::steady_clock::now() - start);

  for (int first = 0; Draft * draft : drafts) {
    Guess guess{.token = engine_.tokens(draft->sequence).back()};
    for (int row = first + 1; row <= first + draft->most && !predictions[row].candidates.empty();
         ++row) {
      guess = choose(row, predictions[row], guess.token);
      if (guess.probability < least_probability_) {
        break;
      }
      draft->tokens.push_back(guess.token);
    }
    first += 1 + draft->most;
  }
}

BlockDrafter::Guess BlockDrafter::choose(int row, const Prediction& prediction, Token previous) {
  const std::span<const Candidate> candidates = prediction.candidates;
  if (!drafting_.selector) {
    return {candidates[0].token, std::exp(candidates[0].logit - prediction.log_denominator)};
  }
  const Tensor& predecessors = drafting_.selector->predecessors;
  const Tensor& successors = drafting_.selector->successors;
  predecessors.decode_row(previous, query_);
  std::ranges::transform(query_, std::span(gates_).subspan(row * rank_), query_.begin(),
                         std::multiplies());
  std::array<float, max_candidates> storage{};
  const std::span scores = std::span(storage).first(candidates.size());
  std::ranges::transform(candidates, scores.begin(), [&](const Candidate& candidate) {
    successors.decode_row(candidate.token, successor_);
    return std::transform_reduce(query_.begin(), query_.end(), successor_.begin(), candidate.logit);
  });
  const auto best = std::ranges::max_element(scores);
  float total = 0;
  for (const float score : scores) {
    total += std::exp(score - *best);
  }
  return {candidates[best - scores.begin()].token, 1 / total};
}

}  // namespace kamerton
