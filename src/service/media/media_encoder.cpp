#include "service/media/media_encoder.h"

#include <algorithm>

namespace kamerton {

MediaEncoder::MediaEncoder(LoadedProjector& projector, std::uint64_t budget)
    : projector_(projector), recent_(budget) {}

void MediaEncoder::encode(PromptMedia& media, int begin, int end, bool uses_cache,
                          std::chrono::steady_clock::duration patience) {
  if (!batch_.empty() && owner_ != &media) {
    return;
  }
  owner_ = &media;
  const auto deadline = std::chrono::steady_clock::now() + patience;
  do {
    if (batch_.empty()) {
      fill_batch(media, begin, end, uses_cache);
    }
    if (batch_.empty()) {
      return;
    }
    if (projector_.tower.advance()) {
      finish_batch(media, uses_cache);
    }
  } while (std::chrono::steady_clock::now() < deadline);
}

void MediaEncoder::abandon(const PromptMedia& media) {
  if (owner_ == &media) {
    owner_ = nullptr;
    batch_.clear();
    projector_.tower.clear();
  }
}

void MediaEncoder::warm_up() {
  Tower& tower = projector_.tower;
  if (!tower.placement().uses_gpu()) {
    return;
  }
  const Projector::Description& description = projector_.description();
  const Program& program = description.tower.program;
  TowerInput zeros{description.most_rows};
  for (const ActivationId input : description.tower.text().inputs) {
    zeros.inputs.emplace_back(std::int64_t{description.most_rows} *
                              program.activations[input].width);
  }
  tower.add(zeros, description.most_tokens);
  while (!tower.advance()) {
  }
  tower.clear();
}

MediaEncoder::SpanKey MediaEncoder::key_of(const PromptMedia& media, std::size_t span) {
  const auto [source, piece] = media.origins.at(span);
  return {media.sources[source].key, piece};
}

void MediaEncoder::fill_batch(PromptMedia& media, int begin, int end, bool uses_cache) {
  const std::span<const MediaSpan> spans = media.spans.all();
  for (std::size_t span = spans.size() - media.spans.from(begin).size();
       span < spans.size() && spans[span].begin < end; ++span) {
    if (spans[span].rows) {
      continue;
    }
    const SpanKey key = key_of(media, span);
    const auto is_twin = [&](std::size_t other) { return key_of(media, other) == key; };
    if (std::optional<MediaRows> rows = uses_cache ? recent_.find(key) : std::nullopt) {
      media.spans.set_rows(span, std::move(*rows));
    } else if (projector_.tower.has_room() && std::ranges::none_of(batch_, is_twin)) {
      add_to_batch(media, span);
    }
  }
}

void MediaEncoder::add_to_batch(PromptMedia& media, std::size_t span) {
  const auto [index, piece] = media.origins[span];
  auto& [attachment, key, prepared] = media.sources[index];
  if (!prepared) {
    prepared =
        projector_.projector->prepare(std::as_bytes(std::span(*attachment.file)), attachment.name);
  }
  prepared->fill(piece, input_);
  projector_.tower.add(input_, media.spans.all()[span].length);
  batch_.push_back(span);
  if (span + 1 == media.origins.size() || media.origins[span + 1].source != index) {
    prepared.reset();
  }
}

void MediaEncoder::finish_batch(PromptMedia& media, bool uses_cache) {
  std::vector<std::vector<float>> results = projector_.tower.take();
  for (std::size_t index = 0; const std::size_t span : std::exchange(batch_, {})) {
    const auto rows = std::make_shared<const std::vector<float>>(std::move(results[index++]));
    media.spans.set_rows(span, rows);
    if (uses_cache) {
      recent_.insert(key_of(media, span), rows, std::span(*rows).size_bytes());
    }
    ++encoded_spans_;
  }
}

}  // namespace kamerton
