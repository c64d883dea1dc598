#include "speech/words/cross_attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "speech/matrix.h"
#include "speech/tasks.h"

namespace kamerton::speech {
namespace {

void apply_softmax(std::span<float> scores, float scale) {
  const float highest = std::ranges::max(scores);
  float sum = 0;
  for (float& score : scores) {
    score = std::exp((score - highest) * scale);
    sum += score;
  }
  for (float& score : scores) {
    score /= sum;
  }
}

}  // namespace

CrossAttention::CrossAttention(const WhisperModel& model, std::span<const AlignmentHead> heads,
                               SequenceId window, std::span<const Token> tokens)
    : model_(model), heads_(heads), window_(window), tokens_(tokens) {
  for (const AlignmentHead& head : heads) {
    queries_[head.layer].resize(tokens.size() * model.width);
  }
}

void CrossAttention::start(Engine& engine) {
  std::vector<Engine::Tap> taps;
  for (auto& [layer, queries] : queries_) {
    const int op = model_.cross_attention[layer];
    taps.push_back({op, std::get<AttentionOp>(model_.program.ops[op]).input, queries});
  }
  sequence_ = create_listener(engine, window_);
  engine.probe(*sequence_, tokens_, taps);
  fetch_keys(engine);
}

void CrossAttention::fetch_keys(Engine& engine) {
  const CacheLayout& layout = engine.layout();
  key_format_ = layout.formats().keys;
  keys_.resize(heads_.size());
  std::vector<std::byte> page(layout.slot_bytes(CacheGroup::full));
  for (const PageId id : engine.sequences().pages(window_)) {
    engine.export_slot({CacheGroup::full, id}, page_tokens, page);
    for (std::size_t index = 0; index < heads_.size(); ++index) {
      const auto [layer, head] = heads_[index];
      const CacheLayout::Part& part = layout.parts()[layout.part_of(model_.cross_attention[layer])];
      const std::size_t size = part.key_bytes * page_tokens;
      const auto own = std::span(page).subspan(part.offset + head * size, size);
      keys_[index].insert(keys_[index].end(), own.begin(), own.end());
    }
  }
}

void CrossAttention::release(Engine& engine) {
  if (const std::optional<SequenceId> id = std::exchange(sequence_, std::nullopt)) {
    engine.release(*id);
  }
}

std::vector<float> CrossAttention::weights(int index, int rows) const {
  constexpr std::size_t positions = WhisperModel::audio_context;
  const auto [layer, head] = heads_[index];
  const std::size_t width = model_.width / model_.heads;
  std::vector<float> keys(positions * width);
  decode_weights(key_format_, std::span(keys_[index]).first(packed_bytes(key_format_, keys.size())),
                 keys);
  std::vector<float> scores(rows * positions);
  const auto queries =
      std::span(queries_.at(layer)).last(static_cast<std::size_t>(rows) * model_.width);
  Matrix(keys, width).multiply_add(queries.subspan(head * width), model_.width, scores);
  for (int row = 0; row < rows; ++row) {
    apply_softmax(std::span(scores).subspan(row * positions, positions),
                  1 / std::sqrt(static_cast<float>(width)));
  }
  return scores;
}

}  // namespace kamerton::speech
