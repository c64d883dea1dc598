#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "text/tokenizer/pre_tokenizer_rules.h"

struct pcre2_real_code_8;
struct pcre2_real_match_context_8;
struct pcre2_real_match_data_8;

namespace kamerton {

/// Cuts text into the words that BPE merges within. Thread-safe.
class PreTokenizer {
 public:
  using WordHandler = std::function<void(std::string_view)>;

  explicit PreTokenizer(const PreTokenizerRules& rules);

  /// Normalises `text` if the rules say so, and hands over its words in order. Together they hold
  /// every byte: a run of bytes that are not UTF-8 is one word.
  void split(std::string_view text, const WordHandler& handle) const;

 private:
  struct Free {
    void operator()(pcre2_real_code_8* pattern) const;
    void operator()(pcre2_real_match_context_8* limits) const;
    void operator()(pcre2_real_match_data_8* match) const;
  };

  /// Applies the patterns from `stage` on to valid UTF-8.
  void apply(std::size_t stage, std::string_view text, pcre2_real_match_data_8* match,
             const WordHandler& handle) const;

  std::vector<std::unique_ptr<pcre2_real_code_8, Free>> patterns_;
  std::unique_ptr<pcre2_real_match_context_8, Free> limits_;
  bool nfc_;
};

}  // namespace kamerton
