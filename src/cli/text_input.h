#pragma once

#include <string>

/// The one reader of users' text: prompts, templates, grammars and test texts.
namespace kamerton::cli {

/// A file's or a pipe's bytes, as they are. The path "-" is stdin. It waits for a pipe's end, and
/// logs a line if that takes more than a moment. Throws FileError.
std::string read_bytes(const std::string& path);

/// Those bytes after `decode_text`.
std::string read_text(const std::string& path);

/// The same, less the line end that editors put after the last line.
std::string read_prompt(const std::string& path);

}  // namespace kamerton::cli
