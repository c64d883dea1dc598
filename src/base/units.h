#pragma once

#include <cstdint>
#include <string>

namespace kamerton {

/// A size for people to read: "512 B", "1.50 GiB".
std::string format_bytes(std::uint64_t bytes);

}  // namespace kamerton
