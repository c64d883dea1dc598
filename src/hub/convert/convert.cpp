#include "hub/convert/convert.h"

#include <algorithm>
#include <system_error>
#include <thread>

#include "base/log.h"
#include "formats/diagnosis.h"
#include "formats/gguf/layout.h"
#include "formats/gguf/reader.h"
#include "formats/gguf/writer.h"
#include "hub/convert/file_type.h"
#include "hub/convert/source_model.h"
#include "hub/convert/transcode.h"
#include "hub/names.h"

namespace kamerton::hub {
namespace {

namespace fs = std::filesystem;

/// The revision of the quantised block layouts.
constexpr std::uint32_t quantization_version = 2;

SourceModel read_gguf(const fs::path& input, const fs::path& output) {
  const GgufFile file = GgufFile::open(input);
  for (const fs::path& shard : file.paths()) {
    if (std::error_code ignored; fs::equivalent(shard, output, ignored)) {
      throw ArgumentError("{} is the input; give the output another name", output.string());
    }
  }
  SourceModel model{file.metadata()};
  for (const MetadataEntry& entry : file.metadata().entries()) {
    if (entry.key.starts_with("split.") || entry.key == gguf::alignment_key) {
      model.metadata.erase(entry.key);
    }
  }
  for (const Tensor& tensor : file.tensors()) {
    model.tensors.push_back({tensor});
  }
  return model;
}

void keep_first_layers(SourceModel& model, int kept) {
  Metadata& metadata = model.metadata;
  const std::string prefix = metadata.get<std::string>("general.architecture") + ".";
  if (prefix == "whisper.") {
    throw ArgumentError("the layers of a speech model cannot be cut; convert all of {}",
                        metadata.source());
  }
  const auto layers = metadata.get<std::uint32_t>(prefix + "block_count");
  if (kept < 1 || std::cmp_greater(kept, layers)) {
    throw ArgumentError("cannot keep {} layers of {}; choose from 1 to {}", kept, metadata.source(),
                        layers);
  }
  if (std::cmp_equal(kept, layers)) {
    return;
  }
  metadata.set(prefix + "block_count", static_cast<std::uint32_t>(kept));
  // Multi-token-prediction blocks come last, so they are the first to go.
  metadata.erase(prefix + "nextn_predict_layers");
  for (MetadataEntry entry : metadata.entries()) {
    const bool is_per_layer = entry.is_array && entry.count == layers &&
                              entry.type != ValueType::string && entry.key.starts_with(prefix) &&
                              !entry.key.ends_with("_sections");
    if (is_per_layer) {
      entry.count = kept;
      entry.bytes = entry.bytes.first(entry.count * value_type_bytes(entry.type));
      metadata.set(std::move(entry));
    }
  }
  std::erase_if(model.tensors, [&](const SourceTensor& source) {
    return layer_of(source.tensor.name).value_or(0) >= kept;
  });
}

void write_model(const SourceModel& model, const FileType& type, const fs::path& output,
                 const ConvertOptions& options) {
  const std::vector<WeightFormat> formats = choose_formats(type, model);
  const std::string task = fmt::format("converting to {}", type.name);
  Progress progress{task};
  std::vector<Tensor> layout;
  bool rounds_twice = false;
  for (std::size_t index = 0; index < formats.size(); ++index) {
    const Tensor& tensor = model.tensors[index].tensor;
    layout.push_back({tensor.name, formats[index], tensor.shape});
    progress.total_bytes += packed_bytes(formats[index], tensor.elements());
    rounds_twice |= tensor.format != formats[index] && format_info(tensor.format).quantized &&
                    format_info(formats[index]).quantized;
  }
  if (rounds_twice) {
    log::warning("{} is already quantised; its F16 or BF16 original would give a better {}",
                 model.metadata.source(), type.name);
  }

  const int threads = options.threads > 0
                          ? options.threads
                          : std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
  GgufWriter writer(output, model.metadata, layout);
  const auto sink = [&](std::span<const std::byte> bytes) {
    writer.write(bytes);
    progress.done_bytes += bytes.size();
    if (options.progress) {
      options.progress(progress);
    }
  };
  for (std::size_t index = 0; index < formats.size(); ++index) {
    transcode(model.tensors[index], formats[index], threads, model.metadata.source(), sink);
  }
  writer.finish();
}

}  // namespace

void convert_model(const fs::path& input, const fs::path& output, const ConvertOptions& options) {
  const FileType& type = require_file_type(options.file_type);
  std::error_code ignored;
  SourceModel model =
      fs::is_directory(input, ignored) ? read_checkpoint(input) : read_gguf(input, output);
  if (options.layers) {
    keep_first_layers(model, *options.layers);
  }
  if (!options.name.empty()) {
    model.metadata.set("general.name", options.name);
  }
  model.metadata.set("general.file_type", type.id);
  model.metadata.set("general.quantization_version", quantization_version);
  write_model(model, type, output, options);
}

}  // namespace kamerton::hub
