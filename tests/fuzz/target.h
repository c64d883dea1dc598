#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

/// Every parser as a function of bytes, for libFuzzer and for the seeded test alike.
namespace kamerton::fuzz {

using Inputs = std::vector<std::string>;

struct Target {
  std::string_view name;
  /// Returns whether the parser took the input. Anything that it throws is a fault.
  bool (*check)(std::string_view input);
  /// Inputs that the parser takes.
  Inputs (*seeds)();
};

extern const Target gguf_target;
extern const Target safetensors_target;
extern const Target adapter_target;
extern const Target voice_target;
extern const Target whisper_bin_target;
extern const Target silero_bin_target;
extern const Target vocabulary_target;
extern const Target tokenizer_target;
extern const Target jinja_target;
extern const Target json_schema_target;
extern const Target gbnf_target;
extern const Target tool_calls_target;
extern const Target tool_grammar_target;
extern const Target request_target;
extern const Target form_target;
extern const Target query_target;
extern const Target image_target;
extern const Target base64_target;
extern const Target long_strings_target;
extern const Target cache_entry_target;
extern const Target profile_target;
extern const Target flags_target;
extern const Target key_overrides_target;
extern const Target samplers_target;
extern const Target presets_target;
extern const Target hub_name_target;
extern const Target ollama_manifest_target;

std::span<const Target* const> targets();

/// Throws std::logic_error unless `property` holds. `subject` is what to show of the case.
void require(bool holds, std::string_view property, std::string_view subject = {});

/// Requires a message to be one line.
void require_readable(const Error& error);

/// Runs `parse`, and returns false if it throws `Refusal` or UnsupportedError. Any other exception
/// escapes.
template <typename Refusal>
bool accepts(const auto& parse) {
  try {
    parse();
    return true;
  } catch (const Refusal& error) {
    require_readable(error);
  } catch (const UnsupportedError& error) {
    require_readable(error);
  }
  return false;
}

/// Removes the first byte of `input`, and returns it as a number below `count`.
std::size_t take_choice(std::string_view& input, std::size_t count);
/// The input from which `take_choice` takes `choice`, and leaves `rest`.
std::string with_choice(std::size_t choice, std::string_view rest);

bool is_json(std::string_view text);
bool is_utf8(std::string_view text);

/// A folder that lasts as long as the process.
const std::filesystem::path& scratch_folder();
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace kamerton::fuzz
