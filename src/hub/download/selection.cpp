#include "hub/download/selection.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <iterator>
#include <optional>
#include <tuple>

#include "formats/diagnosis.h"
#include "formats/safetensors.h"
#include "hub/convert/convert.h"
#include "hub/names.h"

namespace kamerton::hub {
namespace {

constexpr std::size_t absent = std::string_view::npos;

/// For a name without a file type. The first is llama.cpp's default too; all are ones that we run.
constexpr auto preferred_types = std::to_array<std::string_view>(
    {"Q4_K_M", "Q8_0", "Q4_0", "Q5_K_M", "Q6_K", "Q4_K_S", "Q5_K_S", "Q5_0", "F16", "BF16", "F32"});

/// The hub's own rule. "--" would be ambiguous in the cache, and ".." would leave it.
bool is_name_part(std::string_view part) {
  const auto is_allowed = [](char letter) {
    return is_alphanumeric(letter) || letter == '-' || letter == '_' || letter == '.';
  };
  return !part.empty() && part.size() <= 96 && std::ranges::all_of(part, is_allowed) &&
         part.front() != '.' && part.find("--") == absent && part.find("..") == absent;
}

/// The parts of "STEM-00002-of-00005.gguf".
struct ShardName {
  std::string_view stem;
  unsigned count = 0;

  static std::optional<ShardName> of(std::string_view path) {
    constexpr std::string_view pattern = "-00000-of-00000.gguf";
    const auto fits = [](char letter, char wanted) {
      return wanted == '0' ? letter >= '0' && letter <= '9' : letter == wanted;
    };
    const std::size_t start = path.size() - std::min(path.size(), pattern.size());
    if (!std::ranges::equal(path.substr(start), pattern, fits)) {
      return std::nullopt;
    }
    ShardName name{path.substr(0, start)};
    std::from_chars(path.data() + start + pattern.rfind('-') + 1, path.data() + path.size(),
                    name.count);
    return name;
  }

