// The towers that are SigLIP's transformer, each with its own way from patches to tokens.

#include <utility>
#include <vector>

#include "models/vision/tower_builder.h"

namespace kamerton {
namespace {

/// Returns the tokens' patches, merged.
ActivationId add_siglip(TowerBuilder& builder, bool averages,
                        const std::function<int(const VisionTower&)>& count_taps = {}) {
  builder.add_patches(builder.patch_matrix());
  Tensor positions = builder.position_grid();
  builder.add_positions(std::move(positions), count_taps ? count_taps(builder.tower()) : 1);
  builder.add_layers(builder.reader().layers(), [&](int layer) { builder.add_plain_layer(layer); });
  builder.add(builder.layer_norm("v.post_ln", TowerBuilder::residual, builder.epsilon()));
  const ActivationId folded = builder.add_fold(TowerBuilder::residual, averages);
  builder.keep_tokens();
  return folded;
}

Tensor transposed(const Tensor& matrix) {
  const std::vector<float> values = matrix.to_floats();
  const std::int64_t rows = matrix.columns();
  return remake_matrix(matrix, rows, matrix.rows(), [&](std::int64_t row, std::span<float> to) {
    for (std::int64_t column = 0; column < std::ssize(to); ++column) {
      to[column] = values[column * rows + row];
    }
  });
}

}  // namespace

VisionTower build_idefics3_tower(ModelReader& reader) {
  TowerBuilder builder(reader, 2);
  const ActivationId folded = add_siglip(builder, false);
  const Projection matrix =
      reader.projection("mm.model.fc", builder.text_width(), builder.width_of(folded));
  return builder.finish(builder.add({.input = folded, .projections = {matrix}}, "tokens"));
}

VisionTower build_gemma3_tower(ModelReader& reader) {
  TowerBuilder builder(reader, 4);
  const ActivationId pooled = add_siglip(builder, true);
  const RmsNorm norm{reader.vector("mm.soft_emb_norm.weight", builder.width()), builder.epsilon()};
  const Tensor matrix = transposed(
      reader.matrix("mm.input_projection.weight", builder.width(), builder.text_width()));
  return builder.finish(
      builder.add({.input = pooled, .norm = norm, .projections = {{matrix}}}, "tokens"));
}

VisionTower build_lfm2_tower(ModelReader& reader,
                             const std::function<int(const VisionTower&)>& count_taps) {
  TowerBuilder builder(reader, 2);
  const ActivationId folded = add_siglip(builder, false, count_taps);
  // The first models take their features before the last layer, which their files still hold.
  for (int layer = reader.layers(); reader.has_tensors(in_tower_block(layer, "")); ++layer) {
    reader.leave_out(in_tower_block(layer, ""));
  }
  if (reader.has_tensor("mm.input_norm.weight")) {
    builder.add(builder.layer_norm("mm.input_norm", folded, 1e-5F));
  }
  return builder.finish(builder.add_mlp(folded, "mm.1", "mm.2", Nonlinearity::gelu_erf, "tokens"));
}

}  // namespace kamerton
