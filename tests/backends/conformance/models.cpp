#include "backends/conformance/models.h"

#include <cmath>
#include <numeric>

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

/// A layer of each recurrent kind, then gated attention, with experts and a norm after a block.
/// Rounding cannot change which experts run: one layer uses all, and a large bias picks the
/// other's.
class HybridBuilder {
 public:
  HybridBuilder(const ModelShape& shape, Random& random)
      : shape_(shape), random_(random), width_(shape.width) {
    activation(width_);
    add(EmbedOp{.table = random.matrix(shape.common, model_vocabulary, width_),
                .scale = std::sqrt(static_cast<float>(width_))});
    add_delta_layer();
    add_conv_layer();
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
    const int used = choice_bias.empty() ? count : 2;
    const RouteOp route{.norm = random_.norm(width_),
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
    add(route);
    add(op);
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
