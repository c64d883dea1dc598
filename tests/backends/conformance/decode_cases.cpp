// The promises of Phase::decode: a row's logits are the same bits, whatever runs beside it and
// whatever drafts were rejected before it. Each device is held to itself, one row at a time.

#include <algorithm>
#include <cmath>

#include "backends/conformance/models.h"
#include "base/arithmetic.h"

namespace kamerton::conformance {
namespace {

/// A segment whose first `kept` rows have the sequence's real tokens.
struct Attempt {
  int sequence = 0;
  int rows = 1;
  int kept = 1;
};

/// Every number of rows in a group of eight and past it, across pages and the splits of attention.
/// The first size comes thrice, so that whatever a device captured for it is replayed.
const std::vector<std::vector<Attempt>> attempts{
    {{0, 4, 2}},
    {{1, 4, 4}},
    {{0, 4, 1}},
    {{2, 2, 2}},
    {{0, 1, 1}, {1, 1, 1}, {2, 1, 1}},
    {{1, 16, 11}},
    {{2, 3, 1}, {0, 1, 1}, {1, 5, 3}},
    {{0, 8, 8}},
    {{1, 2, 1}, {2, 5, 4}},
    {{0, 6, 5}, {1, 7, 7}},
    {{0, 1, 1}},
    {{1, 1, 1}, {2, 1, 1}},
};

/// By sequence.
const std::vector<std::vector<float>> decode_scales{{1, 0}, {}, {0.5F, -1}};

/// Gives the table and every matrix terms of the first adapter, and every other one of the second.
void add_random_terms(Program& program, Random& random) {
  int turn = 0;
  const auto add = [&](std::vector<LowRankTerm>& terms, const Tensor& matrix, bool table) {
    const auto rows = static_cast<int>(matrix.rows());
    const auto columns = static_cast<int>(matrix.columns());
    for (int adapter = 0; adapter <= turn % 2; ++adapter) {
      const int rank = adapter == 0 ? 16 : 6;
      const WeightFormat format = adapter == 0 ? WeightFormat::f16 : WeightFormat::f32;
      LowRankTerm& term = terms.emplace_back(LowRankTerm{.adapter = adapter, .factor = 0.3F});
      term.down = random.matrix(format, table ? rows : rank, table ? rank : columns);
      term.up = random.matrix(format, table ? columns : rows, rank);
    }
    ++turn;
  };
  for (Op& op : program.ops) {
    if (auto* embed = std::get_if<EmbedOp>(&op)) {
      add(embed->terms, embed->table, true);
    } else if (auto* linear = std::get_if<LinearOp>(&op)) {
      for (Projection& projection : linear->projections) {
        add(projection.terms, projection.weights, false);
      }
    }
  }
}

class DecodeTrial {
 public:
  explicit DecodeTrial(const ModelShape& shape)
      : program_(make_model(shape, random_)),
        histories_{61, shape.size == Size::full && shape.hidden_width == 0 ? 1020 : 250, 0} {
    const int context = histories_[1] + 2 * max_decode_rows;
    const int pages = divide_up(context, page_tokens);
    const std::vector<int> shuffled = random_.permutation(sequences * pages);
    for (int sequence = 0; sequence < sequences; ++sequence) {
      const auto own = std::span(shuffled).subspan(std::size_t{1} * sequence * pages, pages);
      pages_.emplace_back(own.begin(), own.end());
      std::ranges::generate(tokens_.emplace_back(context + max_decode_rows),
                            [&] { return random_.below(model_vocabulary); });
    }
    if (shape.adapted) {
      add_random_terms(program_, random_);
    }
    options_ = {{.rows = context,
                 .segments = sequences,
                 .outputs = max_decode_rows,
                 .context = context + max_decode_rows,
                 .pages = sequences * pages,
                 .states = sequences,
                 .window_pages = sequences * pages,
                 .drafts = true,
                 .adapters = program_.adapters()},
                shape.cache,
                {shape.threads}};
  }

