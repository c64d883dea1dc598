#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <utility>

namespace kamerton::cli {

/// Writes results to stdout at once. Throws FileError if it cannot, as when the disk is full.
void write_output(std::string_view text);

template <typename... Arguments>
void output(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  write_output(fmt::format(format, std::forward<Arguments>(arguments)...));
}

/// Writes to stderr, with none of a log line's decoration.
void write_status(std::string_view text);

/// `text` as a JSON string, with U+FFFD for bytes that are not UTF-8.
std::string json_string(std::string_view text);

}  // namespace kamerton::cli
