#pragma once

#include <string>
#include <string_view>

/// The one reader of users' text: prompts, templates, grammars and test texts.
namespace kamerton::cli {

/// A file's or a pipe's bytes, as they are. The path "-" is stdin. Throws FileError.
std::string read_bytes(const std::string& path);

/// UTF-8 with LF line ends, from UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and
/// any line ends. Throws FileError, naming `source`, for anything else.
std::string decode_text(std::string_view bytes, std::string_view source);

std::string read_text(const std::string& path);

/// The same, less the line end that editors put after the last line.
std::string read_prompt(const std::string& path);

}  // namespace kamerton::cli
