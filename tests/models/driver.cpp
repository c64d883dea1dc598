// Runs a model's program on one device, with no engine in between, for tests/e2e/test_families.py.
//
//   models_driver MODEL DEVICE
//
// Each line of stdin is a step: segments separated by commas, each a sequence's number and then its
// next tokens. Every row's logits, or its row of an embedding model, go to stdout as floats.

#include <cstdio>
#include <iostream>
#include <numeric>
#include <sstream>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "formats/gguf/reader.h"
#include "models/model.h"

namespace kamerton {
namespace {

constexpr int sequences = 4;
constexpr int sequence_pages = 4;
constexpr int context = sequence_pages * page_tokens;
constexpr int most_rows = sequences * context;

void print(std::span<const float> values) {
  std::fwrite(values.data(), sizeof(float), values.size(), stdout);
}

void run_steps(const Model& model, Stage& stage) {
  std::vector<PageId> pages(std::size_t{sequences} * sequence_pages);
  std::iota(pages.begin(), pages.end(), 0);
  std::vector<int> lengths(sequences);
  for (std::string line; std::getline(std::cin, line);) {
    std::vector<Token> tokens;
    std::vector<Segment> segments;
    std::vector<OutputRequest> outputs;
    std::istringstream parts(line);
    for (std::string part; std::getline(parts, part, ',');) {
      std::istringstream numbers(part);
      int sequence = 0;
      numbers >> sequence;
      Segment segment{
          static_cast<int>(tokens.size()), 0, lengths.at(sequence),
          std::span(pages).subspan(std::size_t{sequence_pages} * sequence, sequence_pages),
          sequence};
      segment.window_pages = segment.pages;
      for (Token token = 0; numbers >> token; ++segment.rows) {
        outputs.push_back({static_cast<int>(tokens.size()), {.candidates = 1, .logits_from = 0}});
        tokens.push_back(token);
      }
      lengths[sequence] += segment.rows;
      segments.push_back(segment);
    }
    for (const Prediction& prediction : stage.run({tokens, segments, outputs})) {
      print(prediction.logits);
    }
    if (model.embeds()) {
      const ActivationId id = model.text().output;
      std::vector<float> rows(tokens.size() * model.program.activations[id].width);
      stage.read(id, rows);
      print(rows);
    }
  }
}

}  // namespace
}  // namespace kamerton

int main(int argc, char** argv) {
  using namespace kamerton;
  try {
    KAMERTON_ASSERT(argc == 3);
    const GgufFile file = GgufFile::open(argv[1]);
    const Model model = build_model(file.metadata(), file.tensors());
    DeviceRegistry registry;
    const StageLimits limits{.rows = most_rows,
                             .segments = sequences,
                             .outputs = most_rows,
                             .context = context,
                             .pages = sequences * sequence_pages,
                             .states = sequences,
                             .window_pages = sequences * sequence_pages};
    run_steps(model, *registry.find(argv[2]).compile(model.program, model.program.all(), {limits}));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
