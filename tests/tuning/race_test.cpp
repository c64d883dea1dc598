#include "tuning/race.h"

#include <gmock/gmock.h>

#include <map>
#include <set>

#include "base/error.h"

namespace kamerton {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using namespace std::chrono_literals;
using testing::Contains;
using testing::ElementsAre;
using testing::Field;
using testing::IsEmpty;
using testing::Pair;

/// A machine with a made-up clock: a lap takes the product of its picks' costs, in `unit_`s.
class Races : public testing::Test {
 protected:
  RaceResult run(RaceRules rules = RaceRules::quick(), const Picks& forced = {}) {
    elapsed_ = {};
    rules.now = [&] {
      return Clock::time_point(std::chrono::duration_cast<Clock::duration>(elapsed_));
    };
    const Track track = [&](const Picks& picks, Course /*course*/) {
      double cost = 1;
      for (const Choice& choice : choices_) {
        const std::string candidate = picks.get(choice);
        if (entered_.insert(candidate).second && compile_times_.contains(candidate)) {
          elapsed_ += compile_times_.at(candidate);
        }
        if (wrong_.contains(candidate)) {
          throw DeviceError("{} is wrong", candidate);
        }
        cost *= costs_.contains(candidate) ? costs_.at(candidate) : 1;
      }
      elapsed_ += cost * unit_;
      return std::make_unique<MadeUpBenchmark>(cost, *this);
    };
    return race(track, choices_, forced, rules);
  }

  std::vector<Choice> choices_{{"kernel", "", {"plain", "clever", "odd"}, Course::decode},
                               {"tile", "", {"small", "large"}, Course::prompt},
                               {"rare", "", {"usual", "exotic"}, Course::prompt, true},
                               {"fixed", "", {"sound", "spare"}}};
  std::map<std::string, double> costs_;
  std::map<std::string, Seconds> compile_times_;
  Seconds unit_ = 1ms;
  Seconds elapsed_{};
  std::set<std::string> wrong_;
  std::set<std::string> entered_;
  std::function<double()> disturbance_ = [] { return 1.0; };

 private:
  class MadeUpBenchmark : public Benchmark {
   public:
    MadeUpBenchmark(double cost, Races& machine) : cost_(cost), machine_(machine) {}
    double lap() override {
      const Seconds taken = cost_ * machine_.disturbance_() * machine_.unit_;
      machine_.elapsed_ += taken;
      return taken.count();
    }

   private:
    double cost_;
    Races& machine_;
  };
};

TEST_F(Races, ASlowDefaultIsReplacedByTheFastest) {
  costs_ = {{"plain", 3}, {"clever", 1}, {"odd", 2}, {"large", 0.9}};
  const RaceResult result = run();
  EXPECT_THAT(result.picks.all(), ElementsAre(Pair("kernel", "clever"), Pair("tile", "large")));
  EXPECT_DOUBLE_EQ(result.heats.at(0).speed, 3);
  EXPECT_DOUBLE_EQ(result.heats.at(1).speed, 0.5);
}

TEST_F(Races, AWrongCandidateIsDroppedAndReportedHoweverFast) {
  costs_ = {{"clever", 0.01}, {"odd", 0.9}};
  wrong_ = {"clever"};
  const RaceResult result = run();
  EXPECT_THAT(result.picks.all(), ElementsAre(Pair("kernel", "odd")));
  EXPECT_THAT(result.heats, Contains(Field(&Heat::fault, "clever is wrong")));
}

TEST_F(Races, AWrongDefaultGivesWayEvenToASlowerCandidate) {
  costs_ = {{"spare", 5}};
  wrong_ = {"sound"};
  const RaceResult result = run();
  EXPECT_TRUE(result.repaired);
  EXPECT_THAT(result.picks.all(), ElementsAre(Pair("fixed", "spare")));
}

TEST_F(Races, ADeviceThatIsAlwaysWrongIsAnError) {
  wrong_ = {"small", "large"};
  EXPECT_THROW(run(), DeviceError);
}

TEST_F(Races, ForcedChoicesAreNotRaced) {
  costs_ = {{"clever", 0.5}};
  Picks forced;
  forced.set("kernel", "odd");
  EXPECT_THAT(run(RaceRules::quick(), forced).picks.all(), IsEmpty());
  EXPECT_THAT(entered_, ElementsAre("large", "odd", "small", "sound", "usual"));
}

TEST_F(Races, OnlyAThoroughRaceFindsLongShotsAndSmallGains) {
  costs_ = {{"exotic", 0.5}, {"large", 0.99}, {"spare", 0.5}};
  EXPECT_THAT(run().picks.all(), IsEmpty());
  EXPECT_THAT(run(RaceRules::thorough()).picks.all(),
              ElementsAre(Pair("rare", "exotic"), Pair("tile", "large")));
}

TEST_F(Races, WithNoTimeLeftTheDefaultsAreOnlyChecked) {
  costs_ = {{"clever", 0.5}};
  EXPECT_THAT(run({.laps = 7}).picks.all(), IsEmpty());
  EXPECT_THAT(entered_, ElementsAre("plain", "small", "sound", "usual"));
}

TEST_F(Races, AQuickRaceEndsWithinTenSecondsAtAnyPace) {
  costs_ = {{"clever", 0.9}, {"odd", 2}, {"large", 0.9}};
  for (int milliseconds = 50; milliseconds <= 3000; milliseconds += 50) {
    unit_ = milliseconds * 1ms;
    run();
    EXPECT_LT(elapsed_.count(), 10) << milliseconds;
  }
}

TEST_F(Races, ASlowMachineRacesOverFewerLaps) {
  costs_ = {{"clever", 0.9}};
  unit_ = 900ms;
  EXPECT_THAT(run().picks.all(), ElementsAre(Pair("kernel", "clever")));
}

TEST_F(Races, NoCandidateStartsToCompileWithoutTheTimeForIt) {
  compile_times_ = {{"plain", 3s}, {"clever", 4s}, {"odd", 4s}, {"large", 4s}};
  run();
  EXPECT_THAT(entered_, ElementsAre("clever", "plain", "small", "sound", "usual"));
}

TEST_F(Races, DefaultsThatAreSlowToCompileAreStillRaced) {
  costs_ = {{"clever", 0.9}};
  compile_times_ = {{"plain", 40s}};
  EXPECT_THAT(run().picks.all(), ElementsAre(Pair("kernel", "clever")));
}

TEST_F(Races, AMachineThatSpeedsUpFavoursNobody) {
  double drift = 1;
  disturbance_ = [&] { return drift *= 0.95; };
  EXPECT_THAT(run().picks.all(), IsEmpty());
}

TEST_F(Races, OneInterruptedLapDecidesNothing) {
  costs_ = {{"clever", 0.8}, {"large", 1.1}};
  for (int interrupted = 0; interrupted < 24; ++interrupted) {
    int lap = 0;
    disturbance_ = [&] { return lap++ == interrupted ? 10 : 1; };
    EXPECT_THAT(run().picks.all(), ElementsAre(Pair("kernel", "clever"))) << interrupted;
  }
}

}  // namespace
}  // namespace kamerton
