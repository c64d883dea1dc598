#pragma once

#include <filesystem>

namespace kamerton {

/// Where Kamerton keeps what it can make again: under XDG_CACHE_HOME, or else HOME. Empty if
/// neither is set.
std::filesystem::path cache_folder();

/// Where it keeps what must stay apart from the caches: under XDG_STATE_HOME, or else HOME.
std::filesystem::path state_folder();

}  // namespace kamerton
