#pragma once

#include <cstddef>

#include "program/ops/common.h"

/// The part of the kernel table that serves the recurrent ops, and those with no matrix or state.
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
  float* history = nullptr;        ///< [age][channels], advanced in place.
};

/// What SiluConv adds to a ConvTask.
struct SiluConvTask {
  int dilation = 1;
  const float* bias = nullptr;  ///< Null for none.
  bool accumulates = false;
  float* output = nullptr;  ///< Its rows are `channels` wide.
};

/// Some columns of an activation, from a segment's first row on.
struct StridedRows {
  const float* first = nullptr;
  std::size_t stride = 0;
};

/// Neighbouring channels of one segment, all in one group: a head, or several that are one wide.
struct ScanTask {
  StridedRows values;
  StridedRows gates;
  StridedRows steps;
  StridedRows b;
  StridedRows c;
  int tokens = 0;
  bool in_chunks = false;  ///< As in DeltaTask.
  int channels = 0;
  int state_width = 0;
  bool one_head = false;  ///< The channels share their step.
  bool by_state = false;  ///< There is a decay rate for each float of the state, and not just one.
  const float* decay_rate = nullptr;
  const float* time_bias = nullptr;  ///< [channels]
  const float* skip = nullptr;       ///< [channels]
  float* state = nullptr;            ///< [channels][state_width], advanced in place.
  float* output = nullptr;
  std::size_t output_stride = 0;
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
  bool sigmoid_gates = false;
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

/// One row, after any norm and change of order. The input may be the output.
struct HadamardTask {
  const float* input = nullptr;
  int width = 0;
  int block = 0;
  const float* before = nullptr;  ///< Null for none.
  const float* after = nullptr;   ///< Likewise.
  float* output = nullptr;
};

/// One row of a Pointwise op. Each array may be null, and is as long as the input.
struct PointwiseTask {
  const float* input = nullptr;
  int width = 0;  ///< Of the output.
  const float* scales = nullptr;
  const float* bias = nullptr;
  const float* low = nullptr;
  const float* high = nullptr;
  const Nonlinearity* gate = nullptr;
  float* output = nullptr;
};

struct MixerKernels {
  /// ShortConv, whose output rows are `channels` wide.
  void (*convolve_gated)(const ConvTask& task, float* output) = nullptr;
  /// The same with a centred window, which needs no history.
  void (*convolve_centered)(const ConvTask& task, float* output) = nullptr;
  /// Replaces the input with silu(conv(input)), and scales each row to `length` unless that is 0.
  void (*convolve_head)(const ConvTask& task, float length, float epsilon) = nullptr;
  void (*convolve_silu)(const ConvTask& task, const SiluConvTask& silu) = nullptr;
  void (*apply_delta_rule)(const DeltaTask& task) = nullptr;
  void (*scan)(const ScanTask& task) = nullptr;
};

struct RowKernels {
  void (*normalize_row)(const NormTask& task) = nullptr;
  void (*transform_row)(const HadamardTask& task) = nullptr;
  void (*mix_row)(const float* input, const float* gates, int streams, int width,
                  float* output) = nullptr;
  void (*map_row)(const PointwiseTask& task) = nullptr;
  float (*dot)(const float* left, const float* right, int width) = nullptr;
};

}  // namespace kamerton::cpu
