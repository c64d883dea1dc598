#include "backends/conformance/heads.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "backends/conformance/compare.h"
#include "formats/quant/encode.h"

namespace kamerton::conformance {

Head head_clear_of_ties(Random& random, WeightFormat format, int width) {
  const int top = format == WeightFormat::q4_0 ? 8 : 127;
  Head head(width);
  for (int first = 0; first < width; first += 32) {
    const int count = std::min(32, width - first);
    const float sign = random.below(2) == 0 ? 1 : -1;
    const float step = sign * random.between(1.2F, 2.2F) / static_cast<float>(top);
    for (int i = first; i < first + count; ++i) {
      const auto level = static_cast<float>(random.below(2 * top - 1) - top + 1);
      head[i] = (level + random.between(-0.3F, 0.3F)) * step;
    }
    head[first + random.below(count)] = static_cast<float>(top) * step;
  }
  return head;
}

Head undo_position(Head head, const Rope& rope, const std::optional<RmsNorm>& norm, int position) {
  return undo_place(std::move(head), rope, norm, {position});
}

Head undo_place(Head head, const Rope& rope, const std::optional<RmsNorm>& norm,
                const Place& place) {
  const bool adjacent = rope.pairing == RopePairing::adjacent;
  const std::size_t pairs = rope.frequencies.size();
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    float& first = head[adjacent ? 2 * pair : pair];
    float& second = head[adjacent ? 2 * pair + 1 : pair + pairs];
    const int position = place.at(rope.axes.empty() ? 0 : rope.axes[pair]);
    const double angle = position * static_cast<double>(rope.frequencies[pair]);
    const auto cosine = static_cast<float>(std::cos(angle)) / rope.magnitude;
    const auto sine = static_cast<float>(std::sin(angle)) / rope.magnitude;
    second = second * cosine - std::exchange(first, first * cosine + second * sine) * sine;
  }
  if (norm) {
    for (std::size_t i = 0; i < head.size(); ++i) {
      head[i] *= 3 / norm->weight[i];
    }
  }
  return head;
}

float query_noise(CacheFormats cache) {
  const bool halves = cache.keys == WeightFormat::f16 && cache.values == WeightFormat::f16;
  return halves ? 0x1p-10F : 2 * eight_bit_noise;
}

float angle_noise(const Schedule& schedule) {
  return 0x1p-23F * static_cast<float>(schedule.limits().context);
}

int slippery_position(Random& random, int first, int last, int length) {
  const int count = last - first + 1;
  const int page_start = (first + random.below(count)) / page_tokens * page_tokens;
  const std::array targets{first,    first - 1,  last,           last - 1,
                           last + 1, page_start, page_start - 1, first + random.below(count)};
  return std::clamp(targets[random.below(targets.size())], 0, length - 1);
}

Traffic mixed_traffic(Size size) {
  const int prompt = size == Size::full ? 130 : 35;
  return {{0, 62, 0, 127, 200},
          {{{0, 1}},
           {{1, 1}},
           {{1, 1}},
           {{1, 1}},
           {{2, prompt}},
           decode_step(5),
           {{3, 1}, {0, 17}, {4, 1}, {2, 3}, {1, 33}},
           {{4, 2}},
           {{3, 9}}}};
}

Traffic deep_traffic(Size size) {
  const int depth = size == Size::full ? 4500 : 600;
  return {{depth, 3, depth / 4}, {{{0, 1}}, decode_step(3), {{1, 1}, {0, 40}}, {{0, 4}}, {{0, 1}}}};
}

Batch batch_of_either_phase(const Schedule& schedule, int step) {
  Batch batch = schedule.batch(step);
  batch.phase = step % 2 == 1 && batch.rows() <= max_decode_rows ? Phase::decode : Phase::prompt;
  return batch;
}

PagedHeads::PagedHeads(const Program& program, CacheFormats formats, const Schedule& schedule)
    : part_(CacheLayout(program, formats).parts().front()),
      formats_(formats),
      schedule_(schedule) {}

void PagedHeads::put(Half half, int sequence, int position, int kv_head, const Head& head) {
  if (position < schedule_.history(sequence)) {
    std::vector<std::byte>& page = history_[schedule_.pages(sequence)[position / page_tokens]];
    if (page.empty()) {
      page = stale_page(part_.bytes);
    }
    encode_weights(format(half), head, slot(page, half, kv_head, position));
  }
}

void PagedHeads::install(Stage& stage) const {
  constexpr PageId spare_page = 0;
  const std::vector<std::byte> stale = stale_page(part_.bytes);
  for (PageId page = schedule_.limits().pages - 1; page >= 0; --page) {
    const auto found = history_.find(page);
    const bool copied = page % 2 == 1;
    stage.import_slot({part_.group, copied ? spare_page : page},
                      found == history_.end() ? stale : found->second);
    if (copied) {
      stage.copy_slot(part_.group, {spare_page, page});
    }
  }
}

std::vector<float> PagedHeads::read(Stage& stage, Half half, int sequence, int first_page) const {
  std::vector<float> heads;
  std::vector<std::byte> page(part_.bytes);
  for (int position = first_page * page_tokens; position < schedule_.length(sequence); ++position) {
    if (position % page_tokens == 0) {
      stage.export_slot({part_.group, schedule_.pages(sequence)[position / page_tokens]}, page);
    }
    for (int kv_head = 0; kv_head < part_.kv.heads; ++kv_head) {
      heads.resize(heads.size() + part_.kv.head_width);
      decode_weights(format(half), slot(page, half, kv_head, position),
                     std::span(heads).last(part_.kv.head_width));
    }
  }
  return heads;
}

std::vector<float> PagedHeads::read_written(Stage& stage, Half half) const {
  std::vector<float> heads;
  for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
    append(heads, read(stage, half, sequence, schedule_.history(sequence) / page_tokens));
  }
  return heads;
}

std::span<std::byte> PagedHeads::slot(std::span<std::byte> page, Half half, int kv_head,
                                      int position) const {
  const std::size_t bytes = half == key ? part_.key_bytes : part_.value_bytes;
  const std::size_t start = half == key ? 0 : part_.all_key_bytes();
  return page.subspan(start + (kv_head * page_tokens + position % page_tokens) * bytes, bytes);
}

}  // namespace kamerton::conformance
