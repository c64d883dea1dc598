// Index and its cache. Rounding may reorder spans whose scores are close, so a choice is judged by
// its scores, and not compared with the reference's.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/conformance/compare.h"
#include "backends/conformance/heads.h"
#include "formats/quant/encode.h"

namespace kamerton::conformance {
namespace {

using enum WeightFormat;

enum : ActivationId { input_id, output_id };

/// Whether batches give places, and whether the op's RoPE has the axes to use them.
enum class Places { none, ignored, used };

struct IndexShape {
  int heads = 0;
  int width = 0;
  int rotated = 0;
  int span_tokens = 0;
  int budget = 0;
  WeightFormat cache = f16;
  RopePairing pairing = RopePairing::halves;
  Places places = Places::none;
  Traffic traffic;
};

Rope rope_of(const IndexShape& shape) {
  Rope rope = make_rope(shape.pairing, shape.rotated / 2);
  for (int pair = 0; shape.places == Places::used && pair < shape.rotated / 2; ++pair) {
    rope.axes.push_back(static_cast<std::uint8_t>(pair % place_axes));
  }
  return rope;
}

/// Each axis differs from the others, from the position and from the neighbouring tokens'.
Place scattered_place(int position) {
  return {position / 2 + position % 3, position * 5 % 37, position - position % 7 / 2};
}

/// What rounding could make of a span's score.
struct Score {
  float least = 0;
  float most = 0;
};

/// Says what is wrong with a row of the output, or nothing.
std::string judge(std::span<const float> row, std::span<const Score> scores) {
  const std::size_t count = std::min(row.size(), scores.size());
  std::vector<bool> chosen(scores.size());
  for (std::size_t slot = 0; slot < row.size(); ++slot) {
    const float span = row[slot];
    const bool listed = span > (slot > 0 ? row[slot - 1] : -1) && span == std::floor(span) &&
                        span < static_cast<float>(scores.size());
    if (slot < count ? !listed : span != -1) {
      return fmt::format("slot {} holds {}, with {} spans full", slot, span, scores.size());
    }
    if (slot < count) {
      chosen[static_cast<std::size_t>(span)] = true;
    }
  }
  for (std::size_t left = 0; left < scores.size(); ++left) {
    for (std::size_t slot = 0; slot < count && !chosen[left]; ++slot) {
      const auto taken = static_cast<std::size_t>(row[slot]);
      if (left < taken ? scores[left].least >= scores[taken].most
                       : scores[left].least > scores[taken].most) {
        return fmt::format("it takes span {} ({:.4g}) and leaves {} ({:.4g})", taken,
                           scores[taken].most, left, scores[left].least);
      }
    }
  }
  return {};
}

class IndexTrial {
 public:
  explicit IndexTrial(const IndexShape& shape)
      : op_{.input = input_id,
            .heads = shape.heads,
            .query_norm = random_.norm(shape.width),
            .key_norm = random_.norm(shape.width),
            .rope = rope_of(shape),
            .span_tokens = shape.span_tokens,
            .budget = shape.budget,
            .output = output_id},
        with_places_(shape.places != Places::none),
        schedule_(random_, shape.traffic.histories, shape.traffic.steps),
        options_{schedule_.limits(), {shape.cache, shape.cache}},
        program_{{{"input", (shape.heads + 1) * shape.width}, {"output", shape.budget}}, {op_}},
        pages_(program_, options_.cache, schedule_) {
    options_.limits.drafts = true;
    for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
      make_sequence(sequence);
    }
    for (int step = 0; step < schedule_.steps(); ++step) {
      make_input(step);
    }
    const std::unique_ptr<Stage> stage = reference_variant().compile(program_, options_);
    play(*stage);
    const std::vector<float> written = pages_.read_written(*stage, PagedHeads::key);
    cache_ = {op_.width(), written,
              relative_noise(written, op_.width(), 0x1p-10F + angle_noise(schedule_))};
    std::vector<std::vector<float>> keys(schedule_.sequences());
    for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
      keys[sequence] = pages_.read(*stage, PagedHeads::key, sequence);
    }
    for (Row& row : rows_) {
      score(row, keys[row.sequence]);
    }
  }

