// The tower of Qwen3-VL, and of Qwen3.5 and later. Qwen3-VL's also has *deepstack*: after some
// layers, a merger of their own makes rows that the language model adds to its first layers.

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "models/vision/tower_builder.h"

namespace kamerton {
namespace {

constexpr float merger_epsilon = 1e-6F;

/// A patch spans two frames of a video. An image is both, so their two matrices act as their sum.
Tensor summed_patch_matrix(TowerBuilder& builder) {
  const Tensor first = in_floats(builder.patch_matrix());
  const Tensor second = builder.patch_matrix("v.patch_embd.weight.1");
  std::vector<float> other(first.columns());
  return remake_matrix(first, first.rows(), first.columns(),
                       [&](std::int64_t row, std::span<float> sum) {
                         first.decode_row(row, sum);
                         second.decode_row(row, other);
                         std::ranges::transform(sum, other, sum.begin(), std::plus());
                       });
}

/// A deepstack merger, and the folded state that it reads.
struct Merger {
  std::string stem;
  ActivationId input = 0;
};

/// Sets each merger's rows beside those of the last layer.
ActivationId add_deepstack(TowerBuilder& builder, ActivationId last,
                           const std::vector<Merger>& mergers) {
  const int width = builder.text_width();
  const ActivationId all = builder.activation("tokens", width * (1 + std::ssize(mergers)));
  builder.add(PointwiseOp{.input = {last}, .width = width, .output = {all}});
  for (int first = width; const auto& [stem, input] : mergers) {
    builder.add(builder.layer_norm(stem + ".norm", input, merger_epsilon));
    const ActivationId rows =
        builder.add_mlp(input, stem + ".fc1", stem + ".fc2", Nonlinearity::gelu_erf, "merged");
    builder.add(PointwiseOp{.input = {rows}, .width = width, .output = {all, first}});
    first += width;
  }
  builder.tower().later_layers = static_cast<int>(mergers.size());
  return all;
}

}  // namespace

VisionTower build_qwen3_vl_tower(ModelReader& reader) {
  constexpr ActivationId residual = TowerBuilder::residual;
  TowerBuilder builder(reader, 2, "spatial_merge_size");
  builder.add_patches(summed_patch_matrix(builder));
  builder.add_positions(builder.position_grid(), 4);
  const Rope rope = builder.axial_rope(10000, 1, 2);
  std::vector<Merger> mergers;
  builder.add_layers(reader.layers(), [&](int layer) {
    builder.add_plain_layer(layer, rope);
    if (const std::string stem = fmt::format("v.deepstack.{}", layer);
        reader.has_tensors(stem + ".")) {
      mergers.push_back({stem, builder.add_fold(residual, false, stem)});
    }
  });
  builder.add(builder.layer_norm("v.post_ln", residual, merger_epsilon));
  const ActivationId folded = builder.add_fold(residual, false);
  builder.keep_tokens();
  const ActivationId last =
      builder.add_mlp(folded, "mm.0", "mm.2", Nonlinearity::gelu_erf, "merged");
  return builder.finish(mergers.empty() ? last : add_deepstack(builder, last, mergers));
}

}  // namespace kamerton
