#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

/// What the signal alone says about where speech is.
namespace kamerton::speech {

/// Whether the first `frames` of a window's features are silence, or a steady hum or hiss. The
/// model would invent words for those.
bool is_steady(std::span<const float> features, int frames);

/// The samples at the start that hold no signal at all, less a margin. The model takes its first
/// segment to start with its window.
std::size_t dead_air(std::span<const float> samples);

struct Pause {
  std::size_t sample = 0;  ///< Its middle.
  bool clear = false;      ///< It holds only the background, so no word lies across it.
};

/// The best place to cut from the sample `first` to `last`, in at least half a second of samples.
Pause find_pause(std::span<const float> samples, std::size_t first, std::size_t last);

/// The samples [begin, end).
struct Sound {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// The stretches that stand out from the background, in order, with a pause between any two.
std::vector<Sound> find_sounds(std::span<const float> samples);

/// For how many seconds, from the sample `first` on, the signal is about as loud as its speech.
double loud_seconds(std::span<const float> samples, std::size_t first);

}  // namespace kamerton::speech
