#include "engine/sampling/radix_sort.h"

#include <array>
#include <bit>
#include <cstdint>
#include <numeric>

namespace kamerton {
namespace {

/// Three digits span a float, and their counts still fit in the nearest cache.
constexpr unsigned digit_bits = 11;
constexpr unsigned digit_count = 3;
constexpr unsigned digit_values = 1U << digit_bits;

/// Rises as the logit falls, and is the same for both zeros.
std::uint32_t rank_key(float logit) {
  const auto bits = std::bit_cast<std::uint32_t>(logit + 0.0F);
  const std::uint32_t is_positive = (bits >> 31U) - 1;  // All ones, or none.
  return bits ^ (is_positive >> 1U);
}

unsigned digit_of(std::uint32_t key, unsigned place) {
  return (key >> (place * digit_bits)) % digit_values;
}

}  // namespace

void radix_sort(std::vector<Candidate>& candidates, std::vector<Candidate>& scratch) {
  std::array<std::array<std::uint32_t, digit_values>, digit_count> counts{};
  for (const Candidate& candidate : candidates) {
    const std::uint32_t key = rank_key(candidate.logit);
    for (unsigned place = 0; auto& own : counts) {
      ++own.at(digit_of(key, place++));
    }
  }
  scratch.resize(candidates.size());
  for (unsigned place = 0; auto& next : counts) {
    std::exclusive_scan(next.begin(), next.end(), next.begin(), std::uint32_t{0});
    for (const Candidate& candidate : candidates) {
      scratch[next.at(digit_of(rank_key(candidate.logit), place))++] = candidate;
    }
    candidates.swap(scratch);
    ++place;
  }
}

}  // namespace kamerton
