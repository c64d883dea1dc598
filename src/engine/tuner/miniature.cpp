#include "engine/tuner/miniature.h"

#include <cmath>
#include <type_traits>
#include <utility>

#include "base/storage.h"
#include "engine/tuner/random_weights.h"
#include "program/batch.h"

namespace kamerton::tuner {
namespace {

constexpr int width = miniature_width;
constexpr int head_width = 128;
constexpr int heads = width / head_width;
constexpr int experts = 3;
constexpr int used_experts = 2;
constexpr int span_tokens = 4;
constexpr int gather_taps = 16;
constexpr int gather_entries = 37;
constexpr ActivationId residual = 0;

Rope make_rope(int pairs, RopePairing pairing = RopePairing::halves) {
  Rope rope{pairing};
  for (int pair = 0; pair < pairs; ++pair) {
    rope.frequencies.push_back(std::pow(0.9F, static_cast<float>(pair)));
  }
  return rope;
}

/// One row for each token.
Tensor make_table(std::span<const float> values) {
  const auto bytes = std::as_bytes(values);
  const auto storage = Storage::adopt({bytes.begin(), bytes.end()});
  return {
      "table", WeightFormat::f32, {std::ssize(values) / width, width}, storage->bytes(), storage};
}

/// For each token, a Gather op's taps.
Tensor make_tap_table() {
  std::vector<float> table;
  for (int token = 0; token < width; ++token) {
    for (int tap = 0; tap < gather_taps; ++tap) {
      table.push_back(static_cast<float>((token + 5 * tap) % gather_entries));
    }
    for (int tap = 0; tap < gather_taps; ++tap) {
      table.push_back(static_cast<float>(gather_taps - tap));
    }
  }
  return make_table(table);
}

/// For each token, an Index op's query and key. The query reads only what RoPE leaves alone, where
/// the spans' keys differ so clearly that no rounding could reorder them.
Tensor make_index_table() {
  constexpr int levels = 23;
  std::vector<float> table;
  for (int token = 0; token < width; ++token) {
    const float level = static_cast<float>(token / span_tokens * 7 % levels + 1) / levels;
    for (const float value : {0.0F, 1.0F, 1.0F, level}) {
      table.insert(table.end(), head_width / 2, value);
    }
  }
  return make_table(table);
}

class Builder : RandomWeights {
 public:
  explicit Builder(std::span<const WeightFormat> formats) : RandomWeights(formats, width) {
    add_cases_of_each(std::type_identity<Op>());
    program.validate();
  }

  Program program;

 private:
  void add(Op op) { program.ops.push_back(std::move(op)); }

  ActivationId activation(int columns) {
    program.activations.push_back({.width = columns});
    return static_cast<ActivationId>(program.activations.size() - 1);
  }

  /// A term of the only adapter, for a matrix or a table of `width` by `width`.
  LowRankTerm term(bool of_table) {
    constexpr int rank = 16;
    LowRankTerm made{.factor = 4};
    made.down = matrix({of_table ? rank : width, of_table ? width : rank}, WeightFormat::f16);
    made.up = matrix({rank, width}, WeightFormat::f16);
    return made;
  }

  ActivationId project(int rows) {
    const ActivationId output = activation(rows);
    add(LinearOp{.input = residual,
                 .norm = norm(width),
                 .projections = {{matrix({width, rows})}},
                 .output = output});
    return output;
  }

  // Each op, and each mask of Attention, has a function that adds its cases. A new one does not
  // compile without that.

  template <typename Kind>
  using Cases = std::type_identity<Kind>;

  template <typename... Kinds>
  void add_cases_of_each(Cases<std::variant<Kinds...>> /*kinds*/) {
    (add_cases(Cases<Kinds>()), ...);
  }

  void add_cases(Cases<EmbedOp> /*kind*/) {
    add(EmbedOp{.table = matrix({width, width}), .output = activation(width)});
    EmbedOp adapted = std::get<EmbedOp>(program.ops.back());
    adapted.terms = {term(true)};
    adapted.output = activation(width);
    add(std::move(adapted));
  }

