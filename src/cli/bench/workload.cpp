#include "cli/bench/workload.h"

#include <algorithm>
#include <chrono>
#include <limits>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kamerton::cli {

std::string BenchTest::name() const {
  std::string text = prompt > 0 ? fmt::format("pp{}", prompt) : "";
  text += generated > 0 ? fmt::format("{}tg{}", prompt > 0 ? "+" : "", generated) : "";
  text += drafts > 0 ? fmt::format(" by {}", drafts + 1) : "";
  text += depth > 0 ? fmt::format(" @ d{}", depth) : "";
  return text + (sequences > 1 ? fmt::format(" x{}", sequences) : "");
}

Capacity capacity_for(std::span<const BenchTest> tests) {
  Capacity capacity{.context_flags = "-p, -n and -d"};
  for (const BenchTest& test : tests) {
    const auto pages = std::int64_t{test.sequences} * divide_up(test.length(), page_tokens);
    if (pages > std::numeric_limits<int>::max() / page_tokens) {
      throw ResourceError("{} needs too large a cache to address; lower -npl or -d", test.name());
    }
    if (test.drafts > 0 && std::int64_t{test.sequences} * (test.drafts + 1) > max_decode_rows) {
      throw ArgumentError("{} has more than {} rows in a step; lower -nd or -npl", test.name(),
                          max_decode_rows);
    }
    capacity.drafts |= test.drafts > 0;
    capacity.context = std::max(capacity.context, test.length());
    capacity.sequences = std::max(capacity.sequences, test.sequences);
    capacity.pages = std::max(capacity.pages, static_cast<int>(pages));
  }
  return capacity;
}

// NOLINTNEXTLINE(bugprone-random-generator-seed): every run is to have the same prompts.
Workload::Workload(Engine& engine)
    : engine_(engine), sampler_({.seed = 0}, engine.model().vocabulary, engine.limits().context) {}

void Workload::prepare(const BenchTest& test) {
  while (std::ssize(sequences_) > test.sequences) {
    engine_.release(sequences_.back());
    sequences_.pop_back();
  }
  while (std::ssize(sequences_) < test.sequences) {
    sequences_.push_back(engine_.create());
  }
  for (const SequenceId id : sequences_) {
    engine_.truncate(id, test.depth);
    engine_.submit(id, random_tokens(test.depth - static_cast<int>(engine_.tokens(id).size())), {},
                   0);
  }
  while (!engine_.idle()) {
    engine_.step();
  }
  engine_.take_tally();
}

double Workload::run(const BenchTest& test) {
  const int first_tokens = std::max(test.prompt, 1);
  const std::vector<Token> tokens = random_tokens(first_tokens * test.sequences);
  const Selection selection = sampler_.selection({});

  const std::vector<Selection> selections(test.drafts + 1, selection);
  const auto add_drafts = [&](SequenceId id, int count) {
    if (count > 0) {
      engine_.submit_drafts(id, random_tokens(count), std::span(selections).first(count + 1));
    }
  };
  if (test.drafts > 0 && engine_.limits().rows < test.sequences * (test.drafts + 1)) {
    throw UnsupportedError("{} needs a larger -ub", test.name());
  }

  const auto start = std::chrono::steady_clock::now();
  for (std::size_t index = 0; index < sequences_.size(); ++index) {
    engine_.submit(sequences_[index], std::span(tokens).subspan(index * first_tokens, first_tokens),
                   selection);
    add_drafts(sequences_[index], test.prompt == 0 ? std::min(test.drafts, test.generated - 1) : 0);
  }
  while (!engine_.idle()) {
    const std::span<const Output> outputs = engine_.step();
    for (std::size_t index = 0; index < outputs.size() && outputs[0].embedding.empty(); ++index) {
      const auto [id, position, prediction, embedding] = outputs[index];
      const Token next = sampler_.sample(prediction);
      if (position + 1 < std::ssize(engine_.tokens(id))) {
        continue;
      }
      if (index > 0 && outputs[index - 1].sequence == id) {
        engine_.accept(id, position + 1);
      }
      if (const int left = test.length() - position - 1; left > 0) {
        engine_.submit(id, {&next, 1}, selection);
        add_drafts(id, std::min(test.drafts, left - 1));
      }
    }
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::vector<Token> Workload::random_tokens(int count) {
  std::vector<Token> tokens(count);
  std::uniform_int_distribution<Token> any(0, engine_.model().vocabulary - 1);
  std::ranges::generate(tokens, [&] { return any(random_); });
  return tokens;
}

}  // namespace kamerton::cli
