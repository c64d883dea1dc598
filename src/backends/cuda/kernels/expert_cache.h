#pragma once

#include <array>
#include <cstdint>

#include "backends/cuda/host/mailbox.h"
#include "backends/cuda/kernels/experts.h"

/// The kernel that keeps a cache of experts, whose whole set lies in pinned memory.
namespace kamerton::cuda {

/// An expert counts once in each batch that needs it.
struct ExpertTally {
  struct Counts {
    std::uint64_t needed = 0;
    std::uint64_t missed = 0;
    std::uint64_t delegated = 0;  ///< The misses that the CPU ran.
    std::uint64_t bytes = 0;      ///< What crossed the bus.
  };

  Counts decode;
  Counts prompts;
};

/// What one op's cache holds.
struct CacheState {
  struct Entry {
    int slot = -1;
    std::uint32_t last_use = 0;
  };

  std::uint32_t clock = 0;     ///< The tokens so far.
  std::uint32_t credit = 0;    ///< The percentage of an upload that is owed to the bus.
  std::uint32_t arrivals = 0;  ///< Zero between kernels.
  std::array<Entry, max_experts> entries;
};

/// One op's experts. A *record* is an expert's matrices and biases, as the products read them.
struct ExpertPool {
  const std::byte* records = nullptr;  ///< Every expert's, in pinned memory.
  std::byte* slots = nullptr;          ///< A record in each.
  std::size_t record_bytes = 0;
  int experts = 0;
  /// The *spare* slots, from this number on, lie in a landing (see Arena) and last for one batch.
  /// The experts that have no slot when it starts have one each, in order.
  int first_spare = 0;
  CacheState* state = nullptr;
  // What a fetch yields.
  int* found = nullptr;    ///< The slot of each expert with many rows, and otherwise -1.
  float* route = nullptr;  ///< The choice of those with few, as `multiply_vector` takes it.

  [[nodiscard]] constexpr std::byte* slot(int number) const {
    return slots + number * record_bytes;
  }
};

/// A bit for each expert.
using ExpertSet = std::array<std::uint32_t, max_experts / 32>;

/// The device's side of a stage's mailbox.
struct Postbox {
  Mailbox mailbox;
  RequestCounts* counts = nullptr;
  std::uint32_t* arrivals = nullptr;  ///< Zero between kernels.
};

/// How misses are handed to the CPU.
struct Delegation {
  int percent = 0;  ///< Of the misses, as far as they have few rows.
  Postbox postbox;
  const HostedExperts* experts = nullptr;
  Input input;
  int input_threads = 0;  ///< Those of the gate's kernel, which decide its RMS factor's bits.
};

struct Fetch {
  ExpertPool pool;
  ExpertChoice choice;
  int tokens = 0;
  int few_rows = 0;        ///< The most that count as few.
  ExpertSet prefetched{};  ///< These are in their spare slots already.
  int forced_percent = 0;  ///< For benchmarks: so many hits with few rows count as misses.
  Delegation delegation;
  ExpertTally::Counts* counts = nullptr;
};

/// Shares the chosen experts that have no slot between the CPU and the bus. Those that come by the
/// bus take the slots that were used longest ago.
void fetch_experts(Stream& stream, const Hardware& hardware, const Fetch& fetch);

}  // namespace kamerton::cuda
