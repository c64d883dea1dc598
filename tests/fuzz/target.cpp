#include "fuzz/target.h"

#include <array>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "base/utf8.h"
#include "support/files.h"

namespace kamerton::fuzz {

std::span<const Target* const> targets() {
  static constexpr std::array all{
      &gguf_target,       &safetensors_target, &voice_target,           &whisper_bin_target,
      &vocabulary_target, &tokenizer_target,   &jinja_target,           &json_schema_target,
      &gbnf_target,       &tool_calls_target,  &tool_grammar_target,    &request_target,
      &form_target,       &query_target,       &cache_entry_target,     &profile_target,
      &adapter_target,    &flags_target,       &key_overrides_target,   &samplers_target,
      &presets_target,    &hub_name_target,    &ollama_manifest_target, &silero_bin_target,
      &image_target,      &base64_target,      &long_strings_target};
  return all;
}

void require(bool holds, std::string_view property, std::string_view subject) {
  if (!holds) {
    throw std::logic_error(fmt::format("it is not true that {}: {}", property, subject));
  }
}

void require_readable(const Error& error) {
  const std::string_view message = error.what();
  require(!message.empty() && message.find('\n') == std::string_view::npos, "a message is one line",
          message);
}

std::size_t take_choice(std::string_view& input, std::size_t count) {
  if (input.empty()) {
    return 0;
  }
  const auto byte = static_cast<unsigned char>(input.front());
  input.remove_prefix(1);
  return byte % count;
}

std::string with_choice(std::size_t choice, std::string_view rest) {
  return std::string(1, static_cast<char>(choice)).append(rest);
}

bool is_json(std::string_view text) {
  try {
    return !nlohmann::json::parse(text).is_discarded();
  } catch (const nlohmann::json::out_of_range&) {
    return true;  // JSON puts no bound on numbers, but the library does.
  } catch (const nlohmann::json::parse_error&) {
    return false;
  }
}

bool is_utf8(std::string_view text) {
  return valid_utf8_length(text) == text.size();
}

const std::filesystem::path& scratch_folder() {
  static const test::TemporaryDirectory folder;
  return folder.path();
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  // Some file systems flush a file that is overwritten.
  std::filesystem::remove(path);
  require((std::ofstream(path, std::ios::binary) << bytes << std::flush).good(),
          "a file can be written", path.string());
}

}  // namespace kamerton::fuzz
