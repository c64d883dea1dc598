#include "models/rope.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/diagnosis.h"
#include "models/model_reader.h"
#include "program/batch.h"

namespace kamerton {
namespace {

constexpr std::string_view short_divisors = "rope_factors_short.weight";
constexpr std::string_view log_multiplier = "rope.scaling.yarn_log_multiplier";
constexpr double yarn_growth = 0.1;

RopeScaling read_scaling(const ModelReader& reader) {
  const std::string key = reader.key("rope.scaling.type");
  const auto name = reader.metadata().get<std::string_view>(key, "linear");
  if (const auto scaling = find_rope_scaling(name)) {
    return *scaling;
  }
  if (name == "longrope" && reader.has_tensor(short_divisors)) {
    return RopeScaling::none;
  }
  throw UnsupportedError("{}: {} is {}; choose a model with none, linear or yarn",
                         reader.metadata().source(), key, quote(name));
}

/// Older files use the second key, and some write 0 to mean no scaling.
float read_factor(const ModelReader& reader) {
  for (const std::string_view name : {"rope.scaling.factor", "rope.scale_linear"}) {
    if (const float factor = reader.number_or_zero(name); factor != 0) {
      return factor;
    }
  }
  return 1;
}

/// Of a head's elements, those that are rotated.
int read_width(const ModelReader& reader, std::string_view name, int usual, int head_width) {
  const int width = reader.count(name, usual);
  reader.require(width % 2 == 0 && width <= head_width, name,
                 fmt::format("even and at most the head's width of {}", head_width));
  return width;
}

std::vector<float> read_divisors(ModelReader& reader, std::string_view name, int pairs) {
  std::vector<float> divisors = reader.vector(name, pairs);
  if (!std::ranges::all_of(divisors, [](float divisor) { return divisor > 0; })) {
    throw_inconsistent(reader.metadata().source(), "{} holds a value that is not positive", name);
  }
  return divisors;
}

/// Llama 3's scaling arrives as a divisor for each pair. LongRoPE has two such lists, one of them
/// for contexts that are no longer than the original.
std::vector<float> read_divisors(ModelReader& reader, int pairs) {
  if (reader.has_tensor(short_divisors)) {
    const std::array lists{read_divisors(reader, short_divisors, pairs),
                           read_divisors(reader, "rope_factors_long.weight", pairs)};
    const int context = reader.rope_overrides().context.value_or(reader.count("context_length"));
    return lists[context > reader.count("rope.scaling.original_context_length") ? 1 : 0];
  }
  constexpr std::string_view name = "rope_freqs.weight";
  return reader.has_tensor(name) ? read_divisors(reader, name, pairs)
                                 : std::vector<float>(pairs, 1);
}

/// YaRN leaves alone the pairs that turn many times within the original context, slows down those
/// that turn less than once, and blends linearly between the two.
class YarnRamp {
 public:
  YarnRamp(const ModelReader& reader, int width, double base, YarnEdges edges) {
    const RopeOverrides& overrides = reader.rope_overrides();
    const int context = overrides.original_context.value_or(
        reader.count("rope.scaling.original_context_length", reader.count("context_length")));
    const auto pair_that_turns = [&](double turns) {
      return width * std::log(context / (2 * std::numbers::pi * turns)) / (2 * std::log(base));
    };
    const double fast = pair_that_turns(
        overrides.beta_fast.value_or(reader.number("rope.scaling.yarn_beta_fast", 32)));
    const double slow = pair_that_turns(
        overrides.beta_slow.value_or(reader.number("rope.scaling.yarn_beta_slow", 1)));
    const bool whole = reader.flag("rope.scaling.yarn_truncate", edges == YarnEdges::whole);
    first_ = std::max(whole ? std::floor(fast) : fast, 0.0);
    length_ = std::max(std::min(whole ? std::ceil(slow) : slow, width - 1.0) - first_, 0.001);
  }

  /// From 0, for a pair that is left alone, to 1.
  [[nodiscard]] double slowed_share(int pair) const {
    return std::clamp((pair - first_) / length_, 0.0, 1.0);
  }

