#include "hub/convert/convert.h"

#include "base/error.h"
#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/values.h"

namespace kamerton::cli {

void convert_command(Arguments arguments) {
  Flags flags("convert", "Writes a model as one GGUF file of a chosen type.");
  std::string input;
  std::string output;
  hub::ConvertOptions options{.progress = show_progress()};
  const std::string types =
      fmt::format("{} (default: {})", hub::file_type_names(), options.file_type);
  flags.add_text({"INPUT", "TEXT", "A GGUF file, or a folder of safetensors"}, input);
  flags.add_text({"OUTPUT", "TEXT", "The GGUF file to write"}, output);
  flags.add_text({"TYPE", "TEXT", types}, options.file_type);
  flags.add_text({"-o,--outfile", "FILE", "Another way to give OUTPUT"}, output);
  flags.add_text({"--type,--outtype,--file-type", "TYPE", "Another way to give TYPE"},
                 options.file_type);
  flags.add_text({"--name", "TEXT", "The model's name (default: the input's)"}, options.name);
  flags.add({"--layers", "N", "Keep only the first layers, for a small test model"},
            [&](const std::string& value) { options.layers = parse_int(value, 1); });
  flags.add_number({"-t,--threads", "N", "Threads (default: one per processor)"}, options.threads,
                   0);
  if (!flags.parse(arguments)) {
    return;
  }
  if (input.empty() || output.empty()) {
    throw ArgumentError("two paths are needed: kamerton convert INPUT OUTPUT [TYPE]");
  }
  hub::convert_model(input, output, options);
}

}  // namespace kamerton::cli
