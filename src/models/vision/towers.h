#pragma once

#include <functional>

#include "models/model.h"
#include "models/model_reader.h"

/// The vision towers of `mmproj` files. Their readers take the keys under `clip.vision`.
namespace kamerton {

/// A model that turns one view of an image into a span's rows.
///
/// It has a row for each patch, and those that merge into a token are consecutive, row by row. Its
/// first input is the patch's normalised pixels, as [row][column][channel]. Its second is the taps
/// of a Gather op on its learnt positions.
struct VisionTower {
  Model model;
  int patch_side = 0;  ///< In pixels.
  int merge = 1;       ///< A token is a square of this many patches on a side.
  /// The learnt positions are a square with this side, row by row, or else this many columns and
  /// then as many rows.
  int position_side = 0;
  int taps = 0;
  bool rotates = false;  ///< Its RoPE needs the place (0, row, column) of each patch.
  int later_layers = 0;  ///< As in MediaUse.

  [[nodiscard]] int token_side() const { return patch_side * merge; }
};

VisionTower build_gemma3_tower(ModelReader& reader);
VisionTower build_gemma4_tower(ModelReader& reader);
VisionTower build_gemma4_unified_tower(ModelReader& reader);
VisionTower build_idefics3_tower(ModelReader& reader);
/// `count_taps` is given the tower's geometry.
VisionTower build_lfm2_tower(ModelReader& reader,
                             const std::function<int(const VisionTower&)>& count_taps);
VisionTower build_qwen3_vl_tower(ModelReader& reader);

}  // namespace kamerton
