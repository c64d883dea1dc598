#include "program/program.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"

namespace kamerton {

std::span<const Op> Program::slice(OpRange range) const {
  KAMERTON_ASSERT(0 <= range.begin && range.begin <= range.end && range.end <= all().end);
  return std::span(ops).subspan(range.begin, range.end - range.begin);
}

const EntryPoint* Program::find(EntryPoint::Yield yield) const {
  const auto found = std::ranges::find(entry_points, yield, &EntryPoint::yield);
  return found != entry_points.end() ? &*found : nullptr;
}

bool Program::runs_on_outputs(int index) const {
  for (const Op& op : std::views::reverse(slice({0, index}))) {
    if (std::holds_alternative<KeepOutputsOp>(op) || std::holds_alternative<SelectOp>(op)) {
      return std::holds_alternative<KeepOutputsOp>(op);
    }
  }
  return false;
}

std::vector<ActivationId> Program::inputs_of(OpRange range) const {
  std::vector<ActivationId> live;
  for (const Op& op : std::views::reverse(slice(range))) {
    const OpTraits traits = traits_of(op);
    for (const ActivationId id : traits.writes) {
      std::erase(live, id);
    }
    for (const ActivationId id : traits.reads) {
      std::erase(live, id);
      live.push_back(id);
    }
  }
  std::ranges::sort(live);
  return live;
}

bool Program::needs_whole_sequences(OpRange range) const {
  return std::ranges::any_of(slice(range),
                             [](const Op& op) { return traits_of(op).whole_sequences; });
}

std::optional<std::int64_t> Program::positions(OpRange range) const {
  for (const Op& op : slice(range)) {
    if (const std::optional<std::int64_t> count = traits_of(op).positions) {
      return count;
    }
  }
  return std::nullopt;
}

int Program::adapters() const {
  int count = 0;
  for (const Op& op : ops) {
    for (const LowRankTerm* term : traits_of(op).terms) {
      count = std::max(count, term->adapter + 1);
    }
  }
  return count;
}

}  // namespace kamerton
