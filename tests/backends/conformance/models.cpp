#include "backends/conformance/models.h"

#include <cmath>
#include <numeric>
#include <utility>

namespace kamerton::conformance {
namespace {

using enum WeightFormat;

constexpr int head_width = 64;
constexpr int layer_count = 2;
enum : ActivationId { residual, projected, attended, hidden, logits };

/// A Llama-like model. As in real ones, the last layer drops unwanted rows after its attention.
Program make_dense_model(const ModelShape& shape, Random& random) {
  const int width = shape.width;
  const int hidden_width = shape.hidden_width > 0 ? shape.hidden_width : 2 * width;
  Program program{{{"residual", width},
                   {"projected", width + 2 * head_width},
                   {"attended", width},
                   {"hidden", hidden_width},
                   {"logits", model_vocabulary, true}}};
  const auto linear = [&](ActivationId input, std::vector<Projection> projections,
                          Epilogue epilogue, ActivationId output) {
    LinearOp op{input, {}, std::move(projections), epilogue, Nonlinearity::silu, output};
    if (input == residual) {
      op.norm = random.norm(width);
    }
    program.ops.emplace_back(std::move(op));
  };
  const auto common = [&](int rows) { return random.matrix(shape.common, rows, width); };
  const auto precise = [&](int rows, int columns) {
    return random.matrix(shape.precise, rows, columns);
  };

  const Tensor table = shape.tied ? precise(model_vocabulary, width) : common(model_vocabulary);
  program.ops.emplace_back(
      EmbedOp{.table = table, .scale = std::sqrt(static_cast<float>(width)), .output = residual});
  for (int layer = 0; layer < layer_count; ++layer) {
    const int begin = program.all().end;
    linear(residual,
           {{common(width), random.values(width, 0.2F)},
            {common(head_width)},
            {precise(head_width, width)}},
           Epilogue::store, projected);
    program.ops.emplace_back(
        AttentionOp{.input = projected,
                    .heads = {.queries = width / head_width,
                              .kv = 1,
                              .width = head_width,
                              .rope = make_rope(RopePairing::halves, head_width / 2),
                              .scale = 0.2F},
                    .mask = CausalMask{layer == 0 ? shape.window : 0},
                    .output = attended});
    if (layer == layer_count - 1) {
      program.ops.emplace_back(KeepOutputsOp{{residual, attended}});
    }
    linear(attended, {{common(width)}}, Epilogue::add, residual);
    linear(residual, {{common(hidden_width)}, {common(hidden_width)}}, Epilogue::gate, hidden);
    linear(hidden, {{precise(width, hidden_width)}}, Epilogue::add, residual);
    program.layers.push_back({begin, program.all().end});
  }
  linear(residual, {{shape.tied ? table : precise(model_vocabulary, width)}}, Epilogue::store,
         logits);
  program.ops.emplace_back(SelectOp{logits});
  return program;
}

/// Some Layers, and then gated attention with experts. Rounding cannot change which experts run: a
/// layer uses all, or a large bias picks them.
class HybridBuilder {
 public:
  HybridBuilder(const ModelShape& shape, Random& random)
      : shape_(shape), random_(random), width_(shape.width) {
    activation(width_);
    add(EmbedOp{.table = random.matrix(shape.common, model_vocabulary, width_),
                .scale = std::sqrt(static_cast<float>(width_))});
    if (shape.ngrams) {
      add_ngram_layer();
    }
    if (shape.layers == Layers::latent) {
      add_latent_layer();
    } else if (shape.layers == Layers::state_space) {
      add_state_space_layer();
    } else if (shape.layers == Layers::streams) {
      add_streams_layer();
    } else {
      add_delta_layer();
      add_conv_layer();
    }
    if (shape.borrows) {
      add_borrowing_layer(head_width, 200);
      add_borrowing_layer(512, 0);
    }
    add_attention_layer();
    const ActivationId scores = project({model_vocabulary});
    program.activations[scores].outputs_only = true;
    add(SelectOp{scores});
  }

  Program program;

 private:
  void add_delta_layer() {
    const int heads = width_ / shape_.delta_width;
    DeltaNetOp op =
        random_.delta_net({heads / 2, shape_.delta_width, heads, shape_.delta_width}, 4);
    op.input = project({2 * width_, width_, heads, heads});
    op.output = activation(width_);
    add(op);
    contract(op.output, Epilogue::add, residual);
    add_experts(3, {}, true);
    end_layer();
  }

  void add_conv_layer() {
    const ShortConvOp op{project({3 * width_}), random_.conv(width_, shape_.borrows ? 7 : 3),
                         activation(width_)};
    add(op);
    const ActivationId result = activation(width_);
    contract(op.output, Epilogue::store, result);
    add(NormOp{.input = result, .norm = random_.norm(width_), .accumulates = true});
    if (shape_.recalls) {
      add_carry(std::nullopt);
    }
    if (shape_.carries) {
      add_carry(result);
    }
    end_layer();
  }

