#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "program/op_traits.h"

namespace kamerton {

struct Activation {
  std::string name;
  int width = 0;
  /// First written after KeepOutputs, or by Fold, so it needs room for output rows alone.
  bool outputs_only = false;
  /// Only decode batches use it, so it needs room for their rows alone.
  bool decode_only = false;
};

/// The ops [begin, end) of a program.
struct OpRange {
  int begin = 0;
  int end = 0;
};

/// A part of a program that a batch can run by itself.
struct EntryPoint {
  enum class Yield {
    predictions,  ///< One for each of the batch's outputs.
    rows,         ///< A row of `output` for each of the batch's rows, or outputs.
    memory,       ///< Keys and values in the batch's pages, for cross attention.
    /// For each sequence, given its next token, a guess at the one after. The entry point must have
    /// one row for each sequence.
    first_drafts,
    /// The same, given the last batch's guesses, in the same rows.
    later_drafts,
    /// For each sequence, given its next token and some mask tokens as a block, a guess in place of
    /// each mask. `output` has the gates of any selector.
    block_drafts,
  };

  std::string name;
  OpRange ops;
  /// The caller gives a row of each of these activations for each token.
  std::vector<ActivationId> inputs;
  Yield yield = Yield::predictions;
  ActivationId output = 0;
  /// If set, its batches may have media, whose rows the caller writes here.
  std::optional<ActivationId> media;
};

/// A model as data: a flat list of ops over numbered activations. It names no device and no family.
struct Program {
  std::vector<Activation> activations;
  std::vector<Op> ops;
  /// The repeating layers, in order. Placement cuts only at their edges.
  std::vector<OpRange> layers;
  /// The first takes text.
  std::vector<EntryPoint> entry_points;

  [[nodiscard]] OpRange all() const { return {0, static_cast<int>(ops.size())}; }
  /// Null if there is none.
  [[nodiscard]] const EntryPoint* find(EntryPoint::Yield yield) const;
  [[nodiscard]] std::span<const Op> slice(OpRange range) const;

  /// Whether op `index` follows its entry point's KeepOutputs, and so runs on the output rows
  /// alone.
  [[nodiscard]] bool runs_on_outputs(int index) const;

  /// The activations that the ops read before they overwrite them.
  [[nodiscard]] std::vector<ActivationId> inputs_of(OpRange range) const;
  /// Those of all the ops from `index` on: what a stage that starts there must be handed.
  [[nodiscard]] std::vector<ActivationId> live_at(int index) const {
    return inputs_of({index, all().end});
  }

  /// Whether any of the ops needs each sequence as one segment, from position 0.
  [[nodiscard]] bool needs_whole_sequences(OpRange range) const;
  /// Set if one of the ops has learnt this many positions, and has none beyond them.
  [[nodiscard]] std::optional<std::int64_t> positions(OpRange range) const;
  /// One more than the highest adapter that a term names.
  [[nodiscard]] int adapters() const;
  /// How many experts a row uses, given the output of the op that chooses them.
  [[nodiscard]] int used_experts(ActivationId route) const { return activations[route].width / 2; }

  /// Checks every width, count and ordering rule in ops.h, so that back ends need not. Throws
  /// ArgumentError, naming the op and the shapes.
  void validate() const;
};

}  // namespace kamerton
