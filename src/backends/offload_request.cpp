#include "backends/offload_request.h"

#include <charconv>
#include <limits>
#include <string>

#include "base/error.h"

namespace kamerton {
namespace {

constexpr const char* prompts_pick = "xdna.prompts";
/// In place of "auto", for the tuner's samples.
constexpr const char* racing_layers = "race";

Choice prompts_choice() {
  return {prompts_pick, "whether the NPU takes any layer", {"off", "on"}, Course::prompt};
}

int read_number(const Picks::Map::value_type& pick, int least) {
  const auto& [name, text] = pick;
  int number = 0;
  const char* end = text.data() + text.size();
  if (const auto [stop, error] = std::from_chars(text.data(), end, number);
      error != std::errc() || stop != end || number < least) {
    throw ArgumentError("{} cannot be '{}'; give a whole number from {}", name, text, least);
  }
  return number;
}

}  // namespace

OffloadRequest OffloadRequest::read(const Picks& picks) {
  const Picks::Map& all = picks.all();
  const auto count = all.find(layers_pick);
  if (count == all.end()) {
    if (all.contains(min_tokens_pick) || all.contains(prompts_pick)) {
      throw ArgumentError("the NPU has settings but no layers; add --xdna-offload-layers");
    }
    return {};
  }
  OffloadRequest request{.racing = count->second == racing_layers};
  request.automatic = request.racing || count->second == "auto";
  if (!request.automatic) {
    request.layers = read_number(*count, 0);
  } else if (picks.get(prompts_choice()) == "on") {
    request.layers = std::numeric_limits<int>::max();
  }
  if (const auto tokens = all.find(min_tokens_pick); tokens != all.end()) {
    request.min_tokens = read_number(*tokens, 1);
  }
  return request;
}

bool OffloadRequest::owns(std::string_view pick) {
  return pick == layers_pick || pick == min_tokens_pick || pick == prompts_pick;
}

int OffloadRequest::smallest_batch(const OffloadInfo& info) const {
  // A smaller batch would be mostly padding.
  return min_tokens > 0 ? min_tokens : info.tile_tokens / 2;
}

Picks without_offload(const Picks& picks) {
  Picks others;
  for (const auto& [name, candidate] : picks.all()) {
    if (!OffloadRequest::owns(name)) {
      others.set(name, candidate);
    }
  }
  return others;
}

Picks for_offload_race(Picks picks) {
  picks.set(OffloadRequest::layers_pick, racing_layers);
  return picks;
}

std::vector<Choice> offload_choices(const OffloadInfo& info, const Picks& forced) {
  if (forced.all().contains(OffloadRequest::min_tokens_pick)) {
    return {prompts_choice()};
  }
  const int usual = OffloadRequest().smallest_batch(info);
  Choice min_tokens{OffloadRequest::min_tokens_pick,
                    "the smallest batch for the NPU",
                    {std::to_string(usual)},
                    Course::small_batches};
  // The sizes that the course has.
  for (const int tokens : {96, 48, 24}) {
    if (tokens < usual) {
      min_tokens.candidates.push_back(std::to_string(tokens));
    }
  }
  return {prompts_choice(), min_tokens};
}

}  // namespace kamerton
