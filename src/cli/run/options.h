#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/flags.h"
#include "cli/load_flags.h"
#include "cli/model_source.h"
#include "cli/reply_flags.h"

namespace kamerton::cli {

/// An image or a recording that the user has named.
struct MediaFile {
  MediaKind kind = MediaKind::image;
  std::string path;  ///< "-" is stdin.

  /// To go before a message's text. Throws FileError.
  [[nodiscard]] Attachment read() const;
};

/// The flags of `run`.
struct RunOptions : ReplySettings {
  ModelSource source;
  LoadSettings load;
  std::optional<int> context;  ///< 0: the model's.

  std::string prompt;
  std::vector<std::string> prompt_files;
  std::vector<std::string> binary_files;  ///< They follow those, byte for byte.
  std::vector<MediaFile> media_files;     ///< They go before the prompt.
  std::optional<std::string> system;
  std::string system_file;
  bool escapes = true;
  std::optional<bool> conversation;  ///< Unset: if there is a chat template.
  bool lists_models = false;
  bool single_turn = false;
  bool display_prompt = true;
  bool show_timings = true;
  bool show_tokens = false;     ///< Of each prompt.
  std::string transcript_file;  ///< Empty for none.

  /// Reads the command line and the environment. Returns false if it printed the help instead.
  [[nodiscard]] bool parse(Arguments arguments);
};

}  // namespace kamerton::cli
