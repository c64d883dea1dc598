// Gemma 4's two towers: a transformer in the style of its text model, and the unified models' one,
// which has no layers.

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "formats/diagnosis.h"
#include "models/vision/tower_builder.h"

namespace kamerton {
namespace {

struct Bounds {
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();

  bool operator==(const Bounds&) const = default;

  /// Gives the op that many more columns, with these bounds.
  void append_to(PointwiseOp& op, std::int64_t columns) const {
    op.width += static_cast<int>(columns);
    op.low.resize(op.width, low);
    op.high.resize(op.width, high);
  }
};

/// The smaller models clamp what goes into each matrix, and what comes out.
struct ClampedMatrix {
  Projection projection;
  Bounds input;
  Bounds output;
};

/// A head's quarters are the two halves of its columns' pairs, and then those of its rows'. With
/// the middle two exchanged, all its pairs lie in halves. Returns where an element comes from.
std::int64_t before_exchange(std::int64_t index, int head_width) {
  const int length = head_width / 4;
  const std::int64_t quarter = index / length % 4;
  return index + (quarter == 1 ? length : quarter == 2 ? -length : 0);
}

class Gemma4TowerBuilder : public TowerBuilder {
 public:
  explicit Gemma4TowerBuilder(ModelReader& reader) : TowerBuilder(reader, 3) {}

  void add_layer(int layer) {
    layer_ = layer;
    add_attention_block();
    const std::int64_t hidden = reader().table(name("ffn_up.weight"), width()).rows();
    const ActivationId gated =
        add_products(residual, rms_norm("ln2"),
                     {read("ffn_gate", hidden, width()), read("ffn_up", hidden, width())}, true);
    add_back(gated, "ffn_down", "ffn_post_norm");
  }

  /// The pooled rows are scaled up, and in the larger models standardised.
  void add_standardization(ActivationId pooled) {
    PointwiseOp op{.input = {pooled},
                   .width = width(),
                   .scales = std::vector(width(), std::sqrt(static_cast<float>(width()))),
                   .output = {pooled}};
    if (reader().has_tensor("v.std_scale")) {
      const std::vector<float> scales = reader().vector("v.std_scale", width());
      op.bias = reader().vector("v.std_bias", width());
      for (int column = 0; column < width(); ++column) {
        op.scales[column] *= scales[column];
        op.bias[column] *= -scales[column];
      }
    }
    add(std::move(op));
  }

  /// A norm with no weights, and the matrix to the language model.
  VisionTower finish_with_embedder(ActivationId input) {
    const Projection matrix = reader().projection("mm.input_projection", text_width(), width());
    const RmsNorm norm{std::vector<float>(width(), 1), epsilon()};
    return finish(add({.input = input, .norm = norm, .projections = {matrix}}, "tokens"));
  }

 private:
  [[nodiscard]] std::string name(std::string_view stem) const {
    return in_tower_block(layer_, stem);
  }

  RmsNorm rms_norm(const std::string& stem, std::optional<int> length = {}) {
    return {reader().vector(name(stem + ".weight"), length.value_or(width())), epsilon()};
  }

  Bounds read_bounds(const std::string& stem) {
    if (!reader().has_tensor(stem + "_min")) {
      return {};
    }
    const Bounds bounds{reader().vector(stem + "_min", 1)[0], reader().vector(stem + "_max", 1)[0]};
    if (std::isunordered(bounds.low, bounds.high) || bounds.low > bounds.high) {
      throw_inconsistent(reader().metadata().source(), "{0}_min is not below {0}_max", stem);
    }
    return bounds;
  }

  ClampedMatrix read(std::string_view stem, std::int64_t rows, std::int64_t columns) {
    return {{reader().matrix(name(stem) + ".weight", rows, columns)},
            read_bounds(name(stem) + ".input"),
            read_bounds(name(stem) + ".output")};
  }

  /// The matrix of queries or keys, and their norm, in the order that RoPE needs.
  ClampedMatrix read_rotated(const std::string& stem, int count, std::optional<RmsNorm>& norm) {
    const int length = heads().width;
    ClampedMatrix matrix = read(stem, std::int64_t{count} * length, width());
    Tensor& weights = matrix.projection.weights;
    std::vector<std::byte> bytes;
    bytes.reserve(weights.size_bytes());
    for (std::int64_t row = 0; row < weights.rows(); ++row) {
      const std::span<const std::byte> own = weights.row(before_exchange(row, length));
      bytes.insert(bytes.end(), own.begin(), own.end());
    }
    adopt_bytes(weights, std::move(bytes));
    const RmsNorm stored = rms_norm(stem + "_norm", length);
    std::vector<float>& factors = norm.emplace(stored).weight;
    for (int index = 0; index < length; ++index) {
      factors[index] = stored.weight[before_exchange(index, length)];
    }
    return matrix;
  }

