#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>

#include "backends/conformance/compare.h"
#include "backends/conformance/heads.h"

namespace kamerton::conformance {
namespace {

using enum WeightFormat;
using enum RopePairing;
using enum PagedHeads::Half;

enum : ActivationId { input_id, output_id, lender_output_id, queries_id };
/// In a program that borrows nothing.
constexpr ActivationId spans_id = 2;

/// How RoPE's pairs are shared among the axes.
enum class Axes { none, sections, interleaved };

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
  int offset = 0;         ///< Of that second op's RoPE.
  int span_tokens = 0;    ///< If not 0, the mask is indexed.
  int budget = 0;
  bool both_ways = false;  ///< The batches have images, whose rows see each other.
  Axes axes = Axes::none;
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

/// One Attention op over several steps. Checks each step's output, then what the cache holds.
class AttentionTrial {
 public:
  explicit AttentionTrial(const AttentionShape& shape)
      : op_(make_op(shape)),
        budget_(shape.view.budget),
        with_media_(shape.view.both_ways || shape.view.axes != Axes::none),
        schedule_(random_, shape.traffic.histories, shape.traffic.steps, op_.window()),
        options_{schedule_.limits(), shape.cache},
        program_(make_program(shape.view)),
        pages_(program_, shape.cache, schedule_) {
    options_.limits.drafts = op_.sees_block() || op_.indexed() != nullptr || with_media_;
    for (int sequence = 0; sequence < schedule_.sequences(); ++sequence) {
      make_sequence(sequence);
    }
    for (int step = 0; step < schedule_.steps(); ++step) {
      make_media(step);
      make_input(step);
    }

    // An error in a score is the same relative error in its probability.
    const float output_noise =
        (query_noise(shape.cache) + angle_noise(schedule_)) * (score_spread + 1);

    const std::unique_ptr<Stage> stage = start(reference_variant());
    for (int step = 0; step < schedule_.steps(); ++step) {
      const std::vector<float> output = run_step(*stage, step);
      outputs_.push_back({program_.activations[output_id].width, output,
                          relative_noise(output, op_.heads.width, output_noise)});
    }
    for (const auto part : {key, value}) {
      const std::vector<float> heads = pages_.read_written(*stage, part);
      cache_[part] = {op_.heads.width, heads,
                      relative_noise(heads, op_.heads.width, 0x1p-10F + angle_noise(schedule_))};
    }
  }

  void check(const Variant& variant) const {
    const std::unique_ptr<Stage> stage = start(variant);
    std::vector<std::vector<float>> outputs(schedule_.steps());
    for (int step = 0; step < schedule_.steps(); ++step) {
      outputs[step] = run_step(*stage, step);
    }
    // A fault in the cache also spoils the outputs, so it is the one to report.
    expect_close("cached keys", pages_.read_written(*stage, key), cache_[key]);
    expect_close("cached values", pages_.read_written(*stage, value), cache_[value]);
    for (int step = 0; step < schedule_.steps(); ++step) {
      expect_close(schedule_.describe(step), outputs[step], outputs_[step]);
    }
  }

 private:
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
                                         : CausalMask{shape.view.window, shape.view.both_ways},
        .output = output_id};
    if (shape.view.span_tokens > 0) {
      op.mask = IndexedMask{spans_id, shape.view.span_tokens};
    }
    const auto pairs = static_cast<int>(op.heads.rope.frequencies.size());
    for (int pair = 0; shape.view.axes != Axes::none && pair < pairs; ++pair) {
      op.heads.rope.axes.push_back(static_cast<std::uint8_t>(
          shape.view.axes == Axes::sections ? pair * place_axes / pairs : pair % place_axes));
    }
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

  [[nodiscard]] Program make_program(const View& view) const {
    const int output_width = op_.heads.queries * op_.heads.width;
    Program program{{{"input", static_cast<int>(op_.input_width())}, {"output", output_width}},
                    {op_}};
    if (op_.indexed() != nullptr) {
      program.activations.push_back({"spans", budget_});
    }
    if (view.borrowed) {
      AttentionOp lender = op_;
      lender.cache.shared = 0;
      lender.output = lender_output_id;
      AttentionOp borrower = op_;
      borrower.cache = {.shared = 0, .borrowed = true};
      borrower.input = queries_id;
      borrower.heads.rope.offset = view.offset;
      program.activations.push_back({"lender's output", output_width});
      program.activations.push_back({"queries", output_width});
      program.ops = {lender, borrower};
    }
    return program;
  }

  /// Draws a sequence's keys and values as the cache should hold them, and pages its history.
  void make_sequence(int sequence) {
    for (const auto part : {key, value}) {
      std::vector<Head>& heads = heads_[part].emplace_back();
      for (int index = 0; index < schedule_.length(sequence) * op_.heads.kv; ++index) {
        heads.push_back(head_clear_of_ties(random_, pages_.format(part), op_.heads.width));
        pages_.put(part, sequence, index / op_.heads.kv, index % op_.heads.kv, heads.back());
      }
    }
  }

