#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "models/program_builder.h"
#include "models/vision/towers.h"

namespace kamerton {

/// "v.blk.3.attn_q".
std::string in_tower_block(int layer, std::string_view name);

/// A matrix whose rows `fill_row` writes. It has the name of `origin`, and its format too unless
/// that is quantised, so weights that only move stay exact.
Tensor remake_matrix(const Tensor& origin, std::int64_t rows, std::int64_t columns,
                     const std::function<void(std::int64_t, std::span<float>)>& fill_row);

/// The parts of a vision transformer. A tower adds its patches and their positions, then its layers
/// and folds, and after `keep_tokens` the ops that work on tokens.
class TowerBuilder : public ProgramBuilder {
 public:
  static constexpr std::string_view positions = "v.position_embd.weight";
  static constexpr std::string_view patches = "v.patch_embd.weight";

  /// The file may replace `usual_merge`, under `merge_key`.
  TowerBuilder(ModelReader& reader, int usual_merge,
               std::string_view merge_key = "projector.scale_factor");

  [[nodiscard]] VisionTower& tower() { return tower_; }
  [[nodiscard]] float epsilon() const { return epsilon_; }
  /// Of the language model.
  [[nodiscard]] int text_width() const { return reader().count("projection_dim"); }
  [[nodiscard]] int patch_width() const { return 3 * tower_.patch_side * tower_.patch_side; }

  /// The first input.
  ActivationId pixels() { return activation("pixels", patch_width()); }
  /// Files have a patch's values as [channel][row][column]. This puts them in the input's order.
  void interleave_channels(std::span<const float> planar, std::span<float> interleaved) const;
  /// A convolution's weights, as a matrix on `pixels`.
  Tensor patch_matrix(std::string_view name = patches);
  /// residual = `matrix` * the pixels + any bias.
  void add_patches(Tensor matrix);

  /// A square of learnt positions. Sets the tower's `position_side`, as does the next.
  Tensor position_grid();
  /// A table for columns, and one for rows.
  Tensor position_axes();
  void add_positions(Tensor table, int taps);

  /// With the usual scale, and no RoPE.
  [[nodiscard]] Heads heads() const;
  /// The first half of the pairs turn with one axis of a patch's place, and the rest with another.
  Rope axial_rope(float base, std::uint8_t first_axis, std::uint8_t second_axis);
  /// Returns the result.
  ActivationId add_attention(ActivationId projected, Heads heads);
  /// A pre-norm layer with layer norms and no gate, as in SigLIP.
  void add_plain_layer(int layer, const Rope& rope = {});

  /// With its input as its output.
  NormOp layer_norm(const std::string& stem, ActivationId input, float epsilon);
  /// Adds the op with an output of the given name, and returns that.
  ActivationId add_norm(NormOp op, std::string_view output_name = "normalized");
  /// `second` * nonlinearity(`first` * input), as wide as the language model.
  ActivationId add_mlp(ActivationId input, const std::string& first, const std::string& second,
                       Nonlinearity nonlinearity, std::string_view output_name);

  /// Merges each token's patches, side by side or as their mean.
  ActivationId add_fold(ActivationId input, bool averages, std::string_view output_name = "folded");
  /// Later ops have a row for each token. They share no activation with earlier ones, but for the
  /// results of folds.
  void keep_tokens();
  VisionTower finish(ActivationId output);

  [[nodiscard]] int width_of(ActivationId id) { return program().activations[id].width; }

 private:
  [[nodiscard]] Nonlinearity read_nonlinearity() const;
  void add_plain_feed_forward(int layer);

  VisionTower tower_;
  float epsilon_;
  ActivationId taps_ = 0;
  int patch_activations_ = 0;  ///< How many precede `keep_tokens`.
};

}  // namespace kamerton
