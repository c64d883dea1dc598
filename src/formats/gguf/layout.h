#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

/// The constants of the container, shared by its reader and its writer.
namespace kamerton::gguf {

static_assert(std::endian::native == std::endian::little, "weights are used where they lie");

constexpr std::string_view magic = "GGUF";
constexpr std::uint32_t newest_version = 3;
constexpr std::uint32_t array_type = 9;
constexpr std::uint32_t most_dimensions = 4;
constexpr std::string_view alignment_key = "general.alignment";
constexpr std::uint32_t default_alignment = 32;

}  // namespace kamerton::gguf
