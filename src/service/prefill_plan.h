#pragma once

#include <span>
#include <vector>

#include "base/token.h"
#include "engine/cache/prompt_cache.h"

namespace kamerton {

/// The positions, ascending, at which the cache keeps a prompt's recurrent state or window, given
/// what it had of the prompt. They are where a later prompt is likely to part from this one: the
/// ends of the first message and the last few, which `end_tokens` mark; where this one parted from
/// the cache; shortly before the end; and at intervals. The last is always before the last token,
/// unless the prompt is cached that far.
std::vector<int> snapshot_positions(std::span<const Token> prompt,
                                    std::span<const Token> end_tokens, const CacheHit& hit);

}  // namespace kamerton
