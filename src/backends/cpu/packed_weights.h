#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <span>
#include <vector>

#include "backends/cpu/layout.h"
#include "backends/cpu/system/host_buffer.h"
#include "backends/cpu/system/thread_pool.h"
#include "formats/tensor.h"

namespace kamerton::cpu {

/// A matrix in the layout of layout.h, padded with rows of zeros to whole bands.
class PackedMatrix {
 public:
  explicit PackedMatrix(const Tensor& source);

  [[nodiscard]] const Tensor& source() const { return *source_; }
  [[nodiscard]] int rows() const { return rows_; }
  [[nodiscard]] int bands() const { return bands_; }
  [[nodiscard]] std::size_t bytes() const { return panel_stride_ * band_panels; }
  [[nodiscard]] Band band(int index) const {
    return {data_ + index * panel_bytes_, panel_stride_, columns_,
            scales_.empty() ? nullptr : &scales_[index * band_rows]};
  }
  /// Up to `count` spans of a band.
  [[nodiscard]] Band spans(int index, int first, int count) const {
    Band part = band(index);
    part.first_panel += first * span_bytes_;
    part.columns = std::min(count * span_columns, columns_ - first * span_columns);
    return part;
  }

  /// Repacks the source into `bytes()` of zeros, releasing the source's memory as it goes.
  void fill(std::byte* memory, ThreadPool& pool);

 private:
  const Tensor* source_;
  int rows_;
  int columns_;
  int bands_;
  std::size_t span_bytes_;  ///< Of one panel.
  std::size_t panel_bytes_;
  std::size_t panel_stride_;
  std::byte* data_ = nullptr;
  std::vector<float> scales_;  ///< See Band.
};

/// A matrix whose rows stay as they are stored.
struct PlainMatrix {
  const Tensor* source = nullptr;
  const std::byte* data = nullptr;

  [[nodiscard]] std::span<const std::byte> row(std::size_t index) const {
    const std::size_t bytes = packed_bytes(source->format, source->columns());
    return {data + index * bytes, bytes};
  }
};

/// A stage's matrices: the only copy that stays in memory.
class PackedWeights {
 public:
  /// The matrix is usable after `load`. Tensors that view the same bytes share one.
  const PackedMatrix& add(const Tensor& tensor);
  const PlainMatrix& add_plain(const Tensor& tensor);
  [[nodiscard]] std::size_t bytes() const;
  void load(ThreadPool& pool, bool lock_memory);

 private:
  std::deque<PackedMatrix> matrices_;
  std::deque<PlainMatrix> plain_matrices_;
  HostBuffer memory_;
};

}  // namespace kamerton::cpu
