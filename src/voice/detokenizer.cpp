#include "voice/detokenizer.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kamerton::voice {

Capacity Detokenizer::capacity_for(int slots, int most_frames) {
  return {.context = most_frames * frame_spectra,
          .sequences = slots,
          .least_rows = slots * frame_spectra};
}

Detokenizer::Detokenizer(const Vocoder& vocoder, Placement placement)
    : vocoder_(vocoder),
      placement_(std::move(placement)),
      pipeline_(vocoder.detokenizer(), placement_) {
  const StageLimits& limits = placement_.options.limits;
  const int ring = std::max(limits.window_pages / limits.segments, 1);
  for (int slot = 0; slot < limits.segments; ++slot) {
    std::vector<PageId>& table = page_tables_.emplace_back(divide_up(limits.context, page_tokens));
    for (int index = 0; PageId & page : table) {
      page = slot * ring + index++ % ring;
    }
  }
}

std::span<const float> Detokenizer::make_spectra(std::span<const Task> tasks) {
  segments_.clear();
  rows_.clear();
  for (const auto& [slot, index, frame] : tasks) {
    const int end = (index + 1) * frame_spectra;
    KAMERTON_ASSERT(end <= placement_.options.limits.context);
    // The full group's pages hold nothing, so they may as well have the same numbers.
    const auto pages = std::span(page_tables_.at(slot)).first(divide_up(end, page_tokens));
    segments_.push_back({.first_row = static_cast<int>(segments_.size()) * frame_spectra,
                         .rows = frame_spectra,
                         .position = index * frame_spectra,
                         .pages = pages,
                         .state = slot,
                         .window_pages = pages});
    const std::vector<float> row = vocoder_.embed_for_detokenizer(frame);
    for (int copy = 0; copy < frame_spectra; ++copy) {
      rows_.insert(rows_.end(), row.begin(), row.end());
    }
  }
  spectra_.resize(tasks.size() * frame_floats);
  if (!tasks.empty()) {
    const EntryPoint& entry = vocoder_.detokenizer().entry_points.front();
    pipeline_.write(entry.inputs.front(), rows_);
    pipeline_.run({.segments = segments_}, entry.ops);
    pipeline_.read(entry.output, spectra_);
  }
  return spectra_;
}

}  // namespace kamerton::voice
