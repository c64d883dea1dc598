#include "tuning/choices.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace kamerton {

void Picks::set(std::string name, std::string candidate) {
  picks_.insert_or_assign(std::move(name), std::move(candidate));
}

void Picks::parse(std::string_view assignment) {
  const std::size_t equals = assignment.find('=');
  if (equals == 0 || equals == std::string_view::npos) {
    throw ArgumentError("'{}' is not of the form name=value; `kamerton devices` lists the choices",
                        assignment);
  }
  set(std::string(assignment.substr(0, equals)), std::string(assignment.substr(equals + 1)));
}

std::string Picks::get(const Choice& choice) const {
  KAMERTON_ASSERT(!choice.candidates.empty());
  const auto pick = picks_.find(choice.name);
  if (pick == picks_.end()) {
    return choice.candidates.front();
  }
  if (std::ranges::find(choice.candidates, pick->second) == choice.candidates.end()) {
    throw ArgumentError("{} cannot be '{}' on this device; choose one of: {}", choice.name,
                        pick->second, fmt::join(choice.candidates, ", "));
  }
  return pick->second;
}

int Picks::get_number(const Choice& choice) const {
  return std::stoi(get(choice));
}

Picks Picks::overridden_by(const Picks& others) const {
  Picks merged = others;
  merged.picks_.insert(picks_.begin(), picks_.end());
  return merged;
}

std::string Picks::describe() const {
  std::string text;
  for (const auto& [name, candidate] : picks_) {
    text += fmt::format("{}{}={}", text.empty() ? "" : " ", name, candidate);
  }
  return text;
}

}  // namespace kamerton
