#include "engine/time_share.h"

#include <gtest/gtest.h>

namespace kamerton {
namespace {

using std::chrono::milliseconds;

/// How often a chore of 1 ms runs in `length` ms, if it is tried at each one.
int runs(TimeShare& share, TimeShare::Clock::time_point start, int length) {
  int count = 0;
  for (auto now = start; now < start + milliseconds(length); now += milliseconds(1)) {
    if (share.allows(now)) {
      share.spend(now, now + milliseconds(1));
      ++count;
    }
  }
  return count;
}

TEST(TimeShare, AllowsItsShare) {
  TimeShare share(50);
  EXPECT_EQ(runs(share, {}, 1000), 20);
}

TEST(TimeShare, SavesUpNoMoreThanItsBurst) {
  TimeShare share(50, milliseconds(10));
  EXPECT_EQ(runs(share, {}, 1000), 30);
  EXPECT_EQ(runs(share, TimeShare::Clock::time_point(std::chrono::hours(1)), 1000), 30);
}

}  // namespace
}  // namespace kamerton
