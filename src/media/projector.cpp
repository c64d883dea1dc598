#include "media/projector.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "formats/diagnosis.h"
#include "formats/gguf/metadata.h"
#include "media/sound/lfm2_audio.h"
#include "media/vision/image_projector.h"

namespace kamerton {
namespace {

struct ProjectorType {
  std::string_view name;
  decltype(&open_projector) open;
};

template <std::unique_ptr<Projector> (*Open)(VisionFile&)>
std::unique_ptr<Projector> for_images(const Metadata& metadata, std::span<const Tensor> tensors,
                                      const Metadata& language_model,
                                      const ProjectorOptions& options) {
  VisionFile file(metadata, tensors, language_model, options);
  std::unique_ptr<Projector> projector = Open(file);
  load_image_decoders();
  return projector;
}

constexpr auto projector_types = std::to_array<ProjectorType>({
    {"gemma3", for_images<open_gemma3>},
    {"gemma4uv", for_images<open_gemma4_unified>},
    {"gemma4v", for_images<open_gemma4>},
    {"idefics3", for_images<open_idefics3>},
    {"lfm2", for_images<open_lfm2_vl>},
    {"lfm2a", open_lfm2_audio},
    {"qwen3vl_merger", for_images<open_qwen3_vl>},
});

/// A file with towers for both images and sound names each one's type.
std::string_view find_type_key(const Metadata& metadata) {
  for (const std::string_view key :
       {"clip.projector_type", "clip.vision.projector_type", "clip.audio.projector_type"}) {
    if (metadata.contains(key)) {
      return key;
    }
  }
  throw UnsupportedError(
      "{} is no projector, since it lacks clip.projector_type; give an mmproj file",
      metadata.source());
}

}  // namespace

std::unique_ptr<Projector> open_projector(const Metadata& metadata, std::span<const Tensor> tensors,
                                          const Metadata& language_model,
                                          const ProjectorOptions& options) {
  const std::string_view key = find_type_key(metadata);
  const auto name = metadata.get<std::string_view>(key);
  const auto* found = std::ranges::find(projector_types, name, &ProjectorType::name);
  if (found != projector_types.end()) {
    return found->open(metadata, tensors, language_model, options);
  }
  std::string known;
  for (const ProjectorType& type : projector_types) {
    known.append(known.empty() ? "" : ", ").append(type.name);
  }
  throw UnsupportedError(
      "{}: {} is {}, a type that Kamerton does not run; use a projector of one of: {}",
      metadata.source(), key, quote(name), known);
}

}  // namespace kamerton
