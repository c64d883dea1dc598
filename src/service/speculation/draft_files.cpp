#include "service/speculation/draft_files.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "base/error.h"
#include "base/log.h"
#include "formats/diagnosis.h"
#include "models/dflash.h"
#include "models/gemma4_assistant.h"

namespace kamerton {
namespace {

/// The sizes of one family may pad one vocabulary differently.
constexpr int most_padding = 128;
constexpr std::string_view tokens_key = "tokenizer.ggml.tokens";

/// `size` is that of the drafter's vocabulary.
void check_vocabulary(const OpenedModel& target, const GgufFile& file, std::int64_t size) {
  const bool dflash = is_dflash(file.metadata());
  const std::string name =
      fmt::format("the {} {}", dflash ? "DFlash drafter" : "draft model", file.metadata().source());
  const std::string_view remedy =
      dflash ? "use the drafter of this model" : "use a smaller model of the same family";
  if (std::abs(target.model.vocabulary - size) > most_padding) {
    throw ArgumentError("{} has a vocabulary of {} tokens, and the model one of {}; {}", name, size,
                        target.model.vocabulary, remedy);
  }
  if (dflash && !file.metadata().contains(tokens_key)) {
    return;
  }
  const auto tokens_of = [](const GgufFile& any) {
    return any.metadata().get_array<std::string_view>(tokens_key);
  };
  const std::vector<std::string_view> theirs = tokens_of(target.file);
  const std::vector<std::string_view> own = tokens_of(file);
  const auto [left, right] = std::ranges::mismatch(own, theirs);
  // Fine-tunes rename a few of the special tokens, which costs only those drafts.
  std::size_t differences = 0;
  for (std::size_t token = 0; token < std::min(own.size(), theirs.size()); ++token) {
    differences += own[token] != theirs[token] ? 1 : 0;
  }
  if (differences > own.size() / 100) {
    throw ArgumentError("{} has another vocabulary: its token {} is {}, and the model's is {}; {}",
                        name, left - own.begin(), quote(*left), quote(*right), remedy);
  }
}

bool holds_head_alone(const GgufFile& file) {
  const auto in_first_block = [](const Tensor& tensor) {
    return tensor.name.starts_with("blk.0.");
  };
  return is_gemma4_assistant(file.metadata()) ||
         (holds_draft_head(file.tensors()) && std::ranges::none_of(file.tensors(), in_first_block));
}

/// The model's tensors, with the block that `file` holds in place of any head of its own.
Model join_block(const OpenedModel& target, const GgufFile& file) {
  const Metadata& metadata = target.file.metadata();
  if (const auto own = file.metadata().get<std::string_view>("general.architecture");
      own != target.model.family) {
    throw ArgumentError("the MTP head {} is for the family {}, and the model is {}",
                        file.metadata().source(), quote(own), target.model.family);
  }
  const std::string width = target.model.family + ".embedding_length";
  if (const auto own = file.metadata().get<std::int64_t>(width);
      own != metadata.get<std::int64_t>(width)) {
    throw ArgumentError("the MTP head {} is {} wide, and the model {}; use the head of this model",
                        file.metadata().source(), own, metadata.get<std::int64_t>(width));
  }
  const std::string block = fmt::format("blk.{}.", target.model.program.layers.size());
  const auto in_head = [&](const Tensor& tensor) { return tensor.name.starts_with(block); };
  std::vector<Tensor> tensors;
  std::ranges::copy_if(file.tensors(), std::back_inserter(tensors), in_head);
  if (tensors.empty()) {
    throw ArgumentError(
        "the MTP head {} does not follow a model of {} layers; use the head of this model",
        file.metadata().source(), target.model.program.layers.size());
  }
  std::ranges::remove_copy_if(target.file.tensors(), std::back_inserter(tensors), in_head);
  return build_model_with_head(metadata, tensors, target.rope);
}

Model join_head(const OpenedModel& target, const GgufFile& file) {
  return is_gemma4_assistant(file.metadata())
             ? add_gemma4_assistant(target.model, file.metadata(), file.tensors())
             : join_block(target, file);
}

Model join_dflash(const OpenedModel& target, const GgufFile& file) {
  const Metadata& metadata = file.metadata();
  const MetadataEntry* tokens = metadata.entry(tokens_key);
  const auto stated = metadata.get<std::uint32_t>("dflash.vocab_size", target.model.vocabulary);
  check_vocabulary(target, file,
                   tokens != nullptr ? static_cast<std::int64_t>(tokens->count) : stated);
  return add_dflash(target.model, metadata, file.tensors());
}

Model build_draft_model(const OpenedModel& target, const GgufFile& file) {
  Model drafter = build_model(file.metadata(), file.tensors());
  if (drafter.embeds()) {
    throw ArgumentError("{} is an embedding model, and cannot draft", file.metadata().source());
  }
  check_vocabulary(target, file, drafter.vocabulary);
  return drafter;
}

/// The model with the head that its file or repository has, if the options allow one.
std::optional<Model> find_head(const OpenedModel& target, const SpeculationOptions& options) {
  const bool required = options.head == DrafterUse::required;
  if (options.head == DrafterUse::off || target.model.embeds()) {
    return std::nullopt;
  }
  if (options.head_file.empty() && !holds_draft_head(target.file.tensors())) {
    if (required) {
      log::warning("{} has no MTP head, so none drafts; -md can name a file that holds it",
                   target.path.string());
    }
    return std::nullopt;
  }
  try {
    return options.head_file.empty()
               ? build_model_with_head(target.file.metadata(), target.file.tensors(), target.rope)
               : join_head(target, GgufFile::open(options.head_file));
  } catch (const Error& error) {
    if (required) {
      throw;
    }
    log::warning("the model runs without its MTP head: {}", error.what());
    return std::nullopt;
  }
}

}  // namespace

DraftNetworks open_draft_networks(const OpenedModel& target, const SpeculationOptions& options) {
  DraftNetworks networks{.head_required = options.head == DrafterUse::required};
  if (options.draft_file.empty()) {
    networks.with_head = find_head(target, options);
    return networks;
  }
  if (target.model.embeds()) {
    throw ArgumentError("an embedding model generates nothing to draft; leave out -md");
  }
  const GgufFile file = GgufFile::open(options.draft_file);
  if (is_dflash(file.metadata())) {
    networks.with_dflash = join_dflash(target, file);
    if (const std::optional<Model> with_head = find_head(target, options)) {
      networks.with_head = add_dflash(*with_head, file.metadata(), file.tensors());
    }
  } else if (options.expects_dflash) {
    throw ArgumentError("{} is no DFlash drafter; leave out --spec-type draft-dflash",
                        options.draft_file.string());
  } else if (holds_head_alone(file)) {
    networks = {.with_head = join_head(target, file), .head_required = true};
  } else {
    networks.draft_model = build_draft_model(target, file);
    networks.with_head = find_head(target, options);
  }
  if (!networks.draft_model && (!options.draft_devices.empty() || options.draft_gpu_layers)) {
    log::info("-devd and -ngld have no effect: {} runs beside the model's output matrix",
              options.draft_file.filename().string());
  }
  return networks;
}

}  // namespace kamerton
