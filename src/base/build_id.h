#pragma once

namespace kamerton {

/// The release: "0.1.0".
const char* version();

/// The release, the compiler and a hash of the headers that the core shares with its back-end
/// modules. Two binaries with the same id agree on the layout of every type that passes between
/// them.
const char* build_id();

}  // namespace kamerton
