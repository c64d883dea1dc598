#pragma once

#include <functional>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/vector.h"

/// Norms, activations and passes over logits.
namespace kamerton::cpu::KAMERTON_ISA {

inline constexpr float minus_infinity = -__builtin_inff();

/// Asks for the same floats a few rows on. Rows are too far apart for the hardware to foresee.
inline void prefetch_later_row(const float* row, std::size_t stride, int count) {
  for (int i = 0; i < count; i += cache_line_bytes / sizeof(float)) {
    __builtin_prefetch(row + 4 * stride + i);
  }
}

/// The sum of `term(first column, count)` over a row's vectors, in several chains at once.
[[gnu::always_inline]] inline float sum_over(int width, const auto& term) {
  constexpr int chains = 4;
  std::array<Floats, chains> sums{};
  int i = 0;
  for (; i + chains * lanes <= width; i += chains * lanes) {
    KAMERTON_UNROLL
    for (int chain = 0; chain < chains; ++chain) {
      sums[chain] += term(i + chain * lanes, lanes);
    }
  }
  Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for (; i < width; i += lanes) {
    sum += term(i, width - i);
  }
  return sum_of(sum);
}

[[gnu::flatten]] inline float dot(const float* left, const float* right, int width) {
  return sum_over(width, [&](int i, int count) {
    return load_some(left + i, count) * load_some(right + i, count);
  });
}

inline void normalize(const float* input, const float* weight, float epsilon, int width,
                      float* output) {
  const float factor =
      1 / __builtin_sqrtf(dot(input, input, width) / static_cast<float>(width) + epsilon);
  for (int i = 0; i < width; i += lanes) {
    const int left = width - i;
    store_some(output + i, left, load_some(input + i, left) * factor * load_some(weight + i, left));
  }
}

inline void scale_row(const float* input, float factor, int count, float* output, bool adds) {
  for (int i = 0; i < count; i += lanes) {
    const int left = count - i;
    const Floats earlier = adds ? load_some(output + i, left) : Floats{};
    store_some(output + i, left, earlier + load_some(input + i, left) * factor);
  }
}

inline void round_to_halves(const float* values, int count, std::byte* halves) {
  constexpr std::size_t size = sizeof(std::uint16_t);
  int index = 0;
  for (; index + lanes <= count; index += lanes) {
    store_halves(halves + index * size, load_floats(values + index));
  }
  if (index < count) {
    Shorts rest;
    store_halves(&rest, load_some(values + index, count - index));
    std::memcpy(halves + index * size, &rest, (count - index) * size);
  }
}

inline Floats sigmoid(Floats x) {
  const Floats small = exp_nonpositive(as<Floats>(as<Words>(x) | 0x80000000U));
  return (x < 0.0F ? small : broadcast<Floats>(1.0F)) / (small + 1.0F);
}

/// The coefficients come highest first. The vectors take each step together, since the processor
/// does not look far enough ahead to overlap such long chains by itself.
template <std::size_t Count, typename... Rest>
[[gnu::always_inline]] inline std::array<Floats, Count> polynomial(
    const std::array<Floats, Count>& x, float first, Rest... rest) {
  std::array<Floats, Count> sums;
  sums.fill(broadcast<Floats>(first));
  const auto step = [&](float coefficient) {
    KAMERTON_UNROLL
    for (std::size_t i = 0; i < Count; ++i) {
      sums[i] = sums[i] * x[i] + coefficient;
      keep_in_register(sums[i]);
    }
  };
  (step(rest), ...);
  return sums;
}

/// 2^x for x from -125 to 0, by a minimax fit near 0.
template <std::size_t Count>
[[gnu::always_inline]] inline std::array<Floats, Count> powers_of_two(
    std::array<Floats, Count> exponents) {
  std::array<Floats, Count> shifted;
  KAMERTON_UNROLL
  for (std::size_t i = 0; i < Count; ++i) {
    shifted[i] = exponents[i] + rounder;
    exponents[i] -= shifted[i] - rounder;
  }
  // NOLINTBEGIN(modernize-use-std-numbers): these are fitted, and only lie near ln 2 and 1.
  const auto fractions = polynomial(exponents, 1.32764677e-3F, 9.67554419e-3F, 5.55071332e-2F,
                                    0.240221197F, 0.693146967F, 1.00000007F);
  // NOLINTEND(modernize-use-std-numbers)
  KAMERTON_UNROLL
  for (std::size_t i = 0; i < Count; ++i) {
    exponents[i] = as<Floats>(as<Words>(fractions[i]) + (as<Words>(shifted[i]) << 23));
  }
  return exponents;
}

/// max(x, 0) - |x| * Q(|x|), where Q is the normal distribution's tail. The polynomial is a
/// minimax fit of log2(Q), and the result is within 3e-7 before its own rounding.
template <std::size_t Count>
[[gnu::always_inline]] inline std::array<Floats, Count> exact_gelu(std::array<Floats, Count> x) {
  std::array<Floats, Count> sizes;
  KAMERTON_UNROLL
  for (std::size_t i = 0; i < Count; ++i) {
    const auto size = as<Floats>(as<Words>(x[i]) & 0x7FFFFFFFU);
    sizes[i] = size < 6.0F ? size : broadcast<Floats>(6.0F);
  }
  const auto tails =
      powers_of_two(polynomial(sizes, 2.50420803e-5F, -6.99226171e-4F, 7.8539756e-3F,
                               -5.30705298e-2F, -0.459013948F, -1.15112886F, -0.999999547F));
  KAMERTON_UNROLL
  for (std::size_t i = 0; i < Count; ++i) {
    x[i] = maximum(x[i], Floats{}) - sizes[i] * tails[i];
  }
  return x;
}

inline void scale_by_sigmoids(const float* gates, int count, float* values) {
  for (int i = 0; i < count; i += lanes) {
    const int left = count - i;
    store_some(values + i, left, load_some(values + i, left) * sigmoid(load_some(gates + i, left)));
  }
}

inline Floats activate(Nonlinearity nonlinearity, Floats x) {
  if (nonlinearity == Nonlinearity::squared_relu) {
    return x < 0.0F ? Floats{} : x * x;
  }
  if (nonlinearity == Nonlinearity::gelu_erf) {
    return exact_gelu(std::array{x})[0];
  }
  // (1 + tanh(y)) / 2 is sigmoid(2y).
  const Floats argument =
      nonlinearity == Nonlinearity::gelu ? 1.59576912F * (x + 0.044715F * x * x * x) : x;
  return x * sigmoid(argument);
}

inline Floats clamped_swiglu(ClampedSwiglu curve, Floats gate, Floats up) {
  const auto limit = broadcast<Floats>(curve.limit);
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return gate * sigmoid(curve.slope * gate) * (up + 1.0F);
}

/// `join(projection, earlier)` gives each vector of the output, which `curve` may change a few at a
/// time. Its arguments load the same place in a projection, by its index, and in the output.
template <typename Curve = std::identity>
[[gnu::always_inline]] inline void finish_with(const EpilogueTask task, const auto& join,
                                               const Curve& curve = {}) {
  std::array<std::array<Floats, band_strips>, 2> biases;
  for_each_in(biases, [&](int index, int strip, Floats& bias) {
    const int left = task.bias[index] == nullptr ? 0 : task.rows - strip * lanes;
    bias = left > 0 ? load_some(task.bias[index] + strip * lanes, left) : Floats{};
  });
  const auto finish_strips = [&]<int Strips>(int token, int first, auto count) {
    float* output = task.output + token * task.output_stride + first * lanes;
    std::array<Floats, Strips> results;
    KAMERTON_UNROLL
    for (int strip = 0; strip < Strips; ++strip) {
      // Output rows are too far apart for the hardware to foresee.
      __builtin_prefetch(output + 16 * task.output_stride + strip * lanes, 1);
      const auto projection = [&](int index) {
        return load_floats(task.sums[index] + token * band_rows + (first + strip) * lanes) +
               biases[index][first + strip];
      };
      results[strip] = join(projection, [&] { return load_some(output + strip * lanes, count); });
    }
    results = curve(results);
    KAMERTON_UNROLL
    for (int strip = 0; strip < Strips; ++strip) {
      store_some(output + strip * lanes, count, results[strip]);
    }
  };
  constexpr int together = vector_bytes == 64 ? 4 : 2;
  const int whole = task.rows / (together * lanes) * together;
  for (int token = 0; token < task.tokens; ++token) {
    for (int strip = 0; strip < whole; strip += together) {
      finish_strips.template operator()<together>(token, strip,
                                                  std::integral_constant<int, lanes>{});
    }
  }
  for (int strip = whole; strip * lanes < task.rows; ++strip) {
    for (int token = 0; token < task.tokens; ++token) {
      finish_strips.template operator()<1>(token, strip, task.rows - strip * lanes);
    }
  }
}

[[gnu::flatten]] inline void finish(const EpilogueTask& task) {
  const Nonlinearity curve = task.nonlinearity;
  if (task.clamped != nullptr) {
    const ClampedSwiglu clamped = *task.clamped;
    finish_with(task, [&](auto sum, auto) { return clamped_swiglu(clamped, sum(0), sum(1)); });
  } else if (task.epilogue == Epilogue::gate) {
    finish_with(task, [&](auto sum, auto) { return activate(curve, sum(0)) * sum(1); });
  } else if (task.epilogue == Epilogue::activate && curve == Nonlinearity::gelu_erf) {
    finish_with(
        task, [](auto sum, auto) { return sum(0); }, [](auto sums) { return exact_gelu(sums); });
  } else if (task.epilogue == Epilogue::activate) {
    finish_with(task, [&](auto sum, auto) { return activate(curve, sum(0)); });
  } else if (task.epilogue == Epilogue::add) {
    finish_with(task, [](auto sum, auto earlier) { return sum(0) + earlier(); });
  } else {
    finish_with(task, [](auto sum, auto) { return sum(0); });
  }
}

inline int find_above(const float* values, int count, float threshold) {
  constexpr int stretch = 8 * lanes;
  int index = 0;
  for (; index + stretch <= count; index += stretch) {
    auto peaks = broadcast<Floats>(threshold);
    KAMERTON_UNROLL
    for (int i = 0; i < stretch; i += lanes) {
      peaks = maximum(peaks, load_floats(values + index + i));
    }
    if (maximum_of(peaks) > threshold) {
      break;
    }
  }
  while (index < count && !(values[index] > threshold)) {
    ++index;
  }
  return index;
}

inline float log_sum_exp(const float* values, int count) {
  auto peaks = broadcast<Floats>(minus_infinity);
  for (int i = 0; i < count; i += lanes) {
    peaks = maximum(peaks, load_some(values + i, count - i, minus_infinity));
  }
  const float peak = maximum_of(peaks);
  // Short sums in single precision feed one in double, so small terms are not lost.
  constexpr int stretch = 64 * lanes;
  double total = 0;
  for (int first = 0; first < count; first += stretch) {
    Floats terms{};
    for (int i = first; i < count && i < first + stretch; i += lanes) {
      terms += exp_nonpositive(load_some(values + i, count - i, minus_infinity) - peak);
    }
    total += sum_of(terms);
  }
  return peak + static_cast<float>(__builtin_log(total));
}

}  // namespace kamerton::cpu::KAMERTON_ISA
