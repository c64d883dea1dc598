#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "program/ops/common.h"

/// The parts of a conformer, which encodes speech, that no other op has.
namespace kamerton {

/// Makes one row of a spectrogram's `frames` around a middle one. Each of three 3 x 3 convolutions
/// has a stride of 2 and zeros around its input, and is followed by a ReLU. The first takes the
/// spectrogram to `channels`. The others take each channel by itself, and a matrix then mixes the
/// channels before the ReLU.
///
/// The input is [frames][bins], and then `flags` values: 1 for each frame that the recording has,
/// and 0 for the rest, whose bins are 0 too. A convolution's result is 0 if it is centred on one of
/// those.
struct SubsampleOp {
  static constexpr std::string_view name = "Subsample";
  static constexpr int factor = 8;
  static constexpr int frames = 2 * factor - 1;
  static constexpr int flags = frames + 1;  ///< The last is unused, and keeps rows aligned.
  static constexpr int taps = 9;

  struct Filter {
    std::vector<float> weights;  ///< [frame][bin][channel]
    std::vector<float> bias;     ///< [channel]
  };
  struct Mixer {
    std::vector<float> weights;  ///< [input channel][output channel]
    std::vector<float> bias;     ///< [channel]
  };

  ActivationId input = 0;
  int bins = 0;  ///< A multiple of `factor`.
  std::array<Filter, 3> filters;
  std::array<Mixer, 2> mixers;  ///< They follow the second filter and the third.
  ActivationId output = 0;      ///< [channels][bins / factor]

  [[nodiscard]] int channels() const { return static_cast<int>(filters[0].bias.size()); }
};

/// Transformer-XL's attention, in which a token sees all of its segment. That is a whole sequence,
/// so nothing is cached. In each head, token i's score for token j is
///
///     scale * ((query[i] + content_bias) . key[j] + (query[i] + distance_bias) . distance[i - j])
///
/// where distance[d] is the segment's row d of `behind`, or if d is negative, row -d of `ahead`.
struct RelativeAttentionOp {
  static constexpr std::string_view name = "RelativeAttention";

  ActivationId input = 0;   ///< Queries, keys and values side by side, each [heads][width].
  ActivationId behind = 0;  ///< [heads][width], as are the next three and the output.
  ActivationId ahead = 0;
  std::vector<float> content_bias;
  std::vector<float> distance_bias;
  int heads = 0;
  int width = 0;
  float scale = 1;
  ActivationId output = 0;
};

/// The input is a and b side by side, and output = silu(conv(a * sigmoid(b)) + bias). Each channel
/// is convolved by itself, and the middle tap multiplies the current token. A segment is a whole
/// sequence, with zeros beyond its ends.
struct GluConvOp {
  static constexpr std::string_view name = "GluConv";

  ActivationId input = 0;
  int taps = 0;                ///< An odd number.
  std::vector<float> weights;  ///< [tap][channel]
  std::vector<float> bias;     ///< [channel]
  ActivationId output = 0;
};

}  // namespace kamerton
