#pragma once

#include <functional>

namespace kamerton {

/// Calls `body` once for each index below `count`, on up to `threads` threads.
void parallel_for(int count, int threads, const std::function<void(int)>& body);

}  // namespace kamerton
