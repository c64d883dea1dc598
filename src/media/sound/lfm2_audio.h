#pragma once

#include "media/projector.h"

namespace kamerton {

/// `open_projector` for the type `lfm2a`, with which LFM2-Audio hears.
std::unique_ptr<Projector> open_lfm2_audio(const Metadata& metadata,
                                           std::span<const Tensor> tensors,
                                           const Metadata& language_model,
                                           const ProjectorOptions& options);

}  // namespace kamerton
