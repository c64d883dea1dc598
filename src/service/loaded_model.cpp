#include "service/loaded_model.h"

#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"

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

Capacity capacity_for(const LoadOptions& options, int context) {
  // Each sequence may leave a page part filled.
  return {.context = context,
          .sequences = options.sequences,
          .pages = divide_up(context, page_tokens) + options.sequences,
          .adjustments =
              Service::adjustments_for(options.usual_reply, context) + options.extra_adjustments,
          .caches_prompts = options.caches_prompts};
}

Placement place_model(const Model& model, DeviceRegistry& registry, const LoadOptions& options) {
  for (int context = options.context;; context /= 2) {
    try {
      return place(model.program, registry, options.engine, capacity_for(options, context));
    } catch (const ResourceError&) {
      if (context / 2 < options.least_context.value_or(context)) {
        throw;
      }
      log::warning("a context of {} does not fit in memory; trying half of it", context);
    }
  }
}

ServiceOptions for_file(ServiceOptions options, const std::filesystem::path& path) {
  options.model_file = path;
  return options;
}

}  // namespace

OpenedModel::OpenedModel(const std::filesystem::path& file_path, const RopeOverrides& rope,
                         bool embeds)
    : path(file_path),
      file(GgufFile::open(file_path)),
      model(embeds ? build_embedding_model(file, rope)
                   : build_model(file.metadata(), file.tensors(), rope)) {}

LoadedModel::LoadedModel(OpenedModel opened, const LoadOptions& options)
    : opened_(std::move(opened)),
      building_text_(
          std::async(std::launch::async, [&] { return TextParts(metadata(), options); })),
      engine_(model(), place_model(model(), registry_, options)),
      text_(building_text_.get()),
      service_(engine_, text_.tokenizer, text_.chat_template, for_file(options.service, path())) {}

LoadedModel::~LoadedModel() {
  if (running_.valid()) {
    service_.drain();
    running_.wait();
  }
}

void LoadedModel::start() {
  running_ = std::async(std::launch::async, [this] { service_.run(); });
}

}  // namespace kamerton
