#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "engine/cache/sealing.h"
#include "engine/media_span.h"
#include "media/projector.h"

namespace kamerton {

/// The images and recordings of one prompt.
class PromptMedia {
 public:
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

  /// Follows a prefill that starts at this position.
  void start_at(int position) {
    passed_ = 0;
    ready_ = 0;
    advance_to(position);
  }

  /// Lets go of the rows of those first spans that end by this position.
  void advance_to(int position) {
    for (; passed_ < origins.size() && spans.all()[passed_].end() <= position; ++passed_) {
      spans.set_rows(passed_, nullptr);
    }
    ready_ = std::max(ready_, passed_);
  }

  /// Where the first span begins that the prefill has yet to pass, and that has no rows.
  [[nodiscard]] std::optional<int> first_unencoded() {
    while (ready_ < origins.size() && spans.all()[ready_].rows) {
      ++ready_;
    }
    return ready_ < origins.size() ? std::optional(spans.all()[ready_].begin) : std::nullopt;
  }

 private:
  std::size_t passed_ = 0;  ///< The number of spans that the prefill has left behind.
  std::size_t ready_ = 0;   ///< Those, and the next ones that are known to have rows.
};

}  // namespace kamerton
