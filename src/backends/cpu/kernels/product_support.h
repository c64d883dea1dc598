#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/vector.h"

/// What every kind of product needs.
namespace kamerton::cpu::KAMERTON_ISA {

/// The first token's part of span `index`. The other tokens' parts follow it.
template <typename Span>
Span* span_at(PreparedInput input, int index) {
  return reinterpret_cast<Span*>(input.bytes + index * input.span_stride);
}

inline void start_sums(const ProductTask& task) {
  if (!task.accumulate) {
    std::memset(task.sums, 0, sizeof(float) * band_rows * task.tokens);
  }
}

/// Asks for a stretch of each panel a little at a time, so that memory works while the core does.
class Prefetcher {
 public:
  /// Covers `bytes` of each panel, the first at `start`, in `steps` steps.
  Prefetcher(const std::byte* start, std::size_t panel_stride, int bytes, int steps)
      : next_(start),
        panel_stride_(panel_stride),
        lines_left_((bytes + cache_line_bytes - 1) / cache_line_bytes),
        lines_per_step_((lines_left_ + steps - 1) / steps) {}

  [[gnu::always_inline]] void step() {
    for (int line = 0; line < lines_per_step_ && lines_left_ > 0; ++line) {
      KAMERTON_UNROLL
      for (int panel = 0; panel < band_panels; ++panel) {
        __builtin_prefetch(next_ + panel * panel_stride_, 0, 2);
      }
      next_ += cache_line_bytes;
      --lines_left_;
    }
  }

 private:
  const std::byte* next_;
  std::size_t panel_stride_;
  int lines_left_;
  int lines_per_step_;
};

}  // namespace kamerton::cpu::KAMERTON_ISA
