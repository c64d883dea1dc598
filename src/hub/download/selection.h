#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "hub/download/revision.h"

namespace kamerton::hub {

/// What `-hf` and `-hff` ask for.
struct ModelName {
  /// Reads "owner/name[:file type]". Throws ArgumentError.
  static ModelName parse(std::string_view text, std::string_view file);

  std::string repository;
  std::string file_type;  ///< In capitals. Empty for the default.
  std::string file;
};

/// Ranks GGUF files for a name without a file type. The lowest wins.
std::ptrdiff_t preference(const RepositoryFile& file);

/// The GGUF file that is asked for, or all its shards in order. Empty if the revision has no whole
/// model that fits.
std::vector<RepositoryFile> select_gguf(const Revision& revision, const ModelName& name);

/// The file that holds a model's MTP head alone, in the model's folder or above it. Null if there
/// is none.
const RepositoryFile* select_draft_head(const Revision& revision, const RepositoryFile& model);

/// The files that converting reads, with the weights or their index last. Empty if the revision has
/// no safetensors model.
std::vector<RepositoryFile> select_checkpoint(const Revision& revision);

/// Throws the ArgumentError that says what the revision has instead.
[[noreturn]] void throw_no_match(const Revision& revision, const ModelName& name);

}  // namespace kamerton::hub
