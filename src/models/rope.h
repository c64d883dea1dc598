#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "program/program.h"

namespace kamerton {

class ModelReader;

enum class RopeScaling { none, linear, yarn };

/// Looks up "none", "linear" or "yarn".
std::optional<RopeScaling> find_rope_scaling(std::string_view name);

/// Settings that replace a model file's own.
struct RopeOverrides {
  std::optional<RopeScaling> scaling;
  std::optional<float> factor;  ///< How many times longer the context becomes.
  std::optional<float> base;
  std::optional<int> original_context;  ///< YaRN's context before scaling.
  std::optional<float> beta_fast;       ///< Pairs that turn more often within that are left alone.
  std::optional<float> beta_slow;       ///< Those that turn less often are slowed in full.
  std::optional<float> extrapolation;   ///< How much of YaRN's blend applies, from 0 to 1.
  std::optional<float> magnitude;       ///< Multiplies the rotated queries and keys.
  /// The most tokens that a sequence will have. LongRoPE has other frequencies for a short context.
  std::optional<int> context;
};

/// Whether YaRN's blend starts and ends at whole pairs, in a file that does not say.
enum class YarnEdges { whole, exact };

/// Reduces a model's `rope.*` keys, its tensors of divisors (Llama 3's scaling, or LongRoPE's) and
/// the overrides to frequencies and a magnitude.
Rope read_rope(ModelReader& reader, int head_width, RopePairing pairing, float default_base,
               YarnEdges edges = YarnEdges::whole);

struct LatentRope {
  Rope rope;
  float sharpening = 1;  ///< A factor on the scores.
};

/// As `read_rope`, for DeepSeek, whose YaRN lengthens whole heads and not just their rotated parts.
LatentRope read_latent_rope(ModelReader& reader, int width);

/// The RoPE of layers with a window, where they have a base of their own. It is never scaled.
Rope read_window_rope(const ModelReader& reader, int head_width, RopePairing pairing, float base);

/// Qwen's RoPE for images. The pairs of each Attention and Index op take turns among time, height
/// and width, until the last two have had their `rope.dimension_sections`. Text has one position on
/// all three.
Program with_interleaved_axes(const ModelReader& reader, Program program);

/// Whether RopeOverrides::context matters to a file with these tensors.
bool rope_depends_on_context(std::span<const Tensor> tensors);

}  // namespace kamerton
