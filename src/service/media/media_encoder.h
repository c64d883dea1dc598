#pragma once

#include <chrono>
#include <cstdint>
#include <utility>
#include <vector>

#include "service/media/loaded_projector.h"
#include "service/media/prompt_media.h"
#include "service/media/recent_map.h"

namespace kamerton {

/// Gives prompts' spans their rows, by running the projector's tower. It remembers recent rows, for
/// a prompt that has an old image after new text. For the engine's thread alone.
class MediaEncoder {
 public:
  /// Keeps a reference to the projector, and up to that many bytes of rows.
  MediaEncoder(LoadedProjector& projector, std::uint64_t budget);

  /// Works on the spans that overlap [begin, end) and have no rows. It returns when they all have
  /// them, or at the first chance after `patience`. If a batch of another prompt is under way, it
  /// does nothing. Throws if an attachment cannot be read.
  void encode(PromptMedia& media, int begin, int end, bool uses_cache,
              std::chrono::steady_clock::duration patience);
  /// Must come before a prompt that it may be working on is destroyed.
  void abandon(const PromptMedia& media);
  /// Runs the tower once, if that loads its kernels.
  void warm_up();

  [[nodiscard]] std::int64_t encoded_spans() const { return encoded_spans_; }

 private:
  using SpanKey = std::pair<Key, int>;

  static SpanKey key_of(const PromptMedia& media, std::size_t span);
  /// Takes what rows it remembers, and starts a batch with the first spans that remain.
  void fill_batch(PromptMedia& media, int begin, int end, bool uses_cache);
  void add_to_batch(PromptMedia& media, std::size_t span);
  void finish_batch(PromptMedia& media, bool uses_cache);

  LoadedProjector& projector_;
  RecentMap<SpanKey, MediaRows> recent_;
  TowerInput input_;
  const PromptMedia* owner_ = nullptr;  ///< Of the batch.
  std::vector<std::size_t> batch_;      ///< Its spans.
  std::int64_t encoded_spans_ = 0;
};

}  // namespace kamerton
