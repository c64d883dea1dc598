#pragma once

namespace kamerton {

/// Whether other programs keep that many threads from running at once. It takes a tenth of a
/// second. Throws ResourceError if the system refuses a thread.
bool cores_are_shared(int threads);

}  // namespace kamerton
