#include "service/opened_model.h"

#include <utility>

namespace kamerton {
namespace {

/// A pooling type is what makes a decoder end in its hidden states, and not in logits. Which one it
/// is can be set later.
Model build_embedding_model(const GgufFile& file, const RopeOverrides& rope) {
  constexpr std::uint32_t any_pooling = 1;
  Metadata metadata = file.metadata();
  metadata.set(metadata.get<std::string>("general.architecture") + ".pooling_type", any_pooling);
  return build_model(metadata, file.tensors(), rope);
}

}  // namespace

OpenedModel::OpenedModel(const std::filesystem::path& file_path, const RopeOverrides& overrides,
                         bool embeds)
    : OpenedModel(file_path, GgufFile::open(file_path), overrides, embeds) {}

OpenedModel::OpenedModel(std::filesystem::path file_path, GgufFile opened,
                         const RopeOverrides& overrides, bool embeds)
    : path(std::move(file_path)),
      rope(overrides),
      file(std::move(opened)),
      model(embeds ? build_embedding_model(file, rope)
                   : build_model(file.metadata(), file.tensors(), rope)) {}

void OpenedModel::attach_adapters(std::span<const AdapterFile> files) {
  adapters = Adapters(files, model);
  adapters.attach_to(model);
}

OpenedModel OpenedModel::for_context(int context) && {
  if (rope_depends_on_context(file.tensors())) {
    rope.context = context;
    model = model.embeds() ? build_embedding_model(file, rope)
                           : build_model(file.metadata(), file.tensors(), rope);
    adapters.attach_to(model);
  }
  return std::move(*this);
}

}  // namespace kamerton