  /// A step's batch, with whatever media it has so far.
  [[nodiscard]] Batch batch_at(int step) const {
    const bool varies = op_.indexed() != nullptr || (with_media_ && !op_.bidirectional());
    Batch batch = varies ? batch_of_either_phase(schedule_, step) : schedule_.batch(step);
    batch.phase = op_.sees_block() ? Phase::decode : batch.phase;
    batch.media = media_[step];
    batch.places = places_[step];
    return batch;
  }

  /// Gives each segment images of its own: one that fills it, or one that starts it, another right
  /// after that and a third that ends it, or one in its middle. Every fourth step has no places.
  void make_media(int step) {
    std::vector<MediaRun>& runs = media_.emplace_back();
    std::vector<Place>& places = places_.emplace_back();
    if (!with_media_) {
      return;
    }
    const Batch batch = batch_at(step);
    for (int turn = step; const auto& segment : batch.segments) {
      const int first = segment.first_row;
      const int rows = segment.rows;
      const int fifth = rows / 5;
      if (batch.phase == Phase::decode) {
        runs.push_back({first + rows / 2, 1});
      } else if (turn % 3 == 0 || fifth == 0) {
        runs.push_back({first, rows});
      } else if (turn % 3 == 1) {
        runs.insert(
            runs.end(),
            {{first, 2 * fifth}, {first + 2 * fifth, fifth}, {first + rows - fifth, fifth}});
      } else {
        runs.push_back({first + fifth, 3 * fifth});
      }
      ++turn;
    }
    places.resize(step % 4 == 2 ? 0 : batch.rows());
    for (Place& place : places) {
      std::ranges::generate(place, [&] { return random_.below(schedule_.limits().context); });
    }
  }

  /// As many spans as the budget allows, at random, as an Index op would list them.
  std::vector<float> choose_spans(int position) {
    std::vector<int> spans = random_.permutation((position + 1) / op_.indexed()->span_tokens);
    spans.resize(std::min<std::size_t>(spans.size(), budget_));
    std::ranges::sort(spans);
    spans.resize(budget_, -1);
    return {spans.begin(), spans.end()};
  }

  /// A query that gives about half its weight to one position where kernels tend to slip, however
  /// deep the cache is. The positions just out of its view must get none.
  Head aimed_query(int sequence, const Batch& batch, int row, int kv_head) {
    const Segment& segment = batch.segment_of(row);
    const int position = segment.position + row - segment.first_row;
    const int ahead = op_.sees_media_both_ways() ? batch.media_rows_after(row) : 0;
    const int first = op_.lookback() > 0 ? std::max(0, position + 1 - op_.lookback()) : 0;
    const int newest = segment.position + segment.rows - 1;
    const int last = !op_.bidirectional() && !op_.sees_block() ? position + ahead
                     : op_.reach() > 0 ? std::min(position + op_.reach(), newest)
                                       : newest;
    int count = last - first + 1;
    int target = slippery_position(random_, first, last, schedule_.length(sequence));
    if (const IndexedMask* mask = op_.indexed()) {
      count = std::min(count, (budget_ + 1) * mask->span_tokens);
      const auto span =
          static_cast<int>(std::span(spans_.back()).last(budget_)[random_.below(budget_)]);
      if (span >= 0 && random_.below(3) > 0) {
        const int start = span * mask->span_tokens;
        target = slippery_position(random_, start, start + mask->span_tokens - 1,
                                   schedule_.length(sequence));
      }
    }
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
    spans_.emplace_back();
    const Batch batch = batch_at(step);
    for (std::size_t turn = 0; turn < schedule_.turns(step).size(); ++turn) {
      const int sequence = schedule_.turns(step)[turn].sequence;
      const Segment& segment = batch.segments[turn];
      for (int position = segment.position; position < segment.position + segment.rows;
           ++position) {
        const int row = segment.first_row + position - segment.position;
        const Place place = op_.heads.rope.axes.empty() ? Place{position} : batch.place_of(row);
        if (op_.indexed() != nullptr) {
          append(spans_.back(), choose_spans(position));
        }
        for (int head = 0; head < op_.heads.queries; ++head) {
          const Head query =
              aimed_query(sequence, batch, row, head / (op_.heads.queries / op_.heads.kv));
          append(input, undo_place(query, op_.heads.rope, op_.heads.query_norm, place));
          append(input, random_.values(op_.heads.gated ? op_.heads.width : 0));
        }
        const int first = position * op_.heads.kv;
        for (int index = first; index < first + op_.heads.kv; ++index) {
          append(input, undo_place(heads_[key][sequence][index], op_.heads.rope, op_.heads.key_norm,
                                   place));
        }
        for (int index = first; index < first + op_.heads.kv; ++index) {
          append(input, heads_[value][sequence][index]);
        }
        append(input, random_.values(op_.heads.head_gates ? op_.heads.queries : 0, 2));
      }
    }
  }

