#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "base/atomic_file.h"
#include "cli/flags.h"
#include "speech/output/json.h"

namespace kamerton::cli {

/// The flags that say which files `transcribe` writes.
struct OutputSettings {
  std::vector<std::string> extensions;
  std::vector<std::string> stems;  ///< One for each of the first recordings.
  bool json_tokens = false;
  int skipped_cues = 0;

  void add_flags(Flags& flags);
  /// A recording's outputs are named this and an extension. "-" is stdout.
  [[nodiscard]] const std::string& stem_for(const std::vector<std::string>& recordings,
                                            std::size_t index) const;
  /// Throws ArgumentError if an output would be lost.
  void check(const std::vector<std::string>& recordings) const;
  /// Throws ArgumentError if an output would replace any of the recordings, or of the models.
  void protect_inputs(const std::vector<std::string>& recordings,
                      const std::vector<std::string>& models) const;
};

/// One recording's outputs. They are opened at once, so that a bad path fails before the work.
class Outputs {
 public:
  Outputs(const OutputSettings& settings, const std::string& stem);

  [[nodiscard]] bool takes_stdout() const { return stem_ == "-" && !settings_.extensions.empty(); }
  void write(const speech::Transcript& transcript, const speech::TranscriptOrigin& origin);

 private:
  const OutputSettings& settings_;
  std::string stem_;
  std::vector<std::unique_ptr<AtomicFile>> files_;
};

}  // namespace kamerton::cli