  void add_cases(Cases<NgramOp> /*kind*/) {
    add(NgramOp{.table = matrix({32, 100}, WeightFormat::q8_0),
                .multipliers = {0x9E3779B97F4A7C15U, 0xBF58476D1CE4E5B9U, 0x94D049BB133111EBU},
                .heads = {{2, 0, 47}, {3, 47, 53}},
                .separator = 5,
                .output = activation(2 * 32)});
  }

  void add_cases(Cases<UnfoldOp> /*kind*/) {
    add(UnfoldOp{.input = residual, .before = 24, .after = 8, .output = activation(width + 32)});
  }

  void add_cases(Cases<LinearOp> /*kind*/) {
    for (const WeightFormat format : formats()) {
      add(LinearOp{.input = residual,
                   .projections = {{matrix({width, 80}, format)}},
                   .output = activation(80)});
    }
    const ActivationId gated = activation(width);
    add(LinearOp{.input = residual,
                 .norm = norm(width),
                 .projections = {{matrix({width, width}, formats().back())},
                                 {matrix({width, width}, formats().back())}},
                 .epilogue = Epilogue::gate,
                 .output = gated});
    LinearOp adapted = std::get<LinearOp>(program.ops.back());
    for (Projection& projection : adapted.projections) {
      projection.terms = {term(false)};
    }
    adapted.output = activation(width);
    add(std::move(adapted));
    add(LinearOp{.input = gated,
                 .projections = {{matrix({width, width})}},
                 .epilogue = Epilogue::add,
                 .output = residual});
    const ActivationId factors = project(width + 32);
    add(LinearOp{.input = residual,
                 .norm = norm(width),
                 .projections = {{matrix({width, width})}},
                 .epilogue = Epilogue::activate,
                 .output = activation(width),
                 .factors = Columns{factors, 32}});
    add(LinearOp{.input = residual,
                 .projections = {{matrix({width, width})}},
                 .epilogue = Epilogue::activate,
                 .nonlinearity = Nonlinearity::squared_relu,
                 .output = activation(width)});
  }

  void add_cases(Cases<AttentionOp> /*kind*/) { add_cases_of_each(Cases<Mask>()); }

  /// A decoder's attention: plain, windowed, with media, with the rarer options, and gated.
  void add_cases(Cases<CausalMask> /*kind*/) {
    AttentionOp op{.input = project((heads + 2) * head_width),
                   .heads = {.queries = heads,
                             .kv = 1,
                             .width = head_width,
                             .query_norm = norm(head_width),
                             .key_norm = norm(head_width),
                             .rope = make_rope(head_width / 2),
                             .scale = 0.1F},
                   .output = activation(width)};
    add(op);

    AttentionOp windowed = op;
    windowed.input = project((heads + 2) * head_width);
    windowed.heads.rope.pairing = RopePairing::adjacent;
    windowed.mask = CausalMask{.window = 9};
    add(std::move(windowed));

    AttentionOp with_media = op;
    with_media.input = project((heads + 2) * head_width);
    with_media.mask = CausalMask{.media_both_ways = true};
    for (int pair = 0; pair < head_width / 2; ++pair) {
      with_media.heads.rope.axes.push_back(static_cast<std::uint8_t>(pair % place_axes));
    }
    add(std::move(with_media));

    add_rarer_attention(op);

    op.input = project((2 * heads + 2) * head_width);
    op.heads.gated = true;
    add(std::move(op));
  }

  /// One op with the widest heads and every rare option, and another that borrows its cache.
  void add_rarer_attention(AttentionOp op) {
    constexpr int widest = 512;
    op.heads = {.queries = 4,
                .kv = 1,
                .width = widest,
                .query_norm = norm(widest),
                .key_norm = norm(widest),
                .rope = op.heads.rope,
                .scale = 0.05F,
                .head_gates = true,
                .value_epsilon = 1e-6F,
                .growth = {.rate = 0.2F, .period = 16},
                .sinks = values(4)};
    op.output = activation(op.heads.queries * widest);
    for (const bool borrowed : {false, true}) {
      op.cache = {.shared = 2, .borrowed = borrowed};
      op.heads.rope.offset = borrowed ? 2 : 0;
      op.input = project(static_cast<int>(op.input_width()));
      add(op);
    }
  }

