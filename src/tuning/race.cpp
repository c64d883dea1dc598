#include "tuning/race.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/error.h"

namespace kamerton {
namespace {

using Seconds = std::chrono::duration<double>;
using namespace std::chrono_literals;

/// Noise would too often win every one of fewer.
constexpr int fewest_laps = 3;

/// The challenger's speed in each lap. `hopeless(speeds)` ends the laps early.
std::vector<double> take_turns(Benchmark& leader, Benchmark& challenger, int laps,
                               const auto& hopeless) {
  std::vector<double> speeds;
  while (std::ssize(speeds) < laps && (speeds.empty() || !hopeless(speeds))) {
    // Whoever goes second finds the caches and the clock rate as the first left them.
    const bool leader_first = speeds.size() % 2 == 0;
    const double first = (leader_first ? leader : challenger).lap();
    const double second = (leader_first ? challenger : leader).lap();
    speeds.push_back(leader_first ? first / second : second / first);
  }
  return speeds;
}

/// The lower one, of an even number.
double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[(values.size() - 1) / 2];
}

class Race {
 public:
  Race(const Track& track, const Picks& forced, const RaceRules& rules)
      : track_(track), forced_(forced), rules_(rules), began_(rules.now()) {}

  void start(std::span<const Choice> choices, Course course) {
    try {
      leader_ = track_(leading_picks(), course);
    } catch (const DeviceError& error) {
      if (!repair(choices, course, error.what())) {
        throw;
      }
    }
    set_pace(course);
    // The first benchmark may have had to compile kernels, which must leave time to race.
    deadline_ = std::max(rules_.time_limit, elapsed() + rules_.time_limit / 2);
  }

  void settle(const Choice& choice) {
    if (choice.course != course_) {
      // Its pace is not known until it has run, so the last course's stands in for it.
      if (laps_that_fit() < fewest_laps) {
        return;
      }
      leader_.reset();
      leader_ = track_(leading_picks(), choice.course);
      set_pace(choice.course);
    }
    const std::string usual = leading_picks().get(choice);
    for (const std::string& candidate : choice.candidates) {
      if (const int laps = laps_that_fit(); candidate != usual && laps >= fewest_laps) {
        challenge(choice, candidate, laps);
      }
    }
  }

  RaceResult finish() { return std::move(result_); }

 private:
  [[nodiscard]] Seconds elapsed() const { return rules_.now() - began_; }

  void set_pace(Course course) {
    const Seconds before = elapsed();
    leader_->lap();
    lap_time_ = elapsed() - before;
    entry_time_ = lap_time_;  // An entry rehearses the course.
    course_ = course;
  }

  /// For a candidate that starts now and keeps the leader's pace.
  [[nodiscard]] int laps_that_fit() const {
    const Seconds left = deadline_ - elapsed() - entry_time_;
    int laps = rules_.laps;
    while (laps > 0 && 2 * laps * lap_time_ >= left) {
      --laps;
    }
    return laps;
  }

  [[nodiscard]] Picks leading_picks() const { return result_.picks.overridden_by(forced_); }

  /// Null if the candidate is dropped, for the reason that is then in `fault`.
  std::unique_ptr<Benchmark> enter(const Choice& choice, const std::string& candidate,
                                   Course course, std::string& fault) const {
    Picks picks = leading_picks();
    picks.set(choice.name, candidate);
    try {
      return track_(picks, course);
    } catch (const ArgumentError&) {
      return nullptr;  // It does not go with another pick, which is no fault.
    } catch (const Error& error) {
      fault = error.what();
    }
    return nullptr;
  }

  bool repair(std::span<const Choice> choices, Course course, const std::string& fault) {
    for (const Choice& choice : choices) {
      if (forced_.all().contains(choice.name)) {
        continue;
      }
      for (const std::string& candidate : std::span(choice.candidates).subspan(1)) {
        std::string ignored;
        leader_ = enter(choice, candidate, course, ignored);
        if (leader_) {
          result_.heats.push_back({choice.name, choice.candidates.front(), 0, fault});
          result_.picks.set(choice.name, candidate);
          result_.repaired = true;
          return true;
        }
      }
    }
    return false;
  }

  void challenge(const Choice& choice, const std::string& candidate, int laps) {
    Heat heat{choice.name, candidate};
    const Seconds before = elapsed();
    if (std::unique_ptr<Benchmark> challenger = enter(choice, candidate, course_, heat.fault)) {
      entry_time_ = std::max(entry_time_, elapsed() - before);
      const double winning_speed = 1 / (1 - rules_.margin);
      const auto hopeless = [&](const std::vector<double>& speeds) {
        const auto losses =
            std::ranges::count_if(speeds, [&](double speed) { return speed < winning_speed; });
        // Noise passes for a win now and then, but not in three laps of four.
        return losses > laps / 4;
      };
      const std::vector<double> speeds = take_turns(*leader_, *challenger, laps, hopeless);
      heat.speed = median(speeds);
      if (!hopeless(speeds)) {
        result_.picks.set(choice.name, candidate);
        leader_ = std::move(challenger);
      }
    }
    if (heat.speed > 0 || !heat.fault.empty()) {
      result_.heats.push_back(std::move(heat));
    }
  }

  const Track& track_;
  const Picks& forced_;
  const RaceRules& rules_;
  std::chrono::steady_clock::time_point began_;
  Seconds deadline_{};
  Seconds lap_time_{};    ///< The leader's, on this course.
  Seconds entry_time_{};  ///< The longest that a candidate has taken to get ready for it.
  RaceResult result_;
  std::unique_ptr<Benchmark> leader_;
  Course course_ = Course::none;
};

}  // namespace

RaceRules RaceRules::quick() {
  return {.laps = 7, .margin = 0.015, .time_limit = 9s};
}

RaceRules RaceRules::thorough() {
  return {.laps = 19, .margin = 0.005, .time_limit = 1h, .long_shots = true};
}

RaceResult race(const Track& track, std::span<const Choice> choices, const Picks& forced,
                const RaceRules& rules,
                const std::function<void(const Choice&, int, int)>& progress) {
  std::vector<Choice> open;
  std::ranges::copy_if(choices, std::back_inserter(open), [&](const Choice& choice) {
    return choice.course != Course::none && choice.candidates.size() > 1 &&
           (rules.long_shots || !choice.long_shot) && !forced.all().contains(choice.name);
  });
  Race contest(track, forced, rules);
  contest.start(choices, open.empty() ? Course::decode : open.front().course);
  for (int done = 0; const Choice& choice : open) {
    if (progress) {
      progress(choice, done++, static_cast<int>(open.size()));
    }
    contest.settle(choice);
  }
  return contest.finish();
}

double compare(Benchmark& leader, Benchmark& challenger, int laps) {
  return median(take_turns(leader, challenger, laps, [](const auto&) { return false; }));
}

}  // namespace kamerton
