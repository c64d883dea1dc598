// The CPU's share of a card's experts. That its bits are the card's is for the conformance suite to
// show, on a card.

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>

#include "backends/conformance/compare.h"
#include "backends/conformance/data.h"
#include "backends/conformance/suite.h"
#include "backends/cuda/host/expert_server.h"
#include "backends/cuda/tiles.h"

namespace kamerton::cuda {
namespace {

using conformance::Random;
using test::Tiles;

/// Pads to whole tiles.
std::vector<InputBlock> round_to_bytes(std::span<const float> row) {
  std::vector<InputBlock> blocks(round_up(row.size(), tile_columns) / InputBlock::columns);
  for (std::size_t first = 0; first < row.size(); first += InputBlock::columns) {
    const auto values = row.subspan(first, InputBlock::columns);
    InputBlock& block = blocks[first / InputBlock::columns];
    block.scale = std::abs(std::ranges::max(values, {}, [](float x) { return std::abs(x); })) / 127;
    for (int index = 0; index < InputBlock::columns; ++index) {
      block.bytes.at(index) = static_cast<std::int8_t>(std::lround(values[index] / block.scale));
      block.half_sums.at(index / 16) += block.bytes.at(index);
    }
    block.sum = block.scale * static_cast<float>(block.half_sums[0] + block.half_sums[1]);
  }
  return blocks;
}

class HostExperts : public testing::Test {
 protected:
  void SetUp() override {
    if (kernels == nullptr) {
      GTEST_SKIP() << "the CPU lacks AVX2";
    }
  }

  const TileKernels* kernels = find_tile_kernels();
  Random random;
};

TEST(ExactMath, TheSigmoidIsRightToRounding) {
  for (int step = -7900; step <= 7900; ++step) {
    const float x = static_cast<float>(step) / 100;
    const double expected = 1 / (1 + std::exp(-double{x}));
    // The argument's own rounding, in base 2, grows with it.
    ASSERT_NEAR(exact_sigmoid(x), expected, expected * (4e-7 + 2e-8 * std::abs(x))) << x;
  }
  EXPECT_LT(exact_sigmoid(-1e30F), 1e-34F);
  EXPECT_FLOAT_EQ(exact_sigmoid(1e30F), 1);
}

TEST(ExactMath, TheLargestValueOfAnyBlockRoundsTo127) {
  for (int step = -9000; step < 12000; ++step) {
    const float largest = std::exp2(static_cast<float>(step) / 100);
    const ByteRounding rounding(largest);
    ASSERT_EQ(static_cast<std::int8_t>(rounding.round(largest)), 127) << largest;
    ASSERT_EQ(static_cast<std::int8_t>(rounding.round(-largest)), -127) << largest;
  }
  EXPECT_EQ(static_cast<std::int8_t>(ByteRounding(0).round(0)), 0);
}

TEST_F(HostExperts, MultiplyEveryFormatsTiles) {
  constexpr int rows = 5 * tile_rows;
  for (const FormatInfo& info : weight_formats()) {
    if (!info.quantized) {
      continue;
    }
    const int columns = 2 * tile_columns + info.block_weights;
    const Tensor matrix = random.matrix(info.format, rows, columns);
    const Tiles tiles(matrix);
    const std::vector<InputBlock> input = round_to_bytes(random.values(columns));
    const std::vector<float> starts = random.values(rows - tile_rows);
    std::vector<float> sums = starts;
    kernels->multiply({.format = info.format,
                       .matrix = tiles.bytes.data(),
                       .tile_bytes = tiles.tile_bytes,
                       .column_tiles = tiles.column_tiles,
                       .order = {.band_tiles = 3, .run_tiles = 2},
                       .first_tile = 1,
                       .tiles = 4,
                       .input = input.data(),
                       .sums = sums.data()});
    std::vector<float> weights(columns);
    for (int row = 0; row < std::ssize(sums); ++row) {
      matrix.decode_row(tile_rows + row, weights);
      double expected = starts[row];
      double magnitude = std::abs(expected);
      for (int column = 0; column < columns; ++column) {
        const InputBlock& block = input[column / InputBlock::columns];
        const double term =
            double{weights[column]} * block.scale * block.bytes.at(column % InputBlock::columns);
        expected += term;
        magnitude += std::abs(term);
      }
      ASSERT_NEAR(sums[row], expected, 1e-6 * magnitude) << info.name << " row " << row;
    }
  }
}

/// An op, its experts as the card would leave them in pinned memory, and a mailbox.
class ServedOp {
 public:
  static constexpr int width = 288;
  static constexpr int hidden = 96;
  static constexpr int experts = 5;
  static constexpr int used = 2;
  static constexpr int tokens = 3;
  static constexpr int route_width = 2 * used + 1;

  ServedOp(Random& random, bool clamped)
      : op{.residual = 0,
           .norm = random.norm(width),
           .route = 1,
           .gate = random.stack(WeightFormat::q5_1, experts, hidden, width),
           .up = random.stack(WeightFormat::q5_1, experts, hidden, width),
           .down = random.stack(WeightFormat::mxfp4, experts, width, hidden),
           .output = 2} {
    if (clamped) {
      op.gate_bias = random.values(std::size_t{experts} * hidden);
      op.up_bias = random.values(std::size_t{experts} * hidden);
      op.down_bias = random.values(std::size_t{experts} * width);
      op.clamped = {.limit = 1.5F, .slope = 1.702F};
      hosted_.gating = {.slope = 1.702F, .limit = 1.5F, .shift = 1};
    }
    for (int expert = 0; expert < experts; ++expert) {
      const std::size_t start = records_.size();
      add_matrix(0, op.gate, op.gate_bias, expert, start);
      add_matrix(1, op.up, op.up_bias, expert, start);
      add_matrix(2, op.down, op.down_bias, expert, start);
    }
    hosted_.records = records_.data();
    hosted_.record_bytes = records_.size() / experts;
  }

