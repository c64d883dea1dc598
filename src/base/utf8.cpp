#include "base/utf8.h"

namespace kamerton {
namespace {

constexpr std::string_view replacement = "\xEF\xBF\xBD";

enum class State { whole, incomplete, invalid };

struct CodePoint {
  State state;
  std::size_t length;  ///< Of the code point, or of the part of one that is there. Never 0.
};

/// Classifies the start of `text`, which is not empty, by table 3-7 of the Unicode standard.
CodePoint scan(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) {
    return {State::whole, 1};
  }
  if (lead < 0xC2 || lead > 0xF4) {
    return {State::invalid, 1};
  }
  std::size_t length = 2;
  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  unsigned low = 0x80;
  unsigned high = 0xBF;
  if (lead >= 0xF0) {
    length = 4;
    low = lead == 0xF0 ? 0x90 : low;
    high = lead == 0xF4 ? 0x8F : high;
  } else if (lead >= 0xE0) {
    length = 3;
    low = lead == 0xE0 ? 0xA0 : low;
    high = lead == 0xED ? 0x9F : high;
  }
  for (std::size_t index = 1; index < length; ++index) {
    if (index == text.size()) {
      return {State::incomplete, index};
    }
    const auto byte = static_cast<unsigned char>(text[index]);
    if (byte < low || byte > high) {
      return {State::invalid, index};
    }
    low = 0x80;
    high = 0xBF;
  }
  return {State::whole, length};
}

}  // namespace

std::size_t utf8_code_point_length(std::string_view text) {
  if (text.empty()) {
    return 0;
  }
  const CodePoint code_point = scan(text);
  return code_point.state == State::whole ? code_point.length : 0;
}

std::size_t valid_utf8_length(std::string_view text) {
  std::size_t valid = 0;
  while (const std::size_t length = utf8_code_point_length(text.substr(valid))) {
    valid += length;
  }
  return valid;
}

std::string repair_utf8(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  Utf8Decoder decoder;
  decoder.push(bytes, text);
  decoder.finish(text);
  return text;
}

void Utf8Decoder::push(std::string_view bytes, std::string& text) {
  if (!held_.empty()) {
    const std::size_t held = held_.size();
    held_ += bytes.substr(0, 4 - held);
    const CodePoint code_point = scan(held_);
    if (code_point.state == State::incomplete) {
      return;
    }
    text += code_point.state == State::whole ? std::string_view(held_.data(), code_point.length)
                                             : replacement;
    bytes.remove_prefix(code_point.length - held);
    held_.clear();
  }
  while (true) {
    const std::size_t valid = valid_utf8_length(bytes);
    text += bytes.substr(0, valid);
    bytes.remove_prefix(valid);
    if (bytes.empty()) {
      return;
    }
    const CodePoint code_point = scan(bytes);
    if (code_point.state == State::incomplete) {
      held_ = bytes;
      return;
    }
    text += replacement;
    bytes.remove_prefix(code_point.length);
  }
}

void Utf8Decoder::finish(std::string& text) {
  if (!held_.empty()) {
    text += replacement;
    held_.clear();
  }
}

}  // namespace kamerton
