#include "backends/cuda/step_buffer.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kamerton::cuda {
namespace {

constexpr std::size_t word_bytes = sizeof(std::int32_t);

}  // namespace

std::size_t StepBuffer::bytes(const StageLimits& limits, int vocabulary) {
  // A segment may also have an entry in Batch::memories.
  const std::size_t segment =
      2 * (sizeof(Sequence) + divide_up(limits.context, page_tokens) * word_bytes);
  const std::size_t output = sizeof(Request) + divide_up(vocabulary, 32) * word_bytes;
  return round_up(word_bytes + limits.rows * (sizeof(Token) + word_bytes) +
                      limits.segments * segment +
                      RoundCutter::most_pieces(limits) * sizeof(Sequence) +
                      limits.outputs * output + limits.adjustments * sizeof(LogitAdjustment),
                  step_granule_bytes);
}

StepBuffer::StepBuffer(const StageLimits& limits, int vocabulary, std::byte* device)
    : capacity_(bytes(limits, vocabulary) / word_bytes),
      pinned_(allocate_pinned(capacity_ * word_bytes)),
      device_(device),
      cutter_(limits) {
  rounds_.reserve(limits.states + 1);
}

template <typename Value>
int StepBuffer::reserve(std::size_t count) {
  const std::size_t offset = length_;
  length_ += count * (sizeof(Value) / word_bytes);
  KAMERTON_ASSERT(length_ <= capacity_);
  return static_cast<int>(offset);
}

template <typename Value>
int StepBuffer::append(std::span<const Value> values) {
  const int offset = reserve<Value>(values.size());
  std::ranges::copy(std::as_bytes(values), pinned_.get() + offset * word_bytes);
  return offset;
}

template <typename Value>
void StepBuffer::store(int offset, int index, const Value& value) {
  std::memcpy(pinned_.get() + offset * word_bytes + index * sizeof(Value), &value, sizeof(Value));
}

Step StepBuffer::pack(const Batch& batch) {
  length_ = 1;
  const int sequences = reserve<Sequence>(batch.segments.size());
  const int memories = reserve<Sequence>(batch.memories.empty() ? 0 : batch.segments.size());
  const int requests = reserve<Request>(batch.outputs.size());
  const int positions = reserve<std::int32_t>(batch.rows());
  const auto* words = reinterpret_cast<const std::int32_t*>(device_);
  Step step{.words = words,
            .tokens = words + append(batch.tokens),
            .positions = words + positions,
            .requests = reinterpret_cast<const Request*>(words + requests),
            .rows = batch.rows(),
            .outputs = static_cast<int>(batch.outputs.size())};

  const auto single_rows = static_cast<int>(std::ranges::count(batch.segments, 1, &Segment::rows));
  step.single_rows.sequences = reinterpret_cast<const Sequence*>(words + sequences);
  step.prompts.sequences = step.single_rows.sequences + single_rows;
  for (const auto& [first_row, rows, position, pages, state] : batch.segments) {
    SequenceList& list = rows == 1 ? step.single_rows : step.prompts;
    const std::size_t used_pages = divide_up(position + rows, page_tokens);
    const Sequence sequence{first_row, rows, position,
                            append(pages.first(std::min(used_pages, pages.size()))), state};
    store(sequences, (rows == 1 ? 0 : single_rows) + list.count++, sequence);
    for (int row = 0; row < rows; ++row) {
      store(positions, first_row + row, position + row);
    }
    list.most_rows = std::max(list.most_rows, rows);
  }
  step.memories.sequences = reinterpret_cast<const Sequence*>(words + memories);
  for (const auto& [first_row, rows, length, pages, state] : batch.memories) {
    const int pages_offset = append(pages.first(divide_up(length, page_tokens)));
    const int together = step.prompts.count == 0 ? 1 : rows;
    for (int row = first_row; row < first_row + rows; row += together) {
      store(memories, step.memories.count++, Sequence{row, together, length, pages_offset, state});
    }
    step.memories.most_rows = std::max(step.memories.most_rows, together);
  }
  for (int index = 0; const auto& [row, selection] : batch.outputs) {
    const Request request{row, selection.candidates, static_cast<int>(selection.adjustments.size()),
                          append(selection.adjustments),
                          selection.allowed.empty() ? 0 : append(selection.allowed)};
    store(requests, index++, request);
  }
  pack_rounds(batch, step.prompts);
  store(0, 0, static_cast<std::int32_t>(length_));
  return step;
}

void StepBuffer::pack_rounds(const Batch& batch, const SequenceList& prompts) {
  rounds_.clear();
  if (batch.snapshots.empty()) {
    rounds_.push_back({.pieces = prompts});
    return;
  }
  for (const auto& [pieces, copies] : cutter_.cut(batch)) {
    const int offset = reserve<Sequence>(pieces.size());
    SequenceList list{reinterpret_cast<const Sequence*>(device_ + offset * word_bytes)};
    for (const Segment& piece : pieces) {
      if (std::ranges::find(batch.segments, piece.state, &Segment::state)->rows > 1) {
        store(offset, list.count++,
              Sequence{piece.first_row, piece.rows, piece.position, 0, piece.state});
        list.most_rows = std::max(list.most_rows, piece.rows);
      }
    }
    rounds_.push_back({list, copies});
  }
}

}  // namespace kamerton::cuda