  /// With the narrow heads that encoders have.
  AttentionOp encoder_attention(int input_width, const Mask& mask) {
    constexpr int narrow_width = 64;
    return {.input = project(input_width),
            .heads = {.queries = width / narrow_width,
                      .kv = width / narrow_width,
                      .width = narrow_width,
                      .scale = 0.1F},
            .mask = mask,
            .output = activation(width)};
  }

  void add_cases(Cases<BidirectionalMask> /*kind*/) {
    add(encoder_attention(3 * width, BidirectionalMask{}));
    add(encoder_attention(3 * width, BidirectionalMask{.reach = 3}));
  }

  void add_cases(Cases<MemoryMask> /*kind*/) {
    AttentionOp store = encoder_attention(2 * width, CausalMask{});
    store.heads.queries = 0;
    store.cache.shared = 0;
    add(std::move(store));

    AttentionOp cross = encoder_attention(width, MemoryMask{});
    cross.cache.shared = 0;
    add(std::move(cross));
  }

  /// The causal op gives the block its history.
  void add_cases(Cases<BlockMask> /*kind*/) {
    for (const Mask& mask : {Mask(CausalMask{}), Mask(BlockMask{})}) {
      AttentionOp op = encoder_attention(3 * width, mask);
      op.cache.shared = 1;
      add(std::move(op));
    }
  }

  void add_cases(Cases<IndexedMask> /*kind*/) {
    add(AttentionOp{.input = project((heads + 2) * head_width),
                    .heads = {.queries = heads, .kv = 1, .width = head_width, .scale = 0.1F},
                    .mask = IndexedMask{choose_spans(5), span_tokens},
                    .output = activation(width)});
  }

  ActivationId choose_spans(int budget) {
    const ActivationId input = activation(2 * head_width);
    add(EmbedOp{.table = make_index_table(), .output = input});
    const RmsNorm even{std::vector<float>(head_width, 1), 1e-6F};
    const ActivationId spans = activation(budget);
    add(IndexOp{input, 1, even, even, make_rope(head_width / 4), span_tokens, budget, spans});
    return spans;
  }

  void add_cases(Cases<IndexOp> /*kind*/) { choose_spans(11); }

  /// With the cache entry that published models have.
  void add_cases(Cases<LatentAttentionOp> /*kind*/) {
    constexpr int rank = 512;
    constexpr int rope_width = 64;
    add(LatentAttentionOp{.queries = project(heads * (32 + rope_width)),
                          .latents = project(rank + rope_width),
                          .norm = norm(rank),
                          .rope = make_rope(rope_width / 2, RopePairing::adjacent),
                          .key_up = matrix({32, rank, heads}, WeightFormat::q8_0),
                          .value_up = matrix({rank, 64, heads}),
                          .scale = 0.05F,
                          .output = activation(heads * 64)});
  }

  void add_cases(Cases<HadamardOp> /*kind*/) {
    add(HadamardOp{.input = residual,
                   .norm = norm(width),
                   .before = values(width),
                   .block = width / 2,
                   .output = activation(width)});
  }

  void add_cases(Cases<MixOp> /*kind*/) {
    add(MixOp{residual, project(width), 4, activation(width / 4)});
  }

  void add_cases(Cases<SpreadOp> /*kind*/) {
    const ActivationId input = project(width / 4);
    const LearnedShares learned{residual, values(std::size_t{4} * width, 0.05F)};
    add(SpreadOp{input, 4, MatchedShares{residual, residual}, false, activation(width)});
    add(SpreadOp{input, 4, learned, true, project(width)});
  }

