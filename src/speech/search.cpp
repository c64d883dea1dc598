#include "speech/search.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "speech/tasks.h"

namespace kamerton::speech {
namespace {

/// The logarithm of the sum of the logits' exponentials, unless that is less than `least`.
std::optional<float> log_sum_exp(std::span<const float> logits, float least) {
  const float highest = std::ranges::max(logits);
  if (highest + std::log(static_cast<float>(logits.size())) < least) {
    return std::nullopt;
  }
  float sum = 0;
  for (const float logit : logits) {
    sum += std::exp(logit - highest);
  }
  const float total = highest + std::log(sum);
  return total >= least ? std::optional(total) : std::nullopt;
}

/// The best `count` of some logits, which start at token `first`, but for those that are masked.
std::vector<Candidate> find_best(std::span<const float> logits, Token first, int count) {
  std::vector<Candidate> best;
  for (Token index = 0; index < std::ssize(logits); ++index) {
    if (std::isfinite(logits[index])) {
      best.push_back({first + index, logits[index]});
    }
  }
  const auto end = best.begin() + std::min<std::ptrdiff_t>(count, std::ssize(best));
  std::ranges::partial_sort(best, end, {},
                            [](Candidate own) { return std::pair(-own.logit, own.token); });
  best.erase(end, best.end());
  return best;
}

}  // namespace

Search::Search(const TokenRules& rules, SearchPlan plan)
    : rules_(rules),
      plan_(std::move(plan)),
      most_tokens_(std::min<std::size_t>(
          plan_.text_context / 2,
          plan_.text_context - plan_.context.size() - plan_.task.size() - plan_.said.size())),
      random_(plan_.seed) {}

void Search::start(Engine& engine) {
  const SequenceId id = beams_.emplace_back(Beam{create_listener(engine, plan_.window)}).sequence;
  engine.submit(id, plan_.context, {.logits_from = rules_.specials().no_speech});
}

void Search::advance(Engine& engine, std::span<const Output> outputs) {
  const Prediction* first = find_prediction(engine, outputs, beams_.front().sequence);
  if (first == nullptr) {
    return;
  }
  if (phase_ == Phase::context) {
    take_context(engine, *first);
    phase_ = Phase::task;
    return;
  }
  if (std::exchange(phase_, Phase::text) == Phase::task) {
    std::vector<Branch> branches;
    branch_out(0, *first, plan_.width, branches);
    follow(engine, branches);
  } else {
    take_text(engine, outputs);
  }
  for (Beam& beam : beams_) {
    submit(engine, beam, std::span(beam.text.tokens).last(1));
  }
}

void Search::release(Engine& engine) {
  for (const Beam& beam : std::exchange(beams_, {})) {
    engine.release(beam.sequence);
  }
}

void Search::take_context(Engine& engine, const Prediction& prediction) {
  no_speech_ = std::exp(prediction.logits.front() - prediction.log_denominator);
  Beam& beam = beams_.front();
  std::vector<Token> task = plan_.task;
  task.insert(task.end(), plan_.said.begin(), plan_.said.end());
  if (task.empty()) {
    // The start token's prediction is needed again, this time under the rules.
    engine.truncate(beam.sequence, static_cast<int>(plan_.context.size()) - 1);
    task = {rules_.specials().start};
  }
  submit(engine, beam, task);
}

void Search::submit(Engine& engine, Beam& beam, std::span<const Token> tokens) const {
  beam.mask = rules_.allowed_after(beam.text.tokens.empty() ? plan_.said : beam.text.tokens,
                                   plan_.timestamps);
  Selection selection{.candidates = plan_.width, .allowed = beam.mask.words()};
  if (plan_.temperature > 0 || plan_.timestamps) {
    selection.logits_from = plan_.temperature > 0 ? 0 : rules_.specials().first_timestamp;
  }
  engine.submit(beam.sequence, tokens, selection);
}

void Search::take_text(Engine& engine, std::span<const Output> outputs) {
  // A reading that has ended keeps its place, so the beam narrows.
  const int room = plan_.width - static_cast<int>(finished_.size());
  std::vector<Branch> branches;
  for (std::size_t beam = 0; beam < beams_.size(); ++beam) {
    const Prediction* prediction = find_prediction(engine, outputs, beams_[beam].sequence);
    KAMERTON_ASSERT(prediction != nullptr);  // A batch has every sequence that is generating.
    branch_out(beam, *prediction, plan_.temperature > 0 ? 1 : room, branches);
  }
  std::ranges::stable_sort(branches, std::greater(), [&](const Branch& branch) {
    return beams_[branch.beam].text.total + branch.logprob;
  });
  follow(engine, std::span(branches).first(std::min<std::size_t>(room, branches.size())));

  // Beams that already trail a finished reading are not worth following to their ends.
  const auto trails = [&](const Beam& beam) { return beam.text.mean() < best().mean(); };
  if (plan_.temperature == 0 && !finished_.empty() && std::ranges::all_of(beams_, trails)) {
    release(engine);
  }
}

void Search::branch_out(std::size_t beam, const Prediction& prediction, int count,
                        std::vector<Branch>& branches) {
  const SpecialTokens& specials = rules_.specials();
  const auto logits_from = [&](Token token) {
    return prediction.logits.last(specials.size - token);
  };
  std::vector<Candidate> best(prediction.candidates.begin(), prediction.candidates.end());
  float log_denominator = prediction.log_denominator;
  Token first = 0;
  // A segment's end is spread over many timestamps, so they compete with the text as one. They
  // cannot beat a token that has over half of the probability.
  const bool settled = best.front().token < specials.first_timestamp &&
                       best.front().logit - log_denominator > std::log(0.51F);
  if (const std::optional<float> together =
          plan_.timestamps && !settled
              ? log_sum_exp(logits_from(specials.first_timestamp), best.front().logit)
              : std::nullopt) {
    first = specials.first_timestamp;
    best = find_best(logits_from(first), first, count);
    log_denominator = *together;
  }
  for (int index = 0; index < count; ++index) {
    if (plan_.temperature > 0) {
      const Token token = first + sample(logits_from(first), best.front().logit);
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
    const float exponent = (logit - highest) / plan_.temperature;
    return sum += exponent > least_exponent ? std::exp(exponent) : 0;
  });
  const double drawn = std::ldexp(static_cast<double>(random_()), -32) * sum;
  return static_cast<Token>(std::ranges::upper_bound(weights_, drawn, std::less()) -
                            weights_.begin());
}

void Search::follow(Engine& engine, std::span<const Branch> branches) {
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
    if (children[beam].empty()) {
      engine.release(beams_[beam].sequence);
    } else {
      next.push_back({beams_[beam].sequence, std::move(children[beam].front())});
    }
  }
  beams_ = std::move(next);
  std::erase_if(children, [](const auto& texts) { return texts.empty(); });
  for (std::size_t parent = 0; parent < children.size(); ++parent) {
    for (Hypothesis& text : std::span(children[parent]).subspan(1)) {
      beams_.push_back({engine.fork(beams_[parent].sequence), std::move(text)});
    }
  }
}

const Hypothesis& Search::best() const {
  return *std::ranges::max_element(
      finished_, {}, [](const Hypothesis& text) { return std::tuple(text.ended, text.mean()); });
}

}  // namespace kamerton::speech