 private:
  double first_;
  double length_;
};

struct Frequencies {
  Rope rope;           ///< Without YaRN's magnitude.
  double stretch = 0;  ///< The logarithm of YaRN's factor, from which that follows.
};

Frequencies read_frequencies(ModelReader& reader, int head_width, RopePairing pairing,
                             float default_base, YarnEdges edges) {
  const RopeOverrides& overrides = reader.rope_overrides();
  const int width = read_width(reader, "rope.dimension_count", head_width, head_width);
  const double base = overrides.base.value_or(reader.number("rope.freq_base", default_base));
  reader.require(base > 1, "rope.freq_base", "above 1");

  RopeScaling scaling = overrides.scaling ? *overrides.scaling : read_scaling(reader);
  if (scaling == RopeScaling::none && overrides.factor && !overrides.scaling) {
    scaling = RopeScaling::linear;
  }
  const double factor =
      scaling == RopeScaling::none ? 1 : overrides.factor.value_or(read_factor(reader));

  Rope rope{.pairing = pairing, .magnitude = reader.number("rope.scaling.attn_factor", 1)};
  rope.magnitude *= overrides.magnitude.value_or(1);
  const double extrapolation =
      overrides.extrapolation.value_or(scaling == RopeScaling::yarn ? 1 : 0);
  std::optional<YarnRamp> ramp;
  if (extrapolation > 0) {
    ramp.emplace(reader, width, base, edges);
  }
  const std::vector<float> divisors = read_divisors(reader, width / 2);
  for (int pair = 0; pair < width / 2; ++pair) {
    const double plain = std::pow(base, -2.0 * pair / width) / divisors[pair];
    const double slowed_share = ramp ? std::lerp(1.0, ramp->slowed_share(pair), extrapolation) : 1;
    rope.frequencies.push_back(static_cast<float>(std::lerp(plain, plain / factor, slowed_share)));
  }
  return {std::move(rope), ramp ? std::log(std::max(factor, 1.0)) : 0};
}

}  // namespace

std::optional<RopeScaling> find_rope_scaling(std::string_view name) {
  if (name == "none") {
    return RopeScaling::none;
  }
  if (name == "linear") {
    return RopeScaling::linear;
  }
  return name == "yarn" ? std::optional(RopeScaling::yarn) : std::nullopt;
}

Rope read_rope(ModelReader& reader, int head_width, RopePairing pairing, float default_base,
               YarnEdges edges) {
  auto [rope, stretch] = read_frequencies(reader, head_width, pairing, default_base, edges);
  // Mistral's files give the weight of a second such factor, which divides the usual one.
  const double growth = yarn_growth * stretch;
  rope.magnitude *=
      static_cast<float>((1 + growth) / (1 + growth * reader.number_or_zero(log_multiplier)));
  return std::move(rope);
}

LatentRope read_latent_rope(ModelReader& reader, int width) {
  const float rate = reader.number_or_zero(log_multiplier);
  if (rate == 0) {
    return {read_rope(reader, width, RopePairing::adjacent, 10000)};
  }
  auto [rope, stretch] =
      read_frequencies(reader, width, RopePairing::adjacent, 10000, YarnEdges::whole);
  return {std::move(rope), static_cast<float>(std::pow(1 + rate * stretch, 2))};
}

Rope read_window_rope(const ModelReader& reader, int head_width, RopePairing pairing, float base) {
  const int usual = std::min(reader.count("rope.dimension_count", head_width), head_width);
  const int width = read_width(reader, "rope.dimension_count_swa", usual, head_width);
  Rope rope{.pairing = pairing};
  for (int pair = 0; pair < width / 2; ++pair) {
    rope.frequencies.push_back(static_cast<float>(std::pow(base, -2.0 * pair / width)));
  }
  return rope;
}

Program with_interleaved_axes(const ModelReader& reader, Program program) {
  constexpr std::string_view name = "rope.dimension_sections";
  if (!reader.metadata().contains(reader.key(name))) {
    return program;
  }
  const auto sections = reader.metadata().get_array<std::int64_t>(reader.key(name));
  reader.require(sections.size() >= place_axes, name, "a list with a number for each of 3 axes");
  const auto add_axes = [&](Rope& rope) {
    for (int pair = 0; pair < std::ssize(rope.frequencies); ++pair) {
      const auto axis = static_cast<std::uint8_t>(pair % place_axes);
      rope.axes.push_back(pair / place_axes < sections[axis] ? axis : 0);
    }
  };
  for (Op& op : program.ops) {
    if (auto* attention = std::get_if<AttentionOp>(&op)) {
      add_axes(attention->heads.rope);
    } else if (auto* index = std::get_if<IndexOp>(&op)) {
      add_axes(index->rope);
    }
  }
  return program;
}

bool rope_depends_on_context(std::span<const Tensor> tensors) {
  return std::ranges::count(tensors, short_divisors, &Tensor::name) > 0;
}

}  // namespace kamerton
