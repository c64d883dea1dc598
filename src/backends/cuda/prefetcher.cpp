#include "backends/cuda/prefetcher.h"

#include <algorithm>
#include <utility>

namespace kamerton::cuda {

Prefetcher::Prefetcher(std::size_t most_pools)
    : states_(allocate_pinned(most_pools * sizeof(CacheState))) {}

void Prefetcher::begin(Stream& stream, std::span<const ExpertPool* const> pools, int tokens) {
  pools_ = pools;
  current_ = 0;
  tokens_ = tokens;
  for (std::size_t index = 0; index < pools.size(); ++index) {
    stream.copy(states_.get() + index * sizeof(CacheState), pools[index]->state,
                sizeof(CacheState));
  }
  stream.synchronize();
  for (std::size_t index = 0; index < std::min(landings_.size(), pools.size()); ++index) {
    send(index);
  }
}

ExpertSet Prefetcher::acquire(Stream& stream) {
  const Landing& landing = landings_.at(current_ % landings_.size());
  stream.wait_for(landing.arrived);
  return landing.sent;
}

void Prefetcher::release(Stream& stream) {
  const Landing& landing = landings_.at(current_ % landings_.size());
  if (const std::size_t next = current_++ + landings_.size(); next < pools_.size()) {
    stream.record(landing.released);
    copies_.wait_for(landing.released);
    send(next);
  }
}

void Prefetcher::send(std::size_t index) {
  const ExpertPool& pool = *pools_[index];
  const CacheState& state = reinterpret_cast<const CacheState*>(states_.get())[index];
  Landing& landing = landings_.at(index % landings_.size());
  landing.sent = {};
  // Neighbours go in one copy, which is made when the expert after them is not wanted.
  int spare = pool.first_spare;
  int run = 0;
  for (int expert = 0; expert <= pool.experts; ++expert) {
    const bool absent = expert < pool.experts && state.entries.at(expert).slot < 0;
    if (absent && std::cmp_less_equal(state.clock - state.entries.at(expert).last_use, tokens_)) {
      landing.sent.at(expert / 32) |= 1U << expert % 32;
      ++run;
    } else if (run > 0) {
      copies_.copy(pool.slot(spare - run), pool.records + (expert - run) * pool.record_bytes,
                   run * pool.record_bytes);
      run = 0;
    }
    spare += absent ? 1 : 0;
  }
  copies_.record(landing.arrived);
}

}  // namespace kamerton::cuda
