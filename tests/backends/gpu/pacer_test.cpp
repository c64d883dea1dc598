#include "backends/gpu/pacer.h"

#include <gmock/gmock.h>

namespace kamerton::gpu {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

/// The ops that start a new submission, among ten products of 100 MB, in the second of two steps.
std::vector<int> cuts(int rows, Phase phase, bool integrated) {
  Program program{{{"residual", 5000}}};
  program.ops.assign(10, LinearOp{.projections = {{Tensor{.shape = {5000, 5000}}}}});
  const Segment segment{.rows = rows};
  Pacer pacer(program, program.all(), integrated);
  std::vector<int> found;
  for (int step = 0; step < 2; ++step) {
    found.clear();
    pacer.start({.segments = {&segment, 1}, .phase = phase});
    for (int op = 0; op < program.all().end; ++op) {
      if (pacer.cuts_before(op, rows)) {
        found.push_back(op);
      }
    }
  }
  return found;
}

TEST(Pacer, CutsDecodeByTheWeightsThatItReads) {
  EXPECT_THAT(cuts(1, Phase::decode, false), IsEmpty());
  EXPECT_THAT(cuts(1, Phase::decode, true), ElementsAre(2, 4, 6, 8));
}

TEST(Pacer, CutsAPromptByItsArithmetic) {
  EXPECT_THAT(cuts(2048, Phase::prompt, false), ElementsAre(4, 8));
  EXPECT_THAT(cuts(2048, Phase::prompt, true), ElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 9));
}

}  // namespace
}  // namespace kamerton::gpu
