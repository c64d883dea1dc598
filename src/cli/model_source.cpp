#include "cli/model_source.h"

#include <map>

#include "base/error.h"
#include "cli/values.h"
#include "formats/gguf/metadata.h"
#include "models/model.h"

namespace kamerton::cli {

void ModelSource::add_flags(Flags& flags, bool lists) {
  flags.section("Model");
  flags.add({"-m,--model", "FILE", "A GGUF file"}, [this, lists](const std::string& value) {
    if (!lists) {
      paths_.clear();
    }
    for (std::string& path : split(value, lists ? "," : "")) {
      paths_.push_back(std::move(path));
    }
  });
}

std::vector<std::filesystem::path> ModelSource::resolve_all() const {
  if (paths_.empty()) {
    throw ArgumentError("no model was named; give -m FILE");
  }
  return {paths_.begin(), paths_.end()};
}

std::string describe_model(const Model& model, const Metadata& metadata) {
  static const std::map<std::int64_t, std::string_view> file_types{
      {0, "F32"},     {1, "F16"},   {2, "Q4_0"},    {3, "Q4_1"},    {7, "Q8_0"},
      {8, "Q5_0"},    {9, "Q5_1"},  {14, "Q4_K_S"}, {15, "Q4_K_M"}, {16, "Q5_K_S"},
      {17, "Q5_K_M"}, {18, "Q6_K"}, {32, "BF16"}};
  const auto type = file_types.find(metadata.get<std::int64_t>("general.file_type", -1));
  const double millions = static_cast<double>(model.parameters) / 1e6;
  return fmt::format(
      "{} {} {}", model.family,
      millions < 999 ? fmt::format("{:.3g}M", millions) : fmt::format("{:.1f}B", millions / 1000),
      type != file_types.end() ? type->second : "mixed");
}

}  // namespace kamerton::cli
