#include "media/projector.h"

#include "base/error.h"
#include "formats/gguf/metadata.h"

namespace kamerton {

std::unique_ptr<Projector> open_projector(const Metadata& metadata,
                                          std::span<const Tensor> /*tensors*/,
                                          const Metadata& /*language_model*/,
                                          const ProjectorOptions& /*options*/) {
  throw UnsupportedError("{} is no projector that Kamerton runs", metadata.source());
}

}  // namespace kamerton
