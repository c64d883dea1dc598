#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/flags.h"
#include "cli/model_source.h"
#include "service/speculation/options.h"

namespace kamerton::cli {

/// llama.cpp's flags for speculative decoding, for `run` and `serve`.
class SpeculationFlags {
 public:
  void add_flags(Flags& flags);
  /// Asks `companions` for an MTP head that a repository keeps apart, if it may draft.
  void ask(Companions& companions);
  /// Downloads the draft model if the flags name a repository. Throws ArgumentError if they
  /// contradict each other.
  [[nodiscard]] SpeculationOptions resolve(const ModelSource& source) const;

 private:
  void add_types(const std::string& list);
  [[nodiscard]] std::vector<double> synthetic_rates() const;

  SpeculationOptions options_;
  bool types_given_ = false;
  bool names_model_ = false;  ///< Among the types.
  std::string file_;
  std::string repository_;
  std::optional<float> synthetic_length_;
};

}  // namespace kamerton::cli
