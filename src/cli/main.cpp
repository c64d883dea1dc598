#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "base/build_id.h"
#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "formats/diagnosis.h"

namespace kamerton::cli {
namespace {

struct Command {
  std::string_view name;
  std::string_view alias;    ///< Started under this name, the program is this command.
  std::string_view summary;  ///< Empty leaves it out of the usage.
  void (*run)(Arguments);
};

constexpr std::array commands{
    Command{"run", "llama-cli", "Answer a prompt, or chat", run_command},
    Command{"transcribe", "", "Turn recordings into text", transcribe_command},
    Command{"speak", "", "Read a text aloud, or answer aloud", speak_command},
    Command{"serve", "llama-server", "Serve one model, or all of them, over HTTP", serve_command},
    Command{"bench", "llama-bench", "Measure prompt and generation speed", bench_command},
    Command{"pull", "", "Download a model from Hugging Face", pull_command},
    Command{"list", "", "List the models on this machine", list_command},
    Command{"rm", "", "Delete a downloaded or converted model", rm_command},
    Command{"convert", "llama-quantize", "Write a model as a GGUF file of a chosen type",
            convert_command},
    Command{"inspect", "", "Describe a model's file", inspect_command},
    Command{"tokenize", "llama-tokenize", "Show a text's tokens", tokenize_command},
    Command{"perplexity", "llama-perplexity", "Measure accuracy on a text", perplexity_command},
    Command{"cache", "", "Show what is kept on disk, or clear the prompts", cache_command},
    Command{"devices", "", "List the devices and their tunable choices", devices_command},
    Command{"tune", "", "Find the fastest choices for a model", tune_command},
    Command{"doctor", "", "Describe, measure and check every device", doctor_command},
    Command{"llama-completion", "llama-completion", "", run_command},
    Command{"whisper-cli", "whisper-cli", "", whisper_cli_command},
    Command{"whisper-server", "whisper-server", "", whisper_server_command},
    Command{"whisper-bench", "whisper-bench", "", whisper_bench_command},
};

void print_usage() {
  output(
      "Kamerton runs GGUF language models and Whisper.\n\nUsage: kamerton COMMAND [OPTIONS]\n\n");
  for (const Command& command : commands) {
    if (!command.summary.empty()) {
      output("  {:<12}{}\n", command.name, command.summary);
    }
  }
  output("\n`kamerton COMMAND --help` lists a command's options.\n");
}

void dispatch(Arguments words) {
  const std::string program = words.empty() ? "" : std::filesystem::path(words[0]).filename();
  const auto* command = std::ranges::find(commands, program, &Command::alias);
  const std::string name = words.size() > 1 ? words[1] : "--help";
  if (words.size() > 1 && name == "--version") {
    output("kamerton {}\n", version());
  } else if (!program.empty() && command != commands.end()) {
    command->run(words.subspan(1));
  } else if (name == "--help" || name == "-h" || name == "help") {
    print_usage();
  } else if (command = std::ranges::find(commands, name, &Command::name);
             command != commands.end()) {
    command->run(words.subspan(2));
  } else {
    throw ArgumentError("there is no command {}; `kamerton --help` lists them", quote(name));
  }
}

}  // namespace
}  // namespace kamerton::cli

int main(int count, char** words) {
  using namespace kamerton;
  // A file that outgrows `ulimit -f` then fails to write, with a message, as on a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    cli::dispatch(std::vector<std::string>(words, words + count));
    return EXIT_SUCCESS;
  } catch (const std::bad_alloc&) {
    log::write(log::Level::error, "out of memory; lower -c or -ub, or use a smaller model");
  } catch (const std::exception& error) {
    log::write(log::Level::error, error.what());
  }
  return EXIT_FAILURE;
}
