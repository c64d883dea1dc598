#pragma once

#include <array>
#include <span>
#include <string_view>

namespace kamerton {

/// What a byte-level BPE model does around its merges. A GGUF file holds only a name for this; the
/// facts are those of the model's tokenizer.json.
struct PreTokenizerRules {
  /// The values of `tokenizer.ggml.pre` that mean these rules, separated by spaces.
  std::string_view names;
  /// Each pattern cuts the parts that the one before left, before and after every match.
  std::array<std::string_view, 6> patterns;
  /// The text is put in Normalization Form C first.
  bool nfc = false;
  /// A word that is itself a token is taken whole, whatever the merges would make of it.
  bool ignore_merges = false;
  /// For a file that does not say.
  bool adds_bos = false;
};

std::span<const PreTokenizerRules> all_pre_tokenizer_rules();

/// Null for an unknown name.
const PreTokenizerRules* find_pre_tokenizer_rules(std::string_view name);

}  // namespace kamerton
