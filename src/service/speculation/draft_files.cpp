#include "service/speculation/draft_files.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "base/error.h"
#include "base/log.h"
#include "formats/diagnosis.h"

namespace kamerton {
namespace {

/// The sizes of one family may pad one vocabulary differently.
constexpr int most_padding = 128;

void check_vocabulary(const OpenedModel& target, const GgufFile& file, const Model& drafter) {
  const std::string_view name = file.metadata().source();
  if (std::abs(target.model.vocabulary - drafter.vocabulary) > most_padding) {
    throw ArgumentError(
        "the draft model {} has a vocabulary of {} tokens, and the model one of {}; use a smaller "
        "model of the same family",
        name, drafter.vocabulary, target.model.vocabulary);
  }
  const auto tokens_of = [](const GgufFile& any) {
    return any.metadata().get_array<std::string_view>("tokenizer.ggml.tokens");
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
    throw ArgumentError(
        "the draft model {} has another vocabulary: its token {} is {}, and the model's is {}; "
        "use a smaller model of the same family",
        name, left - own.begin(), quote(*left), quote(*right));
  }
}

bool holds_head_alone(const GgufFile& file) {
  return holds_draft_head(file.tensors()) &&
         std::ranges::none_of(file.tensors(), [](const Tensor& tensor) {
           return tensor.name.starts_with("blk.0.");
         });
}

/// The model's tensors, with the block that `file` holds in place of any head of its own.
Model join_head(const OpenedModel& target, const GgufFile& file) {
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

}  // namespace

DraftNetworks open_draft_networks(const OpenedModel& target, const SpeculationOptions& options) {
  DraftNetworks networks{.head_required = options.head == DrafterUse::required};
  if (!options.draft_file.empty()) {
    if (target.model.embeds()) {
      throw ArgumentError("an embedding model generates nothing to draft; leave out -md");
    }
    const GgufFile file = GgufFile::open(options.draft_file);
    if (holds_head_alone(file)) {
      return {.with_head = join_head(target, file), .head_required = true};
    }
    const Model& drafter =
        networks.draft_model.emplace(build_model(file.metadata(), file.tensors()));
    if (drafter.embeds()) {
      throw ArgumentError("{} is an embedding model, and cannot draft",
                          options.draft_file.string());
    }
    check_vocabulary(target, file, drafter);
  }
  if (options.head == DrafterUse::off || target.model.embeds()) {
    return networks;
  }
  if (options.head_file.empty() && !holds_draft_head(target.file.tensors())) {
    if (networks.head_required) {
      log::warning("{} has no MTP head, so none drafts; -md can name a file that holds it",
                   target.path.string());
    }
    return networks;
  }
  try {
    networks.with_head =
        options.head_file.empty()
            ? build_model_with_head(target.file.metadata(), target.file.tensors(), target.rope)
            : join_head(target, GgufFile::open(options.head_file));
  } catch (const Error& error) {
    if (networks.head_required) {
      throw;
    }
    log::warning("the model runs without its MTP head: {}", error.what());
  }
  return networks;
}

}  // namespace kamerton
