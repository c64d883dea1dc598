#include "backends/opencl/step.h"

#include <algorithm>
#include <cstring>

#include "backends/opencl/kernels/shared.h"
#include "base/arithmetic.h"
#include "base/error.h"

namespace kamerton::opencl {
namespace {

static_assert(page_slots == page_tokens && sizeof(StepAdjustment) == sizeof(LogitAdjustment));

constexpr std::size_t word_bytes = sizeof(std::int32_t);

template <typename Item>
constexpr int words_in = sizeof(Item) / word_bytes;

std::size_t most_words(const StageLimits& limits, std::size_t mask_words) {
  // A segment may also have an entry in Batch::memories.
  const std::size_t segment = 2 * (words_in<StepSegment> + divide_up(limits.context, page_tokens));
  return words_in<StepHeader> + limits.rows * words_in<StepRow> + limits.segments * segment +
         RoundCutter::most_pieces(limits) * words_in<StepSegment> +
         limits.outputs * (words_in<StepOutput> + mask_words) +
         limits.adjustments * words_in<StepAdjustment>;
}

}  // namespace

StepWriter::StepWriter(Resources& resources, int vocabulary)
    : limits_(resources.limits()),
      mask_words_(divide_up(vocabulary, 32)),
      words_(resources.queue() != nullptr ? most_words(limits_, mask_words_) : 0),
      buffer_(
          resources.allocate(most_words(limits_, mask_words_) * word_bytes, &MemoryUse::scratch)),
      cutter_(limits_) {}

template <typename Item>
int StepWriter::append(std::span<const Item> items) {
  const int offset = size_;
  size_ += static_cast<int>(items.size()) * words_in<Item>;
  KAMERTON_ASSERT(size_ <= std::ssize(words_));
  std::ranges::copy(std::as_bytes(items), reinterpret_cast<std::byte*>(words_.data() + offset));
  return offset;
}

template <typename Item>
void StepWriter::put(int offset, std::size_t index, const Item& item) {
  std::memcpy(&words_[offset + index * words_in<Item>], &item, sizeof(Item));
}

Step StepWriter::write(Queue& queue, const Batch& batch) {
  const auto segments = static_cast<int>(batch.segments.size());
  const auto outputs = static_cast<int>(batch.outputs.size());
  KAMERTON_ASSERT(batch.rows() <= limits_.rows && segments <= limits_.segments &&
                  outputs <= limits_.outputs);
  StepHeader header{};
  header.segments = words_in<StepHeader> + batch.rows() * words_in<StepRow>;
  const auto memories = static_cast<int>(batch.memories.size());
  const std::span<const Round> rounds = cutter_.cut(batch);
  int entries = segments + memories;
  for (const Round& round : rounds) {
    for (const Segment& piece : round.pieces) {
      put(header.segments, entries++,
          StepSegment{piece.first_row, piece.rows, piece.position, piece.state});
    }
  }
  header.outputs = header.segments + entries * words_in<StepSegment>;
  size_ = header.outputs + outputs * words_in<StepOutput>;
  put(0, 0, header);

  for (int index = 0; index < segments; ++index) {
    const auto& [first_row, rows, position, all_pages, state] = batch.segments[index];
    // A model without attention has no pages.
    const auto pages = all_pages.first(
        std::min<std::size_t>(all_pages.size(), divide_up(position + rows, page_tokens)));
    put(header.segments, index, StepSegment{first_row, rows, position, state, append(pages)});
    for (int row = first_row; row < first_row + rows; ++row) {
      const int own_position = position + row - first_row;
      const int page = own_position / page_tokens;
      put(words_in<StepHeader>, row,
          StepRow{batch.tokens.empty() ? 0 : batch.tokens[row], own_position,
                  page < std::ssize(pages) ? pages[page] : 0});
    }
  }
  for (int index = 0; index < memories; ++index) {
    const auto& [first_row, rows, length, pages, state] = batch.memories[index];
    put(header.segments, segments + index,
        StepSegment{first_row, rows, length, state,
                    append(pages.first(divide_up(length, page_tokens)))});
  }
  for (int index = 0; index < outputs; ++index) {
    const auto& [row, selection] = batch.outputs[index];
    StepOutput output{row, selection.candidates};
    if (mask_words_ > 0) {
      output.adjustments = append(selection.adjustments);
      output.adjustment_count = static_cast<int>(selection.adjustments.size());
      output.mask = selection.allowed.empty() ? 0 : append(selection.allowed.first(mask_words_));
    }
    put(header.outputs, index, output);
  }
  queue.write(buffer_, 0, std::as_bytes(std::span(words_).first(size_)));
  return {batch, buffer_, rounds, segments + memories};
}

}  // namespace kamerton::opencl
