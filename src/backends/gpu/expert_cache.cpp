#include "backends/gpu/expert_cache.h"

#include <fmt/format.h>

#include <array>
#include <vector>

#include "backends/gpu/operation.h"

namespace kamerton::gpu {
namespace {

/// As `place_experts` counts, for generation and then for prompts.
struct Counts {
  std::uint64_t needed = 0;
  std::uint64_t missed = 0;
};
using Tally = std::array<Counts, 2>;

const Buffer& upload_empty_slots(Resources& resources, int slots) {
  std::vector<Fetch> entries(slots);
  for (int slot = 0; slot < slots; ++slot) {
    entries[slot] = {.expert = -1, .place = slot};
  }
  return resources.upload(std::as_bytes(std::span(entries)));
}

}  // namespace

ExpertCache::ExpertCache(Resources& resources, int experts, int slots, int most_tiles)
    : experts_(experts),
      slots_(std::min(slots, experts)),
      place_(resources.kernel({{"hosted.glsl"}, {{"EXPERTS", experts}}}, "place_experts")),
      order_of_use_(upload_empty_slots(resources, slots_)),
      fetches_(resources.scratch(Scratch::fetches, sizeof(Fetch) * (1 + experts))),
      kept_tiles_(resources.scratch(Scratch::kept_tiles, sizeof(Tile) * most_tiles)),
      landed_tiles_(resources.scratch(Scratch::landed_tiles, sizeof(Tile) * most_tiles)),
      tally_(resources.scratch(Scratch::tally, sizeof(Tally))) {}

Visit ExpertCache::place(Queue& queue, const Workload& work, Phase phase) const {
  queue.launch(place_, {}, *work.tiles, order_of_use_, fetches_, kept_tiles_, landed_tiles_, tally_,
               work.tile_count, work.routed_from > 0 ? work.routed_to : 0, slots_,
               flag(phase == Phase::prompt));
  return {.fetches = &fetches_,
          .kept_tiles = slots_ > 0 ? &kept_tiles_ : nullptr,
          .landed_tiles = std::min(work.tokens, experts_) > slots_ ? &landed_tiles_ : nullptr};
}

std::string describe_hits(Resources& resources) {
  Tally tally;
  Queue& queue = *resources.queue();
  queue.read(resources.scratch(Scratch::tally, 0), 0, std::as_writable_bytes(std::span(tally)));
  queue.finish();
  std::string line;
  for (const auto& [counts, phase] :
       {std::pair(tally[0], "generation"), std::pair(tally[1], "prompts")}) {
    if (counts.needed > 0) {
      const auto hits = static_cast<double>(counts.needed - counts.missed);
      line +=
          fmt::format("{} {:.1f}% in {}", line.empty() ? "the cache of experts has hit" : ", and",
                      100 * hits / static_cast<double>(counts.needed), phase);
    }
  }
  return line;
}

}  // namespace kamerton::gpu
