#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

/// The pinned memory through which a running kernel hands experts to the CPU. This needs no CUDA.
namespace kamerton::cuda {

struct HostedExperts;

/// 32 activations, rounded to bytes.
struct alignas(16) InputBlock {
  static constexpr int columns = 32;

  std::array<std::int8_t, columns> bytes;
  float scale;
  float sum;  ///< Of the bytes, times the scale.
  std::array<std::int32_t, 2> half_sums;
};

/// One request is open at a time. The card fills in the rest, and then raises `asked`. The CPU
/// writes the results, and then raises `answered` to the same number.
struct Mailbox {
  struct Header {
    alignas(128) std::uint32_t asked = 0;
    int tokens = 0;
    const HostedExperts* experts = nullptr;
    alignas(128) std::uint32_t answered = 0;
  };

  Header* header = nullptr;
  /// Rows like a Route op's, in which the experts that the CPU need not run are negative. Each ends
  /// with its input's RMS factor.
  float* routes = nullptr;
  InputBlock* inputs = nullptr;  ///< [token][block], padded to whole tiles.
  float* results = nullptr;      ///< [token][rank][column], each times its expert's weight.
};

}  // namespace kamerton::cuda
