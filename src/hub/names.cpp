#include "hub/names.h"

#include <charconv>

namespace kamerton::hub {

std::string_view trim(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  text = text.substr(0, text.find_last_not_of(blanks) + 1);
  return text.empty() ? text : text.substr(text.find_first_not_of(blanks));
}

std::string upper_case(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= 'a' && letter <= 'z') {
      letter = static_cast<char>(letter - 'a' + 'A');
    }
  }
  return result;
}

std::string replace_all(std::string_view text, std::string_view wanted,
                        std::string_view replacement) {
  std::string result;
  for (auto at = text.find(wanted); at != std::string_view::npos; at = text.find(wanted)) {
    result.append(text.substr(0, at)).append(replacement);
    text.remove_prefix(at + wanted.size());
  }
  return result.append(text);
}

std::string join(std::span<const std::string> names) {
  std::string result;
  for (const std::string& name : names) {
    result += result.empty() ? "" : ", ";
    result += name;
  }
  return result;
}

std::optional<std::int64_t> layer_of(std::string_view tensor_name) {
  constexpr std::string_view prefix = "blk.";
  if (!tensor_name.starts_with(prefix)) {
    return std::nullopt;
  }
  tensor_name.remove_prefix(prefix.size());
  std::uint32_t layer = 0;
  const auto result =
      std::from_chars(tensor_name.data(), tensor_name.data() + tensor_name.size(), layer);
  return result.ec == std::errc() ? std::optional<std::int64_t>(layer) : std::nullopt;
}

}  // namespace kamerton::hub
