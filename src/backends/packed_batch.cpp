#include "backends/packed_batch.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kamerton {
namespace {

static_assert(sizeof(PackedAdjustment) == sizeof(LogitAdjustment));

constexpr std::size_t word_bytes = 4;

template <typename Item>
constexpr std::size_t words_in = sizeof(Item) / word_bytes;

constexpr int words_per_row = 6 + 2 * place_axes;

PageId page_at(std::span<const PageId> pages, int position) {
  // A model may have no use for a group, and then has no table for it.
  return position / page_tokens < std::ssize(pages) ? pages[position / page_tokens] : 0;
}

}  // namespace

std::size_t PackedBatch::capacity(const StageLimits& limits, int vocabulary) {
  // A segment has a table for each paged group, and may have a memory with one more.
  const std::size_t tables = (paged_groups.size() + 1) * divide_up(limits.context, page_tokens);
  return words_in<PackedHeader> + std::size_t{words_per_row} * limits.rows +
         limits.segments * (2 * words_in<PackedSegment> + tables) +
         (RoundCutter::most_pieces(limits) + max_decode_rows) * words_in<PackedSegment> +
         limits.outputs * (words_in<PackedOutput> + divide_up(vocabulary, 32)) +
         limits.adjustments * words_in<PackedAdjustment> +
         static_cast<std::size_t>(limits.rows + limits.outputs) * limits.adapters;
}

PackedBatch::PackedBatch(const StageLimits& limits, int vocabulary, Memories memories)
    : limits_(limits),
      mask_words_(divide_up(vocabulary, 32)),
      memories_as_(memories),
      cutter_(limits) {
  rounds_.reserve(limits.states + 1);
}

template <typename Item>
int PackedBatch::reserve(std::size_t count) {
  const int offset = header_.length;
  header_.length += static_cast<int>(count * words_in<Item>);
  KAMERTON_ASSERT(header_.length <= std::ssize(words_));
  return offset;
}

template <typename Item>
int PackedBatch::append(std::span<const Item> items) {
  const int offset = reserve<Item>(items.size());
  std::ranges::copy(std::as_bytes(items), std::as_writable_bytes(words_.subspan(offset)).begin());
  return offset;
}

template <typename Item>
void PackedBatch::put(int offset, int index, const Item& item) {
  std::memcpy(&words_[offset + index * words_in<Item>], &item, sizeof(Item));
}

void PackedBatch::pack(const Batch& batch, std::span<std::int32_t> words) {
  const bool decodes = batch.phase == Phase::decode;
  const int segments = decodes ? batch.rows() : static_cast<int>(batch.segments.size());
  KAMERTON_ASSERT(batch.rows() <= limits_.rows && std::ssize(batch.segments) <= limits_.segments &&
                  std::ssize(batch.outputs) <= limits_.outputs);
  const auto rounds = batch.snapshots.empty() ? std::span<const Round>() : cutter_.cut(batch);
  std::size_t entries = batch.memories.empty() ? segments : 2 * segments;
  for (const Round& round : rounds) {
    entries += round.pieces.size();
  }
  words_ = words;
  header_ = {};
  reserve<PackedHeader>(1);
  for (int* offset : {&header_.tokens, &header_.positions, &header_.row_pages,
                      &header_.row_window_pages, &header_.media_rows, &header_.last_seen}) {
    *offset = reserve<std::int32_t>(batch.rows());
  }
  header_.places = reserve<Place>(batch.rows());
  header_.span_shifts = reserve<Place>(batch.rows());
  header_.outputs = reserve<PackedOutput>(batch.outputs.size());
  pack_scales(batch);
  header_.segments = reserve<PackedSegment>(entries);

  single_rows_ = {};
  prompts_ = {
      .first = decodes ? segments
                       : static_cast<int>(std::ranges::count(batch.segments, 1, &Segment::rows))};
  memories_ = {.first = segments};
  for (const Segment& segment : batch.segments) {
    pack_segment(batch, segment);
  }
  pack_media(batch);
  pack_memories(batch);
  pack_rounds(batch, rounds);
  pack_outputs(batch);
  put(0, 0, header_);
}

void PackedBatch::add_to(SegmentRun& run, const PackedSegment& segment) {
  put(header_.segments, run.first + run.count++, segment);
  run.most_rows = std::max(run.most_rows, segment.rows);
}

int PackedBatch::append_table(std::span<const PageId> pages, int positions) {
  pages = pages.first(std::min<std::size_t>(pages.size(), divide_up(positions, page_tokens)));
  const auto behind = static_cast<int>(
      std::ranges::partition_point(pages, [](PageId page) { return page == no_page; }) -
      pages.begin());
  return append(pages.subspan(behind)) - behind;
}