  [[nodiscard]] std::unique_ptr<Stage> start(const Variant& variant) const {
    std::unique_ptr<Stage> stage = variant.compile(program_, options_);
    pages_.install(*stage);
    return stage;
  }

  std::vector<float> run_step(Stage& stage, int step) const {
    const Batch batch = batch_at(step);
    if (op_.indexed() != nullptr) {
      stage.write(spans_id, spans_[step]);
    }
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

  Random random_;
  AttentionOp op_;
  int budget_;
  bool with_media_;  ///< Its batches have images and places, even if the op ignores one of those.
  Schedule schedule_;
  StageOptions options_;
  Program program_;
  PagedHeads pages_;
  /// By part, sequence, and then position and KV head.
  std::array<std::vector<std::vector<Head>>, 2> heads_;
  std::vector<std::vector<float>> spans_;
  std::vector<std::vector<MediaRun>> media_;
  std::vector<std::vector<Place>> places_;
  std::vector<std::vector<float>> inputs_;
  std::vector<Expected> outputs_;
  std::array<Expected, 2> cache_;
};

/// Each sequence comes whole, as bidirectional attention needs.
Traffic whole_traffic(Size size) {
  return {std::vector<int>(10),
          {{{0, 1}},
           {{1, size == Size::full ? 300 : 70}},
           {{2, 64}, {3, 1}, {4, 65}, {5, 2}, {6, 17}},
           {{7, 1}, {8, 1}},
           {{9, 5}}}};
}

/// Prompts with and without a history, and decode batches with tentative segments.
Traffic image_traffic(Size size) {
  const int prompt = size == Size::full ? 300 : 75;
  return {{0, 50, 0, 127},
          {{{0, prompt}},
           {{1, prompt}},
           {{2, 90}, {3, 10}},
           {{0, 1}},
           {{3, 1}, {0, 17}, {1, 3}, {2, 33}},
           {{1, 5}, {2, 1}, {3, 2}},
           {{3, 2}},
           {{0, 1}},
           {{2, 6}},
           decode_step(4)}};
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
  add("borrowed_offset", mixed, {128, 2, 4, {}, halves, true}, {.borrowed = true, .offset = 3});
  add("indexed", mixed, {64, 2, 3}, {.span_tokens = 4, .budget = 5});
  add("indexed", mixed, {80, 1, 1}, {.span_tokens = 1, .budget = 70});
  add("indexed", mixed, {128, 1, 4, {q8_0, q4_0}, halves, true}, {.span_tokens = 16, .budget = 3});
  add("indexed_deep", deep, {64, 1, 6, {q4_0, q8_0}}, {.span_tokens = 4, .budget = 37});
  add("indexed_gated_deep", deep, {256, 2, 12, {}, halves, true, 192},
      {.gated = true, .span_tokens = 4, .budget = size == Size::full ? 512 : 64});
  const Traffic images = image_traffic(size);
  add("axes", images, {128, 2, 4, {}, halves}, {.axes = Axes::sections});
  add("axes", images, {64, 1, 3, {q8_0, q8_0}}, {.axes = Axes::interleaved});
  add("axes_gated", images, {256, 1, 4, {}, halves, true, 192},
      {.gated = true, .axes = Axes::interleaved});
  add("media", images, {256, 2, 2, {}, halves, true}, {.both_ways = true});
  add("media", images, {512, 1, 4, {}, halves, true}, {.value_norm = true, .both_ways = true});
  add("media", images, {64, 2, 1, {q8_0, q4_0}}, {.both_ways = true});
  add("media_window_20", images, {256, 1, 2, {}, halves, true}, {.window = 20, .both_ways = true});
  add("media_borrowed_window_100", images, {256, 1, 8, {}, halves, true},
      {.window = 100, .borrowed = true, .both_ways = true});
  add("media_borrowed", images, {512, 1, 2, {}, halves, true},
      {.borrowed = true, .both_ways = true});
  const Traffic whole = whole_traffic(size);
  add("bidirectional", whole, {32, 3, 1, {}, adjacent, false, 32}, {.bidirectional = true});
  add("bidirectional", whole, {64, 2, 1, {}, adjacent, false, 64}, {.bidirectional = true});
  add("bidirectional", whole, {128, 1, 2, {q8_0, q8_0}, halves, true}, {.bidirectional = true});
  add("bidirectional", whole, {72, 2, 1, {}, adjacent, false, 72}, {.bidirectional = true});
  add("bidirectional_axes", whole, {72, 2, 1, {}, halves},
      {.bidirectional = true, .axes = Axes::sections});
  add("bidirectional_axes", whole, {64, 2, 1, {}, adjacent, true},
      {.bidirectional = true, .value_norm = true, .axes = Axes::sections});
  const Traffic long_whole{{0, 0}, {{{0, 129}, {1, size == Size::full ? 577 : 3}}}};
  add("bidirectional_long", long_whole, {72, 1, 1, {}, halves}, {.bidirectional = true});
  add("bidirectional_long", long_whole, {32, 2, 3, {}, halves, true}, {.bidirectional = true});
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
