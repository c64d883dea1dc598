#include "text/tokenizer/end_markers.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <span>

#include "formats/gguf/metadata.h"

namespace kamerton {
namespace {

constexpr auto spellings = std::to_array<std::string_view>(
    {// The end of a turn or a text.
     "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>",
     "<|return|>", "<|call|>", "</s>", "<eos>", "<end_of_utterance>", "<end_of_turn>", "<turn|>",
     "<|tool_response>", "<｜end▁of▁sentence｜>", "<EOT>", "▁<EOT>", " <EOT>",
     // What a model of code writes once a gap is filled: padding, or the next file or repository.
     "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|file_sep|>", "<file_sep>", "<fim-file>",
     "<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>", "<fim-repo>"});

bool lists(std::span<const std::string_view> list, std::string_view spelling) {
  return std::ranges::find(list, spelling) != list.end();
}

}  // namespace

EndMarkers::EndMarkers(const Metadata& metadata)
    : eos_(metadata.find<std::int64_t>("tokenizer.ggml.eos_token_id")) {
  const auto chat_template = metadata.get<std::string_view>("tokenizer.chat_template", "");
  std::ranges::copy_if(spellings, std::back_inserter(in_template_), [&](std::string_view spelling) {
    return chat_template.find(spelling) != std::string_view::npos;
  });
  constexpr std::string_view merges_key = "tokenizer.ggml.merges";
  if (!metadata.contains(merges_key)) {
    return;
  }
  unmerged_.assign(spellings.begin(), spellings.end());
  for (const std::string_view merge : metadata.get_array<std::string_view>(merges_key)) {
    if (merge.starts_with('<') && merge.ends_with('>')) {
      std::string joined(merge);
      std::erase(joined, ' ');
      std::erase(unmerged_, joined);
    }
  }
}

bool EndMarkers::includes(Token token, std::string_view spelling, TokenKind kind) const {
  if (!spelling.ends_with('>') || !lists(spellings, spelling)) {
    return false;
  }
  if (kind == TokenKind::control || token == eos_ || lists(in_template_, spelling)) {
    return true;
  }
  // Publishers leave many markers unflagged, and converters then give them another kind.
  const bool has_bars = spelling.starts_with("<|") || spelling.starts_with("<｜");
  return has_bars && (kind != TokenKind::normal || lists(unmerged_, spelling));
}

}  // namespace kamerton
