#pragma once

#include <exception>
#include <span>

#include "engine/pipeline.h"
#include "engine/sampler.h"
#include "voice/vocoder.h"

namespace kamerton::voice {

/// A depthformer on one device. It remembers nothing from one frame to the next. Its batches are
/// decode batches, so a frame does not depend on those beside it, and a GPU replays them as graphs.
class Depthformer {
 public:
  /// One frame to make.
  struct Task {
    Sampler* sampler = nullptr;  ///< It may bias one code.
    Frame frame{};
    std::exception_ptr error;  ///< Set if the sampler has thrown.
  };

  static Capacity capacity_for(int sequences);

  /// Loads the weights. The program and the placement's device must outlive it.
  Depthformer(const DepthformerProgram& program, Placement placement);

  [[nodiscard]] const Placement& placement() const { return placement_; }
  /// `states` has a row for each of any number of tasks.
  void make_frames(std::span<const float> states, std::span<Task> tasks);

 private:
  void choose_codes(int book, std::span<Task> tasks);

  const DepthformerProgram& program_;
  Placement placement_;
  Pipeline pipeline_;
};

}  // namespace kamerton::voice
