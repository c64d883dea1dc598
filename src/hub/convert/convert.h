#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/gguf/metadata.h"
#include "formats/quant/weight_format.h"
#include "hub/progress.h"

namespace kamerton::hub {

/// Departures from a file type's own mix of formats.
struct MixOptions {
  struct Rule {
    std::string pattern;  ///< A regular expression, to find in a matrix's name.
    WeightFormat format;
  };

  std::vector<Rule> rules;     ///< The first that matches decides.
  bool pure = false;           ///< Every other matrix takes the type's usual format.
  bool leaves_output = false;  ///< `output.weight` keeps the input's format.
};

struct ConvertOptions {
  std::string file_type = "Q8_0";  ///< As llama-quantize names it, in any letter case.
  std::optional<int> layers;       ///< Keeps only the first so many: a small model for tests.
  int threads = 0;                 ///< 0: one for each processor. The output is the same.
  std::string name;                ///< For `general.name`. Empty: the input's own, or its folder's.
  ProgressCallback progress;
  MixOptions mix;
  std::vector<int> pruned_layers;  ///< They are left out, and later ones move up.
  Metadata keys;                   ///< They replace the input's.
  bool dry_run = false;            ///< Writes nothing.
};

/// Writes `input`, a GGUF file or a folder with config.json and safetensors weights, as one GGUF
/// file. `output` is replaced whole or not at all, and must be no part of the input. Returns the
/// size of its weights.
std::uint64_t convert_model(const std::filesystem::path& input, const std::filesystem::path& output,
                            const ConvertOptions& options);

/// Whether a folder's config.json describes a tower, for images or sound, that `convert_projector`
/// takes.
bool has_tower(const std::filesystem::path& folder);

/// As `convert_model`, for such a folder's tower, which becomes an `mmproj` file. Its matrices get
/// at least 8 bits, and the options for layers, keys and single tensors do not reach it.
std::uint64_t convert_projector(const std::filesystem::path& folder,
                                const std::filesystem::path& output, const ConvertOptions& options);

/// mmproj-NAME, in the folder of the model NAME.
std::filesystem::path projector_beside(const std::filesystem::path& model);

/// vocoder-NAME and tokenizer-NAME likewise, with which LFM2.5-Audio speaks. `convert_model` writes
/// them too, if a checkpoint has their weights.
std::array<std::filesystem::path, 2> voice_files_beside(const std::filesystem::path& model);

/// Where llama-quantize writes when it is given no output: ggml-model-TYPE.gguf, beside the
/// weights.
std::filesystem::path default_output(const std::filesystem::path& input,
                                     std::string_view file_type);

/// Whether llama-quantize would take a word for a file type, even one that Kamerton cannot write.
bool looks_like_file_type(std::string_view word);

/// A format for single tensors, in any letter case. Throws ArgumentError unless Kamerton writes it.
WeightFormat require_written_format(std::string_view name);

/// The values of `ConvertOptions::file_type`, for help text: "F32, F16, ...".
std::string file_type_names();

}  // namespace kamerton::hub
