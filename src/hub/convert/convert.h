#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "hub/progress.h"

namespace kamerton::hub {

struct ConvertOptions {
  std::string file_type = "Q8_0";  ///< As llama-quantize names it, in any letter case.
  std::optional<int> layers;       ///< Keeps only the first so many: a small model for tests.
  int threads = 0;                 ///< 0: one for each processor. The output is the same.
  std::string name;                ///< For `general.name`. Empty: the input's own, or its folder's.
  ProgressCallback progress;
};

/// Writes `input`, a GGUF file or a folder with config.json and safetensors weights, as one GGUF
/// file. `output` is replaced whole or not at all, and must be no part of the input.
void convert_model(const std::filesystem::path& input, const std::filesystem::path& output,
                   const ConvertOptions& options);

/// Where llama-quantize writes when it is given no output: ggml-model-TYPE.gguf, beside the
/// weights.
std::filesystem::path default_output(const std::filesystem::path& input,
                                     std::string_view file_type);

/// Whether llama-quantize would take a word for a file type, even one that Kamerton cannot write.
bool looks_like_file_type(std::string_view word);

/// The values of `ConvertOptions::file_type`, for help text: "F32, F16, ...".
std::string file_type_names();

}  // namespace kamerton::hub
