#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "hub/download/revision.h"
#include "hub/role.h"

namespace kamerton::hub {

/// What `-hf` and `-hff` ask for.
struct ModelName {
  /// Reads "owner/name[:file type]", or the address of a repository or a file on Hugging Face or at
  /// `endpoint`. Throws ArgumentError.
  static ModelName parse(std::string_view text, std::string_view file,
                         std::string_view endpoint = {});

  std::string repository;
  std::string file_type;  ///< In capitals. Empty for the default.
  std::string file;
  Role role = Role::model;
};

/// Ranks GGUF files for a name without a file type. The lowest wins.
std::ptrdiff_t preference(const RepositoryFile& file);

/// The files of each whole model, in GGUF or in whisper.cpp's format, by preference.
std::vector<std::vector<RepositoryFile>> whole_models(const Revision& revision);
/// A file's name without its folder, shard number and extension.
std::string model_stem(std::string_view path);
/// The file type that such a name ends with, in capitals. Empty if there is none.
std::string type_in_name(std::string_view stem);

/// The GGUF file that is asked for, or all its shards in order. Empty if the revision has no whole
/// model that fits.
std::vector<RepositoryFile> select_gguf(const Revision& revision, const ModelName& name);

/// The file that holds a model's MTP head alone, in the model's folder or above it. Null if there
/// is none.
const RepositoryFile* select_draft_head(const Revision& revision, const RepositoryFile& model);

/// What the other files of a revision are to a model.
enum class Neighbors {
  related,    ///< They are all of one model, as in a repository.
  unrelated,  ///< They may be anything, so a projector must be named after its model.
};

/// A model's `mmproj` file, in its folder or above it. Null if there is none.
const RepositoryFile* select_projector(const Revision& revision, const RepositoryFile& model,
                                       Neighbors neighbors = Neighbors::related);

/// Those of `voice_files_beside` that the repository has.
std::vector<RepositoryFile> select_voice(const Revision& revision, const RepositoryFile& model);

/// The files that converting reads, with the weights or their index last. Empty if the revision has
/// no safetensors model.
std::vector<RepositoryFile> select_checkpoint(const Revision& revision);

/// The further files that converting a vision tower reads.
std::vector<RepositoryFile> select_processor_files(const Revision& revision);

/// Throws the ArgumentError that says what the revision has instead.
[[noreturn]] void throw_no_match(const Revision& revision, const ModelName& name);

}  // namespace kamerton::hub
