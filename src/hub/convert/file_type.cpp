#include "hub/convert/file_type.h"

#include <algorithm>
#include <array>
#include <regex>

#include "base/log.h"
#include "formats/diagnosis.h"
#include "hub/convert/convert.h"
#include "hub/names.h"

namespace kamerton::hub {
namespace {

using enum WeightFormat;
using Boost = FileType::Boost;

constexpr auto file_types = std::to_array<FileType>({
    {"F32", 0, f32},
    {"F16", 1, f16},
    {"BF16", 32, bf16},
    {"Q8_0", 7, q8_0},
    {"Q6_K", 18, q6_k},
    {"Q5_K_M", 17, q5_k, Boost::spread, q6_k},
    {"Q5_K_S", 16, q5_k},
    {"Q5_1", 9, q5_1},
    {"Q5_0", 8, q5_0},
    {"Q4_K_M", 15, q4_k, Boost::spread, q6_k},
    {"Q4_K_S", 14, q4_k, Boost::first_layers, q5_k},
    {"Q4_1", 3, q4_1},
    {"Q4_0", 2, q4_0},
});

/// Norms, biases, routers, convolutions, position tables and a reranker's head are small and
/// sensitive. llama.cpp needs floats for two of a projector's matrices.
bool is_weight_matrix(const Tensor& tensor) {
  constexpr auto exceptions = std::to_array<std::string_view>(
      {"_norm.", "ffn_gate_inp", "attn_inject.", "ffn_inject.", "conv1d.", ".conv.", "conv_dw.",
       "position_embd.", "token_types.", "cls.", "patch_embd.", "mm.input_projection."});
  const auto in_name = [&](std::string_view part) {
    return tensor.name.find(part) != std::string::npos;
  };
  return tensor.rows() > 1 && tensor.name.ends_with(".weight") &&
         std::ranges::none_of(exceptions, in_name);
}

/// `format`, or one at least as precise whose blocks divide a row.
WeightFormat fit_to_row(WeightFormat format, std::int64_t columns) {
  if (columns % format_info(format).block_weights == 0) {
    return format;
  }
  switch (format) {
    case q4_k:
      return fit_to_row(q5_0, columns);
    case q5_k:
      return fit_to_row(q5_1, columns);
    case q6_k:
      return fit_to_row(q8_0, columns);
    default:
      return f16;
  }
}

WeightFormat mixed_format(const FileType& type, std::string_view name, bool is_output,
                          std::int64_t layers) {
  if (is_output) {
    return format_info(type.usual).quantized && type.usual != q8_0 ? q6_k : type.usual;
  }
  const bool is_value =
      name.ends_with(".attn_v.weight") || name.find(".attn_qkv") != std::string_view::npos;
  const bool is_down = name.find(".ffn_down") != std::string_view::npos;
  const std::optional<std::int64_t> layer = layer_of(name);
  if (!layer || !(is_value || is_down)) {
    return type.usual;
  }
  const std::int64_t eighth = layers / 8;
  const bool boost =
      type.boost == Boost::first_layers
          ? *layer < (is_value ? 4 : eighth)
          : *layer < eighth || *layer >= 7 * layers / 8 || (*layer - eighth) % 3 == 2;
  return boost ? type.boosted : type.usual;
}

/// A file in another format would still need the scale, which only a scaled format takes.
void require_unscaled(const Tensor& matrix, const SourceModel& model) {
  if (!format_info(matrix.format).scaled) {
    return;
  }
  const std::string name = matrix.name.substr(0, matrix.name.rfind('.')) + ".scale";
  for (const SourceTensor& source : model.tensors) {
    if (source.tensor.name == name) {
      throw UnsupportedError(
          "cannot change the format of {}, which {} scales; run this file as it is, or convert "
          "the model's 16-bit weights",
          quote(matrix.name), quote(name));
    }
  }
}

/// The format that the user has asked for, for one matrix.
class MixRules {
 public:
  explicit MixRules(const MixOptions& mix) : mix_(mix), used_(mix.rules.size()) {
    for (const MixOptions::Rule& rule : mix.rules) {
      try {
        patterns_.emplace_back(rule.pattern);
      } catch (const std::regex_error& error) {
        throw ArgumentError("{} is not a regular expression: {}", quote(rule.pattern),
                            error.what());
      }
    }
  }

