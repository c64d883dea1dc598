#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "backends/cuda/arena.h"

namespace kamerton::cuda {

/// Sends matrices to a device and repacks them there.
class Uploader {
 public:
  /// Sized for those matrices, and for sending any part of them. `device` must be the current one.
  Uploader(int device, std::span<const Placement> placements);

  /// Returns when they have arrived. With `release`, mapped weights leave resident memory as they
  /// go.
  void send(std::span<const Placement> placements, bool release);

 private:
  struct Slab;
  struct Job;
  /// One thread's way to the device.
  struct Lane {
    Stream stream;
    std::array<Event, 2> sent = {create_event(), create_event()};
  };

  static std::vector<Slab> cut_slabs(std::span<const Placement> placements);
  void work(std::size_t lane, Job& job);

  int device_;
  std::size_t slot_bytes_ = 0;
  PinnedBuffer pinned_;
  DeviceBuffer staging_;
  std::vector<Lane> lanes_;
};

/// Copies an arena's constants and resident weights to a device.
void upload(int device, const Arena& arena);

}  // namespace kamerton::cuda
