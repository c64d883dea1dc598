#include "hub/convert/convert.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <system_error>
#include <thread>
#include <utility>

#include "base/atomic_file.h"
#include "base/log.h"
#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/gguf/layout.h"
#include "formats/gguf/reader.h"
#include "formats/gguf/writer.h"
#include "hub/convert/file_type.h"
#include "hub/convert/lfm2_audio.h"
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
  require_not_input(output, file.paths());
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

/// Every file in a checkpoint's folder or its modules' folders that is of a kind that it is read
/// from.
std::vector<fs::path> checkpoint_files(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code ignored;
  for (fs::recursive_directory_iterator
           entry(folder, fs::directory_options::skip_permission_denied, ignored),
       end;
       entry != end; entry.increment(ignored)) {
    if (entry.depth() > 0) {
      entry.disable_recursion_pending();
    }
    const fs::path kind = entry->path().extension();
    if (kind == ".safetensors" || kind == ".json" || kind == ".model" || kind == ".jinja") {
      files.push_back(entry->path());
    }
  }
  return files;
}

SourceModel read_source(const fs::path& input, const fs::path& output) {
  if (std::error_code ignored; !fs::is_directory(input, ignored)) {
    return read_gguf(input, output);
  }
  require_not_input(output, checkpoint_files(input));
  return read_checkpoint(input);
}

/// The last blocks may be a head for multi-token prediction. Some files declare one that they lack.
std::uint32_t count_mtp_blocks(const SourceModel& model, const std::string& prefix,
                               std::uint32_t blocks) {
  const auto declared = model.metadata.get<std::uint32_t>(prefix + "nextn_predict_layers", 0);
  const bool present = std::ranges::any_of(model.tensors, [](const SourceTensor& source) {
    return source.tensor.name.find(".nextn.") != std::string::npos;
  });
  return present && declared < blocks ? declared : 0;
}

/// The layers that the options leave out, of so many.
std::set<int> dropped_layers(const ConvertOptions& options, int layers, std::string_view source) {
  const int kept = options.layers.value_or(layers);
  if (kept < 1 || kept > layers) {
    throw ArgumentError("cannot keep {} layers of {}; choose from 1 to {}", kept, source, layers);
  }
  std::set<int> dropped(options.pruned_layers.begin(), options.pruned_layers.end());
  for (int layer = kept; layer < layers; ++layer) {
    dropped.insert(layer);
  }
  if (std::ssize(dropped) >= layers || (!dropped.empty() && *dropped.rbegin() >= layers)) {
    throw ArgumentError("{} has the layers 0 to {}; prune only among those, and leave one", source,
                        layers - 1);
  }
  return dropped;
}

/// Later layers move up, and so does an MTP head.
void drop_layers(SourceModel& model, const ConvertOptions& options) {
  Metadata& metadata = model.metadata;
  const std::string prefix = metadata.get<std::string>("general.architecture") + ".";
  if (prefix == "whisper.") {
    throw ArgumentError("the layers of a speech model cannot be cut; convert all of {}",
                        metadata.source());
  }
  const auto blocks = metadata.get<std::uint32_t>(prefix + "block_count");
  const std::uint32_t layers = blocks - count_mtp_blocks(model, prefix, blocks);
  if (layers > model.tensors.size()) {
    throw_inconsistent(metadata.source(), "it has {} layers, but only {} tensors", layers,
                       model.tensors.size());
  }
  const std::set<int> dropped =
      dropped_layers(options, static_cast<int>(layers), metadata.source());
  if (dropped.empty()) {
    return;
  }
  if (const std::string key = prefix + "ple.layers"; metadata.contains(key)) {
    for (const std::int64_t layer : metadata.get_array<std::int64_t>(key)) {
      if (layer >= *dropped.begin()) {
        throw ArgumentError("layer {} of {} takes its n-grams; cut only later ones", layer,
                            metadata.source());
      }
    }
  }
  metadata.set(prefix + "block_count", static_cast<std::uint32_t>(blocks - dropped.size()));
  if (layers == blocks) {
    metadata.erase(prefix + "nextn_predict_layers");
  }
  for (MetadataEntry entry : metadata.entries()) {
    const bool is_per_layer = entry.is_array && entry.count == blocks &&
                              entry.type != ValueType::string && entry.key.starts_with(prefix) &&
                              !entry.key.ends_with("_sections") &&
                              !entry.key.starts_with(prefix + "ple.");
    if (is_per_layer) {
      const auto size = static_cast<std::ptrdiff_t>(value_type_bytes(entry.type));
      std::vector<std::byte> bytes(entry.bytes.begin(), entry.bytes.end());
      for (const int layer : std::views::reverse(dropped)) {
        bytes.erase(bytes.begin() + layer * size, bytes.begin() + (layer + 1) * size);
      }
      entry.count -= dropped.size();
      entry.storage = Storage::adopt(std::move(bytes));
      entry.bytes = entry.storage->bytes();
      metadata.set(std::move(entry));
    }
  }
  std::erase_if(model.tensors, [&](const SourceTensor& source) {
    const std::optional<std::int64_t> block = layer_of(source.tensor.name);
    return block &&
           (std::cmp_greater_equal(*block, blocks) || dropped.contains(static_cast<int>(*block)));
  });
  for (SourceTensor& source : model.tensors) {
    std::string& name = source.tensor.name;
    const auto block = static_cast<int>(layer_of(name).value_or(0));
    if (const auto before = std::distance(dropped.begin(), dropped.lower_bound(block));
        before > 0) {
      const std::size_t rest = name.find_first_not_of("0123456789", std::size("blk.") - 1);
      name.replace(0, rest, fmt::format("blk.{}", block - before));
    }
  }
}

