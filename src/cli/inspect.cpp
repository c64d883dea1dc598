#include <map>

#include "backends/backend.h"
#include "base/error.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/model_source.h"
#include "formats/diagnosis.h"
#include "formats/gguf/reader.h"
#include "models/model.h"
#include "models/model_reader.h"

namespace kamerton::cli {
namespace {

/// A name from the file, quoted only if it could disturb the terminal or the columns.
std::string printable(std::string_view name) {
  const std::string quoted = quote(name);
  return quoted.size() == name.size() + 2 ? std::string(name) : quoted;
}

void print_summary(const GgufFile& file) {
  output("File        {} (GGUF v{}, {} shard(s))\n", file.paths().front().string(), file.version(),
         file.paths().size());
  try {
    const Model model = build_model(file.metadata(), file.tensors());
    output("Model       {}, {} layers\n", describe_model(model, file.metadata()),
           model.program.layers.size());
    output("Weights     {} for {} parameters\n", format_bytes(model.weight_bytes),
           model.parameters);
    output("Vocabulary  {} tokens\n", model.vocabulary);
    output("Context     {} tokens, at {} of f16 KV cache each\n", model.trained_context,
           format_bytes(portable_page_bytes(model.program.ops, {}) / page_tokens));
  } catch (const Error& error) {
    output("Cannot run  {}\n", error.what());
  }
}

void print_formats(const GgufFile& file) {
  std::map<std::string_view, std::pair<int, std::uint64_t>> totals;
  for (const Tensor& tensor : file.tensors()) {
    auto& [count, bytes] = totals[format_info(tensor.format).name];
    ++count;
    bytes += tensor.bytes.size();
  }
  output("\nFormats\n");
  for (const auto& [name, total] : totals) {
    output("  {:<6}{:>6} tensors{:>13}\n", name, total.first, format_bytes(total.second));
  }
}

void print_metadata(const Metadata& metadata) {
  output("\nMetadata\n");
  for (const MetadataEntry& entry : metadata.entries()) {
    output("  {:<44} {}\n", printable(entry.key), entry.summary());
  }
}

void print_tensors(const GgufFile& file) {
  output("\nTensors\n");
  for (const Tensor& tensor : file.tensors()) {
    output("  {:<44} {:<6} {}\n", printable(tensor.name), format_info(tensor.format).name,
           format_shape(tensor.shape));
  }
}

}  // namespace

void inspect_command(Arguments arguments) {
  Flags flags("inspect", "Describes a GGUF file, and says whether Kamerton can run it.");
  ModelSource source;
  bool tensors = false;
  bool chat_template = false;
  flags.add({"FILE", "TEXT", "A GGUF file"},
            [&](const std::string& path) { source.add_path(path); });
  flags.add_switch("--tensors", "List every tensor too", tensors);
  flags.add_switch("--template", "Print the chat template and nothing else", chat_template);
  source.add_flags(flags);
  if (!flags.parse(arguments)) {
    return;
  }
  const std::filesystem::path path = source.resolve();
  if (chat_template) {
    const Metadata metadata = GgufFile::read_metadata(path);
    if (!metadata.contains("tokenizer.chat_template")) {
      throw FileError("{} has no chat template; it is probably a base model", path.string());
    }
    write_output(metadata.get<std::string_view>("tokenizer.chat_template"));
    return;
  }
  const GgufFile file = GgufFile::open(path);
  print_summary(file);
  print_formats(file);
  print_metadata(file.metadata());
  if (tensors) {
    print_tensors(file);
  }
}

}  // namespace kamerton::cli
