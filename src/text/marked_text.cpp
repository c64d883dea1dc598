#include "text/marked_text.h"

#include <algorithm>

#include "base/error.h"

namespace kamerton {

void MarkedText::append(std::string_view text, Origin origin) {
  if (origin == Origin::user) {
    mark({text_.size(), text_.size() + text.size()});
  }
  text_ += text;
}

void MarkedText::append(const MarkedText& other) {
  KAMERTON_ASSERT(&other != this);
  for (const Range& range : other.user_ranges_) {
    mark({text_.size() + range.begin, text_.size() + range.end});
  }
  text_ += other.text_;
}

MarkedText MarkedText::slice(std::size_t begin, std::size_t end) const {
  KAMERTON_ASSERT(begin <= end && end <= text_.size());
  MarkedText part;
  part.text_ = text_.substr(begin, end - begin);
  auto range = std::ranges::upper_bound(user_ranges_, begin, {}, &Range::end);
  for (; range != user_ranges_.end() && range->begin < end; ++range) {
    part.mark({std::max(range->begin, begin) - begin, std::min(range->end, end) - begin});
  }
  return part;
}

void MarkedText::mark(Range range) {
  if (range.begin == range.end) {
    return;
  }
  if (!user_ranges_.empty() && user_ranges_.back().end == range.begin) {
    user_ranges_.back().end = range.end;
  } else {
    user_ranges_.push_back(range);
  }
}

}  // namespace kamerton