void set_general_keys(const FileType& type, const ConvertOptions& options, Metadata& metadata) {
  if (!options.name.empty()) {
    metadata.set("general.name", options.name);
  }
  if (!type.copies()) {
    metadata.set("general.file_type", type.id);
  }
  metadata.set("general.quantization_version", quantization_version);
}

std::uint64_t write_model(const SourceModel& model, const FileType& type, const fs::path& output,
                          const ConvertOptions& options) {
  const std::vector<WeightFormat> formats = choose_formats(type, model, options.mix);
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
  if (options.dry_run) {
    return progress.total_bytes;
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
  return progress.total_bytes;
}

/// For a file that goes with a model. The options for layers, keys and single tensors are not for
/// it.
std::uint64_t write_companion(SourceModel model, const FileType& type, const fs::path& output,
                              const ConvertOptions& options) {
  set_general_keys(type, options, model.metadata);
  return write_model(
      model, type, output,
      {.threads = options.threads, .progress = options.progress, .dry_run = options.dry_run});
}

std::uint64_t write_voice(const fs::path& folder, const FileType& type, const fs::path& model,
                          const ConvertOptions& options) {
  const auto [vocoder, detokenizer] = voice_files_beside(model);
  return write_companion(read_vocoder(folder), type, vocoder, options) +
         write_companion(read_detokenizer(folder), type, detokenizer, options);
}

}  // namespace

std::uint64_t convert_model(const fs::path& input, const fs::path& output,
                            const ConvertOptions& options) {
  const FileType& type = require_file_type(options.file_type);
  SourceModel model = read_source(input, output);
  for (const std::string& note : model.notes) {
    log::info("{}", note);
  }
  if (options.layers || !options.pruned_layers.empty()) {
    drop_layers(model, options);
  }
  set_general_keys(type, options, model.metadata);
  for (const MetadataEntry& entry : options.keys.entries()) {
    if (entry.key.starts_with("split.") || entry.key == gguf::alignment_key) {
      throw ArgumentError("{} describes the file's layout, so it cannot be overridden", entry.key);
    }
    model.metadata.set(entry);
  }
  // The model comes last, so that whoever finds it finds the rest.
  const std::uint64_t voice_bytes =
      has_voice(input) ? write_voice(input, type, output, options) : 0;
  return voice_bytes + write_model(model, type, output, options);
}

std::uint64_t convert_projector(const fs::path& folder, const fs::path& output,
                                const ConvertOptions& options) {
  const FileType& asked = require_file_type(options.file_type);
  const FileType& type = format_info(asked.usual).quantized ? require_file_type("Q8_0") : asked;
  require_not_input(output, checkpoint_files(folder));
  return write_companion(read_projector(folder), type, output, options);
}

fs::path projector_beside(const fs::path& model) {
  return model.parent_path() / ("mmproj-" + model.filename().string());
}

std::array<fs::path, 2> voice_files_beside(const fs::path& model) {
  const std::string name = model.filename();
  return {model.parent_path() / ("vocoder-" + name), model.parent_path() / ("tokenizer-" + name)};
}

fs::path default_output(const fs::path& input, std::string_view file_type) {
  std::error_code ignored;
  return (fs::is_directory(input, ignored) ? input : input.parent_path()) /
         fmt::format("ggml-model-{}.gguf", require_file_type(file_type).name);
}

}  // namespace kamerton::hub
