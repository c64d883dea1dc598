#include "engine/media_span.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace kamerton {

void MediaSpans::add(MediaSpan span) {
  KAMERTON_ASSERT(span.length > 0 && (spans_.empty() || spans_.back().end() <= span.begin));
  int shift = shifts_.empty() ? 0 : shifts_.back();
  if (span.columns > 0) {
    KAMERTON_ASSERT(span.length % span.columns == 0);
    shift += std::max(span.columns, span.length / span.columns) - span.length;
    has_grids_ = true;
  }
  shifts_.push_back(shift);
  spans_.push_back(std::move(span));
}

std::span<const MediaSpan> MediaSpans::from(int position) const {
  return {std::ranges::upper_bound(spans_, position, {}, &MediaSpan::end), spans_.end()};
}

const MediaSpan* MediaSpans::at(int position) const {
  const std::span<const MediaSpan> rest = from(position);
  return !rest.empty() && rest.front().begin <= position ? rest.data() : nullptr;
}

Place MediaSpans::place_of(int position) const {
  const std::size_t earlier = spans_.size() - from(position).size();
  const int shift = earlier > 0 ? shifts_[earlier - 1] : 0;
  if (const MediaSpan* span = at(position); span != nullptr && span->columns > 0) {
    const int corner = span->begin + shift;
    const int index = position - span->begin;
    return {corner, corner + index / span->columns, corner + index % span->columns};
  }
  return {position + shift, position + shift, position + shift};
}

}  // namespace kamerton
