#include "media/matching.h"

#include "base/error.h"

namespace kamerton {

void throw_mismatch(const ModelReader& projector, const Metadata& language_model,
                    std::string_view reason) {
  throw UnsupportedError("{} is not the projector of {}: {}; use the one that came with the model",
                         projector.metadata().source(), language_model.source(), reason);
}

void require_same_width(const ModelReader& projector, const Metadata& language_model) {
  const int width = projector.count("projection_dim");
  const auto text_width = language_model.get<std::int64_t>(
      language_model.get<std::string>("general.architecture") + ".embedding_length");
  if (width != text_width) {
    throw_mismatch(
        projector, language_model,
        fmt::format("its rows are {} wide, and that model's are {} wide", width, text_width));
  }
}

}  // namespace kamerton
