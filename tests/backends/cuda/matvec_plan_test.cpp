#include "backends/cuda/kernels/matvec_plan.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace kamerton::cuda {
namespace {

constexpr int q4_tile_bytes = 2304;
constexpr int q6_tile_bytes = 3360;
constexpr int q8_tile_bytes = 4352;

/// The plan fits the card, its blocks cover each row once, and its regions do not overlap.
void expect_sound(const MatvecProblem& problem, const MatvecRoom& room) {
  const MatvecPlan plan = plan_matvec(problem, room);
  EXPECT_LE(plan.shared_bytes, room.shared_bytes);
  EXPECT_TRUE(plan.ring_bytes == 0 || plan.shared_bytes <= room.ring_limit);
  int blocks = 0;
  for (int part = 0; const auto& [row_tiles, tile_bytes] : problem.parts) {
    const MatvecPlan::Share& share = plan.shares[part++];
    EXPECT_EQ(share.first_block, blocks);
    blocks += divide_up(row_tiles, share.band_tiles);
    EXPECT_GE(share.run_tiles * problem.team_warps, share.band_tiles * problem.column_tiles);
    EXPECT_GE(plan.team_partials, (share.band_tiles + problem.team_warps) * tile_rows);
    EXPECT_EQ(share.stages > 0, plan.ring_bytes > 0);
    EXPECT_LE(share.stages * tile_bytes, plan.ring_bytes);
  }
  EXPECT_EQ(plan.blocks, blocks);
  EXPECT_GE(plan.scales_offset, matvec_header_bytes + problem.input_width);
  EXPECT_GE(plan.partials_offset, plan.scales_offset + problem.input_width / 4);
  EXPECT_GE(plan.rings_offset, plan.partials_offset + problem.teams * plan.team_partials * 4);

  for (const int tokens : {2, 5, 16}) {
    MatvecPlan few = plan;
    const FewRowsPlaces places = replan_for_rows(problem, tokens, {room.shared_bytes, 4}, few);
    EXPECT_LE(few.shared_bytes, room.shared_bytes);
    EXPECT_EQ(few.shares[0].run_tiles, plan.shares[0].run_tiles);
    EXPECT_GE(few.partials_offset, matvec_header_bytes + places.shared_input_bytes);
    const int partials = places.shared_partials ? tokens * problem.teams * few.team_partials : 0;
    EXPECT_GE(few.rings_offset, few.partials_offset + partials * 4);
    EXPECT_LE(few.ring_bytes > 0 ? few.shares[0].stages * problem.parts[0].tile_bytes : 0,
              few.ring_bytes);
  }
}

TEST(MatvecPlan, GemmasLogitsFitAGtx1650) {
  const std::array logits{MatvecProblem::Part{262144 / tile_rows, q6_tile_bytes}};
  const MatvecProblem problem{logits, 5, 1152, 1, 16};
  const MatvecRoom staged{14, least_block_shared_bytes, least_block_shared_bytes};
  expect_sound(problem, staged);
  EXPECT_EQ(plan_matvec(problem, staged).blocks, 2 * 14);
}

TEST(MatvecPlan, AnH100TakesThemInOneWaveWithRings) {
  const std::array logits{MatvecProblem::Part{262144 / tile_rows, q6_tile_bytes}};
  const MatvecPlan plan = plan_matvec({logits, 5, 1152, 1, 12}, {132, 227 << 10, 113 << 10});
  EXPECT_EQ(plan.blocks, 132);
  EXPECT_EQ(plan.shares[0].stages, 2);
}

TEST(MatvecPlan, AnInputCanBeTooWideForASmallCard) {
  EXPECT_TRUE(matvec_holds(29568, least_block_shared_bytes));
  EXPECT_FALSE(matvec_holds(53248, least_block_shared_bytes));
  EXPECT_TRUE(matvec_holds(53248, 99 << 10));
}

TEST(MatvecPlan, EveryProductThatABlockHoldsFitsEveryCard) {
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): it must repeat.
  const auto any_of = [&](std::initializer_list<int> values) {
    return values.begin()[random() % values.size()];
  };
  for (int trial = 0; trial < 2000 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    const int shared_bytes = any_of({64, 99, 163, 227}) << 10;
    const int teams = any_of({1, 1, 2, 8, 10, 16});
    const int width = any_of({32, 1152, 4096, 14336, 29568, 49920, 53248});
    std::vector<MatvecProblem::Part> parts(teams == 1 ? any_of({1, 2, 3, 4}) : 1);
    for (MatvecProblem::Part& part : parts) {
      part = {any_of({1, 3, 256, 1848, 9496, 16384}),
              any_of({q4_tile_bytes, q6_tile_bytes, q8_tile_bytes})};
    }
    if (matvec_holds(width, shared_bytes)) {
      expect_sound({parts, divide_up(width, tile_columns), width, teams,
                    std::max(1, any_of({8, 12, 16}) / teams)},
                   {any_of({1, 8, 14, 30, 48, 132, 340}), shared_bytes,
                    any_of({0, shared_bytes / 2, shared_bytes})});
    }
  }
}

}  // namespace
}  // namespace kamerton::cuda
