#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/kernels/batch.h"
#include "base/arithmetic.h"
#include "program/ops.h"

/// The kernels behind ShortConv, SiluConv, Carry, DeltaNet and Norm.
namespace kamerton::cuda {

/// One op's state for every slot, each in the device-neutral layout.
struct StateSlots {
  float* first = nullptr;
  std::size_t floats = 0;  ///< In each slot.

  [[nodiscard]] constexpr float* operator[](StateId state) const { return first + state * floats; }
  [[nodiscard]] constexpr std::size_t bytes() const { return floats * sizeof(float); }
};

/// Kernels are compiled for this many taps, and those of ShortConv and SiluConv also for
/// ChannelConv::max_taps.
inline constexpr int usual_taps = 4;
/// A dilated convolution is a plain one with zeros between its taps, which can make it this long.
inline constexpr int dilated_taps = round_up(SiluConvOp::max_history + 1, 4);

constexpr int padded_taps(int taps) {
  return taps <= usual_taps              ? usual_taps
         : taps <= ChannelConv::max_taps ? ChannelConv::max_taps
                                         : dilated_taps;
}

/// What most recurrent ops have: rows in and out, and a convolution whose history starts a slot.
struct ConvLayer {
  const float* input = nullptr;
  std::size_t input_width = 0;
  float* output = nullptr;
  std::size_t output_width = 0;
  int channels = 0;
  int taps = 0;
  const float* weights = nullptr;  ///< [channel][padded_taps], with zeros for the oldest if unused.
  StateSlots states;
  /// [max_decode_rows][input_width]: what `accept` needs of tentative rows. For DeltaNet a row is
  /// the op's input, and otherwise it starts with the convolution's inputs.
  float* drafts = nullptr;
  // For SiluConv.
  const float* bias = nullptr;  ///< Null for none.
  bool accumulates = false;

  [[nodiscard]] constexpr float* draft_row(int row) const { return drafts + row * input_width; }
  [[nodiscard]] constexpr const float* input_row(int row) const {
    return input + row * input_width;
  }
  [[nodiscard]] constexpr float* output_row(int row) const { return output + row * output_width; }
};

/// A kernel's part in the chain of a step with one row.
struct ChainLink {
  Lookahead lookahead;
  /// The device, if the kernel is to take half of each multiprocessor.
  const Hardware* shared_hardware = nullptr;

  [[nodiscard]] LaunchShape pad(LaunchShape shape, int static_shared_bytes = 0) const {
    if (shared_hardware != nullptr) {
      take_half_of_each(*shared_hardware, shape, static_shared_bytes);
    }
    return shape;
  }
};

enum class ConvKind {
  gated,     ///< ShortConv.
  centered,  ///< The same, with the middle tap on the current token.
  silu,      ///< SiluConv.
  plain,     ///< output = conv(input). A null input is zeros, and leaves the state alone.
};

void convolve(Stream& stream, const ConvLayer& layer, ConvKind kind, const SegmentList& list,
              const ChainLink& link);

/// Layers in device memory.
template <typename Layer>
struct LayerTable {
  const Layer* layers = nullptr;
  int count = 0;
  int most = 0;  ///< Channels, or value heads.
};

/// See Stage::accept.
void accept_convolved(Stream& stream, const LayerTable<ConvLayer>& table,
                      const PackedSegment& kept);

struct DeltaLayer {
  /// The width of keys and values that the fast kernels are written for.
  static constexpr int usual_width = 128;
  static constexpr int chunk_tokens = 64;

  ConvLayer conv;
  int key_heads = 0;
  int key_width = 0;
  int value_heads = 0;
  int value_width = 0;
  bool adjacent_values = false;
  float l2_epsilon = 0;
  const float* decay_rate = nullptr;
  const float* time_bias = nullptr;
  const float* norm_weight = nullptr;
  float norm_epsilon = 0;
  bool sigmoid_gates = false;
  /// [entry of a list][key head], zero between kernels.
  std::uint32_t* arrivals = nullptr;

  /// An even number of heads keeps the input's rows aligned.
  [[nodiscard]] constexpr bool usual() const {
    return key_width == usual_width && value_width == usual_width && value_heads % 2 == 0;
  }

  [[nodiscard]] constexpr int group() const { return value_heads / key_heads; }
  [[nodiscard]] constexpr int key_head_of(int head) const {
    return adjacent_values ? head / group() : head % key_heads;
  }
  /// One of the `group()` that use a key head.
  [[nodiscard]] constexpr int value_head_of(int key_head, int index) const {
    return adjacent_values ? key_head * group() + index : index * key_heads + key_head;
  }

  // Columns of the input.
  [[nodiscard]] constexpr int query_column(int key_head) const { return key_head * key_width; }
  [[nodiscard]] constexpr int key_column(int key_head) const {
    return query_column(key_heads + key_head);
  }
  [[nodiscard]] constexpr int value_column(int head) const {
    return key_column(key_heads) + head * value_width;
  }
  [[nodiscard]] constexpr int gate_column(int head) const {
    return value_column(value_heads + head);
  }
  [[nodiscard]] constexpr int alpha_column(int head) const {
    return gate_column(value_heads) + head;
  }
  [[nodiscard]] constexpr int beta_column(int head) const {
    return alpha_column(value_heads + head);
  }

  [[nodiscard]] constexpr float* matrix(StateId state, int head) const {
    const int offset = conv.channels * (conv.taps - 1) + head * key_width * value_width;
    return conv.states[state] + offset;
  }
};

/// For the usual shape, and single rows.
void advance_single_rows(Stream& stream, const DeltaLayer& layer, const SegmentList& list,
                         const ChainLink& link);
void accept_single_rows(Stream& stream, const LayerTable<DeltaLayer>& table,
                        const PackedSegment& kept);

/// The scratch that `advance_prompts` needs.
std::size_t chunk_scratch_bytes(const DeltaLayer& layer, int rows, int segments);
/// For the usual shape, and sequences of any length.
void advance_prompts(Stream& stream, const Hardware& hardware, const DeltaLayer& layer,
                     const SegmentList& list, std::byte* scratch);

/// The shared memory that `advance_token_by_token` needs.
constexpr std::size_t token_by_token_bytes(const DeltaLayer& layer) {
  return sizeof(float) * (std::size_t{2} * layer.key_width + layer.value_width);
}
/// For any shape, slowly. Tentative segments need `spare_states`: one for each entry of the list.
void advance_token_by_token(Stream& stream, const DeltaLayer& layer, const SegmentList& list,
                            float* spare_states = nullptr);
void accept_token_by_token(Stream& stream, const DeltaLayer& layer, const PackedSegment& kept);

struct NormLayer {
  const float* input = nullptr;
  float* output = nullptr;
  int width = 0;
  int stretches = 1;              ///< Of that width, in a row.
  const float* weight = nullptr;  ///< For a whole row, as is the next.
  const float* bias = nullptr;    ///< Null for none.
  float epsilon = 0;
  bool centered = false;
  bool accumulates = false;
  float kept = 1;
};

/// A Norm op that the kernel before it runs, with the same bits. Its width is 0 if there is none,
/// and it does not accumulate.
using FusedNorm = NormLayer;

inline constexpr int max_fused_norm_width = 4096;

void normalize_rows(Stream& stream, const NormLayer& layer, int rows, const ChainLink& link);

}  // namespace kamerton::cuda
