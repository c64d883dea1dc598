#pragma once

#include <map>
#include <span>
#include <vector>

#include "engine/tuner/self_check.h"
#include "tuning/race.h"

namespace kamerton::tuner {

/// The tokens in one step of a prompt. The engine cuts prompts, so this is not the device's choice.
Choice chunk_choice(const DeviceInfo& device);

/// In one lap of Course::small_batches.
int small_batch_tokens();

std::size_t weight_bytes(const Program& program, OpRange ops);

/// The layers of a range that can be run by themselves.
std::vector<OpRange> sample_layers(const Program& program, OpRange ops);

bool attends(const Program& program, OpRange ops);

/// Whether a layer must see whole sequences, so that only Course::prompt can run on it.
bool is_encoder_layer(const Program& program, OpRange layer);

/// Races on the first few of those layers, with the model's own weights: enough of them that
/// decoding reads from memory and not from a cache, and that a long context meets attention. A
/// benchmark must pass the self-check, and agree on the model's first layer with the first
/// benchmark of its course.
class SampleTrack {
 public:
  /// `chunk` is the size of a prompt's steps, unless the picks name one.
  SampleTrack(const Device& device, const Program& program, std::span<const OpRange> layers,
              StageOptions options, int chunk);

  std::unique_ptr<Benchmark> operator()(const Picks& picks, Course course);

 private:
  [[nodiscard]] OpRange sample_for(Course course) const;

  const Device& device_;
  const Program& program_;
  std::span<const OpRange> layers_;
  StageOptions options_;
  int chunk_;
  std::uint64_t free_bytes_;  ///< Before any benchmark. Two must fit at once.
  SelfCheck self_check_;
  std::vector<float> inputs_;
  std::map<Course, std::vector<float>> first_outputs_;
};

}  // namespace kamerton::tuner
