#include "text/tokenizer/nfc.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/error.h"

namespace kamerton {
namespace {

using CodePoints = std::vector<utf8proc_int32_t>;

constexpr auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);

int combining_class(utf8proc_int32_t code_point) {
  return utf8proc_get_property(code_point)->combining_class;
}

/// Whether a code point is normal and stays apart from whatever comes before it. Only the most
/// common such code points are listed, and U+11A7, which utf8proc would drop after a Hangul
/// syllable.
bool is_boundary(utf8proc_int32_t code_point) {
  return code_point < 0x300 || (code_point >= 0x400 && code_point <= 0x482) ||
         (code_point >= 0x4E00 && code_point <= 0x9FFF) ||
         (code_point >= 0xAC00 && code_point <= 0xD7A3) || code_point == 0x11A7;
}

/// Removes the first code point of `text` and returns it.
utf8proc_int32_t take_valid_code_point(std::string_view& text) {
  utf8proc_int32_t code_point = 0;
  const auto length = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                       static_cast<utf8proc_ssize_t>(text.size()), &code_point);
  KAMERTON_ASSERT(length > 0);
  text.remove_prefix(static_cast<std::size_t>(length));
  return code_point;
}

/// Goes step by step because utf8proc_NFC sorts a run of marks in quadratic time.
void append_normalised(std::string_view text, CodePoints& code_points, std::string& result) {
  code_points.clear();
  while (!text.empty()) {
    std::array<utf8proc_int32_t, 4> parts{};
    const auto count = utf8proc_decompose_char(take_valid_code_point(text), parts.data(),
                                               parts.size(), options, nullptr);
    KAMERTON_ASSERT(count >= 0 && count <= std::ssize(parts));
    code_points.insert(code_points.end(), parts.begin(), parts.begin() + count);
  }
  for (auto run = code_points.begin(); run != code_points.end();) {
    run = std::find_if(run, code_points.end(), combining_class);
    const auto end = std::find_if_not(run, code_points.end(), combining_class);
    if (end - run > 1) {
      std::ranges::stable_sort(run, end, {}, combining_class);
    }
    run = end;
  }
  const auto count = std::ssize(code_points);
  code_points.push_back(0);  // Room for the terminator that utf8proc writes after the UTF-8.
  const auto length = utf8proc_reencode(code_points.data(), count, options);
  KAMERTON_ASSERT(length >= 0);
  result.append(reinterpret_cast<const char*>(code_points.data()),
                static_cast<std::size_t>(length));
}

}  // namespace

std::string to_nfc(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  CodePoints code_points;
  std::size_t done = 0;      // The text up to here is in the result.
  std::size_t boundary = 0;  // Where the last boundary code point starts.
  bool may_change = false;   // Whether any other code point has come since.
  const auto normalise_up_to = [&](std::size_t end) {
    result += text.substr(done, boundary - done);
    append_normalised(text.substr(boundary, end - boundary), code_points, result);
    done = end;
  };
  for (std::string_view rest = text; !rest.empty();) {
    const std::size_t position = text.size() - rest.size();
    if (!is_boundary(take_valid_code_point(rest))) {
      may_change = true;
      continue;
    }
    if (may_change) {
      normalise_up_to(position);
    }
    may_change = false;
    boundary = position;
  }
  if (may_change) {
    normalise_up_to(text.size());
  }
  result += text.substr(done);
  return result;
}

}  // namespace kamerton
