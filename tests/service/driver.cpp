// Shows what a model's draft head guesses, for tests/e2e/test_draft_heads.py.
//
//   drafts_driver MODEL DEVICE LAYERS ROUNDS [HEAD]
//
// LAYERS is as -ngl. Unless it is all of them, the CPU also keeps the experts.
//
// Each line of stdin is a sequence's tokens. In each round every sequence takes one of its last
// ROUNDS tokens and gets three drafts, which the model then checks and rejects. A line of stdout
// has a draft's token, logit and log denominator: by round, then depth, then sequence.

#include <cstdio>
#include <iostream>
#include <iterator>
#include <sstream>

#include "base/error.h"
#include "engine/engine.h"
#include "service/speculation/draft_files.h"

namespace kamerton {
namespace {

constexpr int draft_depth = 3;
using Tokens = std::vector<Token>;

std::vector<Tokens> read_texts() {
  std::vector<Tokens> texts;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream numbers(line);
    texts.emplace_back(std::istream_iterator<Token>(numbers), std::istream_iterator<Token>());
  }
  return texts;
}

void run_steps(Engine& engine) {
  while (!engine.idle()) {
    engine.step();
  }
}

/// `tokens` has the next of each sequence.
void run_round(Engine& engine, std::span<const SequenceId> ids, Tokens tokens) {
  for (const SequenceId id : ids) {
    engine.submit(id, {&tokens[id], 1});
  }
  std::vector<Tokens> drafts(ids.size());
  for (int depth = 0; depth < draft_depth; ++depth) {
    for (SequenceId id = 0; const Prediction& prediction : engine.draft(ids, tokens, depth)) {
      const auto [token, logit] = prediction.candidates.front();
      std::printf("%d %.6f %.6f\n", token, logit, prediction.log_denominator);
      drafts[id].push_back(tokens[id] = token);
      ++id;
    }
  }
  const std::vector<Selection> selections(draft_depth + 1);
  for (const SequenceId id : ids) {
    engine.submit_drafts(id, drafts[id], selections);
  }
  run_steps(engine);
  for (const SequenceId id : ids) {
    engine.accept(id, static_cast<int>(engine.tokens(id).size()) - draft_depth);
  }
}

void show_drafts(const Model& model, const std::string& device, int layers, int rounds) {
  const std::vector<Tokens> texts = read_texts();
  DeviceRegistry registry;
  const EngineOptions options{.devices = {device},
                              .gpu_layers = layers,
                              .cpu_expert_layers = layers < all_layers ? all_layers : 0,
                              .step_rows = 48,
                              .tune = false};
  const Capacity capacity{
      .context = 256, .sequences = static_cast<int>(texts.size()), .drafts = true};
  Engine engine(model, place(model.program, registry, options, capacity));
  std::vector<SequenceId> ids;
  for (const Tokens& text : texts) {
    engine.submit(ids.emplace_back(engine.create()), std::span(text).first(text.size() - rounds));
  }
  run_steps(engine);
  for (int left = rounds; left > 0; --left) {
    Tokens next;
    std::ranges::transform(texts, std::back_inserter(next),
                           [&](const Tokens& text) { return text[text.size() - left]; });
    run_round(engine, ids, next);
  }
}

}  // namespace
}  // namespace kamerton

int main(int argc, char** argv) {
  using namespace kamerton;
  try {
    KAMERTON_ASSERT(argc == 5 || argc == 6);
    const OpenedModel opened(argv[1]);
    const DraftNetworks networks = open_draft_networks(
        opened, {.head = DrafterUse::required, .draft_file = argc == 6 ? argv[5] : ""});
    show_drafts(networks.with_head.value(), argv[2], std::stoi(argv[3]), std::stoi(argv[4]));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
