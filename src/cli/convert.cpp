#include "hub/convert/convert.h"

#include <optional>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/values.h"
#include "formats/diagnosis.h"

namespace kamerton::cli {
namespace {

/// INPUT [OUTPUT] [TYPE [THREADS]], as llama-quantize takes them, and the flags for the same.
struct Words {
  std::string input;
  std::vector<std::string> rest;
  std::optional<std::string> output;
  std::optional<std::string> type;

  /// The word after INPUT is the output unless it is a type, and nothing else gives one.
  [[nodiscard]] bool starts_with_output() const {
    const auto is_count = [](const std::string& word) {
      return word.find_first_not_of("0123456789") == std::string::npos;
    };
    return !rest.empty() && (type || !hub::looks_like_file_type(rest.front()) ||
                             (rest.size() > 1 && !is_count(rest[1])));
  }

  /// Returns the output, and puts the rest into `options`.
  std::filesystem::path resolve(hub::ConvertOptions& options) {
    auto next = rest.begin();
    const auto take = [&](std::optional<std::string>& value, std::string_view name) {
      if (value && *value != *next) {
        throw ArgumentError("{} is given twice, as {} and {}; give it once", name, quote(*next),
                            quote(*value));
      }
      value = *next++;
    };
    if (starts_with_output()) {
      take(output, "OUTPUT");
    }
    if (next != rest.end()) {
      take(type, "TYPE");
    }
    if (next != rest.end()) {
      options.threads = parse_int(*next++, 0);
    }
    if (input.empty() || (!output && !type) || next != rest.end()) {
      throw ArgumentError(
          "give an input, and an output or a type: kamerton convert INPUT [OUTPUT] [TYPE "
          "[THREADS]]");
    }
    options.file_type = type.value_or(options.file_type);
    return output ? std::filesystem::path(*output) : hub::default_output(input, *type);
  }
};

}  // namespace

void convert_command(Arguments arguments) {
  Flags flags("convert", "Writes a model as one GGUF file of a chosen type.");
  Words words;
  hub::ConvertOptions options{.progress = show_progress()};
  const std::string types =
      fmt::format("{} (default: {})", hub::file_type_names(), options.file_type);
  const auto collect = [&](const std::string& word) { words.rest.push_back(word); };
  flags.add_text({"INPUT", "TEXT", "A GGUF file, or a folder of safetensors"}, words.input);
  flags.add({"OUTPUT", "TEXT", "The file to write (default: ggml-model-TYPE.gguf beside INPUT)"},
            collect);
  flags.add({"TYPE", "TEXT", types}, collect);
  flags.add({"THREADS", "TEXT", "Another way to give -t"}, collect);
  flags.add({"-o,--outfile", "FILE", "Another way to give OUTPUT"},
            [&](const std::string& path) { words.output = path; });
  flags.add({"--type,--outtype,--file-type", "TYPE", "Another way to give TYPE"},
            [&](const std::string& name) { words.type = name; });
  flags.add_text({"--name", "TEXT", "The model's name (default: the input's)"}, options.name);
  flags.add({"--layers", "N", "Keep only the first layers, for a small test model"},
            [&](const std::string& value) { options.layers = parse_int(value, 1); });
  flags.add_number({"-t,--threads", "N", "Threads (default: one per processor)"}, options.threads,
                   0);
  if (!flags.parse(arguments)) {
    return;
  }
  const std::filesystem::path output = words.resolve(options);
  hub::convert_model(words.input, output, options);
  if (!words.output) {
    log::info("wrote {}", output.string());
  }
}

}  // namespace kamerton::cli