  void check(const Variant& variant) const {
    const std::unique_ptr<Stage> stage = variant.compile(program_, options_);
    const std::vector<float> outputs = play(*stage);
    expect_close("cached keys", pages_.read_written(*stage, PagedHeads::key), cache_);
    for (std::size_t index = 0; const Row& row : rows_) {
      const std::string fault =
          judge(std::span(outputs).subspan(index++ * op_.budget, op_.budget), row.scores);
      if (!fault.empty()) {
        throw Mismatch("{}, position {}: {}", schedule_.describe(row.step), row.position, fault);
      }
    }
  }

 private:
  struct Row {
    int step = 0;
    int sequence = 0;
    int position = 0;
    std::vector<Head> queries;  ///< Normalised and rotated.
    std::vector<Score> scores;
  };

  /// As the op sees it.
  [[nodiscard]] Place place_at(int position) const {
    return op_.rope.axes.empty() ? Place{position} : scattered_place(position);
  }

  [[nodiscard]] Head rounded(const Head& head) const {
    std::vector<std::byte> bytes(packed_bytes(options_.cache.keys, head.size()));
    encode_weights(options_.cache.keys, head, bytes);
    Head result(head.size());
    decode_weights(options_.cache.keys, bytes, result);
    return result;
  }

  /// Draws what the cache should hold. A span's last input is what its mean then lacks.
  void make_sequence(int sequence) {
    std::vector<Head>& keys = keys_.emplace_back();
    for (int position = 0; position < schedule_.length(sequence); ++position) {
      Head key = head_clear_of_ties(random_, options_.cache.keys, op_.width());
      pages_.put(PagedHeads::key, sequence, position, 0, key);
      if (const int first = position + 1 - op_.span_tokens; first % op_.span_tokens == 0) {
        key = undo_place(key, op_.rope, op_.key_norm, place_at(first));
        for (int token = first; token < position; ++token) {
          std::ranges::transform(key, rounded(keys[token]), key.begin(), std::minus());
        }
      }
      keys.push_back(std::move(key));
    }
  }

  /// In every seventh row the queries are zeros, so that all the spans tie.
  void add_queries(Row& row, std::vector<float>& input) {
    for (int head = 0; head < op_.heads; ++head) {
      Head query = random_.values(op_.width(), rows_.size() % 7 == 0 ? 0 : 1);
      const Head raw = undo_place(query, op_.rope, op_.query_norm, place_at(row.position));
      append(input, raw);
      const float factor = 3 / std::hypot(root_mean_square(raw), std::sqrt(op_.query_norm.epsilon));
      std::ranges::for_each(query, [&](float& value) { value *= factor; });
      row.queries.push_back(std::move(query));
    }
  }

  void add_places(int position) {
    const int first = position - position % op_.span_tokens;
    const auto [time, height, width] = scattered_place(first);
    places_.back().push_back(scattered_place(position));
    span_shifts_.back().push_back({time - first, height - first, width - first});
  }

  void make_input(int step) {
    places_.emplace_back();
    span_shifts_.emplace_back();
    std::vector<float>& input = inputs_.emplace_back();
    for (std::size_t turn = 0; turn < schedule_.turns(step).size(); ++turn) {
      const int sequence = schedule_.turns(step)[turn].sequence;
      const Segment& segment = schedule_.batch(step).segments[turn];
      for (int index = 0; index < segment.rows; ++index) {
        Row& row = rows_.emplace_back(Row{step, sequence, segment.position + index});
        add_queries(row, input);
        append(input, keys_[sequence][row.position]);
        if (with_places_) {
          add_places(row.position);
        }
      }
    }
  }

