#include "formats/diagnosis.h"

#include <algorithm>
#include <cctype>

namespace kamerton {
namespace {

bool is_web_page(std::string_view text) {
  std::string start(text.substr(0, 256));
  std::ranges::transform(start, start.begin(), [](unsigned char letter) {
    return static_cast<char>(std::tolower(letter));
  });
  start.erase(0, start.find_first_not_of(" \t\r\n\xEF\xBB\xBF"));
  return start.starts_with("<!doctype") || start.starts_with("<html") || start.starts_with("<?xml");
}

}  // namespace

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::string quote(std::string_view text) {
  constexpr std::size_t longest = 80;
  std::string result = "\"";
  for (const char letter : text.substr(0, longest)) {
    const auto code = static_cast<unsigned char>(letter);
    if (letter == '\n') {
      result += "\\n";
    } else if (code < 0x20 || code >= 0x7F) {
      result += fmt::format("\\x{:02x}", code);
    } else {
      result += letter;
    }
  }
  return result + (text.size() > longest ? "\"..." : "\"");
}

bool is_absent(const std::filesystem::path& path) {
  std::error_code ignored;
  return symlink_status(path, ignored).type() == std::filesystem::file_type::not_found;
}

void reject_failed_download(std::string_view source, std::span<const std::byte> bytes) {
  const std::string_view text = as_text(bytes);
  if (text.empty()) {
    throw FileError("{} is empty; download it again", source);
  }
  if (text.starts_with("version https://git-lfs")) {
    throw FileError("{} is a Git LFS pointer, not the file itself; run `git lfs pull` beside it",
                    source);
  }
  if (is_web_page(text)) {
    throw FileError("{} is an HTML page, not a model; use the file's direct download link", source);
  }
}

void throw_truncated(std::string_view source, std::uint64_t size, std::uint64_t needed) {
  throw FileError("{} is truncated: {} of its {} bytes are missing; download it again", source,
                  needed - size, needed);
}

}  // namespace kamerton
