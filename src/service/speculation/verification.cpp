#include "service/speculation/verification.h"

#include <algorithm>

namespace kamerton {

std::span<const Selection> Verification::prepare(Generation& generation,
                                                 std::span<const Token> history,
                                                 std::vector<Token>& drafts) {
  for (std::size_t row = 1; row <= drafts.size(); ++row) {
    const std::optional<Selection> foreseen =
        generation.foresee(history, std::span(drafts).first(row));
    if (!foreseen) {
      drafts.resize(row - 1);
      break;
    }
    auto& [adjustments, allowed] = copies_.at(row);
    adjustments.assign(foreseen->adjustments.begin(), foreseen->adjustments.end());
    allowed.assign(foreseen->allowed.begin(), foreseen->allowed.end());
    selections_.at(row) = {foreseen->candidates, foreseen->logits_from, adjustments, allowed};
  }
  selections_[0] = generation.selection(history, {});
  return std::span(selections_).first(drafts.size() + 1);
}

bool Verification::foresaw(int row, const Selection& selection) const {
  const Selection& foreseen = selections_.at(row);
  return foreseen.candidates == selection.candidates &&
         foreseen.logits_from == selection.logits_from &&
         std::ranges::equal(foreseen.adjustments, selection.adjustments) &&
         std::ranges::equal(foreseen.allowed, selection.allowed);
}

}  // namespace kamerton
