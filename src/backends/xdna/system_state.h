#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

/// What the NPU needs of the system, each as a line for `kamerton doctor`, with any remedy.
namespace kamerton::xdna {

/// `root` holds sys/ and dev/.
std::string describe_driver(const std::filesystem::path& root = "/");
std::string describe_device_node(const std::filesystem::path& root = "/");

/// Nothing if there is no limit.
std::optional<std::uint64_t> locked_memory_limit();
std::string describe_locked_memory(std::optional<std::uint64_t> limit = locked_memory_limit());

}  // namespace kamerton::xdna
