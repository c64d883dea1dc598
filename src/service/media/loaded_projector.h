#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "engine/tower.h"
#include "media/projector.h"

namespace kamerton {

struct OpenedModel;

/// An `mmproj` file and the projector that it describes, not yet on any device.
struct OpenedProjector {
  /// Throws as `open_projector` does.
  static OpenedProjector open(const std::filesystem::path& path, const OpenedModel& model,
                              const ProjectorOptions& options);

  /// Where it would go among these devices.
  [[nodiscard]] Placement place(const Device& host, std::span<const Device* const> targets,
                                const EngineOptions& options) const;

  std::unique_ptr<Projector> projector;
  /// Differs for another file or other options, and so do the tokens of its spans.
  std::string identity;
};

/// A projector with its tower on a device.
struct LoadedProjector : OpenedProjector {
  /// The placement's devices must outlive it.
  LoadedProjector(OpenedProjector opened, Placement placement);

  [[nodiscard]] const Projector::Description& description() const {
    return projector->description();
  }

  Tower tower;
};

}  // namespace kamerton
