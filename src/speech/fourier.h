#pragma once

#include <array>
#include <cmath>
#include <complex>
#include <numbers>
#include <vector>

namespace kamerton::speech {

/// One period of a Hann window, from its first 0 up to the next.
inline std::vector<float> hann_window(int period) {
  std::vector<float> window(period);
  for (int index = 0; float& weight : window) {
    weight = static_cast<float>((1 - std::cos(2 * std::numbers::pi * index++ / period)) / 2);
  }
  return window;
}

/// Stockham's FFT of a length whose prime factors are 2 and 5. It takes `Lanes` complex signals
/// side by side, so that its loops vectorise.
template <int Points, int Lanes>
class Fourier {
 public:
  struct Point {
    std::array<float, Lanes> real;
    std::array<float, Lanes> imaginary;
  };
  using Signals = std::array<Point, Points>;

  Fourier() {
    for (int index = 0; index < Points; ++index) {
      roots_[index] = std::polar(1.0, -2 * std::numbers::pi * index / Points);
    }
  }

  void transform(Signals& signals) const {
    Signals other;
    if (&finish<1>(signals, other) == &other) {
      signals = other;
    }
  }

 private:
  /// The passes after those whose radices multiply to `Stride`. Returns where the result lies.
  template <int Stride>
  const Signals& finish(Signals& input, Signals& output) const {
    if constexpr (constexpr int rest = Points / Stride; rest == 1) {
      return input;
    } else {
      constexpr int radix = rest % 4 == 0 ? 4 : rest % 2 == 0 ? 2 : 5;
      static_assert(rest % radix == 0);
      pass<radix, Stride>(input, output);
      return finish<Stride * radix>(output, input);
    }
  }

  template <int Radix, int Stride>
  void pass(const Signals& input, Signals& output) const {
    constexpr int groups = Points / Radix / Stride;
    for (int target = 0; target < groups * Radix; ++target) {
      const int group = target / Radix;
      for (int offset = 0; offset < Stride; ++offset) {
        Point sum{};
        for (int source = group; source < groups * Radix; source += groups) {
          const std::complex<float> root = roots_[Stride * (target % Radix) * source % Points];
          const Point& point = input[Stride * source + offset];
          for (int lane = 0; lane < Lanes; ++lane) {
            sum.real[lane] += point.real[lane] * root.real() - point.imaginary[lane] * root.imag();
            sum.imaginary[lane] +=
                point.real[lane] * root.imag() + point.imaginary[lane] * root.real();
          }
        }
        output[Stride * target + offset] = sum;
      }
    }
  }

  std::array<std::complex<float>, Points> roots_;
};

}  // namespace kamerton::speech
