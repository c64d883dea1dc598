#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "engine/cache/sealing.h"
#include "engine/media_span.h"
#include "media/projector.h"

namespace kamerton {

/// The images and recordings of one prompt.
struct PromptMedia {
  struct Source {
    Attachment attachment;
    /// Names its content within the request's cache scope.
    Key key{};
    /// Null unless it has been decoded, and its spans may still need that.
    std::shared_ptr<const PreparedMedia> prepared;
  };

  /// Where a span comes from.
  struct Origin {
    int source = 0;
    int piece = 0;
  };

  MediaSpans spans;
  std::vector<Origin> origins;  ///< Of the first spans. Any later ones came with their rows.
  std::vector<Source> sources;

  /// Lets go of the rows of those first spans that end by this position.
  void drop_rows_before(int position) {
    const std::size_t ended = spans.all().size() - spans.from(position).size();
    for (std::size_t span = 0; span < std::min(ended, origins.size()); ++span) {
      spans.set_rows(span, nullptr);
    }
  }
};

}  // namespace kamerton
