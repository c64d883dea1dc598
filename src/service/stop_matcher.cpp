#include "service/stop_matcher.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"
#include "formats/diagnosis.h"

namespace kamerton {

StopMatcher::StopMatcher(std::vector<std::string> stops) : stops_(std::move(stops)) {
  for (const std::string& stop : stops_) {
    if (stop.empty() || valid_utf8_length(stop) != stop.size()) {
      throw ArgumentError("the stop string {} is empty or not UTF-8; leave it out", quote(stop));
    }
  }
  std::ranges::sort(stops_, std::greater(), [](const std::string& stop) { return stop.size(); });
  held_.reserve(stops_.empty() ? 1 : stops_.front().size());
}

bool StopMatcher::push(std::string_view text, std::string& released) {
  const auto is_completed = [&](const std::string& stop) { return held_.ends_with(stop); };
  const auto is_begun = [&](const std::string& stop) { return stop.starts_with(held_); };
  for (const char byte : text) {
    held_ += byte;
    if (const auto stop = std::ranges::find_if(stops_, is_completed); stop != stops_.end()) {
      matched_ = *stop;
      held_.resize(held_.size() - stop->size());
      finish(released);
      return true;
    }
    while (!held_.empty() && std::ranges::none_of(stops_, is_begun)) {
      released += held_.front();
      held_.erase(0, 1);
    }
  }
  return false;
}

void StopMatcher::finish(std::string& released) {
  released += held_;
  held_.clear();
}

}  // namespace kamerton
