#include "service/prefill_plan.h"

#include <algorithm>
#include <set>

namespace kamerton {
namespace {

constexpr int latest_boundaries = 3;
constexpr int interval = 2048;
/// A snapshot costs a short step and a copy, so one that is only a guess must save this many
/// tokens.
constexpr int least_gain = 2 * page_tokens;

}  // namespace

std::vector<int> snapshot_positions(std::span<const Token> prompt,
                                    std::span<const Token> end_tokens, const CacheHit& hit) {
  const int last = static_cast<int>(prompt.size()) - 1;
  std::vector<int> boundaries;
  for (int position = 1; position < last; ++position) {
    if (std::ranges::binary_search(end_tokens, prompt[position - 1])) {
      boundaries.push_back(position);
    }
  }
  if (std::ssize(boundaries) > latest_boundaries + 1) {
    boundaries.erase(boundaries.begin() + 1, boundaries.end() - latest_boundaries);
  }
  std::set<int> positions(boundaries.begin(), boundaries.end());
  positions.insert(hit.restored);

  const auto guess = [&](int position) {
    if (position > hit.restored && position < last &&
        position - *std::prev(positions.upper_bound(position)) >= least_gain) {
      positions.insert(position);
    }
  };
  guess(hit.shared);
  for (int position = interval; position < last; position += interval) {
    guess(position);
  }
  guess(last - page_tokens);

  const int first = std::max(hit.restored + 1, PromptCache::first_snapshot);
  std::vector<int> wanted(positions.lower_bound(first), positions.end());
  if (last > hit.restored) {
    wanted.push_back(last);
  }
  return wanted;
}

}  // namespace kamerton
