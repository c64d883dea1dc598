#pragma once

#include <mutex>
#include <vector>

#include "service/media/loaded_projector.h"
#include "service/media/prompt_media.h"
#include "service/media/recent_map.h"
#include "service/request.h"

namespace kamerton {

class Tokenizer;

/// A token that stands for this content in a span: see `is_media`.
Token media_token(std::span<const std::byte> content, std::uint64_t seed);

struct EncodedPrompt {
  std::vector<Token> tokens;
  PromptMedia media;

  /// With the model's stand-in for each token of a span.
  [[nodiscard]] std::vector<Token> as_text(const Model& model) const;
};

/// Puts spans in a prompt for its attachments. It remembers the layouts of recent ones, so an image
/// that comes again is hashed, and not decoded. Any number of threads may share one.
class MediaReader {
 public:
  /// Keeps references to both.
  MediaReader(const OpenedProjector& projector, const Tokenizer& tokenizer);

  [[nodiscard]] const Projector::Description& description() const {
    return projector_.projector->description();
  }

  /// `text` has `placeholder`, as markup, for each attachment. Throws ArgumentError for one that
  /// cannot be read, and ContextOverflowError as soon as the tokens exceed `most_tokens`.
  [[nodiscard]] EncodedPrompt encode(const MarkedText& text, std::string_view placeholder,
                                     std::span<const Attachment* const> attachments,
                                     const ReplyOptions& options, int most_tokens) const;

 private:
  /// Decodes it unless its layout is known.
  MediaLayout find_layout(PromptMedia::Source& source, bool uses_cache) const;

  const OpenedProjector& projector_;
  const Tokenizer& tokenizer_;
  mutable std::mutex mutex_;
  mutable RecentMap<Key, MediaLayout> layouts_;
};

}  // namespace kamerton
