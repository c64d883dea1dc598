#pragma once

#include <cstddef>

/// The part of the kernel table that serves ShortConv, DeltaNet and Norm.
namespace kamerton::cpu {

/// Neighbouring channels of one segment. The pointers are to the first of them.
struct ConvTask {
  float* input = nullptr;
  std::size_t input_stride = 0;
  int tokens = 0;
  int count = 0;
  int taps = 0;
  std::size_t channels = 0;        ///< Of the whole convolution.
  const float* weights = nullptr;  ///< [tap][channels]
  float* history = nullptr;        ///< [taps - 1][channels], advanced in place.
};

/// One value head of one segment, after the convolution.
struct DeltaTask {
  const float* queries = nullptr;
  const float* keys = nullptr;
  const float* values = nullptr;
  const float* gates = nullptr;
  const float* alphas = nullptr;
  const float* betas = nullptr;
  std::size_t input_stride = 0;
  int tokens = 0;
  bool in_chunks = false;  ///< Faster, but it rounds otherwise than one token at a time.
  int key_width = 0;
  int value_width = 0;
  float decay_rate = 0;
  float time_bias = 0;
  const float* norm_weight = nullptr;
  float norm_epsilon = 0;
  float* matrix = nullptr;  ///< [key_width][value_width], advanced in place.
  float* output = nullptr;
  std::size_t output_stride = 0;
};

/// What a Norm op takes by itself: a row, or a stretch of one.
struct NormTask {
  const float* input = nullptr;
  int width = 0;
  const float* weight = nullptr;
  const float* bias = nullptr;  ///< Null for none.
  float epsilon = 0;
  bool centered = false;
  bool accumulates = false;
  float kept = 1;
  float* output = nullptr;
};

struct MixerKernels {
  /// ShortConv, whose output rows are `channels` wide.
  void (*convolve_gated)(const ConvTask& task, float* output) = nullptr;
  /// The same with a centred window, which needs no history.
  void (*convolve_centered)(const ConvTask& task, float* output) = nullptr;
  /// Replaces the input with silu(conv(input)), and scales each row to `length` unless that is 0.
  void (*convolve_head)(const ConvTask& task, float length, float epsilon) = nullptr;
  void (*apply_delta_rule)(const DeltaTask& task) = nullptr;
  void (*normalize_row)(const NormTask& task) = nullptr;
};

}  // namespace kamerton::cpu
