#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "models/whisper.h"
#include "speech/batcher.h"
#include "speech/search.h"

namespace kamerton::speech {

/// Finds when each token of a search's result is spoken, from where some heads of the decoder's
/// cross attention look as they predict it.
class Aligner {
 public:
  /// Throws as `choose_alignment_heads` does.
  Aligner(const WhisperModel& model, std::string_view preset, Batcher& batcher, int threads);

  /// When each token starts, and then when the last ends, in samples from the start of a window of
  /// `length`. There must be a token.
  [[nodiscard]] std::vector<std::int64_t> times(const SearchPlan& plan,
                                                std::span<const Token> tokens,
                                                std::int64_t length) const;

 private:
  const WhisperModel& model_;
  std::vector<AlignmentHead> heads_;
  Batcher& batcher_;
  int threads_;
};

}  // namespace kamerton::speech