  void add_cases(Cases<NormOp> /*kind*/) {
    add(NormOp{.input = residual, .norm = norm(width), .centered = true, .output = residual});
    add(NormOp{.input = project(width),
               .norm = norm(width),
               .accumulates = true,
               .kept = 0.5F,
               .output = residual,
               .stretches = width / 64});
  }

  void add_cases(Cases<RouteOp> /*kind*/) {
    route_ = activation(2 * used_experts + 1);
    add(RouteOp{.input = residual,
                .norm = norm(width),
                .router = matrix({width, experts}, WeightFormat::f32),
                .used = used_experts,
                .output = route_});
    RouteOp adjusted = std::get<RouteOp>(program.ops.back());
    adjusted.bias = values(experts);
    adjusted.expert_scales = values(experts);
    adjusted.output = activation(2 * used_experts + 1);
    add(std::move(adjusted));
    add(RouteOp{.input = residual,
                .router = matrix({width, 4}, WeightFormat::f32),
                .scores = RouteScores::sigmoid,
                .groups = {.count = 2, .used = 1},
                .used = 1,
                .output = activation(3)});
  }

  void add_cases(Cases<ExpertsOp> /*kind*/) {
    Tensor gate = matrix({width, width, experts});
    Tensor up = matrix(gate.shape, gate.format);
    add(ExpertsOp{.residual = residual,
                  .norm = norm(width),
                  .route = route_,
                  .gate = std::move(gate),
                  .up = std::move(up),
                  .down = matrix({width, width, experts})});
    ExpertsOp clamped = std::get<ExpertsOp>(program.ops.back());
    for (std::vector<float>* bias : {&clamped.gate_bias, &clamped.up_bias, &clamped.down_bias}) {
      *bias = values(std::size_t{experts} * width);
    }
    clamped.clamped = ClampedSwiglu{.limit = 1, .slope = 1.7F};
    clamped.output = activation(width);
    add(std::move(clamped));
    add(ExpertsOp{.residual = residual,
                  .route = route_,
                  .up = matrix({width, width, experts}),
                  .down = matrix({width, width, experts}),
                  .nonlinearity = Nonlinearity::squared_relu,
                  .output = activation(width)});
  }

  void add_cases(Cases<DeltaNetOp> /*kind*/) {
    constexpr int channels = 2 * head_width + width;
    add(DeltaNetOp{.input = project(channels + width + 2 * heads),
                   .key_heads = 1,
                   .key_width = head_width,
                   .value_heads = heads,
                   .value_width = head_width,
                   .conv = conv(channels),
                   .l2_epsilon = 1e-6F,
                   .decay_rate = std::vector<float>(heads, -0.1F),
                   .time_bias = values(heads),
                   .output_norm = norm(head_width),
                   .output = activation(width)});
  }

  void add_cases(Cases<ShortConvOp> /*kind*/) {
    const ActivationId input = project(3 * 32);
    add(ShortConvOp{.input = input, .conv = conv(32), .output = activation(32)});
    add(ShortConvOp{
        .input = input, .conv = conv(32, ChannelConv::max_taps), .output = activation(32)});
    add(ShortConvOp{
        .input = input, .conv = conv(32, 3), .output = activation(32), .centered = true});
  }

  void add_cases(Cases<SiluConvOp> /*kind*/) {
    add(SiluConvOp{.input = {residual, 64},
                   .conv = conv(128),
                   .bias = values(128),
                   .output = activation(128)});
    add(SiluConvOp{.input = {residual},
                   .conv = conv(32),
                   .dilation = 3,
                   .accumulates = true,
                   .output = project(32)});
  }

  /// Mamba 2, and then Mamba 1.
  void add_cases(Cases<ScanOp> /*kind*/) {
    constexpr int channels = 128;
    for (const auto& [count, state_width] : {std::pair(2, 128), std::pair(channels, 16)}) {
      add(ScanOp{.values = {residual},
                 .gates = {residual, channels},
                 .steps = {project(channels)},
                 .selections = {project(2 * state_width)},
                 .heads = count,
                 .head_width = channels / count,
                 .groups = 1,
                 .state_width = state_width,
                 .decay_rate = std::vector(count == channels ? count * state_width : count, -0.1F),
                 .time_bias = values(count),
                 .skip = values(count),
                 .output = activation(channels)});
    }
  }

