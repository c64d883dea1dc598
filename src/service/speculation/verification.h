#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "service/generation.h"
#include "service/speculation/drafter.h"

namespace kamerton {

/// The selections for one reply's tentative rows.
///
/// A row's selection depends on the tokens before it, through penalties, the grammar and reasoning.
/// So each is foreseen from the drafts, and later compared with what the reply really asks for. If
/// they differ, the row's prediction is not used. Foresight thus bears on speed alone.
class Verification {
 public:
  /// Drops the drafts that the reply could not take. Returns a selection for the row that ends
  /// `history`, and one for each draft that is left.
  std::span<const Selection> prepare(Generation& generation, std::span<const Token> history,
                                     std::vector<Token>& drafts);
  [[nodiscard]] bool foresaw(int row, const Selection& selection) const;

 private:
  /// What a selection views.
  struct Copies {
    std::vector<LogitAdjustment> adjustments;
    std::vector<std::uint32_t> allowed;
  };

  std::array<Selection, max_decode_rows> selections_;
  std::array<Copies, max_decode_rows> copies_;
};

}  // namespace kamerton
