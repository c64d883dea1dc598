#include "server/long_strings.h"

#include <charconv>

#include "server/call.h"

namespace kamerton::server {
namespace {

constexpr std::size_t shortest_long_string = 4096;

/// Where the string that starts at `begin`, after its quote, ends.
std::size_t find_closing_quote(std::string_view json, std::size_t begin) {
  std::size_t quote = json.find('"', begin);
  while (quote != std::string_view::npos &&
         (quote - json.find_last_not_of('\\', quote - 1)) % 2 == 0) {
    quote = json.find('"', quote + 1);
  }
  return quote;
}

/// Whether it is ASCII that stands for itself. The loop has no exit, so that it is vectorised.
bool is_literal(std::string_view text) {
  unsigned char other = 0;
  for (const char letter : text) {
    other |= static_cast<unsigned char>(static_cast<signed char>(letter) < ' ');
    other |= static_cast<unsigned char>(letter == '\\');
  }
  return other == 0;
}

bool is_key(std::string_view after_quote) {
  const std::size_t next = after_quote.find_first_not_of(" \t\r\n");
  return next != std::string_view::npos && after_quote[next] == ':';
}

}  // namespace

LongStrings::LongStrings(std::string_view json) {
  std::size_t copied = 0;
  for (std::size_t opening = json.find('"'); opening != std::string_view::npos;) {
    const std::size_t begin = opening + 1;
    const std::size_t end = find_closing_quote(json, begin);
    if (end == std::string_view::npos) {
      break;
    }
    const std::string_view text = json.substr(begin, end - begin);
    if (text.size() >= shortest_long_string && is_literal(text) && !is_key(json.substr(end + 1))) {
      prefix_ = empty() ? new_id("") : prefix_;
      shortened_.append(json.substr(copied, begin - copied)).append(prefix_);
      shortened_ += std::to_string(strings_.size());
      strings_.push_back(text);
      copied = end;
    }
    opening = json.find('"', end + 1);
  }
  if (!empty()) {
    shortened_ += json.substr(copied);
  }
}

std::optional<std::string_view> LongStrings::redeem(std::string_view value) const {
  if (empty() || !value.starts_with(prefix_)) {
    return std::nullopt;
  }
  std::size_t index = strings_.size();
  std::from_chars(value.data() + prefix_.size(), value.data() + value.size(), index);
  return index < strings_.size() ? std::optional(strings_[index]) : std::nullopt;
}

}  // namespace kamerton::server
