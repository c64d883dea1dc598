#pragma once

#include <array>
#include <future>
#include <span>
#include <vector>

#include "backends/cuda/upload.h"

namespace kamerton::cuda {

/// Streamed matrices that share a landing: a layer's dense ones, or its experts.
struct StreamedGroup {
  std::vector<Placement> placements;
  int first_op = 0;
  bool experts = false;
};

/// Sends each group of streamed matrices while the one before it is in use.
class Streamer {
 public:
  /// The groups take the landings in turns, and must outlive it.
  Streamer(int device, std::span<const StreamedGroup> groups);

  /// Returns when the group has arrived. With `sends_next`, the one after it is then on its way.
  void acquire(Stream& stream, int group, bool sends_next);

 private:
  static constexpr int none = -1;

  int& held_with(int group) { return held_.at(group % held_.size()); }
  /// Starts to send a group, unless it is there or on its way.
  void request(Stream& stream, int group);
  void finish();

  int device_;
  std::span<const StreamedGroup> groups_;
  Uploader uploader_;
  Event released_ = create_event();
  std::array<int, 2> held_{none, none};  ///< By landing.
  int in_transit_ = none;
  std::future<void> sending_;  ///< Last, since destroying it waits for the work.
};

}  // namespace kamerton::cuda
