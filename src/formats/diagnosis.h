#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"

/// What the readers of every container say about a bad file.
namespace kamerton {

std::string_view as_text(std::span<const std::byte> bytes);

/// Text from a file, fit for a one-line message: quoted, escaped, and cut if it is long.
std::string quote(std::string_view text);

/// True if nothing has that name. A broken link or an unreadable file is not absent: opening it
/// gives the error.
bool is_absent(const std::filesystem::path& path);

/// Throws FileError if `bytes` are what a failed download leaves: nothing, a Git LFS pointer or a
/// web page.
void reject_failed_download(std::string_view source, std::span<const std::byte> bytes);

[[noreturn]] void throw_truncated(std::string_view source, std::uint64_t size,
                                  std::uint64_t needed);

/// For bytes that break their container's format, as a failed download's do.
template <typename... Arguments>
[[noreturn]] void throw_corrupt(std::string_view source, fmt::format_string<Arguments...> format,
                                Arguments&&... arguments) {
  throw FileError("{} is corrupt: {}; download it again", source,
                  fmt::format(format, std::forward<Arguments>(arguments)...));
}

/// For a well-formed file whose contents make no model. It was most likely written so, and another
/// download would be the same.
template <typename... Arguments>
[[noreturn]] void throw_inconsistent(std::string_view source,
                                     fmt::format_string<Arguments...> format,
                                     Arguments&&... arguments) {
  throw FileError("{}: {}; get the model from another source", source,
                  fmt::format(format, std::forward<Arguments>(arguments)...));
}

}  // namespace kamerton
