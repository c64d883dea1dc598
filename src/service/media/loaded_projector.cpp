#include "service/media/loaded_projector.h"

#include <fmt/format.h>

#include <utility>

#include "service/cache_key.h"
#include "service/opened_model.h"

namespace kamerton {

OpenedProjector OpenedProjector::open(const std::filesystem::path& path, const OpenedModel& model,
                                      const ProjectorOptions& options) {
  const GgufFile file = GgufFile::open_projector(path);
  auto projector = open_projector(file.metadata(), file.tensors(), model.file.metadata(), options);
  const std::uint64_t weights = weights_key(path, projector->description().tower.program);
  return {std::move(projector),
          fmt::format("{} {} {}", weights, options.least_image_tokens, options.most_image_tokens)};
}

Placement OpenedProjector::place(const Device& host, std::span<const Device* const> targets,
                                 const EngineOptions& options) const {
  const Projector::Description& description = projector->description();
  return Tower::place(description.tower, description.most_rows, description.most_tokens, host,
                      targets, options);
}

LoadedProjector::LoadedProjector(OpenedProjector opened, Placement placement)
    : OpenedProjector(std::move(opened)), tower(description().tower, std::move(placement)) {}

}  // namespace kamerton
