#include <algorithm>
#include <map>
#include <optional>

#include "backends/backend.h"
#include "base/error.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/load_flags.h"
#include "cli/model_source.h"
#include "cli/values.h"
#include "engine/cache_contents.h"
#include "engine/placement/report.h"
#include "engine/tuner/device_race.h"
#include "formats/diagnosis.h"
#include "formats/gguf/reader.h"
#include "formats/whisper_bin.h"
#include "models/model.h"
#include "models/model_reader.h"
#include "speech/model_file.h"
#include "speech/transcriber.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::cli {
namespace {

constexpr int usual_context = 8192;

/// A name from the file, quoted only if it could disturb the terminal or the columns.
std::string printable(std::string_view name) {
  const std::string quoted = quote(name);
  return quoted.size() == name.size() + 2 ? std::string(name) : quoted;
}

std::string describe_pages(const CacheLayout& layout) {
  if (!has_keys(layout)) {
    return "with no KV cache";
  }
  const auto per_token = [&](CacheGroup group) {
    return format_bytes(layout.slot_bytes(group) / page_tokens);
  };
  return fmt::format("at {} of f16 KV cache each{}", per_token(CacheGroup::full),
                     layout.window() > 0
                         ? fmt::format(", and {} more for each of the last {}",
                                       per_token(CacheGroup::windowed), layout.window())
                         : "");
}

/// Throws if the model cannot run.
Model print_summary(const GgufFile& file, const RopeOverrides& rope) {
  output("File        {} (GGUF v{}, {} shard(s))\n", file.paths().front().string(), file.version(),
         file.paths().size());
  Model model = build_model(file.metadata(), file.tensors(), rope);
  output("Model       {}, {} layers\n", describe_model(model, file.metadata()),
         model.program.layers.size());
  const std::uint64_t unloaded = unloaded_bytes(model.program);
  output("Weights     {} for {} parameters{}\n", format_bytes(model.weight_bytes), model.parameters,
         unloaded > 0 ? fmt::format(", of which {} stay in the file", format_bytes(unloaded)) : "");
  output("Vocabulary  {} tokens\n", Tokenizer(file.metadata()).size());
  const CacheLayout layout(model.program, {});
  output("Context     {} tokens, {}\n", model.trained_context, describe_pages(layout));
  if (const std::size_t bytes = layout.slot_bytes(CacheGroup::recurrent); bytes > 0) {
    output("State       {} for each sequence\n", format_bytes(bytes));
  }
  return model;
}

/// Plans the model and probes the devices, but reads none of its matrices.
void print_fit(const Model& model, const EngineOptions& options, int context) {
  const Program& program = model.program;
  DeviceRegistry registry;
  const std::vector<const Device*> targets =
      tuner::choose_targets(program, registry, options, tuner::Racing::never);
  Placement placement;
  try {
    placement = place(program, registry.cpu(), targets, options, {.context = context});
  } catch (const ResourceError& error) {
    output("Fits        no: {}\n", error.what());
    return;
  }
  output("Fits        yes, with a context of {}\n", context);
  for (const auto& lines : {format_plan(program, placement),
                            list_idle_settings(program, placement.options), placement.warnings}) {
    for (const std::string& line : lines) {
      output("            {}\n", line);
    }
  }
  if (model.embeds()) {
    output("Generation  none: it {}\n", model.purpose());
    return;
  }
  const std::vector<DeviceRates> rates = measure_rates(placement);
  output("Generation  up to {:.1f} tokens/s, and {:.1f} with the context full\n",
         decode_limit(program, placement, rates, 0),
         decode_limit(program, placement, rates, context - 1));
}

void print_speech_summary(const std::filesystem::path& path) {
  const speech::ModelFile file = speech::ModelFile::open(path);
  const WhisperModel& model = file.model;
  output("File        {}\n", path.string());
  output("Model       whisper, a speech model for `kamerton transcribe`\n");
  output("Layers      {} in the encoder and {} in the decoder, {} wide\n", model.encoder_layers,
         model.decoder_layers, model.width);
  output("Weights     {} for {} parameters\n", format_bytes(model.weight_bytes), model.parameters);
  output("Vocabulary  {} tokens, for {}\n", model.vocabulary,
         file.lexicon.specials().multilingual ? "many languages" : "English only");
  output("Context     30 s of audio in {} mel bands, and {} tokens of text\n", model.mel_bands,
         model.text_context);
}

void print_formats(std::span<const Tensor> tensors) {
  std::map<std::string_view, std::pair<int, std::uint64_t>> totals;
  for (const Tensor& tensor : tensors) {
    auto& [count, bytes] = totals[format_info(tensor.format).name];
    ++count;
    bytes += tensor.bytes.size();
  }
  output("\nFormats\n");
  for (const auto& [name, total] : totals) {
    output("  {:<7}{:>6} tensors{:>13}\n", name, total.first, format_bytes(total.second));
  }
}

void print_metadata(const Metadata& metadata) {
  output("\nMetadata\n");
  for (const MetadataEntry& entry : metadata.entries()) {
    output("  {:<44} {}\n", printable(entry.key), entry.summary());
  }
}

void print_tensors(std::span<const Tensor> tensors) {
  output("\nTensors\n");
  for (const Tensor& tensor : tensors) {
    output("  {:<44} {:<7} {}\n", printable(tensor.name), format_info(tensor.format).name,
           format_shape(tensor.shape));
  }
}

}  // namespace

void inspect_command(Arguments arguments) {
  Flags flags("inspect",
              "Describes a model's file, and says whether it fits and how fast it may run.");
  ModelSource source;
  bool tensors = false;
  bool chat_template = false;
  flags.add({"FILE", "TEXT", "A GGUF file, or a Whisper .bin"},
            [&](const std::string& path) { source.add_path(path); });
  flags.add_switch("--tensors", "List every tensor too", tensors);
  flags.add_switch("--template", "Print the chat template and nothing else", chat_template);
  std::optional<int> context;
  flags.add({"-c,--ctx-size", "N", "The context to fit; 0 is the model's (default: 8192)"},
            [&](const std::string& value) { context = parse_int(value, 0); });
  source.add_flags(flags);
  LoadSettings settings;
  add_load_flags(flags, settings);
  if (!flags.parse(arguments)) {
    return;
  }
  if (settings.list_devices) {
    devices_command({});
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
  const auto print_contents = [&](const Metadata& metadata, std::span<const Tensor> all) {
    print_formats(all);
    print_metadata(metadata);
    if (tensors) {
      print_tensors(all);
    }
  };
  if (WhisperBin::recognizes(path)) {
    print_speech_summary(path);
    const WhisperBin file = WhisperBin::open(path);
    print_contents(file.metadata, file.tensors.all());
    return;
  }
  const GgufFile file = settings.open_file(path);
  try {
    if (speech::is_speech_model(path)) {
      settings.adapters.refuse_for_speech();
      print_speech_summary(path);
    } else {
      const Model model =
          with_adapters(print_summary(file, settings.rope), settings.adapters.files());
      const int usual = std::min(usual_context, model.trained_context);
      print_fit(model, settings.engine,
                context == 0 ? model.trained_context : context.value_or(usual));
    }
  } catch (const Error& error) {
    // The contents help most when something is wrong with them.
    output("Cannot run  {}\n", error.what());
    print_contents(file.metadata(), file.tensors());
    throw;
  }
  print_contents(file.metadata(), file.tensors());
}

}  // namespace kamerton::cli