  [[nodiscard]] Mailbox mailbox() {
    return {&header_, routes_.data(), inputs_.data(), results.data()};
  }

  /// Does the card's part.
  void ask(std::span<const float> rows, std::span<const float> routes) {
    std::ranges::copy(routes, routes_.begin());
    for (std::size_t token = 0; token < tokens; ++token) {
      const auto row = rows.subspan(token * width, width);
      std::vector<float> weighted(width);
      std::ranges::transform(row, op.norm->weight, weighted.begin(), std::multiplies());
      std::ranges::copy(round_to_bytes(weighted), &inputs_[token * input_blocks]);
      routes_[(token + 1) * route_width - 1] =
          1 / std::hypot(conformance::root_mean_square(row), std::sqrt(op.norm->epsilon));
    }
    std::ranges::fill(results, conformance::not_a_number);
    header_.tokens = tokens;
    header_.experts = &hosted_;
    const std::uint32_t number = ++std::atomic_ref(header_.asked);
    while (std::atomic_ref(header_.answered) != number) {
      std::this_thread::yield();
    }
  }

  ExpertsOp op;
  std::vector<float> results = std::vector<float>(std::size_t{tokens} * used * width);

 private:
  static constexpr std::size_t input_blocks = 2 * tile_columns / InputBlock::columns;

  void add_matrix(int index, const Tensor& stack, std::span<const float> biases, std::size_t expert,
                  std::size_t start) {
    const std::int64_t rows = stack.shape[1];
    const Tiles tiles(stack.slice(static_cast<std::int64_t>(expert) * rows, rows));
    HostedExperts::Matrix& matrix = hosted_.matrices.at(index);
    matrix = {
        .format = stack.format, .offset = records_.size() - start, .tile_bytes = tiles.tile_bytes};
    records_.insert(records_.end(), tiles.bytes.begin(), tiles.bytes.end());
    if (!biases.empty()) {
      matrix.bias_offset = records_.size() - start;
      const auto bytes = std::as_bytes(biases.subspan(expert * rows, rows));
      records_.insert(records_.end(), bytes.begin(), bytes.end());
    }
  }

  Mailbox::Header header_;
  HostedExperts hosted_{.count = experts, .used = used, .width = width, .hidden = hidden};
  std::vector<std::byte> records_;
  std::vector<float> routes_ = std::vector<float>(std::size_t{tokens} * route_width);
  std::vector<InputBlock> inputs_ = std::vector<InputBlock>(tokens * input_blocks);
};

std::vector<float> ask_reference(const ExpertsOp& op, std::span<const float> rows,
                                 std::span<const float> routes) {
  const Program program{
      {{"input", ServedOp::width}, {"route", ServedOp::route_width}, {"sums", ServedOp::width}},
      {op}};
  const auto stage = conformance::reference_variant().compile(
      program, conformance::options_for_rows(ServedOp::tokens));
  stage->write(0, rows);
  stage->write(1, routes);
  conformance::run_rows(*stage, ServedOp::tokens);
  return conformance::read_rows(*stage, 2, ServedOp::tokens, ServedOp::width);
}

TEST_F(HostExperts, AnswerEachRequestAsTheReferenceDoes) {
  constexpr int width = ServedOp::width;
  for (const bool clamped : {false, true}) {
    ServedOp served(random, clamped);
    ExpertServer server(*kernels, served.mailbox(), {.decode = 2, .cpus = {{}, {}}});
    const std::vector<float> routes{4, 1, 0.7F, 0.3F, 0, 1, 0, 0.5F, 0.5F, 0, 3, 4, 1, 0.2F, 0};
    for (int round = 0; round < 3; ++round) {
      const std::vector<float> rows = random.values(std::size_t{ServedOp::tokens} * width, 3);
      server.open();
      served.ask(rows, routes);
      server.close();
      std::vector<float> sums(rows.size());
      for (std::size_t index = 0; index < served.results.size(); ++index) {
        sums[index / width / ServedOp::used * width + index % width] += served.results[index];
      }
      const std::vector<float> expected = ask_reference(served.op, rows, routes);
      EXPECT_NO_THROW(conformance::expect_close(
          "sums", sums,
          {width, expected,
           conformance::relative_noise(expected, width, 10 * conformance::eight_bit_noise)}));
    }
  }
}

TEST_F(HostExperts, LeaveTheCardsExpertsAlone) {
  ServedOp served(random, false);
  ExpertServer server(*kernels, served.mailbox(), plan_beside_engine({}));
  server.open();
  served.ask(random.values(std::size_t{ServedOp::tokens} * ServedOp::width),
             std::vector<float>{-1, -1, 1, 1, 0, -1, 2, 1, 1, 0, -1, -1, 1, 1, 0});
  for (std::size_t index = 0; index < served.results.size(); ++index) {
    ASSERT_EQ(std::isnan(served.results[index]), index / ServedOp::width != 3) << index;
  }
}

}  // namespace
}  // namespace kamerton::cuda
