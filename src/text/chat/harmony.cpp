#include "text/chat/harmony.h"

#include <algorithm>

#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

/// Far more than any header holds. A model that writes none still has its text shown.
constexpr std::size_t most_header_bytes = 512;

}  // namespace

std::optional<HarmonyReader> HarmonyReader::after(const Tokenizer& tokenizer,
                                                  std::span<const Token> prompt) {
  const std::optional<Token> start = tokenizer.find(harmony::start);
  const std::optional<Token> end = tokenizer.find(harmony::end);
  if (!start || !end || !tokenizer.find(harmony::channel)) {
    return std::nullopt;
  }
  const auto latest = std::ranges::find(prompt.rbegin(), prompt.rend(), *start);
  if (latest == prompt.rend()) {
    return std::nullopt;
  }
  HarmonyReader reader(tokenizer, *end);
  for (const Token token : prompt.last(latest - prompt.rbegin() + 1)) {
    reader.push(token);
  }
  return reader;
}

std::string_view HarmonyReader::push(Token token) {
  const std::string_view piece = tokenizer_->piece(token);
  const bool control = tokenizer_->is_control(token);
  if (token == end_ || (control && piece == harmony::start)) {
    part_ = Part::header;
    header_ = token == end_ ? "" : piece;
    return {};
  }
  if (part_ != Part::header) {
    return control ? "" : piece;
  }
  header_ += piece;
  if (header_.find(harmony::message) != std::string::npos) {
    return open_message();
  }
  if (header_.size() > most_header_bytes) {
    part_ = Part::content;
    return std::string_view(header_).substr(
        header_.starts_with(harmony::reply_start) ? harmony::reply_start.size() : 0);
  }
  return {};
}

std::string_view HarmonyReader::open_message() {
  // Under a grammar, ordinary tokens may spell the marker and go on past it.
  const std::size_t body = header_.find(harmony::message) + harmony::message.size();
  const std::string_view header = std::string_view(header_).substr(0, body);
  const bool is_call = header.find(harmony::recipient) != std::string_view::npos;
  const bool is_analysis = header.find("<|channel|>analysis") != std::string_view::npos;
  part_ = is_analysis && !is_call ? Part::reasoning : Part::content;
  return std::string_view(header_).substr(is_call && shows_calls_ ? 0 : body);
}

}  // namespace kamerton
