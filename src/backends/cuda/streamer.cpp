#include "backends/cuda/streamer.h"

#include <utility>

namespace kamerton::cuda {
namespace {

std::vector<Placement> all_placements(std::span<const StreamedGroup> groups) {
  std::vector<Placement> all;
  for (const StreamedGroup& group : groups) {
    all.insert(all.end(), group.placements.begin(), group.placements.end());
  }
  return all;
}

}  // namespace

Streamer::Streamer(int device, std::span<const StreamedGroup> groups)
    : device_(device), groups_(groups), uploader_(device, all_placements(groups)) {}

void Streamer::acquire(Stream& stream, int group, bool sends_next) {
  request(stream, group);
  if (in_transit_ == group) {
    finish();
    stream.fence();
  }
  if (sends_next) {
    request(stream, group + 1);
  }
}

void Streamer::request(Stream& stream, int group) {
  if (held_with(group) == group || in_transit_ == group) {
    return;
  }
  finish();
  held_with(group) = none;
  stream.record(released_);
  sending_ = std::async(std::launch::async | std::launch::deferred, [this, group] {
    check(cudaSetDevice(device_), "select a device");
    await(released_);
    uploader_.send(groups_[group].placements, false);
  });
  in_transit_ = group;
}

void Streamer::finish() {
  if (const int group = std::exchange(in_transit_, none); group != none) {
    sending_.get();
    held_with(group) = group;
  }
}

}  // namespace kamerton::cuda