  void score(Row& row, std::span<const float> keys) const {
    const std::size_t width = op_.width();
    const float margin = 6 * (query_noise(options_.cache) + angle_noise(schedule_)) *
                         std::sqrt(static_cast<float>(width) / static_cast<float>(op_.heads));
    for (int last = op_.span_tokens - 1; last <= row.position; last += op_.span_tokens) {
      const std::span<const float> key = keys.subspan(last * width, width);
      Score& score = row.scores.emplace_back();
      for (const Head& query : row.queries) {
        const float product = std::inner_product(query.begin(), query.end(), key.begin(), 0.0F);
        const float error = margin * root_mean_square(query) * root_mean_square(key);
        score.least += std::max(0.0F, product - error);
        score.most += std::max(0.0F, product + error);
      }
    }
  }

  /// The rows of all the steps.
  std::vector<float> play(Stage& stage) const {
    pages_.install(stage);
    std::vector<float> outputs;
    for (int step = 0; step < schedule_.steps(); ++step) {
      Batch batch = batch_of_either_phase(schedule_, step);
      batch.places = places_[step];
      batch.span_shifts = span_shifts_[step];
      append(outputs, run_mixer(stage, program_, batch, inputs_[step]));
    }
    return outputs;
  }

  Random random_;
  IndexOp op_;
  bool with_places_;
  Schedule schedule_;
  StageOptions options_;
  Program program_;
  PagedHeads pages_;
  std::vector<std::vector<Head>> keys_;  ///< The inputs, by sequence and position.
  std::vector<std::vector<float>> inputs_;
  std::vector<std::vector<Place>> places_;  ///< By step, as are the next.
  std::vector<std::vector<Place>> span_shifts_;
  std::vector<Row> rows_;
  Expected cache_;
};

}  // namespace

void add_index_cases(std::vector<Case>& cases, Size size) {
  const auto add = [&](std::string_view kind, const Traffic& traffic, IndexShape shape) {
    shape.traffic = traffic;
    const std::string name = fmt::format("{}_h{}_w{}_span{}_{}", kind, shape.heads, shape.width,
                                         shape.span_tokens, format_info(shape.cache).name);
    cases.push_back(make_case<IndexTrial>("Index", name, shape));
  };
  const Traffic mixed = mixed_traffic(size);
  const Traffic deep = deep_traffic(size);
  add("mixed", mixed, {4, 128, 64, 4, 8});
  add("mixed", mixed, {1, 24, 24, 2, 45, f16, RopePairing::adjacent});
  add("mixed", mixed, {3, 64, 32, 1, 70, q8_0});
  add("mixed", mixed, {8, 32, 16, 16, 3, q4_0});
  add("places", mixed, {4, 128, 64, 4, 8, f16, RopePairing::halves, Places::used});
  add("places", mixed, {2, 32, 24, 16, 3, q8_0, RopePairing::adjacent, Places::used});
  add("places_ignored", mixed, {2, 64, 32, 4, 8, f16, RopePairing::halves, Places::ignored});
  add("crowded", crowded_traffic(size == Size::full ? 65 : 18), {2, 64, 64, 4, 6});
  add("deep", deep, {4, 128, 64, 4, size == Size::full ? 512 : 64});
  add("deep", deep, {16, 128, 64, 4, 37, q8_0});
  // A GPU divides this many spans among its blocks, and scores the longest a few rows at a time.
  add("long", {{9000, 30}, {{{0, 1}}, decode_step(2), {{1, 1}, {0, 6}}}}, {2, 32, 16, 1, 2048});
  add("wide_budget", {{20000}, {{{0, 1}}, {{0, 3}}}}, {1, 32, 16, 1, 4096});
  if (size == Size::full) {
    add("longest", {{262100, 5}, {{{1, 3}, {0, 40}}, decode_step(2)}}, {2, 32, 16, 1, 96});
  }
}

}  // namespace kamerton::conformance
