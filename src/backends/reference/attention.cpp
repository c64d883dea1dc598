#include "backends/reference/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "backends/reference/linear.h"
#include "base/error.h"
#include "base/parallel_for.h"
#include "formats/quant/encode.h"

namespace kamerton::reference {
namespace {

using Head = std::vector<double>;

constexpr double no_sink = -std::numeric_limits<double>::infinity();

Head rotated(Head head, const Rope& rope, const Place& place) {
  const bool adjacent = rope.pairing == RopePairing::adjacent;
  const std::size_t pairs = rope.frequencies.size();
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    const int position = place.at(rope.axes.empty() ? 0 : rope.axes[pair]);
    const double angle = (position + rope.offset) * static_cast<double>(rope.frequencies[pair]);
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

Head rotated(Head head, const Rope& rope, int position) {
  return rotated(std::move(head), rope, Place{position});
}

std::vector<int> positions_between(int begin, int end) {
  std::vector<int> positions(end - begin);
  std::iota(positions.begin(), positions.end(), begin);
  return positions;
}

/// softmax(scale * keys * query) * values over the positions `seen`, where the softmax has `sink`
/// as one more score.
Head attend(const Head& query, const Matrix& keys, const Matrix& values, std::span<const int> seen,
            double scale, double sink = no_sink) {
  KAMERTON_ASSERT(!seen.empty());
  std::vector<double> scores(seen.size());
  std::ranges::transform(seen, scores.begin(),
                         [&](int position) { return scale * dot(query, keys[position]); });
  const double largest = std::max(std::ranges::max(scores), sink);
  Head result(values[seen.front()].size());
  double total = std::exp(sink - largest);
  for (std::size_t index = 0; index < scores.size(); ++index) {
    const double weight = std::exp(scores[index] - largest);
    total += weight;
    for (std::size_t i = 0; i < result.size(); ++i) {
      result[i] += weight * values[seen[index]][i];
    }
  }
  for (double& value : result) {
    value /= total;
  }
  return result;
}

double sink_of(const Heads& heads, int head) {
  return heads.sinks.empty() ? no_sink : heads.sinks[head];
}

/// One row of the op's input, as its heads are once they are prepared.
class InputRow {
 public:
  InputRow(const Heads& heads, std::span<const float> values, const Place& place)
      : heads_(heads), values_(values), place_(place), query_stride_(heads.gated ? 2 : 1) {}

  [[nodiscard]] Head query(int head) const {
    return rotated(head_at(head * query_stride_, heads_.query_norm), heads_.rope, place_);
  }
  [[nodiscard]] Head key(int head) const {
    return rotated(head_at(first_key() + head, heads_.key_norm), heads_.rope, place_);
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
  Place place_;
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

/// The positions that a row of a segment sees, of `length` in the cache.
std::vector<int> seen_by(const AttentionOp& op, const Batch& batch, const Segment& segment, int row,
                         int length, const Operands& rows) {
  const int position = segment.position + row;
  if (const IndexedMask* mask = op.indexed()) {
    const int full = (position + 1) / mask->span_tokens;
    std::vector<int> seen = positions_between(full * mask->span_tokens, position + 1);
    for (const float number : rows(mask->spans)[segment.first_row + row]) {
      const auto span = static_cast<int>(number);
      KAMERTON_ASSERT(span >= -1 && span < full);
      for (int token = 0; span >= 0 && token < mask->span_tokens; ++token) {
        seen.push_back(span * mask->span_tokens + token);
      }
    }
    return seen;
  }
  const bool causal = std::holds_alternative<CausalMask>(op.mask);
  const int media = op.sees_media_both_ways() ? batch.media_rows_after(segment.first_row + row) : 0;
  const int ahead = causal ? media : op.reach() > 0 ? op.reach() : length;
  return positions_between(oldest_seen(op, position), std::min(position + 1 + ahead, length));
}

/// The head with RoPE on its last elements.
Head with_rotated_end(Head head, const LatentAttentionOp& op, int position) {
  const auto end = head.end() - op.rope_width();
  std::ranges::copy(rotated({end, head.end()}, op.rope, position), end);
  return head;
}

/// One head's key for each entry of a latent cache.
Matrix decompressed_keys(const LatentAttentionOp& op, int head, const Matrix& entries) {
  Matrix transposed(op.plain_width(), Head(op.rank()));
  for (int row = 0; row < op.rank(); ++row) {
    const Head weights = decoded(op.key_up, head * op.rank() + row);
    for (int column = 0; column < op.plain_width(); ++column) {
      transposed[column][row] = weights[column];
    }
  }
  Matrix keys;
  for (const Head& entry : entries) {
    Head& key = keys.emplace_back();
    for (const Head& weights : transposed) {
      key.push_back(dot(weights, entry));
    }
    key.insert(key.end(), entry.begin() + op.rank(), entry.end());
  }
  return keys;
}

/// What an Index op caches for a row, once it has cached the tokens before.
Head index_entry(const IndexOp& op, const CachedHeads& cache, const Batch& batch, int row,
                 int position, Head key) {
  if ((position + 1) % op.span_tokens != 0) {
    return key;
  }
  const int first = position + 1 - op.span_tokens;
  const Matrix earlier = cache.load(first, position);
  for (std::size_t i = 0; i < key.size(); ++i) {
    for (int token = first; token < position; ++token) {
      key[i] += earlier[token][i];
    }
    key[i] /= op.span_tokens;
  }
  normalize(key, op.key_norm);
  return rotated(key, op.rope,
                 op.rope.axes.empty() ? Place{first} : batch.place_of_span(row, first));
}

}  // namespace

int oldest_seen(const AttentionOp& op, int position) {
  return op.lookback() > 0 ? std::max(0, position + 1 - op.lookback()) : 0;
}

void attention(const AttentionOp& op, const Batch& batch, const Operands& rows,
               const CacheView& keys, const CacheView& values, int threads) {
  const Rows input = rows(op.input);
  const int group = op.heads.queries / op.heads.kv;
  const std::size_t width = op.heads.width;
  for (const Segment& segment : op.cross() ? batch.memories : batch.segments) {
    const int length = segment.position + (op.cross() ? 0 : segment.rows);
    KAMERTON_ASSERT(!op.bidirectional() || segment.position == 0);
    const auto input_row = [&](int row) {
      const Place place = op.heads.rope.axes.empty() ? Place{segment.position + row}
                                                     : batch.place_of(segment.first_row + row);
      return InputRow(op.heads, input[segment.first_row + row], place);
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
        const std::vector<int> seen = seen_by(op, batch, segment, row, length, rows);
        for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
          Head result =
              attend(input_row(row).query(head), all_keys, all_values, seen,
                     op.heads.scale * op.heads.growth.at(position), sink_of(op.heads, head));
          input_row(row).gate(head, result);
          std::ranges::copy(result, &rows(op.output)[segment.first_row + row][head * width]);
        }
      });
    }
  }
}

void latent_attention(const LatentAttentionOp& op, const Segment& segment, const Operands& rows,
                      const CacheView& cache, int threads) {
  const CachedHeads cached(cache, segment, 0, op.rank() + op.rope_width());
  for (int row = 0; row < segment.rows; ++row) {
    Head entry = normalized(rows(op.latents)[segment.first_row + row], {});
    normalize(std::span(entry).first(op.rank()), op.norm);
    cached.store(segment.position + row, with_rotated_end(entry, op, segment.position + row));
  }
  const Matrix entries = cached.load(0, segment.position + segment.rows);
  parallel_for(op.heads(), threads, [&](int head) {
    const Matrix keys = decompressed_keys(op, head, entries);
    const std::int64_t width = op.value_width();
    const Matrix values = project({op.value_up.slice(head * width, width)}, entries, 1);
    for (int row = 0; row < segment.rows; ++row) {
      const int position = segment.position + row;
      const Rows queries{rows(op.queries)[segment.first_row + row],
                         op.plain_width() + op.rope_width()};
      const Head result =
          attend(with_rotated_end(normalized(queries[head], {}), op, position), keys, values,
                 positions_between(0, position + 1), op.scale * op.growth.at(position));
      std::ranges::copy(result, &rows(op.output)[segment.first_row + row][head * width]);
    }
  });
}

void choose_spans(const IndexOp& op, const Batch& batch, const Segment& segment,
                  const Operands& rows, const CacheView& cache, int threads) {
  const CachedHeads cached(cache, segment, 0, op.width());
  const auto heads = [&](int row) {
    return Rows{rows(op.input)[segment.first_row + row], op.width()};
  };
  for (int row = 0; row < segment.rows; ++row) {
    const int position = segment.position + row;
    cached.store(position, index_entry(op, cached, batch, segment.first_row + row, position,
                                       normalized(heads(row)[op.heads], {})));
  }
  const Matrix entries = cached.load(0, segment.position + segment.rows);
  parallel_for(segment.rows, threads, [&](int row) {
    const int position = segment.position + row;
    const Place place =
        op.rope.axes.empty() ? Place{position} : batch.place_of(segment.first_row + row);
    std::vector<double> scores((position + 1) / op.span_tokens);
    for (int head = 0; head < op.heads; ++head) {
      const Head query = rotated(normalized(heads(row)[head], op.query_norm), op.rope, place);
      for (std::size_t span = 0; span < scores.size(); ++span) {
        scores[span] += std::max(0.0, dot(query, entries[(span + 1) * op.span_tokens - 1]));
      }
    }
    std::vector<int> spans = positions_between(0, static_cast<int>(scores.size()));
    std::ranges::stable_sort(spans, std::greater(), [&](int span) { return scores[span]; });
    spans.resize(std::min<std::size_t>(spans.size(), op.budget));
    std::ranges::sort(spans);
    spans.resize(op.budget, -1);
    std::ranges::copy(spans, rows(op.output)[segment.first_row + row].begin());
  });
}

}  // namespace kamerton::reference