  std::optional<WeightFormat> find(const Tensor& tensor) {
    if (mix_.leaves_output && tensor.name == "output.weight") {
      return tensor.format;
    }
    for (std::size_t index = 0; index < patterns_.size(); ++index) {
      if (std::regex_search(tensor.name, patterns_[index])) {
        used_[index] = true;
        return mix_.rules[index].format;
      }
    }
    return std::nullopt;
  }

  void warn_of_unused() const {
    for (std::size_t index = 0; index < used_.size(); ++index) {
      if (!used_[index]) {
        log::warning(
            "the type for '{}' has no effect: it matches no matrix that is left to choose for",
            mix_.rules[index].pattern);
      }
    }
  }

 private:
  const MixOptions& mix_;
  std::vector<std::regex> patterns_;
  std::vector<bool> used_;
};

}  // namespace

WeightFormat require_written_format(std::string_view name) {
  const std::optional<WeightFormat> format = find_weight_format(name);
  if (!format || std::ranges::count(file_types, *format, &FileType::usual) == 0) {
    throw ArgumentError(
        "the type must be one of: f32, f16, bf16, q8_0, q6_k, q5_k, q5_1, q5_0, q4_k, q4_1, q4_0");
  }
  return *format;
}

std::string file_type_names() {
  std::array<std::string, file_types.size()> names;
  std::ranges::transform(file_types, names.begin(), &FileType::name);
  return join(names);
}

const FileType* find_file_type(std::string_view name) {
  const std::string wanted = upper_case(name);
  for (const FileType& type : file_types) {
    if (type.name == wanted || type.name == wanted + "_M" || std::to_string(type.id) == wanted) {
      return &type;
    }
  }
  return nullptr;
}

bool looks_like_file_type(std::string_view word) {
  const std::string name = upper_case(word);
  const std::size_t digit = name.find_first_of("0123456789");
  const std::string stem = name.substr(0, digit);
  const bool is_plain = std::ranges::all_of(
      name, [](char letter) { return is_alphanumeric(letter) || letter == '_'; });
  const bool is_quantised = (stem == "Q" || stem == "IQ" || stem == "TQ") &&
                            digit != std::string::npos && name[digit + 1] == '_';
  const bool is_number = !name.empty() && name.find_first_not_of("0123456789") == std::string::npos;
  return find_file_type(name) != nullptr || is_number || name == "COPY" ||
         (is_plain && (is_quantised || stem == "MXFP" || stem == "NVFP"));
}

const FileType& require_file_type(std::string_view name) {
  if (static constexpr FileType copy{"COPY", 0, f32}; upper_case(name) == copy.name) {
    return copy;
  }
  if (const FileType* type = find_file_type(name)) {
    return *type;
  }
  throw ArgumentError("cannot convert to the file type {}; choose one of {}", quote(name),
                      file_type_names());
}

std::vector<WeightFormat> choose_formats(const FileType& type, const SourceModel& model,
                                         const MixOptions& mix) {
  std::int64_t layers = 0;
  std::string_view output_name = "token_embd.weight";
  for (const SourceTensor& source : model.tensors) {
    layers = std::max(layers, layer_of(source.tensor.name).value_or(-1) + 1);
    if (source.tensor.name == "output.weight") {
      output_name = source.tensor.name;
    }
  }
  std::vector<WeightFormat> formats;
  int misfits = 0;
  MixRules rules(mix);
  for (const SourceTensor& source : model.tensors) {
    const Tensor& tensor = source.tensor;
    const WeightFormat mixed =
        mix.pure ? type.usual : mixed_format(type, tensor.name, tensor.name == output_name, layers);
    const WeightFormat wanted =
        is_weight_matrix(tensor)
            ? rules.find(tensor).value_or(type.copies() ? tensor.format : mixed)
            : f32;
    formats.push_back(fit_to_row(wanted, tensor.columns()));
    if (formats.back() != tensor.format) {
      require_unscaled(tensor, model);
    }
    misfits += formats.back() == wanted ? 0 : 1;
  }
  rules.warn_of_unused();
  if (misfits > 0) {
    log::info("{} of {} tensors get more bits than usual in {}: their rows are not whole blocks",
              misfits, formats.size(), type.name);
  }
  return formats;
}

}  // namespace kamerton::hub
