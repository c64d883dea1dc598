#pragma once

#include <filesystem>
#include <span>

#include "formats/gguf/reader.h"
#include "models/model.h"
#include "service/adapters.h"

namespace kamerton {

/// A GGUF file and the model that it describes, not yet on any device.
struct OpenedModel {
  /// With `embeds`, a decoder ends in its hidden states even if its file names no pooling. Throws
  /// as `build_model` does.
  explicit OpenedModel(const std::filesystem::path& file_path, const RopeOverrides& overrides = {},
                       bool embeds = false);
  /// The same, for a file that was opened by that path.
  OpenedModel(std::filesystem::path file_path, GgufFile opened, const RopeOverrides& overrides,
              bool embeds);

  /// Gives `model` these adapters, in place of any others. Throws as Adapters does.
  void attach_adapters(std::span<const AdapterFile> files);
  /// Itself, with the model built anew if its RoPE depends on how long sequences will be.
  [[nodiscard]] OpenedModel for_context(int context) &&;

  std::filesystem::path path;
  RopeOverrides rope;
  GgufFile file;
  Model model;
  Adapters adapters;  ///< For other models that are built from `file`.
};

}  // namespace kamerton
