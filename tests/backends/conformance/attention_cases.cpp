#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <map>

#include "backends/conformance/compare.h"
#include "backends/conformance/sequences.h"
#include "backends/conformance/suite.h"
#include "formats/quant/encode.h"

namespace kamerton::conformance {
namespace {

using enum WeightFormat;
using enum RopePairing;
using Head = std::vector<float>;

enum : ActivationId { input_id, output_id, lender_output_id, queries_id };

constexpr PageId spare_page = 0;
/// The root mean square of the scores: sharp enough that a few positions decide each output.
constexpr float score_spread = 2;

struct View {
  int window = 0;  ///< Or the reach, if it is bidirectional.
  bool gated = false;
  bool bidirectional = false;
  bool block = false;
  bool head_gates = false;
  bool value_norm = false;
  bool growth = false;
  bool sinks = false;
  bool borrowed = false;  ///< A second op gives the output, from the cache that the first fills.
};

struct AttentionShape {
  int head_width = 0;
  int kv_heads = 0;
  int group = 0;
  CacheFormats cache;
  RopePairing pairing = adjacent;
  bool norms = false;
  int unrotated = 0;  ///< Elements at the end of each head that RoPE leaves alone.
  float magnitude = 1;
  Traffic traffic;
  View view;
};

/// A head whose values lie off `format`'s grid but well clear of its rounding ties, so that every
/// sound way to compute it leaves the same levels in the cache.
Head head_clear_of_ties(Random& random, WeightFormat format, int width) {
  const int top = format == q4_0 ? 8 : 127;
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

/// An input that the norm and RoPE turn into a multiple of `head`.
Head undo_position(Head head, const Rope& rope, const std::optional<RmsNorm>& norm, int position) {
  const std::size_t pairs = rope.frequencies.size();
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    float& first = head[rope.pairing == adjacent ? 2 * pair : pair];
    float& second = head[rope.pairing == adjacent ? 2 * pair + 1 : pair + pairs];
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

/// One Attention op over several steps. Checks each step's output, then what the cache holds.
class AttentionTrial {
 public:
  explicit AttentionTrial(const AttentionShape& shape)
      : op_(make_op(shape)),
        group_(op_.window() > 0 ? CacheGroup::windowed : CacheGroup::full),
        schedule_(random_, shape.traffic.histories, shape.traffic.steps, op_.window()),
        options_{schedule_.limits(), shape.cache},
        program_(make_program(shape.view.borrowed)),
        page_bytes_(CacheLayout(program_, shape.cache).slot_bytes(group_)) {
    options_.limits.drafts = op_.sees_block();
    for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
      make_sequence(sequence);
    }
    for (int step = 0; step < schedule_.steps(); ++step) {
      make_input(step);
    }

    // Queries and probabilities may be rounded to 8 bits beside a quantised cache, and otherwise
    // to 16. An error in a score is the same relative error in its probability.
    const bool quantized = shape.cache.keys != f16 || shape.cache.values != f16;
    const float rounding = quantized ? 2 * eight_bit_noise : 0x1p-10F;
    // A float holds a RoPE angle to about 2^-24 of its size, which is up to the position.
    const float angle_noise = 0x1p-23F * static_cast<float>(schedule_.limits().context);
    const float output_noise = (rounding + angle_noise) * (score_spread + 1);

    const std::unique_ptr<Stage> stage = start(reference_variant());
    for (int step = 0; step < schedule_.steps(); ++step) {
      const std::vector<float> output = run_step(*stage, step);
      outputs_.push_back({program_.activations[output_id].width, output,
                          relative_noise(output, op_.heads.width, output_noise)});
    }
    for (const Part part : {key, value}) {
      const std::vector<float> heads = cached_heads(*stage, part);
      cache_[part] = {op_.heads.width, heads,
                      relative_noise(heads, op_.heads.width, 0x1p-10F + angle_noise)};
    }
  }

  void check(const Variant& variant) const {
    const std::unique_ptr<Stage> stage = start(variant);
    std::vector<std::vector<float>> outputs(schedule_.steps());
    for (int step = 0; step < schedule_.steps(); ++step) {
      outputs[step] = run_step(*stage, step);
    }
    // A fault in the cache also spoils the outputs, so it is the one to report.
    expect_close("cached keys", cached_heads(*stage, key), cache_[key]);
    expect_close("cached values", cached_heads(*stage, value), cache_[value]);
    for (int step = 0; step < schedule_.steps(); ++step) {
      expect_close(schedule_.describe(step), outputs[step], outputs_[step]);
    }
  }

 private:
  enum Part { key, value };

  AttentionOp make_op(const AttentionShape& shape) {
    const int width = shape.head_width;
    AttentionOp op{
        .input = input_id,
        .heads = {.queries = shape.kv_heads * shape.group,
                  .kv = shape.kv_heads,
                  .width = width,
                  .rope = make_rope(shape.pairing, (width - shape.unrotated) / 2, shape.magnitude),
                  .scale = score_spread / std::sqrt(static_cast<float>(width)),
                  .gated = shape.view.gated,
                  .head_gates = shape.view.head_gates,
                  .growth = {.rate = shape.view.growth ? 0.1F : 0, .period = 63}},
        .mask = shape.view.bidirectional ? Mask(BidirectionalMask{shape.view.window})
                : shape.view.block       ? Mask(BlockMask{shape.view.window})
                                         : CausalMask{shape.view.window},
        .output = output_id};
    if (shape.norms) {
      op.heads.query_norm = random_.norm(width);
      op.heads.key_norm = random_.norm(width);
    }
    if (shape.view.value_norm) {
      op.heads.value_epsilon = 0.05F;
    }
    if (shape.view.sinks) {
      // From no weight to most of it.
      op.heads.sinks = random_.values(op.heads.queries, 2 * score_spread);
    }
    return op;
  }

  [[nodiscard]] Program make_program(bool borrows) const {
    const int output_width = op_.heads.queries * op_.heads.width;
    Program program{{{"input", static_cast<int>(op_.input_width())}, {"output", output_width}},
                    {op_}};
    if (borrows) {
      AttentionOp lender = op_;
      lender.cache.shared = 0;
      lender.output = lender_output_id;
      AttentionOp borrower = op_;
      borrower.cache = {.shared = 0, .borrowed = true};
      borrower.input = queries_id;
      program.activations.push_back({"lender's output", output_width});
      program.activations.push_back({"queries", output_width});
      program.ops = {lender, borrower};
    }
    return program;
  }

  [[nodiscard]] WeightFormat format(Part part) const {
    return part == key ? options_.cache.keys : options_.cache.values;
  }

  [[nodiscard]] std::span<std::byte> slot(std::span<std::byte> page, Part part, int kv_head,
                                          int position) const {
    const std::size_t bytes = packed_bytes(format(part), op_.heads.width);
    const std::size_t start = part == key ? 0 : page_bytes_ - bytes * op_.heads.kv * page_tokens;
    return page.subspan(start + (kv_head * page_tokens + position % page_tokens) * bytes, bytes);
  }

  /// Draws a sequence's keys and values as the cache should hold them, and pages its history.
  void make_sequence(int sequence) {
    for (const Part part : {key, value}) {
      std::vector<Head>& heads = heads_[part].emplace_back();
      for (int index = 0; index < schedule_.length(sequence) * op_.heads.kv; ++index) {
        heads.push_back(head_clear_of_ties(random_, format(part), op_.heads.width));
        if (const int position = index / op_.heads.kv; position < schedule_.history(sequence)) {
          std::vector<std::byte>& page =
              history_[schedule_.pages(sequence)[position / page_tokens]];
          if (page.empty()) {
            page = stale_page(page_bytes_);
          }
          encode_weights(format(part), heads.back(),
                         slot(page, part, index % op_.heads.kv, position));
        }
      }
    }
  }

  /// A query that gives about half its weight to one position where kernels tend to slip, however
  /// deep the cache is. The positions just out of its view must get none.
  Head aimed_query(int sequence, const Segment& segment, int position, int kv_head) {
    const int first = op_.lookback() > 0 ? std::max(0, position + 1 - op_.lookback()) : 0;
    const int newest = segment.position + segment.rows - 1;
    const int last = std::holds_alternative<CausalMask>(op_.mask) ? position
                     : op_.reach() > 0 ? std::min(position + op_.reach(), newest)
                                       : newest;
    const int count = last - first + 1;
    const int page_start = (first + random_.below(count)) / page_tokens * page_tokens;
    const std::array targets{first,    first - 1,  last,           last - 1,
                             last + 1, page_start, page_start - 1, first + random_.below(count)};
    const int target =
        std::clamp(targets[random_.below(targets.size())], 0, schedule_.length(sequence) - 1);
    const Head& aim = heads_[key][sequence][target * op_.heads.kv + kv_head];
    const float score = std::log(static_cast<float>(count)) + score_spread;
    const float pull = score / (op_.heads.scale * static_cast<float>(op_.heads.width));
    Head query = random_.values(op_.heads.width, 0.85F);
    for (std::size_t i = 0; i < query.size(); ++i) {
      query[i] += pull * aim[i];
    }
    return query;
  }

  void make_input(int step) {
    std::vector<float>& input = inputs_.emplace_back();
    for (std::size_t turn = 0; turn < schedule_.turns(step).size(); ++turn) {
      const int sequence = schedule_.turns(step)[turn].sequence;
      const Segment& segment = schedule_.batch(step).segments[turn];
      for (int position = segment.position; position < segment.position + segment.rows;
           ++position) {
        for (int head = 0; head < op_.heads.queries; ++head) {
          const Head query =
              aimed_query(sequence, segment, position, head / (op_.heads.queries / op_.heads.kv));
          append(input, undo_position(query, op_.heads.rope, op_.heads.query_norm, position));
          append(input, random_.values(op_.heads.gated ? op_.heads.width : 0));
        }
        const int first = position * op_.heads.kv;
        for (int index = first; index < first + op_.heads.kv; ++index) {
          append(input, undo_position(heads_[key][sequence][index], op_.heads.rope,
                                      op_.heads.key_norm, position));
        }
        for (int index = first; index < first + op_.heads.kv; ++index) {
          append(input, heads_[value][sequence][index]);
        }
        append(input, random_.values(op_.heads.head_gates ? op_.heads.queries : 0, 2));
      }
    }
  }

  /// A stage that holds the histories, half of them by way of a copy, and NaN everywhere else.
  [[nodiscard]] std::unique_ptr<Stage> start(const Variant& variant) const {
    std::unique_ptr<Stage> stage = variant.compile(program_, options_);
    const std::vector<std::byte> stale = stale_page(page_bytes_);
    for (PageId page = options_.limits.pages - 1; page >= 0; --page) {
      const auto found = history_.find(page);
      const bool copied = page % 2 == 1;
      stage->import_slot({group_, copied ? spare_page : page},
                         found == history_.end() ? stale : found->second);
      if (copied) {
        stage->copy_slot(group_, {spare_page, page});
      }
    }
    return stage;
  }

  std::vector<float> run_step(Stage& stage, int step) const {
    Batch batch = schedule_.batch(step);
    batch.phase = op_.sees_block() ? Phase::decode : Phase::prompt;
    if (program_.ops.size() > 1) {
      // The borrower's queries are the lender's backwards, so that its output differs.
      std::vector<float> queries;
      for (auto row = inputs_[step].begin(); row != inputs_[step].end(); row += op_.input_width()) {
        std::reverse_copy(row, row + program_.activations[queries_id].width,
                          std::back_inserter(queries));
      }
      stage.write(queries_id, queries);
    }
    std::vector<float> outputs = run_mixer(stage, program_, batch, inputs_[step]);
    if (program_.ops.size() > 1) {
      append(outputs, read_rows(stage, lender_output_id, batch.rows(),
                                program_.activations[lender_output_id].width));
    }
    return outputs;
  }

  /// One row per head, by sequence, position and KV head, from the pages that the steps wrote.
  std::vector<float> cached_heads(Stage& stage, Part part) const {
    std::vector<float> heads;
    std::vector<std::byte> page(page_bytes_);
    for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
      const int first = schedule_.history(sequence) / page_tokens * page_tokens;
      for (int position = first; position < schedule_.length(sequence); ++position) {
        if (position % page_tokens == 0) {
          stage.export_slot({group_, schedule_.pages(sequence)[position / page_tokens]}, page);
        }
        for (int kv_head = 0; kv_head < op_.heads.kv; ++kv_head) {
          heads.resize(heads.size() + op_.heads.width);
          decode_weights(format(part), slot(page, part, kv_head, position),
                         std::span(heads).last(op_.heads.width));
        }
      }
    }
    return heads;
  }

  Random random_;
  AttentionOp op_;
  CacheGroup group_;
  Schedule schedule_;
  StageOptions options_;
  Program program_;
  std::size_t page_bytes_;
  /// By part, sequence, and then position and KV head.
  std::array<std::vector<std::vector<Head>>, 2> heads_;
  std::map<PageId, std::vector<std::byte>> history_;
  std::vector<std::vector<float>> inputs_;
  std::vector<Expected> outputs_;
  std::array<Expected, 2> cache_;
};

/// Prompts and generation, alone and mixed, starting and ending on both sides of page edges.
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

/// Each sequence comes whole, as bidirectional attention needs.
Traffic whole_traffic(Size size) {
  return {std::vector<int>(10),
          {{{0, 1}},
           {{1, size == Size::full ? 300 : 70}},
           {{2, 64}, {3, 1}, {4, 65}, {5, 2}, {6, 17}},
           {{7, 1}, {8, 1}},
           {{9, 5}}}};
}

}  // namespace

void add_attention_cases(std::vector<Case>& cases, Size size) {
  const auto add = [&](std::string_view kind, const Traffic& traffic, AttentionShape shape,
                       View view = {}) {
    shape.traffic = traffic;
    shape.view = view;
    const std::string name =
        fmt::format("{}_w{}_g{}_{}_{}", kind, shape.head_width, shape.group,
                    format_info(shape.cache.keys).name, format_info(shape.cache.values).name);
    cases.push_back(make_case<AttentionTrial>("Attention", name, shape));
  };
  const Traffic mixed = mixed_traffic(size);
  add("mixed", mixed, {64, 3, 3});
  add("mixed", mixed, {64, 2, 1, {}, halves, true});
  add("mixed", mixed, {64, 1, 16, {}, adjacent, false, 32});
  add("mixed", mixed, {80, 2, 4, {}, halves, true, 48});
  add("mixed", mixed, {80, 1, 1});
  add("mixed", mixed, {128, 2, 4});
  add("mixed", mixed, {128, 1, 5, {}, halves, true, 0, 1.2F});
  add("mixed", mixed, {128, 2, 6, {}, halves});
  add("mixed", mixed, {256, 1, 8, {}, halves, true, 192, 1.1F});
  add("mixed", mixed, {64, 2, 3, {q8_0, q8_0}});
  add("mixed", mixed, {128, 1, 8, {q8_0, q8_0}, halves, true});
  add("mixed", mixed, {256, 2, 1, {q8_0, q4_0}, adjacent, true});
  add("mixed", mixed, {64, 1, 5, {q4_0, q4_0}, halves, false, 16});
  add("mixed", mixed, {128, 2, 4, {q4_0, q4_0}, adjacent, true});
  add("mixed", mixed, {128, 1, 6, {q8_0, f16}, halves});
  add("mixed", mixed, {64, 2, 4, {f16, q8_0}});
  add("mixed", mixed, {64, 1, 3, {q4_0, f16}});

  const Traffic deep = deep_traffic(size);
  add("deep", deep, {128, 2, 4});
  add("deep", deep, {64, 1, 6, {q8_0, q8_0}, halves, true});
  add("deep", deep, {256, 1, 3, {q4_0, q4_0}, halves});
  add("crowded", crowded_traffic(size == Size::full ? 65 : 18), {64, 2, 4});

  add("gated", mixed, {256, 2, 4, {}, halves, true, 192}, {.gated = true});
  add("gated", mixed, {64, 1, 3, {q8_0, q8_0}, halves, true, 48}, {.gated = true});
  add("gated", mixed, {128, 1, 6, {}, halves, true, 96}, {.gated = true});
  add("gated_deep", deep, {256, 1, 6, {}, halves, true, 192}, {.gated = true});
  add("window_7", mixed, {64, 2, 2}, {7});
  add("window_64", mixed, {128, 1, 4, {q8_0, q4_0}}, {64});
  add("window_100", mixed, {256, 1, 4, {}, halves, true}, {100});
  add("window_512", deep, {128, 2, 4}, {512});
  add("window_33_gated", crowded_traffic(18), {64, 1, 2}, {33, true});
  add("sinks", mixed, {64, 2, 8, {}, halves}, {.sinks = true});
  add("sinks_deep", deep, {128, 1, 3, {q8_0, q8_0}}, {.sinks = true});
  add("sinks_window_128", deep, {64, 1, 8, {}, halves}, {.window = 128, .sinks = true});
  add("growth", mixed, {128, 2, 4}, {.growth = true});
  add("head_gates", mixed, {128, 2, 4, {}, halves, true}, {.head_gates = true});
  add("head_gates_deep", deep, {64, 1, 12}, {.head_gates = true});
  add("value_norm", mixed, {256, 2, 2, {}, halves, true}, {.window = 100, .value_norm = true});
  add("value_norm", mixed, {64, 1, 3, {q8_0, q4_0}}, {.value_norm = true});
  add("value_norm", mixed, {512, 2, 8, {}, halves, true}, {.value_norm = true});
  add("mixed", mixed, {512, 1, 3, {q8_0, q4_0}, halves, true});
  add("mixed", mixed, {384, 1, 2, {}, adjacent, false, 128});
  add("deep", deep, {512, 1, 4, {}, halves, true});
  add("borrowed", mixed, {128, 2, 4, {q8_0, q8_0}, halves, true}, {.borrowed = true});
  add("borrowed_window_100", mixed, {256, 1, 8, {}, halves, true},
      {.window = 100, .borrowed = true});
  add("borrowed_deep", deep, {512, 1, 4, {}, halves, true}, {.borrowed = true});
  const Traffic whole = whole_traffic(size);
  add("bidirectional", whole, {32, 3, 1, {}, adjacent, false, 32}, {.bidirectional = true});
  add("bidirectional", whole, {64, 2, 1, {}, adjacent, false, 64}, {.bidirectional = true});
  add("bidirectional", whole, {128, 1, 2, {q8_0, q8_0}, halves, true}, {.bidirectional = true});
  add("reach_3", whole, {32, 3, 1, {}, halves}, {.window = 3, .bidirectional = true});
  add("reach_64", whole, {64, 2, 1, {}, halves}, {.window = 64, .bidirectional = true});
  add("reach_40", whole, {256, 1, 3, {}, halves, true}, {.window = 40, .bidirectional = true});
  const Traffic blocks = block_traffic();
  add("block", blocks, {128, 2, 4, {}, halves, true}, {.block = true});
  add("block_window_3", blocks, {64, 1, 16, {}, halves, true}, {.window = 3, .block = true});
  add("block_window_590", blocks, {128, 1, 4, {q8_0, q4_0}}, {.window = 590, .block = true});
  if (size == Size::full) {
    add("long_window_200", {{0}, {{{0, 600}}, {{0, 300}}}}, {128, 1, 2, {}, halves}, {200});
    add("long", {{0}, {{{0, 600}}, {{0, 300}}, {{0, 64}}, {{0, 65}}}}, {128, 1, 3, {}, halves});
    add("wide", {{500, 0}, {{{0, 1}}, {{1, 70}}, decode_step(2)}}, {128, 8, 4});
  }
}

}  // namespace kamerton::conformance
