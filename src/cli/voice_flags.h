#pragma once

#include <filesystem>
#include <string>

#include "cli/flags.h"
#include "service/voice/speaker.h"

namespace kamerton::cli {

/// The flags of Liquid's programs for the two files with which a model speaks.
class VoiceFlags {
 public:
  void add_flags(Flags& flags);
  /// Those that the flags name, or else those that lie beside the model under Liquid's names.
  [[nodiscard]] VoiceFiles files_for(const std::filesystem::path& model, bool embeds) const;

 private:
  std::string vocoder_;
  std::string detokenizer_;
};

}  // namespace kamerton::cli
