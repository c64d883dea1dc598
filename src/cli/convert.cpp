#include "hub/convert/convert.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/key_overrides.h"
#include "cli/peer_flags.h"
#include "cli/progress.h"
#include "cli/text_input.h"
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

void add_mix_flags(Flags& flags, hub::MixOptions& mix) {
  const auto add_rule = [&mix](const std::string& rule) {
    const std::size_t equals = rule.rfind('=');
    if (equals == std::string::npos) {
      throw ArgumentError("{} must be REGEX=TYPE, such as attn_q=q8_0", quote(rule));
    }
    mix.rules.push_back(
        {rule.substr(0, equals), hub::require_written_format(rule.substr(equals + 1))});
  };
  flags.section("Single tensors");
  flags.add({"--output-tensor-type", "TYPE", "The output matrix's format, such as q8_0"},
            [=](const std::string& type) { add_rule(R"(^output\.weight$=)" + type); });
  flags.add({"--token-embedding-type", "TYPE", "The token table's"},
            [=](const std::string& type) { add_rule(R"(^token_embd\.weight$=)" + type); });
  flags.add({"--tensor-type", "REGEX=TYPE", "That of the matrices that match; may be repeated"},
            add_rule);
  flags.add({"--tensor-type-file", "FILE", "A file of those, between spaces or on lines"},
            [=](const std::string& path) {
              std::vector<std::string> rules = split(read_text(path), " \t\n");
              std::erase(rules, "");
              std::ranges::for_each(rules, add_rule);
            });
  flags.group({"--tensor-type", "--tensor-type-file"});
  flags.add_switch("--leave-output-tensor", "Keep the output matrix's format", mix.leaves_output);
  flags.add_switch("--pure", "Give no matrix more bits than the type's usual ones", mix.pure);
}

/// Returns the size of its weights. The model is of use without it, and fine-tunes often keep a
/// tower's settings and drop its tensors, so a tower that cannot be read is only warned of.
std::uint64_t add_projector(const std::string& input, const std::filesystem::path& model,
                            const hub::ConvertOptions& options) {
  const std::filesystem::path path = hub::projector_beside(model);
  const auto warn = [](const Error& error) {
    log::warning("there is no projector: {}", error.what());
    return std::uint64_t{0};
  };
  try {
    const std::uint64_t bytes = hub::convert_projector(input, path, options);
    if (!options.dry_run) {
      log::info("wrote {}, the projector", path.string());
    }
    return bytes;
  } catch (const FileError& error) {
    return warn(error);
  } catch (const UnsupportedError& error) {
    return warn(error);
  }
}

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
  flags.add({"--prune-layers", "N,N", "Leave these layers out"}, [&](const std::string& list) {
    for (const std::string& layer : expand_number_list(list)) {
      options.pruned_layers.push_back(parse_int(layer, 0));
    }
  });
  add_key_override_flag(flags, options.keys);
  flags.add_switch("--dry-run", "Print the size of the weights, and write nothing",
                   options.dry_run);
  bool only_projector = false;
  bool no_projector = false;
  flags.add_switch("--mmproj", "Write only the projector, as OUTPUT", only_projector);
  flags.add_switch("--no-mmproj", "Write no projector beside the model", no_projector);
  add_mix_flags(flags, options.mix);
  add_peer_flags(flags, Peer::llama_quantize);
  if (!flags.parse(arguments)) {
    return;
  }
  if (only_projector && no_projector) {
    throw ArgumentError("--mmproj and --no-mmproj contradict each other; give one");
  }
  std::filesystem::path path = words.resolve(options);
  if (only_projector && !words.output) {
    path = hub::projector_beside(path);
  }
  std::uint64_t bytes = only_projector ? hub::convert_projector(words.input, path, options)
                                       : hub::convert_model(words.input, path, options);
  if (!only_projector && !no_projector && hub::has_tower(words.input)) {
    bytes += add_projector(words.input, path, options);
  }
  if (options.dry_run) {
    output("the weights would take {} ({} bytes)\n", format_bytes(bytes), bytes);
  } else if (!words.output) {
    log::info("wrote {}", path.string());
  }
}

}  // namespace kamerton::cli
