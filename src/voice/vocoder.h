#pragma once

#include <array>
#include <span>
#include <vector>

#include "formats/gguf/metadata.h"
#include "models/model.h"
#include "voice/frame.h"
#include "voice/turns.h"

namespace kamerton::voice {

/// A small transformer that runs along a frame. A code takes three parts in turn, as a batch at the
/// position with its codebook's number.
struct DepthformerProgram {
  static constexpr ActivationId state = 1;  ///< The backbone's, before its last norm.

  Program program;
  std::array<OpRange, codebooks> inputs;  ///< They take the state, and the code before as a token.
  OpRange layers;
  std::array<OpRange, codebooks> heads;  ///< They end in Select.
};

/// A GGUF file's contents.
struct FileContents {
  const Metadata& metadata;
  std::span<const Tensor> tensors;
};

/// What lets a backbone speak, not yet on any device. It is immutable, and keeps its weights alive.
class Vocoder {
 public:
  /// Reads Liquid's `vocoder-` and `tokenizer-` files. Throws UnsupportedError if they are not for
  /// this backbone, and otherwise as `build_model` does.
  Vocoder(const FileContents& vocoder, const FileContents& detokenizer, const Model& backbone);

  [[nodiscard]] const DepthformerProgram& depthformer() const { return depthformer_; }
  /// Its entry point takes `frame_spectra` rows for each frame, and yields as many spectra.
  [[nodiscard]] const Program& detokenizer() const { return detokenizer_; }
  [[nodiscard]] std::span<const float> window() const { return window_; }
  [[nodiscard]] Interleaving interleaving() const { return interleaving_; }
  /// How the backbone takes frames back.
  [[nodiscard]] MediaUse use() const {
    return {.width = static_cast<int>(backbone_table_.columns())};
  }

  /// The row that stands for a frame in the backbone's sequence.
  [[nodiscard]] std::vector<float> embed_for_backbone(const Frame& frame) const;
  /// The row that the detokenizer takes for each of a frame's spectra.
  [[nodiscard]] std::vector<float> embed_for_detokenizer(const Frame& frame) const;

 private:
  DepthformerProgram depthformer_;
  Program detokenizer_;
  Tensor backbone_table_;
  Tensor detokenizer_table_;
  std::vector<float> window_;
  Interleaving interleaving_;
};

}  // namespace kamerton::voice