  [[nodiscard]] std::string path(unsigned index) const {
    return fmt::format("{}-{:05}-of-{:05}.gguf", stem, index + 1, count);
  }
};

/// The file, or all the shards that it is one of. Empty if any is missing.
std::vector<RepositoryFile> with_shards(const Revision& revision, const RepositoryFile& file) {
  const std::optional<ShardName> shard = ShardName::of(file.path);
  if (!shard) {
    return {file};
  }
  std::vector<RepositoryFile> shards;
  for (unsigned index = 0; index < shard->count; ++index) {
    const RepositoryFile* found = revision.find(shard->path(index));
    if (found == nullptr) {
      return {};
    }
    shards.push_back(*found);
  }
  return shards;
}

/// Projectors, vocoders, drafters and importance matrices are GGUF files too. A whole model may
/// have "MTP" or "imatrix" within its name, for what it holds or how it was made.
bool is_companion(std::string_view file_path) {
  const std::string path = upper_case(file_path);
  const std::string name = path.substr(path.rfind('/') + 1);
  const auto in_path = [&](std::string_view word) { return path.find(word) != absent; };
  return name.find("MMPROJ") != absent || name.starts_with("MTP-") ||
         name.starts_with("VOCODER-") || name.starts_with("TOKENIZER-") ||
         name.starts_with("IMATRIX") || name.ends_with("IMATRIX.GGUF") || in_path("DFLASH") ||
         in_path("DSPARK") || in_path("EAGLE3");
}

bool is_named_dflash(std::string_view file_path) {
  return upper_case(file_path).find("DFLASH") != absent;
}

/// Each language model's only or first file: short names first, as the plainest.
std::vector<RepositoryFile> gguf_models(const Revision& revision, Role role = Role::model) {
  const bool dflash = role == Role::dflash || role == Role::models_dflash;
  std::vector<RepositoryFile> models;
  for (const RepositoryFile& file : revision.files) {
    const std::optional<ShardName> shard = ShardName::of(file.path);
    if (upper_case(file.path).ends_with(".GGUF") &&
        (dflash ? is_named_dflash(file.path) : !is_companion(file.path)) &&
        (!shard || shard->path(0) == file.path)) {
      models.push_back(file);
    }
  }
  if (models.empty() && role == Role::drafter) {
    return gguf_models(revision, Role::dflash);
  }
  std::ranges::sort(models, {}, [](const RepositoryFile& file) {
    return std::tuple(file.path.size(), std::string_view(file.path));
  });
  return models;
}

/// Whether `type` stands whole in the path: F16 is not in BF16, nor Q4_0 in Q4_0_4_4.
bool names_type(std::string_view path, std::string_view type) {
  const std::string name = upper_case(path);
  for (std::size_t at = name.find(type); at != absent; at = name.find(type, at + 1)) {
    const char next = name[at + type.size()];
    if ((at == 0 || !is_alphanumeric(name[at - 1])) &&
        (next == '.' || next == '-' || next == '/')) {
      return true;
    }
  }
  return false;
}

std::string_view folder_of(std::string_view path) {
  return path.substr(0, path.rfind('/') + 1);
}

/// The letters and digits of a file's name that say which model it is of: "QWEN3VL2B". It is empty
/// for "mmproj-F16.gguf" and "mmproj-model-f16.gguf".
std::string subject_of(std::string_view path) {
  std::string name = replace_all(upper_case(model_stem(path)), "MMPROJ", "");
  name.erase(name.find_last_not_of("-._") + 1);
  name.resize(name.size() - type_in_name(name).size());
  name.resize(name.size() - (name.ends_with("-UD-") ? 3 : 0));
  std::erase_if(name, [](char letter) { return !is_alphanumeric(letter); });
  return name == "MODEL" ? "" : name;
}

std::vector<RepositoryFile> find_all(const Revision& revision,
                                     std::initializer_list<std::string_view> names) {
  std::vector<RepositoryFile> files;
  for (const std::string_view name : names) {
    if (const RepositoryFile* file = revision.find(name)) {
      files.push_back(*file);
    }
  }
  return files;
}

bool is_whisper_file(std::string_view path) {
  return path.find("ggml") != absent && path.ends_with(".bin");
}

/// What follows the hub's own address, without any query. Nothing if `text` is no address.
std::optional<std::string_view> path_on_hub(std::string_view text, std::string_view endpoint) {
  const auto without_scheme = [](std::string_view address) {
    const std::size_t mark = address.find("://");
    return mark == absent ? address : address.substr(mark + 3);
  };
  const std::string_view rest = without_scheme(text.substr(0, text.find_first_of("?#")));
  if (text.starts_with("hf://")) {
    return rest;
  }
  for (const std::string_view hub : std::initializer_list<std::string_view>{
           "huggingface.co", "www.huggingface.co", "hf.co", without_scheme(endpoint)}) {
    if (!hub.empty() && rest.starts_with(hub) && rest.substr(hub.size()).starts_with('/')) {
      return rest.substr(hub.size() + 1);
    }
  }
  if (text.find("://") != absent) {
    throw ArgumentError(
        "{} is not on the hub; set HF_ENDPOINT if its host is a mirror, or download the file and "
        "give it to -m",
        quote(text));
  }
  return std::nullopt;
}

/// Reads OWNER/NAME, followed by nothing, tree/main, blob/main/FILE, resolve/main/FILE or FILE.
ModelName parse_hub_path(std::string_view path, std::string_view given_file) {
  const auto take_part = [&] {
    const std::string_view part = path.substr(0, path.find('/'));
    path.remove_prefix(std::min(path.size(), part.size() + 1));
    return part;
  };
  const std::string_view owner = take_part();
  const std::string repository = fmt::format("{}/{}", owner, take_part());
  if (path.starts_with("tree/") || path.starts_with("blob/") || path.starts_with("resolve/")) {
    const bool is_folder = take_part() == "tree";
    if (const std::string_view revision = take_part(); revision != "main") {
      throw ArgumentError("the address is of the revision {}, and only main is pulled; give {}",
                          quote(revision), quote(repository));
    }
    if (is_folder && !path.empty()) {
      throw ArgumentError("the address is of a folder; give that of a file in it, or {}",
                          quote(repository));
    }
  }
  if (!path.empty() && !given_file.empty()) {
    throw ArgumentError("the address names a file, and so does -hff; leave -hff out");
  }
  if (path.ends_with(".safetensors")) {
    path = {};  // Converting takes all of a checkpoint.
  }
  return ModelName::parse(repository, path.empty() ? given_file : path);
}

}  // namespace

ModelName ModelName::parse(std::string_view text, std::string_view file,
                           std::string_view endpoint) {
  if (const std::optional<std::string_view> path = path_on_hub(text, endpoint)) {
    return parse_hub_path(*path, file);
  }
  const std::size_t colon = text.find(':');
  const std::string_view repository = text.substr(0, colon);
  const std::size_t slash = repository.find('/');
  if (slash == absent || !is_name_part(repository.substr(0, slash)) ||
      !is_name_part(repository.substr(slash + 1)) ||
      (colon != absent && !is_name_part(text.substr(colon + 1)))) {
    throw ArgumentError("{} is not a model's name; write it as owner/name or owner/name:Q4_K_M",
                        quote(text));
  }
  const std::string type = colon == absent ? "" : upper_case(text.substr(colon + 1));
  ModelName name{std::string(repository), type == "LATEST" ? "" : type, std::string(file)};
  if (!file.empty() && !upper_case(name.file).ends_with(".GGUF") && !is_whisper_file(file)) {
    throw ArgumentError(
        "-hff is {}; name a .gguf file or whisper.cpp's ggml-*.bin, or leave -hff out to convert "
        "safetensors",
        quote(file));
  }
  return name;
}

std::ptrdiff_t preference(const RepositoryFile& file) {
  const auto is_named = [&](std::string_view type) { return names_type(file.path, type); };
  return std::ranges::find_if(preferred_types, is_named) - preferred_types.begin();
}

std::vector<std::vector<RepositoryFile>> whole_models(const Revision& revision) {
  std::vector<RepositoryFile> firsts = gguf_models(revision);
  std::ranges::stable_sort(firsts, {}, preference);
  std::ranges::copy_if(revision.files, std::back_inserter(firsts), is_whisper_file,
                       &RepositoryFile::path);
  std::vector<std::vector<RepositoryFile>> models;
  for (const RepositoryFile& first : firsts) {
    if (std::vector<RepositoryFile> files = with_shards(revision, first); !files.empty()) {
      models.push_back(std::move(files));
    }
  }
  return models;
}

std::string model_stem(std::string_view path) {
  const std::string_view name = path.substr(path.rfind('/') + 1);
  const std::optional<ShardName> shard = ShardName::of(name);
  return std::string(shard ? shard->stem : name.substr(0, name.rfind('.')));
}

std::string type_in_name(std::string_view stem) {
  const std::string word = upper_case(stem.substr(stem.find_last_of("-.") + 1));
  const auto digit = word.find_first_of("0123456789");
  constexpr auto kinds =
      std::to_array<std::string_view>({"Q", "IQ", "TQ", "F", "BF", "FP", "MXFP"});
  constexpr std::size_t longest = 10;
  const bool is_type = digit != absent && word.size() <= longest &&
                       std::ranges::count(kinds, word.substr(0, digit)) > 0;
  return is_type ? word : "";
}

std::vector<RepositoryFile> select_gguf(const Revision& revision, const ModelName& name) {
  if (!name.file.empty()) {
    const RepositoryFile* file = revision.find(name.file);
    return file == nullptr ? std::vector<RepositoryFile>{} : with_shards(revision, *file);
  }
  std::vector<RepositoryFile> models = gguf_models(revision, name.role);
  std::erase_if(models, [&](const RepositoryFile& file) {
    return (!name.file_type.empty() && !names_type(file.path, name.file_type)) ||
           with_shards(revision, file).empty();
  });
  return models.empty() ? models : with_shards(revision, std::ranges::min(models, {}, preference));
}

const RepositoryFile* select_draft_head(const Revision& revision, const RepositoryFile& model) {
  // The nearest folder, then the model's own type, and else the smallest, which drafts soonest.
  const auto rank = [&](const RepositoryFile& file) {
    return std::tuple(~folder_of(file.path).size(), preference(file) != preference(model),
                      file.size);
  };
  const RepositoryFile* best = nullptr;
  for (const RepositoryFile& file : revision.files) {
    const std::string_view folder = folder_of(file.path);
    const std::string name = upper_case(file.path.substr(folder.size()));
    if (name.starts_with("MTP-") && name.ends_with(".GGUF") && model.path.starts_with(folder) &&
        (best == nullptr || rank(file) < rank(*best))) {
      best = &file;
    }
  }
  return best;
}

const RepositoryFile* select_projector(const Revision& revision, const RepositoryFile& model,
                                       Neighbors neighbors) {
  const std::string subject = subject_of(model.path);
  const auto is_alone = [&] {
    return std::ranges::all_of(gguf_models(revision), [&](const RepositoryFile& other) {
      return subject_of(other.path) == subject;
    });
  };
  // The nearest folder, then the model's own name and type, and else the usual order of types.
  const auto rank = [&](const RepositoryFile& file) {
    return std::tuple(~folder_of(file.path).size(), subject_of(file.path) != subject,
                      preference(file) != preference(model), preference(file),
                      std::string_view(file.path));
  };
  const RepositoryFile* best = nullptr;
  for (const RepositoryFile& file : revision.files) {
    const std::string_view folder = folder_of(file.path);
    const std::string name = upper_case(file.path.substr(folder.size()));
    if (name.find("MMPROJ") == absent || !name.ends_with(".GGUF") ||
        !model.path.starts_with(folder) || file.path == model.path) {
      continue;
    }
    const bool belongs = neighbors == Neighbors::related || subject_of(name) == subject ||
                         (subject_of(name).empty() && is_alone());
    if (belongs && (best == nullptr || rank(file) < rank(*best))) {
      best = &file;
    }
  }
  return best;
}

std::vector<RepositoryFile> select_voice(const Revision& revision, const RepositoryFile& model) {
  const auto [vocoder, detokenizer] = voice_files_beside(model.path);
  return find_all(revision, {vocoder.string(), detokenizer.string()});
}

std::vector<RepositoryFile> select_checkpoint(const Revision& revision) {
  const bool is_whole = revision.find(safetensors_name) != nullptr;
  if (revision.find("config.json") == nullptr ||
      (!is_whole && revision.find(safetensors_index_name) == nullptr)) {
    return {};
  }
  return find_all(revision,
                  {"config.json", "generation_config.json", "tokenizer.json", "tokenizer.model",
                   "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                   "chat_template.jinja", "chat_template.json", "modules.json",
                   "1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors",
                   "3_Dense/config.json", "3_Dense/model.safetensors",
                   "audio_detokenizer/config.json", "audio_detokenizer/model.safetensors",
                   is_whole ? safetensors_name : safetensors_index_name});
}

std::vector<RepositoryFile> select_processor_files(const Revision& revision) {
  return find_all(revision, {"preprocessor_config.json", "processor_config.json"});
}

void throw_no_match(const Revision& revision, const ModelName& name) {
  constexpr std::size_t most_listed = 30;
  std::vector<std::string> paths;
  for (const RepositoryFile& file : gguf_models(revision, name.role)) {
    if (paths.size() < most_listed && !with_shards(revision, file).empty()) {
      paths.push_back(file.path);
    }
  }
  const bool converts = name.role != Role::models_dflash && !select_checkpoint(revision).empty();
  if (paths.empty() && !converts &&
      (name.role == Role::dflash || name.role == Role::models_dflash)) {
    throw ArgumentError("{} has no DFlash drafter; name one with -md or -hfd", name.repository);
  }
  if (paths.empty() && name.file.empty() && converts) {
    throw ArgumentError(
        "{} has only safetensors weights, and they cannot be converted to {}; choose one of {}",
        name.repository, name.file_type, file_type_names());
  }
  if (paths.empty()) {
    throw ArgumentError("{} has no whole GGUF model{}; choose another repository", name.repository,
                        name.file.empty() ? " and no safetensors one" : " for -hff to name");
  }
  throw ArgumentError("{} has no {}; with -hff, choose from {}", name.repository,
                      name.file.empty() ? name.file_type + " file" : "file " + quote(name.file),
                      join(paths));
}

}  // namespace kamerton::hub