  void add_ngram_layer() {
    NgramOp op = random_.ngram(q8_0, 64, 3);
    op.output = activation(4 * 64);
    add(op);
    const ActivationId projected_rows = activation(width_);
    contract(op.output, Epilogue::store, projected_rows);
    add(SiluConvOp{.input = {projected_rows},
                   .conv = random_.conv(width_, 4),
                   .dilation = 3,
                   .accumulates = true,
                   .output = residual});
    end_layer();
  }

  void add_latent_layer() {
    const int heads = shape_.published ? 20 : 4;
    const int rank = 512;
    const int plain_width = shape_.published ? 192 : 32;
    const int value_width = shape_.published ? 256 : 64;
    const LatentAttentionOp op{.queries = project({heads * (plain_width + 64)}),
                               .latents = project({rank + 64}),
                               .norm = random_.norm(rank),
                               .rope = make_rope(RopePairing::adjacent, 32),
                               .key_up = random_.stack(q8_0, heads, rank, plain_width),
                               .value_up = random_.stack(shape_.common, heads, value_width, rank),
                               .scale = 0.07F,
                               .output = activation(heads * value_width)};
    add(op);
    contract(op.output, Epilogue::add, residual);
    // The group of the largest bias loses to one with two large ones.
    auto [route, experts] = make_experts(6, {0, 5, 0, 4, 4, 0}, true);
    route.groups = {.count = 2, .used = 1};
    add(route);
    add(experts);
    end_layer();
  }

  void add_state_space_layer() {
    add_scan(shape_.published ? ScanShape{16, 64, 8, 128} : ScanShape{8, 32, 2, 32});
    auto [route, experts] = make_experts(3, {}, true);
    experts.gate = {};
    experts.nonlinearity = Nonlinearity::squared_relu;
    add(route);
    add(experts);
    add_scan({256, 1, 1, 16, true});
    end_layer();
  }

  void add_scan(const ScanShape& shape) {
    const int inner = shape.heads * shape.head_width;
    const int channels = inner + 2 * shape.groups * shape.state_width;
    const ActivationId input = project({inner, channels, shape.heads});
    const SiluConvOp conv{.input = {input, inner},
                          .conv = random_.conv(channels, 4),
                          .bias = random_.values(channels, 0.2F),
                          .output = activation(channels)};
    add(conv);
    ScanOp op = random_.scan(shape);
    op.gates = {input};
    op.steps = {input, inner + channels};
    op.values = {conv.output};
    op.selections = {conv.output, inner};
    op.output = activation(inner);
    add(op);
    RmsNorm norm = random_.norm(inner);
    norm.epsilon = 1;
    add(NormOp{.input = op.output, .norm = norm, .output = op.output, .stretches = shape.groups});
    contract(op.output, Epilogue::add, residual);
  }

  void add_streams_layer() {
    constexpr int count = 3;
    const ActivationId streams = activation(count * width_);
    add(SpreadOp{.input = residual, .streams = count, .output = streams});
    const ActivationId result = activation(width_);
    contract(add_indexed_attention(), Epilogue::store, result);
    const Tensor weights = random_.matrix(f32, count, count * width_);
    const ActivationId normal = activation(count * width_);
    const NormOp norm{.input = streams,
                      .norm = random_.norm(count * width_),
                      .output = normal,
                      .stretches = count};
    const ActivationId mixed = activation(width_);
    add(norm);
    add(MixOp{normal, streams, count, mixed});
    add(SpreadOp{result, count, LearnedShares{normal, weights.to_floats()}, true, streams});
    add(norm);
    add(SpreadOp{mixed, count, MatchedShares{normal, streams}, false, activation(count * width_)});
    const ActivationId gates = std::get<SpreadOp>(program.ops.back()).output;
    add(MixOp{streams, gates, count, result});
    add(HadamardOp{.input = result, .norm = random_.norm(width_), .block = 64, .output = residual});
    const auto [route, experts] = make_experts(3, {}, false, /*normalizes=*/false);
    add(route);
    add(experts);
    end_layer();
  }

  /// Returns its output.
  ActivationId add_indexed_attention() {
    const IndexOp index{.input = project({4 * 128, 128}),
                        .heads = 4,
                        .query_norm = random_.norm(128),
                        .key_norm = random_.norm(128),
                        .rope = make_rope(RopePairing::halves, 32),
                        .span_tokens = 4,
                        .budget = shape_.span_budget,
                        .output = activation(shape_.span_budget)};
    add(index);
    AttentionOp op{.heads = {.queries = shape_.published ? 24 : 4,
                             .kv = 2,
                             .width = shape_.published ? 256 : head_width,
                             .rope = index.rope,
                             .scale = 0.1F,
                             .gated = true},
                   .mask = IndexedMask{index.output, index.span_tokens}};
    op.input = project({static_cast<int>(op.input_width())});
    op.output = activation(op.heads.queries * op.heads.width);
    add(op);
    return op.output;
  }

