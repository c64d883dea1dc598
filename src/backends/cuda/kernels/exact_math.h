#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#ifdef __CUDACC__
#define KAMERTON_EXACT __host__ __device__ __forceinline__
#else
#define KAMERTON_EXACT [[gnu::always_inline]] inline
#endif

/// Arithmetic that gives the same bits on a card and on a CPU, so that either can run an expert.
/// A card's own reciprocal and exponential are approximations that no CPU has, so these are built
/// from multiply-adds. No product here feeds a plain sum, which a compiler might fuse with it.
namespace kamerton::cuda {

/// Adding this to a float below 2^22 leaves the nearest integer in the low bits.
inline constexpr float rounding_origin = 0x1.8p23F;

/// Each processor's own instruction. They differ only for NaN.
KAMERTON_EXACT float clamp_to(float x, float low, float high) {
#ifdef __CUDA_ARCH__
  return fmaxf(fminf(x, high), low);
#else
  const float lowered = x > high ? high : x;
  return lowered < low ? low : lowered;
#endif
}

/// 1 / x for a positive x, by Newton's method. Two steps give 17 bits, and three give them all.
template <int Steps>
KAMERTON_EXACT float reciprocal(float x) {
  auto guess = std::bit_cast<float>(0x7EF311C7U - std::bit_cast<std::uint32_t>(x));
  for (int step = 0; step < Steps; ++step) {
    guess = fmaf(guess, fmaf(-x, guess, 1), guess);
  }
  return guess;
}

KAMERTON_EXACT float exact_sigmoid(float x) {
  constexpr float bound = 80;
  constexpr float to_binary = -std::numbers::log2e_v<float>;
  const float bounded = clamp_to(x, -bound, bound);
  const float shifted = fmaf(bounded, to_binary, rounding_origin);
  const float rest = fmaf(bounded, to_binary, rounding_origin - shifted);
  // Taylor's series for 2^rest.
  float series = fmaf(1.5403530e-4F, rest, 1.3333558e-3F);
  series = fmaf(series, rest, 9.6181291e-3F);
  series = fmaf(series, rest, 5.5504109e-2F);
  series = fmaf(series, rest, 0.24022651F);
  series = fmaf(series, rest, std::numbers::ln2_v<float>);
  series = fmaf(series, rest, 1);
  const auto power = std::bit_cast<float>((std::bit_cast<std::uint32_t>(shifted) + 127) << 23);
  return reciprocal<3>(fmaf(series, power, 1));
}

KAMERTON_EXACT float squared_relu(float x) {
  const float positive = x > 0 ? x : 0;
  return positive * positive;
}

/// How a gate joins its two products: g * sigmoid(slope * g + cubic * g^3) * (u + shift), where g
/// is at most `limit`, and u within that of zero. As it stands, this is SwiGLU.
struct Gating {
  static constexpr float unlimited = std::numeric_limits<float>::infinity();

  float slope = 1;
  float cubic = 0;
  float limit = unlimited;
  float shift = 0;

  /// GELU's tanh form, since (1 + tanh(y)) / 2 = sigmoid(2y).
  static constexpr Gating gelu() { return {.slope = 1.5957691F, .cubic = 0.071354816F}; }

  template <typename Sigmoid>
  [[nodiscard]] KAMERTON_EXACT float join(float gate, float up, const Sigmoid& sigmoid) const {
    const float g = clamp_to(gate, -unlimited, limit);
    const float u = clamp_to(up, -limit, limit);
    return g * sigmoid(g * fmaf(g * g, cubic, slope)) * (u + shift);
  }

  [[nodiscard]] KAMERTON_EXACT float join_exactly(float gate, float up) const {
    return join(gate, up, [](float x) { return exact_sigmoid(x); });
  }
};

/// Rounds a block of activations to bytes, given the largest of their magnitudes.
class ByteRounding {
 public:
  KAMERTON_EXACT explicit ByteRounding(float largest)
      : factor_(largest > 1e-30F ? 127 * reciprocal<2>(largest) : 0),
        scale_(largest * (1.0F / 127)) {}

  /// What a byte's unit is worth.
  [[nodiscard]] KAMERTON_EXACT float scale() const { return scale_; }
  /// The byte is the lowest of the result.
  [[nodiscard]] KAMERTON_EXACT std::int32_t round(float value) const {
    return std::bit_cast<std::int32_t>(fmaf(value, factor_, rounding_origin));
  }

 private:
  float factor_;
  float scale_;
};

}  // namespace kamerton::cuda

#undef KAMERTON_EXACT
