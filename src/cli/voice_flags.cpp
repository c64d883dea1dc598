#include "cli/voice_flags.h"

#include "formats/diagnosis.h"
#include "hub/convert/convert.h"

namespace kamerton::cli {

void VoiceFlags::add_flags(Flags& flags) {
  flags.section("Speaking");
  flags.add_text(
      {"-mv,--model-vocoder", "FILE", "The vocoder (default: vocoder-MODEL, if it is there)"},
      vocoder_);
  flags.add_text({"--tts-speaker-file", "FILE", "The detokenizer (default: tokenizer-MODEL)"},
                 detokenizer_);
}

VoiceFiles VoiceFlags::files_for(const std::filesystem::path& model, bool embeds) const {
  const auto [vocoder, detokenizer] = hub::voice_files_beside(model);
  // The first LFM2-Audio has a vocoder of another kind, and no detokenizer.
  const bool named = !vocoder_.empty() || !detokenizer_.empty();
  if (!named && (embeds || is_absent(vocoder) || is_absent(detokenizer))) {
    return {};
  }
  const auto choose = [](const std::string& given, const std::filesystem::path& beside) {
    return given.empty() && !is_absent(beside) ? beside : std::filesystem::path(given);
  };
  return {choose(vocoder_, vocoder), choose(detokenizer_, detokenizer)};
}

}  // namespace kamerton::cli
