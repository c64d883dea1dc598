#include "backends/reference/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/parallel_for.h"
#include "formats/quant/encode.h"

namespace kamerton::reference {
namespace {

using Head = std::vector<double>;

Head rotated(Head head, const Rope& rope, int position) {
  const bool adjacent = rope.pairing == RopePairing::adjacent;
  const std::size_t pairs = rope.frequencies.size();
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    const double angle = position * static_cast<double>(rope.frequencies[pair]);
    const double cosine = std::cos(angle) * rope.magnitude;
    const double sine = std::sin(angle) * rope.magnitude;
    double& first = head[adjacent ? 2 * pair : pair];
    double& second = head[adjacent ? 2 * pair + 1 : pair + pairs];
    const double turned = first * cosine - second * sine;
    second = first * sine + second * cosine;
    first = turned;
  }
  return head;
}

/// softmax(scale * keys * query) * values, where the softmax has `sink` as one more score.
Head attend(const Head& query, std::span<const Head> keys, std::span<const Head> values,
            double scale, double sink) {
  std::vector<double> scores(keys.size());
  std::ranges::transform(keys, scores.begin(),
                         [&](const Head& key) { return scale * dot(query, key); });
  const double largest = std::max(std::ranges::max(scores), sink);
  Head result(query.size());
  double total = std::exp(sink - largest);
  for (std::size_t position = 0; position < scores.size(); ++position) {
    const double weight = std::exp(scores[position] - largest);
    total += weight;
    for (std::size_t i = 0; i < result.size(); ++i) {
      result[i] += weight * values[position][i];
    }
  }
  for (double& value : result) {
    value /= total;
  }
  return result;
}

double sink_of(const Heads& heads, int head) {
  return heads.sinks.empty() ? -std::numeric_limits<double>::infinity() : heads.sinks[head];
}

/// One row of the op's input, as its heads are once they are prepared.
class InputRow {
 public:
  InputRow(const Heads& heads, std::span<const float> values, int position)
      : heads_(heads), values_(values), position_(position), query_stride_(heads.gated ? 2 : 1) {}

  [[nodiscard]] Head query(int head) const {
    return rotated(head_at(head * query_stride_, heads_.query_norm), heads_.rope, position_);
  }
  [[nodiscard]] Head key(int head) const {
    return rotated(head_at(first_key() + head, heads_.key_norm), heads_.rope, position_);
  }
  [[nodiscard]] Head value(int head) const {
    std::optional<RmsNorm> norm;
    if (heads_.value_epsilon) {
      norm = {std::vector<float>(heads_.width, 1), *heads_.value_epsilon};
    }
    return head_at(first_key() + heads_.kv + head, norm);
  }

  /// Applies any gates to a query head's result.
  void gate(int head, Head& result) const {
    for (int i = 0; i < heads_.width; ++i) {
      if (heads_.gated) {
        result[i] *= sigmoid(values_[(2 * head + 1) * heads_.width + i]);
      } else if (heads_.head_gates) {
        result[i] *= sigmoid(values_.last(heads_.queries)[head]);
      }
    }
  }

 private:
  [[nodiscard]] int first_key() const { return heads_.queries * query_stride_; }
  [[nodiscard]] Head head_at(std::size_t index, const std::optional<RmsNorm>& norm) const {
    return normalized(values_.subspan(index * heads_.width, heads_.width), norm);
  }

  const Heads& heads_;
  std::span<const float> values_;
  int position_;
  int query_stride_;
};

/// One KV head of one sequence, in the key or the value cache.
class CachedHeads {
 public:
  CachedHeads(const CacheView& cache, const Segment& segment, int kv_head, int head_width)
      : cache_(cache), segment_(segment), kv_head_(kv_head), head_width_(head_width) {}

  void store(int position, const Head& head) const {
    const std::vector<float> floats(head.begin(), head.end());
    const std::span<std::byte> bytes = slot(position);
    try {
      encode_weights(cache_.format, floats, bytes);
    } catch (const ArgumentError&) {
      // What a format cannot hold becomes NaN, which these bytes mean in every cache format.
      std::ranges::fill(bytes, std::byte{0xFF});
    }
  }

  /// The first `count` positions, of which those before `oldest` are left empty.
  [[nodiscard]] std::vector<Head> load(int oldest, int count) const {
    std::vector<Head> heads(count);
    for (int position = oldest; position < std::ssize(heads); ++position) {
      heads[position] = decoded(cache_.format, slot(position), head_width_);
    }
    return heads;
  }

 private:
  [[nodiscard]] std::span<std::byte> slot(int position) const {
    const std::size_t bytes = packed_bytes(cache_.format, head_width_);
    const std::size_t page = segment_.page_table(cache_.group)[position / page_tokens];
    const std::size_t index = kv_head_ * page_tokens + position % page_tokens;
    return cache_.pages.subspan(page * cache_.page_bytes + cache_.offset + index * bytes, bytes);
  }

  const CacheView& cache_;
  const Segment& segment_;
  int kv_head_;
  int head_width_;
};

}  // namespace

int oldest_seen(const AttentionOp& op, int position) {
  return op.lookback() > 0 ? std::max(0, position + 1 - op.lookback()) : 0;
}

void attention(const AttentionOp& op, std::span<const Segment> segments, Rows input, Rows output,
               const CacheView& keys, const CacheView& values, int threads) {
  const int group = op.heads.queries / op.heads.kv;
  const std::size_t width = op.heads.width;
  for (const Segment& segment : segments) {
    const int length = segment.position + (op.cross() ? 0 : segment.rows);
    KAMERTON_ASSERT(!op.bidirectional() || segment.position == 0);
    const auto input_row = [&](int row) {
      return InputRow(op.heads, input[segment.first_row + row], segment.position + row);
    };
    for (int kv_head = 0; kv_head < op.heads.kv; ++kv_head) {
      const CachedHeads key_cache(keys, segment, kv_head, op.heads.width);
      const CachedHeads value_cache(values, segment, kv_head, op.heads.width);
      for (int row = 0; op.stores_keys() && row < segment.rows; ++row) {
        key_cache.store(segment.position + row, input_row(row).key(kv_head));
        value_cache.store(segment.position + row, input_row(row).value(kv_head));
      }

      const std::vector<Head> all_keys = key_cache.load(oldest_seen(op, segment.position), length);
      const std::vector<Head> all_values =
          value_cache.load(oldest_seen(op, segment.position), length);
      parallel_for(segment.rows, threads, [&](int row) {
        const int position = segment.position + row;
        const int first = oldest_seen(op, position);
        const bool causal = std::holds_alternative<CausalMask>(op.mask);
        const int ahead = causal ? 0 : op.reach() > 0 ? op.reach() : length;
        const int count = std::min(position + 1 + ahead, length) - first;
        for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
          Head result =
              attend(input_row(row).query(head), std::span(all_keys).subspan(first, count),
                     std::span(all_values).subspan(first, count),
                     op.heads.scale * op.heads.growth.at(position), sink_of(op.heads, head));
          input_row(row).gate(head, result);
          std::ranges::copy(result, output[segment.first_row + row].subspan(head * width).begin());
        }
      });
    }
  }
}

}  // namespace kamerton::reference
