#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/backend.h"
#include "backends/packed_layout.h"
#include "backends/rounds.h"

namespace kamerton {

/// Consecutive entries of a packed batch's segments.
struct SegmentRun {
  int first = 0;
  int count = 0;
  int most_rows = 0;
};

/// A Round, without the segments that have one row.
struct PackedRound {
  SegmentRun pieces;
  std::span<const SlotCopy> copies;
};

/// Writes batches as packed_layout.h describes. It allocates only when built.
class PackedBatch {
 public:
  /// How a memory with several rows is listed, if every segment has one.
  enum class Memories { as_given, one_for_each_row };

  /// The most ints that a batch within the limits takes. `vocabulary` is 0 for a stage without a
  /// Select op, which gets no adjustments or masks.
  static std::size_t capacity(const StageLimits& limits, int vocabulary);

  PackedBatch(const StageLimits& limits, int vocabulary, Memories memories);

  /// `words` has the capacity. All that follows describes the batch that was packed last.
  void pack(const Batch& batch, std::span<std::int32_t> words);

  [[nodiscard]] const PackedHeader& header() const { return header_; }
  /// The segments with one row, and each row of the tentative ones. They come first.
  [[nodiscard]] SegmentRun single_rows() const { return single_rows_; }
  /// The other segments, which follow them.
  [[nodiscard]] SegmentRun prompts() const { return prompts_; }
  [[nodiscard]] SegmentRun memories() const { return memories_; }
  /// The prompts again, as the recurrent ops take them, after the single rows.
  [[nodiscard]] std::span<const PackedRound> rounds() const { return rounds_; }

 private:
  /// Returns the offset of a place for `count` items.
  template <typename Item>
  int reserve(std::size_t count);
  template <typename Item>
  int append(std::span<const Item> items);
  template <typename Item>
  void put(int offset, int index, const Item& item);

  void add_to(SegmentRun& run, const PackedSegment& segment);
  /// Returns the offset that entry 0 has, or would have if it were not behind the window.
  int append_table(std::span<const PageId> pages, int positions);
  void pack_segment(const Batch& batch, const Segment& segment);
  void pack_media(const Batch& batch);
  void pack_memories(const Batch& batch);
  void pack_rounds(const Batch& batch, std::span<const Round> rounds);
  void pack_scales(const Batch& batch);
  void pack_outputs(const Batch& batch);

  StageLimits limits_;
  std::size_t mask_words_;
  Memories memories_as_;
  RoundCutter cutter_;

  std::span<std::int32_t> words_;
  PackedHeader header_{};
  SegmentRun single_rows_;
  SegmentRun prompts_;
  SegmentRun memories_;
  std::vector<PackedRound> rounds_;
};

}  // namespace kamerton
