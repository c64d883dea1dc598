#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "speech/transcript.h"

namespace kamerton::speech {

/// Groups timed tokens into words, which between them hold all the text. A word starts at a space,
/// or in a script with no spaces where ICU's dictionary has one start. It never starts inside a
/// token or a letter, and punctuation stays with the word that it touches or follows.
std::vector<TranscriptWord> find_words(std::span<const TranscriptToken> tokens);

/// A word less the spaces and punctuation at its ends, unless it has nothing else. Signs stay, as
/// in "$5" or "10%".
std::string_view without_punctuation(std::string_view word);

/// Has a segment span its words, and each word's tokens lie within it, once the words' times have
/// changed.
void follow_words(TranscriptSegment& segment);

/// A segment with only some of its timed tokens, and its words cut to them.
TranscriptSegment slice(const TranscriptSegment& segment, std::size_t first, std::size_t end);

/// Cuts a segment, if it has words, into parts within the options' limits. A word or letter that is
/// past a limit by itself stays whole.
std::vector<TranscriptSegment> wrap(const TranscriptSegment& segment,
                                    const TranscribeOptions& options);

}  // namespace kamerton::speech
