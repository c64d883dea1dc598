#include "speech/search.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace kamerton::speech {
namespace {

/// -inf if every logit is.
float log_sum_exp(std::span<const float> logits) {
  const float highest = std::ranges::max(logits);
  if (std::isinf(highest)) {
    return highest;
  }
  float sum = 0;
  for (const float logit : logits) {
    sum += std::exp(logit - highest);
  }
  return highest + std::log(sum);
}

/// The best `count` of the logits from token `first` on, but for those that are masked.
std::vector<Candidate> find_best(std::span<const float> logits, Token first, int count) {
  std::vector<Candidate> best;
  for (Token token = first; token < std::ssize(logits); ++token) {
    if (std::isfinite(logits[token])) {
      best.push_back({token, logits[token]});
    }
  }
  const auto end = best.begin() + std::min<std::ptrdiff_t>(count, std::ssize(best));
  std::ranges::partial_sort(best, end, {},
                            [](Candidate own) { return std::pair(-own.logit, own.token); });
  best.erase(end, best.end());
  return best;
}

}  // namespace

Search::Search(Runner& runner, const TokenRules& rules, const SearchPlan& plan)
    : rules_(rules),
      slot_(plan.slot),
      timestamps_(plan.timestamps),
      width_(plan.width),
      temperature_(plan.temperature),
      most_tokens_(std::min<std::size_t>(
          runner.model().text_context / 2,
          runner.model().text_context - plan.context.size() - plan.task.size())),
      random_(plan.seed) {
  const SpecialTokens& specials = rules.specials();
  Beam& beam = beams_.emplace_back(Beam{TextSequence(runner.sequences()), {}, TokenMask(0)});
  const Turn context{beam.sequence.id(), slot_, plan.context, {.all_logits = true}};
  const Prediction start = runner.decode({&context, 1}).front();
  no_speech_ = std::exp(start.logits[specials.no_speech] - start.log_denominator);

  std::span<const Token> task = plan.task;
  if (task.empty()) {
    // The start token's prediction is needed again, this time under the rules.
    runner.sequences().truncate(beam.sequence.id(), static_cast<int>(plan.context.size()) - 1);
    task = {&specials.start, 1};
  }
  const Turn turn = turn_for(beam, task);
  std::vector<Branch> branches;
  branch_out(0, runner.decode({&turn, 1}).front(), width_, branches);
  follow(branches);
}

Turn Search::turn_for(Beam& beam, std::span<const Token> tokens) const {
  beam.mask = rules_.allowed_after(beam.text.tokens, timestamps_);
  return {beam.sequence.id(),
          slot_,
          tokens,
          {.candidates = width_,
           .all_logits = timestamps_ || temperature_ > 0,
           .allowed = beam.mask.words()}};
}

void Search::add_turns(std::vector<Turn>& turns) {
  for (Beam& beam : beams_) {
    turns.push_back(turn_for(beam, std::span(beam.text.tokens).last(1)));
  }
}

void Search::advance(std::span<const Prediction>& predictions) {
  const std::size_t beams = beams_.size();
  // A reading that has ended keeps its place, so the beam narrows.
  const int room = width_ - static_cast<int>(finished_.size());
  std::vector<Branch> branches;
  for (std::size_t beam = 0; beam < beams; ++beam) {
    branch_out(beam, predictions[beam], temperature_ > 0 ? 1 : room, branches);
  }
  predictions = predictions.subspan(beams);
  std::ranges::stable_sort(branches, std::greater(), [&](const Branch& branch) {
    return beams_[branch.beam].text.total + branch.logprob;
  });
  follow(std::span(branches).first(std::min<std::size_t>(room, branches.size())));

  // Beams that already trail a finished reading are not worth following to their ends.
  const auto trails = [&](const Beam& beam) { return beam.text.mean() < best().mean(); };
  if (temperature_ == 0 && !finished_.empty() && std::ranges::all_of(beams_, trails)) {
    beams_.clear();
  }
}

void Search::branch_out(std::size_t beam, const Prediction& prediction, int count,
                        std::vector<Branch>& branches) {
  const SpecialTokens& specials = rules_.specials();
  std::vector<Candidate> best(prediction.candidates.begin(), prediction.candidates.end());
  float log_denominator = prediction.log_denominator;
  Token first = 0;
  if (timestamps_) {
    // A segment's end is spread over many timestamps, so they compete with the text as one.
    const float together = log_sum_exp(prediction.logits.subspan(specials.first_timestamp));
    if (together >= best.front().logit) {
      first = specials.first_timestamp;
      best = find_best(prediction.logits, first, count);
      log_denominator = together;
    }
  }
  for (int index = 0; index < count; ++index) {
    if (temperature_ > 0) {
      const Token token = first + sample(prediction.logits.subspan(first), best.front().logit);
      branches.push_back({beam, token, prediction.logits[token] - log_denominator});
    } else if (index < std::ssize(best)) {
      branches.push_back({beam, best[index].token, best[index].logit - log_denominator});
    }
  }
}

Token Search::sample(std::span<const float> logits, float highest) {
  // Below this, a weight would be lost in the running sum.
  constexpr float least_exponent = -17;
  weights_.resize(logits.size());
  float sum = 0;
  std::ranges::transform(logits, weights_.begin(), [&](float logit) {
    const float exponent = (logit - highest) / temperature_;
    return sum += exponent > least_exponent ? std::exp(exponent) : 0;
  });
  const double drawn = std::ldexp(static_cast<double>(random_()), -32) * sum;
  return static_cast<Token>(std::ranges::upper_bound(weights_, drawn, std::less()) -
                            weights_.begin());
}

void Search::follow(std::span<const Branch> branches) {
  std::vector<std::vector<Hypothesis>> children(beams_.size());
  for (const auto& [beam, token, logprob] : branches) {
    Hypothesis text = beams_[beam].text;
    text.total += logprob;
    text.ended = token == rules_.specials().end;
    if (!text.ended) {
      text.tokens.push_back(token);
      text.logprobs.push_back(logprob);
    }
    const bool stops = text.ended || text.tokens.size() >= most_tokens_;
    (stops ? finished_ : children[beam]).push_back(std::move(text));
  }

  // Childless beams go first, to free their sequences. A first child inherits its parent's.
  std::vector<Beam> next;
  for (std::size_t beam = 0; beam < beams_.size(); ++beam) {
    if (!children[beam].empty()) {
      next.push_back(
          {std::move(beams_[beam].sequence), std::move(children[beam].front()), TokenMask(0)});
    }
  }
  beams_ = std::move(next);
  std::erase_if(children, [](const auto& texts) { return texts.empty(); });
  for (std::size_t parent = 0; parent < children.size(); ++parent) {
    for (Hypothesis& text : std::span(children[parent]).subspan(1)) {
      beams_.push_back({beams_[parent].sequence.fork(), std::move(text), TokenMask(0)});
    }
  }
}

const Hypothesis& Search::best() const {
  return *std::ranges::max_element(
      finished_, {}, [](const Hypothesis& text) { return std::tuple(text.ended, text.mean()); });
}

}  // namespace kamerton::speech
