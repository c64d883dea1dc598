#pragma once

#include <span>
#include <vector>

#include "engine/pipeline.h"
#include "voice/vocoder.h"

namespace kamerton::voice {

/// A detokenizer on one device, with a *slot* for each utterance in progress. A slot has a state,
/// and a ring of the few pages that its window reaches.
class Detokenizer {
 public:
  /// The frame that follows `index` others in a slot. At 0, a new utterance starts there.
  struct Task {
    int slot = 0;
    int index = 0;
    Frame frame{};
  };

  static Capacity capacity_for(int slots, int most_frames);

  /// Loads the weights. The vocoder and the placement's device must outlive it.
  Detokenizer(const Vocoder& vocoder, Placement placement);

  [[nodiscard]] const Placement& placement() const { return placement_; }
  /// Runs tasks for different slots as one batch. Returns `frame_floats` for each, which are valid
  /// until the next call.
  std::span<const float> make_spectra(std::span<const Task> tasks);

 private:
  const Vocoder& vocoder_;
  Placement placement_;
  Pipeline pipeline_;
  std::vector<std::vector<PageId>> page_tables_;  ///< By slot, for the longest utterance.
  std::vector<Segment> segments_;
  std::vector<float> rows_;
  std::vector<float> spectra_;
};

}  // namespace kamerton::voice