void PackedBatch::pack_segment(const Batch& batch, const Segment& segment) {
  const int end = segment.position + segment.rows;
  const int pages = append_table(segment.pages, end);
  const int window_pages = append_table(segment.window_pages, end);
  if (batch.is_tentative(segment)) {
    KAMERTON_ASSERT(limits_.drafts && batch.rows() <= max_decode_rows);
    for (int row = 0; row < segment.rows; ++row) {
      add_to(single_rows_, {segment.first_row + row, 1, segment.position + row, segment.state,
                            pages, window_pages, row, segment.rows - 1 - row});
    }
  } else {
    add_to(segment.rows == 1 ? single_rows_ : prompts_,
           {segment.first_row, segment.rows, segment.position, segment.state, pages, window_pages});
  }
  for (int position = segment.position; position < end; ++position) {
    const int row = segment.first_row + position - segment.position;
    put(header_.tokens, row, batch.tokens.empty() ? 0 : batch.tokens[row]);
    put(header_.positions, row, position);
    put(header_.row_pages, row, page_at(segment.pages, position));
    put(header_.row_window_pages, row, page_at(segment.window_pages, position));
    put(header_.media_rows, row, -1);
    put(header_.last_seen, row, position + batch.media_rows_after(row));
    for (int axis = 0; axis < place_axes; ++axis) {
      put(header_.places, axis * batch.rows() + row,
          batch.places.empty() ? position : batch.places[row].at(axis));
      put(header_.span_shifts, axis * batch.rows() + row,
          batch.span_shifts.empty() ? 0 : batch.span_shifts[row].at(axis));
    }
  }
}

void PackedBatch::pack_media(const Batch& batch) {
  for (int source = 0; const auto& [first_row, rows] : batch.media) {
    for (int row = first_row; row < first_row + rows; ++row) {
      put(header_.media_rows, row, source++);
    }
  }
}

void PackedBatch::pack_memories(const Batch& batch) {
  const bool apart = memories_as_ == Memories::one_for_each_row && prompts_.count == 0;
  for (const Segment& memory : batch.memories) {
    const int pages = append_table(memory.pages, memory.position);
    const int together = apart ? 1 : memory.rows;
    for (int row = memory.first_row; row < memory.first_row + memory.rows; row += together) {
      add_to(memories_, {row, together, memory.position, memory.state, pages});
    }
  }
}

void PackedBatch::pack_rounds(const Batch& batch, std::span<const Round> rounds) {
  rounds_.clear();
  if (rounds.empty()) {
    rounds_.push_back({.pieces = prompts_});
  }
  int next = memories_.first + memories_.count;
  for (const auto& [pieces, copies] : rounds) {
    SegmentRun run{.first = next};
    for (const Segment& piece : pieces) {
      if (std::ranges::find(batch.segments, piece.state, &Segment::state)->rows > 1) {
        add_to(run, {piece.first_row, piece.rows, piece.position, piece.state});
      }
    }
    rounds_.push_back({run, copies});
    next += run.count;
  }
}

void PackedBatch::pack_scales(const Batch& batch) {
  const int adapters = header_.adapters = limits_.adapters;
  const auto append_scales = [&](int rows, const auto& batch_row) {
    const int offset = reserve<float>(static_cast<std::size_t>(rows) * adapters);
    for (int index = 0; index < rows * adapters; ++index) {
      put(offset, index, batch.segment_of(batch_row(index / adapters)).scale_of(index % adapters));
    }
    return offset;
  };
  header_.row_scales = append_scales(batch.rows(), [](int row) { return row; });
  header_.output_scales = append_scales(static_cast<int>(batch.outputs.size()),
                                        [&](int output) { return batch.outputs[output].row; });
}

void PackedBatch::pack_outputs(const Batch& batch) {
  // Neighbours are often beams or drafts with one mask, which then crosses the bus once.
  int mask = 0;
  const auto append_mask = [&](std::span<const std::uint32_t> allowed) {
    const bool repeats =
        mask != 0 && std::memcmp(allowed.data(), &words_[mask], allowed.size_bytes()) == 0;
    return mask = repeats ? mask : append(allowed);
  };
  for (int index = 0; const auto& [row, selection] : batch.outputs) {
    PackedOutput output{row, selection.candidates};
    if (mask_words_ > 0) {
      output.adjustments = append(selection.adjustments);
      output.adjustment_count = static_cast<int>(selection.adjustments.size());
      output.mask =
          selection.allowed.empty() ? 0 : append_mask(selection.allowed.first(mask_words_));
    }
    put(header_.outputs, index++, output);
  }
}

}  // namespace kamerton
