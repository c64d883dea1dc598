#pragma once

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

inline float dot(const float* left, const float* right, int width) {
  Floats sums{};
  for (int i = 0; i < width; i += lanes) {
    sums += load_some(left + i, width - i) * load_some(right + i, width - i);
  }
  return sum_of(sums);
}

inline void normalize(const float* input, const float* weight, float epsilon, int width,
                      float* output) {
  Floats squares{};
  for (int i = 0; i < width; i += lanes) {
    const Floats value = load_some(input + i, width - i);
    squares += value * value;
  }
  const float factor = 1 / __builtin_sqrtf(sum_of(squares) / static_cast<float>(width) + epsilon);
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

/// The normal distribution function, to 1e-7, by Abramowitz and Stegun's formula 26.2.17.
inline Floats normal_below(Floats x) {
  const Floats t = 1.0F / (1.0F + 0.2316419F * as<Floats>(as<Words>(x) & 0x7FFFFFFFU));
  Floats series = t * 1.330274429F - 1.821255978F;
  series = series * t + 1.781477937F;
  series = series * t - 0.356563782F;
  series = series * t + 0.319381530F;
  const Floats tail = 0.398942280F * exp_nonpositive(-0.5F * x * x) * series * t;
  return x < 0.0F ? tail : 1.0F - tail;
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
    return x * normal_below(x);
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

/// `result(projection, earlier)` gives each vector of the output. Its arguments load the same place
/// in a projection, by its index, and in the output.
[[gnu::always_inline]] inline void finish_with(const EpilogueTask task, const auto& result) {
  for (int token = 0; token < task.tokens; ++token) {
    float* output = task.output + token * task.output_stride;
    for (int row = 0; row < task.rows; row += lanes) {
      const int left = task.rows - row;
      // Output rows are too far apart for the hardware to foresee.
      __builtin_prefetch(output + 8 * task.output_stride + row, 1);
      const auto projection = [&](int index) {
        const Floats sum = load_floats(task.sums[index] + token * band_rows + row);
        return task.bias[index] == nullptr ? sum : sum + load_some(task.bias[index] + row, left);
      };
      store_some(output + row, left,
                 result(projection, [&] { return load_some(output + row, left); }));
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
