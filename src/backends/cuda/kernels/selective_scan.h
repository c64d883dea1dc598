#pragma once

#include "backends/cuda/kernels/mixers.h"

/// The kernels behind Scan.
namespace kamerton::cuda {

/// Some columns of each row of a batch.
struct ColumnView {
  float* first = nullptr;
  std::uint32_t pitch = 0;

  /// Unsigned factors of 32 bits make an address one instruction.
  [[nodiscard]] __host__ __device__ float& at(std::uint32_t row, int column) const {
    const std::uint32_t row_bytes = pitch * sizeof(float);
    return *reinterpret_cast<float*>(reinterpret_cast<std::byte*>(first + column) +
                                     std::uint64_t{row} * row_bytes);
  }
};

/// What a Scan op's state depends on.
struct ScanInputs {
  ColumnView values;
  ColumnView steps;
  ColumnView selections;
};

/// A *channel* is one row of a head's matrix, and a *band* some neighbouring channels of a group.
struct ScanLayer {
  static constexpr int band_channels = 32;
  /// The kernels are compiled for these widths of a state, and pad others.
  static constexpr int narrow_state = 16;
  static constexpr int usual_state = 128;
  static constexpr int widest_state = 256;

  ScanInputs inputs;
  ScanInputs drafts;  ///< Those of tentative rows, for `accept`.
  ColumnView gates;
  ColumnView output;
  int heads = 0;
  int head_width = 0;
  int groups = 0;
  int state_width = 0;
  bool decays_by_head = false;
  const float* decay_rate = nullptr;  ///< Scaled for powers of two.
  const float* time_bias = nullptr;
  const float* skip = nullptr;
  StateSlots states;
  /// [entry of a list][group], zero between kernels.
  std::uint32_t* arrivals = nullptr;
  std::uint32_t* finishers = nullptr;  ///< [group], likewise.

  [[nodiscard]] constexpr int channels() const { return heads * head_width; }
  [[nodiscard]] constexpr int selections() const { return 2 * groups * state_width; }
  [[nodiscard]] constexpr int group_channels() const { return channels() / groups; }
  [[nodiscard]] constexpr int group_bands() const {
    return divide_up(group_channels(), band_channels);
  }
  [[nodiscard]] constexpr int bands() const { return groups * group_bands(); }
  /// Whether the two can share a launch.
  [[nodiscard]] constexpr bool resembles(const ScanLayer& other) const {
    return state_width == other.state_width && decays_by_head == other.decays_by_head &&
           bands() == other.bands();
  }
};

/// The ops before and after a Scan of Mamba 2 that it runs in decode.
struct ScanNeighbours {
  /// A SiluConv op with at most `usual_taps`, whose output is the values and then the selections.
  /// It has no channels if there is none.
  ConvLayer conv;
  /// Only with that, for one row and a state that is not narrow. It works in place, and its
  /// stretches are the groups.
  FusedNorm norm;
};

void scan_single_rows(Stream& stream, const ScanLayer& layer, const ScanNeighbours& neighbours,
                      const SegmentList& list, const ChainLink& link);
void scan_prompts(Stream& stream, const ScanLayer& layer, const SegmentList& list);

/// See Stage::accept. Every layer of the table resembles `sample`.
void accept_scanned(Stream& stream, const ScanLayer& sample, const LayerTable<ScanLayer>& table,
                    const PackedSegment& kept);

}  // namespace kamerton::cuda