  void add_attention_block() {
    Heads own = heads();
    own.rope = axial_rope(100, 2, 1);
    own.scale = 1;
    own.value_epsilon = epsilon();
    const ActivationId projected =
        add_products(residual, rms_norm("ln1"),
                     {read_rotated("attn_q", own.queries, own.query_norm),
                      read_rotated("attn_k", own.kv, own.key_norm),
                      read("attn_v", std::int64_t{own.kv} * own.width, width())});
    add_back(add_attention(projected, std::move(own)), "attn_out", "attn_post_norm");
  }

  /// residual += the norm `post_norm` of (`stem` * input).
  void add_back(ActivationId input, std::string_view stem, const std::string& post_norm) {
    add(NormOp{.input = add_products(input, {}, {read(stem, width(), width_of(input))}),
               .norm = rms_norm(post_norm),
               .accumulates = true,
               .output = residual});
  }

  /// The products side by side, or the first as a gate on the second.
  ActivationId add_products(ActivationId input, std::optional<RmsNorm> norm,
                            const std::vector<ClampedMatrix>& matrices, bool gated = false) {
    const auto is_free = [](const ClampedMatrix& matrix) {
      return matrix.input == Bounds{} && matrix.output == Bounds{};
    };
    if (std::ranges::all_of(matrices, is_free)) {
      return add({.input = input,
                  .norm = std::move(norm),
                  .projections = projections_of(matrices),
                  .epilogue = gated ? Epilogue::gate : Epilogue::store,
                  .nonlinearity = Nonlinearity::gelu},
                 gated ? "hidden" : "products");
    }
    const ActivationId products =
        add_clamped_inputs(norm ? add_norm({.input = input, .norm = *norm}) : input, matrices);
    PointwiseOp clamp{.input = {products}, .output = {products}};
    for (const ClampedMatrix& matrix : matrices) {
      matrix.output.append_to(clamp, matrix.projection.weights.rows());
    }
    if (gated) {
      clamp.gate = Nonlinearity::gelu;
      clamp.output = {activation("hidden", clamp.output_width())};
    }
    add(clamp);
    return clamp.output.activation;
  }

  /// Returns the products side by side. Matrices that clamp their input alike share one op.
  ActivationId add_clamped_inputs(ActivationId input, std::span<const ClampedMatrix> matrices) {
    const auto multiply = [&](std::span<const ClampedMatrix> group, std::string_view output_name) {
      PointwiseOp clamp{.input = {input}, .output = {activation("clamped", width_of(input))}};
      group.front().input.append_to(clamp, width_of(input));
      add(clamp);
      return add({.input = clamp.output.activation, .projections = projections_of(group)},
                 output_name);
    };
    if (std::ranges::count(matrices, matrices.front().input, &ClampedMatrix::input) ==
        std::ssize(matrices)) {
      return multiply(matrices, "products");
    }
    std::int64_t rows = 0;
    for (const ClampedMatrix& matrix : matrices) {
      rows += matrix.projection.weights.rows();
    }
    Columns to{activation("products", rows)};
    for (const ClampedMatrix& matrix : matrices) {
      const ActivationId product = multiply({&matrix, 1}, "product");
      add(PointwiseOp{.input = {product}, .width = width_of(product), .output = to});
      to.first += width_of(product);
    }
    return to.activation;
  }

  static std::vector<Projection> projections_of(std::span<const ClampedMatrix> matrices) {
    std::vector<Projection> projections(matrices.size());
    std::ranges::transform(matrices, projections.begin(), &ClampedMatrix::projection);
    return projections;
  }

  int layer_ = 0;
};

}  // namespace

VisionTower build_gemma4_tower(ModelReader& reader) {
  Gemma4TowerBuilder builder(reader);
  builder.add_patches(builder.patch_matrix());
  builder.add_positions(builder.position_axes(), 2);
  builder.add_layers(reader.layers(), [&](int layer) { builder.add_layer(layer); });
  const ActivationId pooled = builder.add_fold(TowerBuilder::residual, true);
  builder.keep_tokens();
  builder.add_standardization(pooled);
  return builder.finish_with_embedder(pooled);
}

VisionTower build_gemma4_unified_tower(ModelReader& reader) {
  constexpr ActivationId residual = TowerBuilder::residual;
  constexpr float epsilon = 1e-5F;
  Gemma4TowerBuilder builder(reader);
  // Its patch is a whole token.
  VisionTower& tower = builder.tower();
  tower.patch_side *= std::exchange(tower.merge, 1);

  NormOp first = builder.layer_norm("v.patch_norm.1", builder.pixels(), epsilon);
  for (std::vector<float>* values : {&first.norm.weight, &first.bias}) {
    builder.interleave_channels(std::vector(*values), *values);
  }
  builder.add(std::move(first));
  builder.add_patches(builder.patch_matrix());
  builder.add(builder.layer_norm("v.patch_norm.2", residual, epsilon));
  builder.add_positions(builder.position_axes(), 2);
  builder.add(builder.layer_norm("v.patch_norm.3", residual, epsilon));
  const ActivationId tokens = builder.add_fold(residual, true);
  builder.keep_tokens();
  return builder.finish_with_embedder(tokens);
}

}  // namespace kamerton