  void add_carry(std::optional<ActivationId> input) {
    const CarryOp op{input, width_, activation(width_)};
    add(op);
    contract(op.output, Epilogue::add, residual);
  }

  void add_borrowing_layer(int own_width, int window) {
    AttentionOp op{.heads = {.queries = 4,
                             .kv = 1,
                             .width = own_width,
                             .rope = make_rope(RopePairing::halves, own_width / 2),
                             .scale = 0.1F,
                             .head_gates = true,
                             .value_epsilon = 1e-6F,
                             .growth = {.rate = 0.1F, .period = 64},
                             .sinks = random_.values(4)},
                   .cache = {.shared = own_width},
                   .mask = CausalMask{window},
                   .output = activation(4 * own_width)};
    for (const bool borrowed : {false, true}) {
      op.cache.borrowed = borrowed;
      op.input = project({static_cast<int>(op.input_width()) - 4, 4});
      add(op);
      contract(op.output, Epilogue::add, residual);
    }
    end_layer();
  }

  void add_attention_layer() {
    const AttentionOp op{.input = project({2 * width_, head_width, head_width}),
                         .heads = {.queries = width_ / head_width,
                                   .kv = 1,
                                   .width = head_width,
                                   .rope = make_rope(RopePairing::halves, head_width / 4),
                                   .scale = 0.2F,
                                   .gated = true},
                         .output = activation(width_)};
    add(op);
    add(KeepOutputsOp{{residual, op.output}});
    contract(op.output, Epilogue::add, residual);
    add_experts(5, {0, 2, 0, 0, 2}, false);
    end_layer();
  }

  void add_experts(int count, const std::vector<float>& choice_bias, bool shared) {
    const auto [route, experts] = make_experts(count, choice_bias, shared);
    add(route);
    add(experts);
  }

  /// It adds only the ops of any shared expert.
  std::pair<RouteOp, ExpertsOp> make_experts(int count, const std::vector<float>& choice_bias,
                                             bool shared, bool normalizes = true) {
    const int used = choice_bias.empty() ? count : 2;
    const RouteOp route{.norm = normalizes ? std::optional(random_.norm(width_)) : std::nullopt,
                        .router = random_.matrix(f32, count, width_),
                        .scores = choice_bias.empty() ? RouteScores::softmax : RouteScores::sigmoid,
                        .choice_bias = choice_bias,
                        .used = used,
                        .sum_epsilon = 0,
                        .shared_gate = random_.values(shared ? width_ : 0, 0.05F),
                        .output = activation(2 * used + 1)};
    ExpertsOp op{.norm = route.norm,
                 .route = route.output,
                 .gate = random_.stack(shape_.common, count, width_, width_),
                 .up = random_.stack(shape_.common, count, width_, width_),
                 .down = random_.stack(shape_.precise, count, width_, width_)};
    if (shared) {
      op.shared = activation(width_);
      contract(project({width_, width_}, Epilogue::gate), Epilogue::store, *op.shared);
    }
    return {route, op};
  }

  ActivationId project(const std::vector<int>& parts, Epilogue epilogue = Epilogue::store) {
    const int rows =
        epilogue == Epilogue::gate ? parts.front() : std::accumulate(parts.begin(), parts.end(), 0);
    LinearOp op{.norm = random_.norm(width_), .epilogue = epilogue, .output = activation(rows)};
    for (const int part : parts) {
      op.projections.push_back({random_.matrix(part < 32 ? f32 : shape_.common, part, width_)});
    }
    add(op);
    return op.output;
  }

  void contract(ActivationId input, Epilogue epilogue, ActivationId output) {
    const int columns = program.activations[input].width;
    add(LinearOp{.input = input,
                 .projections = {{random_.matrix(shape_.precise, width_, columns)}},
                 .epilogue = epilogue,
                 .output = output});
  }

  ActivationId activation(int width) {
    program.activations.push_back({"activation", width});
    return static_cast<ActivationId>(program.activations.size()) - 1;
  }

  void add(Op op) { program.ops.push_back(std::move(op)); }

  void end_layer() {
    program.layers.push_back(
        {program.layers.empty() ? 1 : program.layers.back().end, program.all().end});
  }

  const ModelShape& shape_;
  Random& random_;
  int width_;
};

}  // namespace

Program make_model(const ModelShape& shape, Random& random) {
  return shape.hybrid ? HybridBuilder(shape, random).program : make_dense_model(shape, random);
}

Program make_hybrid_model(int width) {
  Random random;
  return make_model({.width = width, .common = f32, .precise = f32, .hybrid = true}, random);
}

}  // namespace kamerton::conformance