  void add_cases(Cases<BlockConvOp> /*kind*/) {
    add(BlockConvOp{.input = residual,
                    .taps = 2,
                    .weights = values(std::size_t{2} * width),
                    .corrections = project(2 * width / 16),
                    .group_width = 16,
                    .output = activation(width)});
  }

  void add_cases(Cases<CarryOp> /*kind*/) {
    add(CarryOp{.input = residual, .width = width, .output = activation(width)});
  }

  void add_cases(Cases<SpliceOp> /*kind*/) {
    const ActivationId source = project(2 * width);
    add(SpliceOp{{source}, false, project(width)});
    add(SpliceOp{{source, width}, true, project(width)});
  }

  void add_cases(Cases<GatherOp> /*kind*/) {
    const ActivationId taps = activation(2 * gather_taps);
    add(EmbedOp{.table = make_tap_table(), .output = taps});
    add(GatherOp{taps, matrix({width, gather_entries}, WeightFormat::f32), project(width)});
  }

  void add_cases(Cases<FoldOp> /*kind*/) {
    for (const auto& [rows, averages] : {std::pair(1, false), {4, false}, {9, true}}) {
      const ActivationId output = activation(width * (averages ? 1 : rows));
      program.activations[output].outputs_only = true;
      add(FoldOp{residual, rows, averages, output});
    }
  }

  void add_cases(Cases<PointwiseOp> /*kind*/) {
    PointwiseOp op{.input = {residual},
                   .width = width,
                   .scales = values(width),
                   .bias = values(width),
                   .low = std::vector(width, -1.0F),
                   .high = std::vector(width, 2.0F),
                   .output = {activation(width)}};
    add(op);
    op.gate = Nonlinearity::gelu;
    op.output = {project(width), width / 2};
    add(std::move(op));
  }

  void add_cases(Cases<SubsampleOp> /*kind*/) {
    constexpr int bins = SubsampleOp::factor;
    constexpr std::size_t channels = 32;
    const SubsampleOp::Filter filter{values(SubsampleOp::taps * channels), values(channels)};
    const SubsampleOp::Mixer mixer{values(channels * channels, 0.2F), values(channels)};
    constexpr int columns = SubsampleOp::frames * bins + SubsampleOp::flags;
    const ActivationId input = project(columns);
    // Every frame is present.
    add(PointwiseOp{.input = {input, columns - SubsampleOp::flags},
                    .width = SubsampleOp::flags,
                    .low = std::vector<float>(SubsampleOp::flags, 1),
                    .high = std::vector<float>(SubsampleOp::flags, 1),
                    .output = {input, columns - SubsampleOp::flags}});
    add(SubsampleOp{input, bins, {filter, filter, filter}, {mixer, mixer}, activation(channels)});
  }

  void add_cases(Cases<RelativeAttentionOp> /*kind*/) {
    add(RelativeAttentionOp{project(3 * 64), project(64), project(64), values(64), values(64), 1,
                            64, 0.1F, activation(64)});
  }

  void add_cases(Cases<GluConvOp> /*kind*/) {
    add(GluConvOp{project(2 * 32), 9, values(std::size_t{9} * 32), values(32), activation(32)});
  }

  void add_cases(Cases<KeepOutputsOp> /*kind*/) { add(KeepOutputsOp{{residual}}); }

  void add_cases(Cases<SelectOp> /*kind*/) {
    const ActivationId logits = project(width);
    program.activations[logits].outputs_only = true;
    add(SelectOp{logits});
  }

  ActivationId route_ = 0;
};

}  // namespace

Program make_miniature(std::span<const WeightFormat> formats) {
  return Builder(formats).program;
}

}  // namespace kamerton::tuner
