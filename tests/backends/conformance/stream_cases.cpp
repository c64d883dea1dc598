// Hadamard, Mix and Spread, each by itself.

#include <array>
#include <cmath>

#include "backends/conformance/data.h"
#include "backends/conformance/stock_trial.h"

namespace kamerton::conformance {
namespace {

enum : ActivationId { input_id, output_id, first_id, second_id };

constexpr int stock = 11;
/// Sums of a few thousand floats, and sigmoids that need not be exact to the last bits.
constexpr float float_noise = 0x1p-17F;

/// Rows of several sizes, and one of zeros.
std::vector<float> make_rows(Random& random, int width) {
  constexpr std::array magnitudes{1.0F, 0.01F, 0.0F, 30.0F, 2.0F};
  std::vector<float> rows;
  for (int row = 0; row < stock; ++row) {
    append(rows, random.values(width, magnitudes[row % magnitudes.size()]));
  }
  return rows;
}

/// Draws whichever inputs the trial lacks, and asks the reference.
StockTrial complete(StockTrial trial, Random& random, Size size) {
  trial.stock = stock;
  trial.output = output_id;
  trial.row_counts = usual_row_counts(size);
  for (const ActivationId id : traits_of(trial.program.ops.front()).reads) {
    trial.inputs.try_emplace(id, make_rows(random, trial.program.activations[id].width));
  }
  const int width = trial.program.activations[output_id].width;
  trial.inputs.try_emplace(output_id, std::size_t{stock} * width, not_a_number);
  trial.ask_reference();
  trial.expected.noise = relative_noise(trial.expected.values, width, float_noise);
  return trial;
}

struct HadamardShape {
  int width = 0;
  int block = 0;
  bool norm = false;
  bool before = false;
  bool after = false;
  bool sources = false;
  Size size = Size::full;
};

StockTrial make_hadamard_trial(const HadamardShape& shape) {
  Random random;
  const HadamardOp op{.input = input_id,
                      .norm = shape.norm ? std::optional(random.norm(shape.width)) : std::nullopt,
                      .sources = random.permutation(shape.sources ? shape.width : 0),
                      .before = random.values(shape.before ? shape.width : 0),
                      .block = shape.block,
                      .after = random.values(shape.after ? shape.width : 0),
                      .output = output_id};
  return complete({{{{"input", shape.width}, {"output", shape.width}}, {op}}}, random, shape.size);
}

enum class Shares { equal, learned, matched };

struct StreamsShape {
  int width = 0;
  int streams = 0;
  Shares shares = Shares::equal;
  bool accumulates = false;
  Size size = Size::full;
};

StockTrial make_mix_trial(const StreamsShape& shape) {
  Random random;
  const int all = shape.streams * shape.width;
  return complete({{{{"input", all}, {"output", shape.width}, {"gates", all}},
                    {MixOp{input_id, first_id, shape.streams, output_id}}}},
                  random, shape.size);
}

/// Queries whose matches with the keys have both signs. A share is steep where its match is near 0,
/// so each is either exactly that or far from it.
std::vector<float> make_queries(Random& random, std::span<const float> keys, int width) {
  constexpr std::array matches{0.5F, -3.0F, 0.0F, 20.0F, -0.1F, -40.0F, 2.0F};
  std::vector<float> queries;
  for (std::size_t index = 0; index < keys.size(); ++index) {
    const float match = matches[index / width % matches.size()];
    queries.push_back(keys[index] * random.between(0.5F, 1.5F) * match /
                      std::sqrt(static_cast<float>(width)));
  }
  return queries;
}

StockTrial make_spread_trial(const StreamsShape& shape) {
  Random random;
  const int all = shape.streams * shape.width;
  SpreadOp op{.input = input_id,
              .streams = shape.streams,
              .accumulates = shape.accumulates,
              .output = output_id};
  StockTrial trial;
  if (shape.shares != Shares::equal) {
    trial.inputs[first_id] = random.values(std::size_t{stock} * all);
  }
  if (shape.shares == Shares::learned) {
    op.shares =
        LearnedShares{first_id, random.matrix(WeightFormat::f32, shape.streams, all).to_floats()};
  } else if (shape.shares == Shares::matched) {
    op.shares = MatchedShares{first_id, second_id};
    trial.inputs[second_id] = make_queries(random, trial.inputs[first_id], shape.width);
  }
  trial.program = {{{"input", shape.width}, {"output", all}, {"first", all}, {"second", all}},
                   {op}};
  return complete(std::move(trial), random, shape.size);
}

}  // namespace

void add_stream_cases(std::vector<Case>& cases, Size size) {
  const auto add_hadamard = [&](std::string name, HadamardShape shape) {
    shape.size = size;
    cases.push_back(make_stock_case("Hadamard", std::move(name), make_hadamard_trial, shape));
  };
  add_hadamard("block_1", {5, 1, false, true});
  add_hadamard("block_4", {36, 4, true, false, true});
  add_hadamard("block_32", {96, 32});
  add_hadamard("block_128", {384, 128, false, true, false, true});
  add_hadamard("block_256", {256, 256, true, true, true, true});
  add_hadamard("block_1024", {size == Size::full ? 5120 : 2048, 1024, true, true});
  if (size == Size::full) {
    add_hadamard("block_1024_wide", {17408, 1024, false, true, false, true});
    add_hadamard("block_4096", {8192, 4096, true, false, true});
    add_hadamard("block_8192", {8192, 8192, false, true});
  }

  const int wide = size == Size::full ? 2560 : 320;
  const auto add_mix = [&](std::string name, int width, int streams) {
    cases.push_back(make_stock_case("Mix", std::move(name), make_mix_trial,
                                    {.width = width, .streams = streams, .size = size}));
  };
  add_mix("four", wide, 4);
  add_mix("odd", 37, 3);
  add_mix("one", 64, 1);

  const auto add_spread = [&](std::string name, StreamsShape shape) {
    shape.size = size;
    cases.push_back(make_stock_case("Spread", std::move(name), make_spread_trial, shape));
  };
  add_spread("equal", {wide, 4});
  add_spread("equal_accumulated", {37, 2, Shares::equal, true});
  add_spread("learned", {wide, 4, Shares::learned, true});
  add_spread("learned_odd", {21, 3, Shares::learned});
  add_spread("matched", {wide, 4, Shares::matched});
  add_spread("matched_odd", {45, 5, Shares::matched, true});
}

}  // namespace kamerton::conformance