  void check(const Variant& variant) const {
    if (variant.leaves_to_cpu(program_)) {
      return;
    }
    const auto stage = variant.compile(program_, options_);
    std::vector<std::vector<Attempt>> alone;
    for (const std::vector<Attempt>& step : attempts) {
      for (const Attempt& attempt : step) {
        alone.insert(alone.end(), attempt.kept, {{attempt.sequence}});
      }
    }
    const std::vector<Row> expected = play(*stage, alone);
    const std::vector<Row> actual = play(*stage, attempts);
    for (std::size_t index = 0; index < expected.size(); ++index) {
      const std::span<const float> logits = actual[index].logits;
      if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); }) ||
          !std::ranges::equal(logits, expected[index].logits)) {
        throw Mismatch("step {}, row {} is not what it is alone: {} for {}", actual[index].step,
                       actual[index].row, logits[0], expected[index].logits[0]);
      }
    }
  }

 private:
  static constexpr int sequences = 3;

  struct Row {
    std::size_t step = 0;
    int row = 0;
    std::vector<float> logits;
  };

  [[nodiscard]] Segment segment_of(int sequence, int first_row, int rows, int position) const {
    Segment segment{first_row, rows, position, pages_[sequence], sequence, pages_[sequence]};
    if (options_.limits.adapters > 0) {
      segment.adapter_scales = decode_scales[sequence];
    }
    return segment;
  }

  /// Returns the rows that were kept.
  std::vector<Row> play(Stage& stage, std::span<const std::vector<Attempt>> steps) const {
    std::vector<int> lengths = histories_;
    for (int sequence = 0; sequence < sequences; ++sequence) {
      if (const Segment prompt = segment_of(sequence, 0, lengths[sequence], 0); prompt.rows > 0) {
        stage.run({std::span(tokens_[sequence]).first(prompt.rows), {&prompt, 1}});
      }
    }
    std::vector<Row> kept;
    for (std::size_t step = 0; step < steps.size(); ++step) {
      std::vector<Token> tokens;
      std::vector<Segment> segments;
      std::vector<OutputRequest> outputs;
      for (const Attempt& attempt : steps[step]) {
        const int position = lengths[attempt.sequence];
        segments.push_back(
            segment_of(attempt.sequence, static_cast<int>(tokens.size()), attempt.rows, position));
        for (int row = 0; row < attempt.rows; ++row) {
          outputs.push_back({static_cast<int>(tokens.size()), {.logits_from = 0}});
          const Token real = tokens_[attempt.sequence][position + row];
          tokens.push_back(row < attempt.kept ? real : (real + 1) % model_vocabulary);
        }
        lengths[attempt.sequence] += attempt.kept;
      }
      std::vector<Segment> unaccepted;
      const auto predictions = stage.run({tokens, segments, outputs, {}, {}, Phase::decode});
      for (std::size_t index = 0; Segment segment : segments) {
        const bool tentative = segment.rows > 1;
        segment.rows = steps[step][index++].kept;
        for (int row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
          kept.push_back(
              {step, row, {predictions[row].logits.begin(), predictions[row].logits.end()}});
        }
        unaccepted.insert(unaccepted.end(), tentative ? 1 : 0, segment);
      }
      for (const Segment& segment : unaccepted) {
        stage.accept(segment);
      }
    }
    return kept;
  }

  Random random_;
  Program program_;
  std::vector<int> histories_;
  std::vector<std::vector<PageId>> pages_;
  std::vector<std::vector<Token>> tokens_;
  StageOptions options_;
};

}  // namespace

void add_decode_cases(std::vector<Case>& cases, Size size) {
  using enum WeightFormat;
  const auto add = [&](std::string name, ModelShape shape) {
    shape.size = shape.size == Size::small ? shape.size : size;
    cases.push_back(make_case<DecodeTrial>("Decode", std::move(name), shape));
  };
  add("Q4_K_M", {256, q4_k, q6_k});
  add("Q4_0_Q8_0_cache_window", {.width = 192,
                                 .common = q4_0,
                                 .precise = q8_0,
                                 .cache = {q8_0, q4_0},
                                 .threads = 3,
                                 .window = 250});
  add("hybrid_Q4_K_M", {.width = 256,
                        .common = q4_k,
                        .precise = q6_k,
                        .hybrid = true,
                        .size = Size::small,
                        .delta_width = 128,
                        .carries = true});
  add("hybrid_F16",
      {.width = 128, .threads = 1, .hybrid = true, .size = Size::small, .carries = true});
  add("borrowing_F16", {.width = 128, .hybrid = true, .size = Size::small, .borrows = true});
  add("adapters_Q4_K_M",
      {.width = 256, .common = q4_k, .precise = q6_k, .size = Size::small, .adapted = true});
  add("adapters_hybrid_F16",
      {.width = 128, .threads = 3, .hybrid = true, .size = Size::small, .adapted = true});
  const auto add_layers = [&](std::string name, Layers layers, ModelShape shape) {
    shape.width = 256;
    shape.hybrid = true;
    shape.layers = layers;
    add(std::move(name), shape);
  };
  add_layers("latent", Layers::latent, {.size = Size::small});
  add_layers("latent_Q8_0_cache", Layers::latent,
             {.common = q4_k, .cache = {q8_0, q8_0}, .threads = 3});
  add_layers("state_space", Layers::state_space, {.threads = 3, .size = Size::small});
  add_layers("streams", Layers::streams, {.size = Size::small, .span_budget = 9});
  add_layers("streams_Q8_0_cache", Layers::streams,
             {.common = q8_0, .cache = {q8_0, q8_0}, .threads = 3, .span_budget = 70});
  add_layers("ngrams", Layers::convolving, {.size = Size::small, .ngrams = true});
  if (size == Size::small) {
    return;
  }
  add_layers("latent_published", Layers::latent, {.common = q8_0, .published = true});
  add_layers("state_space_published", Layers::state_space,
             {.size = Size::small, .published = true});
  add_layers("streams_published", Layers::streams, {.published = true});
  // Wide enough that a GPU's warps share rows, and that sixteen tokens overflow its shared memory.
  add("wide", {.width = 1024, .common = q4_k, .precise = q6_k, .hidden_width = 12288});
  for (const FormatInfo& format : weight_formats()) {
    add(std::string(format.name),
        {.width = 256, .common = format.format, .precise = format.format, .size = Size::small});
  }
}

}  // namespace kamerton::conformance
