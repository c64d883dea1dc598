#include "service/media/media_reader.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "text/chat/attachments.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

constexpr int remembered_layouts = 4096;
/// A request that waits holds the pixels of this many attachments. Others are decoded again.
constexpr std::size_t most_prepared = 4;

void append_span_tokens(const Key& content, int piece, int count, std::vector<Token>& tokens) {
  for (int index = 0; index < count; ++index) {
    const std::uint64_t seed = static_cast<std::uint64_t>(piece) << 32U | index;
    tokens.push_back(media_token(std::as_bytes(std::span(content)), seed));
  }
}

}  // namespace

Token media_token(std::span<const std::byte> content, std::uint64_t seed) {
  return -1 - static_cast<Token>(XXH3_64bits_withSeed(content.data(), content.size(), seed) >> 33U);
}

std::vector<Token> EncodedPrompt::as_text(const Model& model) const {
  std::vector<Token> text = tokens;
  for (const MediaSpan& span : media.spans.all()) {
    std::ranges::fill(std::span(text).subspan(span.begin, span.length),
                      model.media.value().stand_in);
  }
  return text;
}

MediaReader::MediaReader(const OpenedProjector& projector, const Tokenizer& tokenizer)
    : projector_(projector), tokenizer_(tokenizer), layouts_(remembered_layouts) {}

EncodedPrompt MediaReader::encode(const MarkedText& text, std::string_view placeholder,
                                  std::span<const Attachment* const> attachments,
                                  const ReplyOptions& options, int most_tokens) const {
  EncodedPrompt prompt;
  auto& [tokens, media] = prompt;
  MarkedText pending;  // A span ends a word, as a control token does.
  const auto flush = [&] {
    const std::vector<Token> more = tokenizer_.encode(
        std::exchange(pending, {}), tokens.empty() ? Framing::prompt : Framing::none);
    tokens.insert(tokens.end(), more.begin(), more.end());
  };
  std::size_t done = 0;
  std::size_t prepared = 0;
  const std::vector<std::size_t> places = find_placeholders(text, placeholder);
  for (const Attachment* attachment : attachments) {
    const std::size_t found = places.at(media.sources.size());
    pending.append(text.slice(done, found));
    done = found + placeholder.size();

    const Key content = digest_of({projector_.identity, *attachment->file});
    const CacheScope& scope = options.cache_scope;
    PromptMedia::Source source{*attachment,
                               digest_of({text_of(content), scope.api_key, scope.salt})};
    const MediaLayout layout = find_layout(source, options.use_cache);
    if (source.prepared && ++prepared > most_prepared) {
      source.prepared.reset();
    }
    for (int index = 0; const MediaLayout::Piece& piece : layout.pieces) {
      pending.append(piece.markup, Origin::markup);
      flush();
      media.spans.add({static_cast<int>(tokens.size()), piece.tokens, piece.columns});
      media.origins.push_back({static_cast<int>(media.sources.size()), index});
      append_span_tokens(content, index++, piece.tokens, tokens);
    }
    pending.append(layout.closing, Origin::markup);
    media.sources.push_back(std::move(source));
    if (std::ssize(tokens) > most_tokens) {
      throw ContextOverflowError(
          static_cast<int>(tokens.size()), most_tokens,
          fmt::format("that is up to {}; send fewer or smaller attachments, or raise -c",
                      attachment->name));
    }
  }
  pending.append(text.slice(done, text.text().size()));
  flush();
  return prompt;
}

MediaLayout MediaReader::find_layout(PromptMedia::Source& source, bool uses_cache) const {
  if (uses_cache) {
    const std::scoped_lock lock(mutex_);
    if (std::optional<MediaLayout> known = layouts_.find(source.key)) {
      return std::move(*known);
    }
  }
  source.prepared = projector_.projector->prepare(std::as_bytes(std::span(*source.attachment.file)),
                                                  source.attachment.name);
  MediaLayout layout = source.prepared->layout();
  if (uses_cache) {
    const std::scoped_lock lock(mutex_);
    layouts_.insert(source.key, layout);
  }
  return layout;
}

}  // namespace kamerton
