#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "models/media_input.h"
#include "models/reranker.h"
#include "models/rope.h"
#include "program/program.h"

namespace kamerton {

class Metadata;

/// How the rows of a sequence become one vector.
enum class Pooling { mean, cls, last };

/// A LoRA adapter to load: a GGUF file or a PEFT folder.
struct AdapterFile {
  std::filesystem::path path;
  float scale = 1;  ///< Unless a sequence chooses its own.
};

/// An adapter whose terms a model's program holds.
struct AttachedAdapter {
  AdapterFile file;
  std::uint64_t digest = 0;  ///< Of those terms, wherever they came from.
};

/// How strongly to apply one of a model's adapters. In a list, those left out count as 0.
struct AdapterScale {
  int adapter = 0;
  float scale = 0;
};

/// DFlash2's choice among a row's best tokens. To the logit of each it adds the sum of the products
/// of its row of `successors`, the previous token's row of `predecessors`, and the row's gates.
struct DraftSelector {
  Tensor predecessors;  ///< [vocabulary, rank]
  Tensor successors;    ///< The same.
  int candidates = 0;
};

/// How to use an entry point that yields `block_drafts`.
struct BlockDrafting {
  Token mask = 0;
  int most_drafts = 0;
  std::optional<DraftSelector> selector;
};

/// A model, ready to be placed on devices. It keeps its weights alive.
struct Model {
  std::string family;  ///< "llama".
  Program program;
  Pooling pooling = Pooling::mean;   ///< If it embeds.
  std::optional<Reranker> reranker;  ///< Set if that vector becomes a score.
  int vocabulary = 0;
  int trained_context = 0;  ///< Also a hard limit, if the Embed op has learned positions.
  std::uint64_t parameters = 0;
  std::uint64_t weight_bytes = 0;
  std::vector<AttachedAdapter> adapters;        ///< By LowRankTerm::adapter.
  std::optional<BlockDrafting> block_drafting;  ///< Set if a DFlash drafter has joined it.
  std::optional<MediaUse> media;                ///< Set if it takes a projector's rows.

  /// The entry point that takes text.
  [[nodiscard]] const EntryPoint& text() const { return program.entry_points.front(); }
  /// Whether it turns text into a vector, as a reranker does too, and so cannot generate.
  [[nodiscard]] bool embeds() const { return text().yield == EntryPoint::Yield::rows; }
  /// For messages: "generates text".
  [[nodiscard]] std::string_view purpose() const {
    return reranker ? "ranks documents" : embeds() ? "makes embeddings" : "generates text";
  }
  [[nodiscard]] bool has_draft_head() const {
    return program.find(EntryPoint::Yield::first_drafts) != nullptr;
  }
  /// 0 unless it makes embeddings.
  [[nodiscard]] int embedding_width() const {
    return embeds() && !reranker ? program.activations[text().output].width : 0;
  }
};

/// Turns a GGUF file's contents into a valid program, without reading its matrices. Throws
/// UnsupportedError for an unknown family or a tensor that the family has no use for, and FileError
/// for a key or tensor that is missing or does not fit the rest.
Model build_model(const Metadata& metadata, std::span<const Tensor> tensors,
                  const RopeOverrides& rope = {});

/// As `build_model`, which leaves out a head for multi-token prediction (MTP), but with entry
/// points that draft with it. Throws UnsupportedError if the family's head cannot run.
Model build_model_with_head(const Metadata& metadata, std::span<const Tensor> tensors,
                            const RopeOverrides& rope = {});

}  // namespace kamerton
