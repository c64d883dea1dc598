#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <iterator>
#include <optional>
#include <span>

#include "base/token.h"
#include "program/cache_groups.h"

/// What one batch takes and yields. Everything here is a view: the caller owns the memory.
namespace kamerton {

/// Consecutive batch rows that continue one sequence. A batch has at most one per sequence.
struct Segment {
  int first_row = 0;
  int rows = 0;
  /// The first row's position. The cache already holds every earlier one.
  int position = 0;
  /// Position p lives in pages[p / page_tokens], up to the last row. No other segment uses a page
  /// that this one writes. Slots past the last row may hold any leftovers, NaN included.
  std::span<const PageId> pages;
  /// Advanced in place, and no other segment's. At position 0 it counts as zeros, whatever it
  /// holds.
  StateId state = 0;
  /// As `pages`, for the windowed group. Those that no row's window reaches may be `no_page`.
  std::span<const PageId> window_pages;
  /// One for each of the stage's adapters, or empty, which is the same as zeros.
  std::span<const float> adapter_scales;

  [[nodiscard]] float scale_of(int adapter) const {
    return adapter_scales.empty() ? 0 : adapter_scales[adapter];
  }
  [[nodiscard]] std::span<const PageId> page_table(CacheGroup group) const {
    return group == CacheGroup::windowed ? window_pages : pages;
  }
};

/// A change to one token's logit, in this order: add `bias`; divide by `repeat_penalty` if the
/// logit is positive, else multiply by it; subtract `penalty`.
struct LogitAdjustment {
  Token token = 0;
  float bias = 0;
  float repeat_penalty = 1;
  float penalty = 0;

  bool operator==(const LogitAdjustment&) const = default;
};

inline constexpr int max_candidates = 128;

/// What Select does with one row of logits.
struct Selection {
  /// How many of the best tokens to return: 1 to max_candidates.
  int candidates = 1;
  /// Also return the logits of this token and all later ones, which costs a copy from the device.
  std::optional<Token> logits_from;
  /// At most one per token.
  std::span<const LogitAdjustment> adjustments;
  /// Empty, or one bit per token (bit t % 32 of word t / 32). A clear bit makes the logit -inf.
  std::span<const std::uint32_t> allowed;
  /// A stage need not return more than this many of the logits that `logits_from` asks for.
  std::optional<int> most_logits;
};

struct OutputRequest {
  int row = 0;
  Selection selection;
};

/// Asks for the recurrent state that follows a row, which its segment's later rows then change.
struct Snapshot {
  int row = 0;
  StateId state = 0;  ///< Receives the copy. No segment or other snapshot of the batch uses it.
};

/// Where a row lies, for a RoPE with axes. In a language model those are time, height and width.
inline constexpr int place_axes = 3;
using Place = std::array<int, place_axes>;

/// Consecutive rows of one segment that hold part of an image or a recording. See SpliceOp.
struct MediaRun {
  int first_row = 0;
  int rows = 0;
};

inline constexpr int max_decode_rows = 16;

enum class Phase {
  /// Any rows, by whichever kernels suit their number.
  prompt,
  /// Up to `max_decode_rows` rows, with no memories or snapshots. Each row's results are the same
  /// bits as if it were the batch's only row, and its segment's earlier rows had each run alone.
  /// Ops that work on blocks (see BlockMask) are the exception.
  ///
  /// A segment of several rows is *tentative*: it fills its pages, but its recurrent state stays as
  /// it was until Stage::accept.
  decode,
};

/// The rows of any number of sequences.
struct Batch {
  /// One per row. A stage without an Embed op takes float rows instead: see Stage::write.
  std::span<const Token> tokens;
  /// In row order, with no gaps.
  std::span<const Segment> segments;
  /// In ascending row order, at most one per row.
  std::span<const OutputRequest> outputs;
  /// For cross attention: the same rows, cut by what they attend to, so that neighbouring sequences
  /// can share an entry. An entry's rows see the `position` tokens that were stored in its
  /// pages. There are no more entries than segments.
  std::span<const Segment> memories;
  /// In ascending row order, at most one per row.
  std::span<const Snapshot> snapshots;
  Phase phase = Phase::prompt;
  /// In row order. In a decode batch, each has one row.
  std::span<const MediaRun> media;
  /// One for each row. If it is empty, each axis holds the row's position.
  std::span<const Place> places;
  /// For IndexOp, one for each row: the place of the first token of its span, which may precede the
  /// batch, minus that token's position. If it is empty, they are all zeros.
  std::span<const Place> span_shifts;

  [[nodiscard]] Place place_of(int row) const {
    if (!places.empty()) {
      return places[row];
    }
    const Segment& segment = segment_of(row);
    const int position = segment.position + row - segment.first_row;
    return {position, position, position};
  }
  /// The place of the token that begins a row's span, at position `first`.
  [[nodiscard]] Place place_of_span(int row, int first) const {
    const Place shift = span_shifts.empty() ? Place{} : span_shifts[row];
    return {first + shift[0], first + shift[1], first + shift[2]};
  }
  /// How many later rows are in the same run of media.
  [[nodiscard]] int media_rows_after(int row) const {
    const auto next = std::ranges::upper_bound(media, row, {}, &MediaRun::first_row);
    return next == media.begin()
               ? 0
               : std::max(std::prev(next)->first_row + std::prev(next)->rows - 1 - row, 0);
  }
  [[nodiscard]] bool is_tentative(const Segment& segment) const {
    return phase == Phase::decode && segment.rows > 1;
  }
  [[nodiscard]] int rows() const {
    return segments.empty() ? 0 : segments.back().first_row + segments.back().rows;
  }
  [[nodiscard]] const Segment& segment_of(int row) const {
    return *std::prev(std::ranges::upper_bound(segments, row, {}, &Segment::first_row));
  }
  /// Whether any scale is not 0: of this adapter, or of any.
  [[nodiscard]] bool uses_adapter(int adapter) const {
    return std::ranges::any_of(segments,
                               [&](const Segment& own) { return own.scale_of(adapter) != 0; });
  }
  [[nodiscard]] bool uses_adapters() const {
    return std::ranges::any_of(segments, [](const Segment& own) {
      return std::ranges::any_of(own.adapter_scales, [](float scale) { return scale != 0; });
    });
  }
};

struct Candidate {
  Token token = 0;
  float logit = 0;
};

/// Select's answer for one output row, after the adjustments and the mask.
struct Prediction {
  /// Best first, the lower token first on a tie. Tokens at -inf or NaN are left out, so there may
  /// be fewer than were asked for.
  std::span<const Candidate> candidates;
  /// log(sum(exp(logit))) over the vocabulary. It is not finite if a logit is NaN or +inf, or if
  /// no token is allowed.
  float log_denominator = 0;
  /// Those that Selection::logits_from asks for.
  std::span<const float> logits;
};

}  // namespace kamerton
