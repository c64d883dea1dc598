#include "text/tokenizer/pre_tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <cstdint>
#include <limits>
#include <new>
#include <string>

#include "base/error.h"
#include "base/utf8.h"
#include "text/tokenizer/nfc.h"

namespace kamerton {
namespace {

/// Models were trained with `\s` meaning Unicode's White_Space, and PCRE2 adds U+180E to that.
std::string spell_out_white_space(std::string_view pattern) {
  constexpr std::string_view white_space = R"(\t-\r\x{85}\p{Z})";
  std::string result;
  bool in_class = false;
  while (!pattern.empty()) {
    const std::string_view item = pattern.substr(0, pattern.front() == '\\' ? 2 : 1);
    pattern.remove_prefix(item.size());
    if (item == R"(\s)") {
      result += in_class ? std::string(white_space) : fmt::format("[{}]", white_space);
    } else if (item == R"(\S)") {
      KAMERTON_ASSERT(!in_class);
      result += fmt::format("[^{}]", white_space);
    } else {
      in_class = item == "[" || (in_class && item != "]");
      result += item;
    }
  }
  return result;
}

PCRE2_SPTR code_units(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.data());
}

template <typename Object>
Object* allocated(Object* object) {
  if (object == nullptr) {
    throw std::bad_alloc();
  }
  return object;
}

}  // namespace

void PreTokenizer::Free::operator()(pcre2_code* pattern) const {
  pcre2_code_free(pattern);
}

void PreTokenizer::Free::operator()(pcre2_match_context* limits) const {
  pcre2_match_context_free(limits);
}

void PreTokenizer::Free::operator()(pcre2_match_data* match) const {
  pcre2_match_data_free(match);
}

PreTokenizer::PreTokenizer(const PreTokenizerRules& rules)
    : limits_(allocated(pcre2_match_context_create(nullptr))), nfc_(rules.nfc) {
  // The patterns take linear time, so the limit could only stop a long word.
  pcre2_set_match_limit(limits_.get(), std::numeric_limits<std::uint32_t>::max());
  for (const std::string_view published : rules.patterns) {
    if (published.empty()) {
      break;
    }
    const std::string source = spell_out_white_space(published);
    int error = 0;
    PCRE2_SIZE offset = 0;
    std::unique_ptr<pcre2_code, Free> pattern(pcre2_compile(
        code_units(source), source.size(), PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr));
    if (!pattern) {
      throw InternalError("PCRE2 error {} at byte {} of the pattern {}; please report this", error,
                          offset, source);
    }
    // Where the system forbids generated code this fails, and PCRE2 interprets the pattern.
    pcre2_jit_compile(pattern.get(), PCRE2_JIT_COMPLETE);
    patterns_.push_back(std::move(pattern));
  }
}

void PreTokenizer::split(std::string_view text, const WordHandler& handle) const {
  const std::unique_ptr<pcre2_match_data, Free> match(
      allocated(pcre2_match_data_create(1, nullptr)));
  while (!text.empty()) {
    std::size_t length = valid_utf8_length(text);
    if (length == 0) {
      while (length < text.size() && utf8_code_point_length(text.substr(length)) == 0) {
        ++length;
      }
      handle(text.substr(0, length));
    } else if (nfc_) {
      apply(0, to_nfc(text.substr(0, length)), match.get(), handle);
    } else {
      apply(0, text.substr(0, length), match.get(), handle);
    }
    text.remove_prefix(length);
  }
}

// NOLINTNEXTLINE(misc-no-recursion): one level for each of the few patterns.
void PreTokenizer::apply(std::size_t stage, std::string_view text, pcre2_match_data* match,
                         const WordHandler& handle) const {
  if (stage == patterns_.size()) {
    handle(text);
    return;
  }
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match);
  for (std::size_t position = 0; position < text.size();) {
    const int status = pcre2_match(patterns_[stage].get(), code_units(text), text.size(), position,
                                   PCRE2_NO_UTF_CHECK, match, limits_.get());
    if (status == PCRE2_ERROR_NOMATCH) {
      apply(stage + 1, text.substr(position), match, handle);
      return;
    }
    // Later stages reuse `match`.
    const std::size_t begin = bounds[0];
    const std::size_t end = bounds[1];
    KAMERTON_ASSERT(status > 0 && begin < end);
    if (begin > position) {
      apply(stage + 1, text.substr(position, begin - position), match, handle);
    }
    apply(stage + 1, text.substr(begin, end - begin), match, handle);
    position = end;
  }
}

}  // namespace kamerton
