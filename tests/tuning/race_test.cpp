#include "tuning/race.h"

#include <gmock/gmock.h>

#include <map>
#include <set>

#include "base/error.h"

namespace kamerton {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::Field;
using testing::IsEmpty;
using testing::Pair;

/// A machine with a made-up clock: a lap takes the product of its picks' costs.
class Races : public testing::Test {
 protected:
  RaceResult run(const RaceRules& rules = RaceRules::quick(), const Picks& forced = {}) {
    const Track track = [&](const Picks& picks, Course /*course*/) {
      double cost = 1;
      for (const Choice& choice : choices_) {
        const std::string candidate = picks.get(choice);
        entered_.insert(candidate);
        if (wrong_.contains(candidate)) {
          throw DeviceError("{} is wrong", candidate);
        }
        cost *= costs_.contains(candidate) ? costs_.at(candidate) : 1;
      }
      return std::make_unique<MadeUpRunner>(cost, disturbance_);
    };
    return race(track, choices_, forced, rules);
  }

  std::vector<Choice> choices_{{"kernel", "", {"plain", "clever", "odd"}, Course::decode},
                               {"tile", "", {"small", "large"}, Course::prompt},
                               {"rare", "", {"usual", "exotic"}, Course::prompt, true},
                               {"fixed", "", {"sound", "spare"}}};
  std::map<std::string, double> costs_;
  std::set<std::string> wrong_;
  std::set<std::string> entered_;
  std::function<double()> disturbance_ = [] { return 1.0; };

 private:
  class MadeUpRunner : public Runner {
   public:
    MadeUpRunner(double cost, const std::function<double()>& disturbance)
        : cost_(cost), disturbance_(disturbance) {}
    double lap() override { return cost_ * disturbance_(); }

   private:
    double cost_;
    const std::function<double()>& disturbance_;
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
