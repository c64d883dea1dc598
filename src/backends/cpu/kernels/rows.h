#pragma once

#include "backends/cpu/kernels/elementwise.h"

/// Norm, Hadamard, Mix and Pointwise, a row at a time.
namespace kamerton::cpu::KAMERTON_ISA {

[[gnu::flatten]] inline void normalize_row(const NormTask& given) {
  const NormTask task = given;
  const float share = 1 / static_cast<float>(task.width);
  const auto value = [&](int i, int count) { return load_some(task.input + i, count); };
  const float mean = task.centered ? sum_over(task.width, value) * share : 0;
  const auto deviation = [&](int i, int count) {
    return load_some(task.input + i, count, mean) - mean;
  };
  const float squares = sum_over(task.width, [&](int i, int count) {
    const Floats own = deviation(i, count);
    return own * own;
  });
  const float factor = 1 / __builtin_sqrtf(squares * share + task.epsilon);
  for (int i = 0; i < task.width; i += lanes) {
    const int left = task.width - i;
    Floats result = deviation(i, left) * factor * load_some(task.weight + i, left);
    if (task.bias != nullptr) {
      result += load_some(task.bias + i, left);
    }
    if (task.accumulates) {
      result += task.kept * load_some(task.output + i, left);
    }
    store_some(task.output + i, left, result);
  }
}

/// The butterflies of a block that join lanes of one vector.
template <int Distance = 1>
[[gnu::always_inline]] inline Floats walsh_in_lanes(Floats vector, int block) {
  if constexpr (Distance < lanes) {
    if (Distance < block) {
      const Floats signs =
          (lane_numbers() & Distance) == 0 ? broadcast<Floats>(1.0F) : broadcast<Floats>(-1.0F);
      return walsh_in_lanes<2 * Distance>(swap_lanes<Distance>(vector) + signs * vector, block);
    }
  }
  return vector;
}

/// The fast transform: butterflies within vectors as the row is loaded, then between vectors, a
/// block at a time so that it stays in the first-level cache.
inline void transform_row(const HadamardTask& task) {
  float* row = task.output;
  const float factor = 1 / __builtin_sqrtf(static_cast<float>(task.block));
  for (int i = 0; i < task.width; i += lanes) {
    const int left = task.width - i;
    Floats value = load_some(task.input + i, left) * factor;
    if (task.before != nullptr) {
      value *= load_some(task.before + i, left);
    }
    store_some(row + i, left, walsh_in_lanes(value, task.block));
  }
  for (float* block = row; block < row + task.width; block += task.block) {
    for (int distance = lanes; distance < task.block; distance *= 2) {
      for (int pair = 0; pair < task.block / 2; pair += lanes) {
        float* first = block + pair + (pair & -distance);
        const Floats low = load_floats(first);
        const Floats high = load_floats(first + distance);
        store(first, low + high);
        store(first + distance, low - high);
      }
    }
  }
  for (int i = 0; i < task.width && task.after != nullptr; i += lanes) {
    const int left = task.width - i;
    store_some(row + i, left, load_some(row + i, left) * load_some(task.after + i, left));
  }
}

inline void mix_row(const float* input, const float* gates, int streams, int width, float* output) {
  for (int i = 0; i < width; i += lanes) {
    const int left = width - i;
    Floats sum{};
    for (int index = i; index < streams * width; index += width) {
      sum += sigmoid(load_some(gates + index, left)) * load_some(input + index, left);
    }
    store_some(output + i, left, sum);
  }
}

[[gnu::flatten]] inline void map_row(const PointwiseTask& given) {
  const PointwiseTask task = given;
  const auto mapped = [&](int i, int count) {
    Floats value = load_some(task.input + i, count);
    if (task.scales != nullptr) {
      value *= load_some(task.scales + i, count);
    }
    if (task.bias != nullptr) {
      value += load_some(task.bias + i, count);
    }
    if (task.low != nullptr) {
      const Floats high = load_some(task.high + i, count);
      value = maximum(value, load_some(task.low + i, count));
      value = value > high ? high : value;
    }
    return value;
  };
  for (int i = 0; i < task.width; i += lanes) {
    const int left = task.width - i;
    const Floats value = mapped(i, left);
    store_some(
        task.output + i, left,
        task.gate == nullptr ? value : activate(*task.gate, value) * mapped(task.width + i, left));
  }
}

}  // namespace kamerton::cpu::KAMERTON_ISA
