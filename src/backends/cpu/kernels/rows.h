#pragma once

#include "backends/cpu/kernels/elementwise.h"

/// Norm, Hadamard and Mix, a row at a time.
namespace kamerton::cpu::KAMERTON_ISA {

inline void normalize_row(const NormTask& task) {
  const int width = task.width;
  Floats sums{};
  for (int i = 0; i < width && task.centered; i += lanes) {
    sums += load_some(task.input + i, width - i);
  }
  const float mean = sum_of(sums) / static_cast<float>(width);
  const auto deviation = [&](int i) { return load_some(task.input + i, width - i, mean) - mean; };
  Floats squares{};
  for (int i = 0; i < width; i += lanes) {
    squares += deviation(i) * deviation(i);
  }
  const float factor =
      1 / __builtin_sqrtf(sum_of(squares) / static_cast<float>(width) + task.epsilon);
  for (int i = 0; i < width; i += lanes) {
    const int left = width - i;
    Floats result = deviation(i) * factor * load_some(task.weight + i, left);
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

}  // namespace kamerton::cpu::KAMERTON_ISA
