#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/token.h"
#include "program/batch.h"

namespace kamerton {

/// A span's tokens are negative numbers, drawn from a hash of its content. So whatever compares
/// tokens, as the prompt cache does, tells two images apart.
constexpr bool is_media(Token token) {
  return token < 0;
}

/// Rows of MediaUse::width.
using MediaRows = std::shared_ptr<const std::vector<float>>;

/// Consecutive tokens whose embeddings come from an image, one of its tiles, or sound.
struct MediaSpan {
  int begin = 0;
  int length = 0;
  /// If not 0, the tokens are a grid this wide. From the place p that text would have had, each is
  /// at (p, p + row, p + column), and text resumes at p + the longer side.
  int columns = 0;
  MediaRows rows;  ///< Needed only while some of the tokens are submitted and not yet cached.

  [[nodiscard]] int end() const { return begin + length; }
};

/// The spans of one sequence.
class MediaSpans {
 public:
  /// It must come after the others.
  void add(MediaSpan span);
  void set_rows(std::size_t index, MediaRows rows) { spans_.at(index).rows = std::move(rows); }

  [[nodiscard]] std::span<const MediaSpan> all() const { return spans_; }
  /// Those that end after this position.
  [[nodiscard]] std::span<const MediaSpan> from(int position) const;
  /// Null for a token of text.
  [[nodiscard]] const MediaSpan* at(int position) const;
  /// Otherwise each token's place is its position.
  [[nodiscard]] bool has_grids() const { return has_grids_; }
  [[nodiscard]] Place place_of(int position) const;

 private:
  std::vector<MediaSpan> spans_;
  std::vector<int> shifts_;  ///< From position to place, for the text after each span.
  bool has_grids_ = false;
};

}  // namespace kamerton
