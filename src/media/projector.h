#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "models/media_input.h"
#include "models/model.h"
#include "models/tower_input.h"
#include "text/chat/conversation.h"

namespace kamerton {

class Metadata;

/// What stands in a prompt for one image or recording.
struct MediaLayout {
  /// Markup, which may spell control tokens, and then a span.
  struct Piece {
    std::string markup;
    int tokens = 0;
    int columns = 0;  ///< As in MediaSpan.
  };

  std::vector<Piece> pieces;
  std::string closing;  ///< More markup.
};

/// An image or a recording, decoded and cut to a tower's sizes. It is immutable.
class PreparedMedia {
 public:
  virtual ~PreparedMedia() = default;

  [[nodiscard]] virtual MediaLayout layout() const = 0;
  /// Reuses the memory of `input`.
  virtual void fill(int piece, TowerInput& input) const = 0;
};

/// The user's say in how finely an image is seen. 0 leaves it to the model.
struct ProjectorOptions {
  int least_image_tokens = 0;
  int most_image_tokens = 0;
};

/// What an `mmproj` file holds: a *tower*, which is a model of its own, and the rules for its
/// input. It is immutable, and keeps its weights alive.
class Projector {
 public:
  struct Description {
    MediaKind kind = MediaKind::image;
    /// What the model's chat template writes for one attachment. A MediaLayout replaces all of it.
    std::string placeholder;
    MediaUse use;
    /// Its only entry point yields a row of `use.width` for each output.
    Model tower;
    int most_rows = 0;    ///< Of a TowerInput.
    int most_tokens = 0;  ///< Of a span.
  };

  virtual ~Projector() = default;

  [[nodiscard]] virtual const Description& description() const = 0;
  /// Takes the contents of a file, which messages call `name`. Throws ArgumentError if it is
  /// damaged, or past a limit.
  [[nodiscard]] virtual std::unique_ptr<PreparedMedia> prepare(std::span<const std::byte> file,
                                                               std::string_view name) const = 0;
};

/// Reads a projector for the language model with that metadata. Throws UnsupportedError for an
/// unknown type or one that does not match the model, and otherwise as `build_model` does.
std::unique_ptr<Projector> open_projector(const Metadata& metadata, std::span<const Tensor> tensors,
                                          const Metadata& language_model,
                                          const ProjectorOptions& options);

}  // namespace kamerton
