#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "models/rope.h"
#include "program/program.h"

namespace kamerton {

class Metadata;

/// How the rows of a sequence become one vector.
enum class Pooling { mean, cls, last };

/// What an embedding model yields. Its program has neither KeepOutputs nor Select.
struct Embedding {
  ActivationId activation = 0;  ///< Holds a row for every batch row once the program has run.
  Pooling pooling = Pooling::mean;
  /// Attention is bidirectional, so a sequence must be one segment of one batch, from position 0.
  bool whole_sequences = false;
};

/// A language model, ready to be placed on devices. It keeps its weights alive.
struct Model {
  std::string family;  ///< "llama".
  Program program;
  std::optional<Embedding> embedding;  ///< Set if the model embeds, and so cannot generate.
  int vocabulary = 0;
  int trained_context = 0;  ///< Also a hard limit, if the Embed op has learned positions.
  std::uint64_t parameters = 0;
  std::uint64_t weight_bytes = 0;
};

/// Turns a GGUF file's contents into a valid program, without reading its matrices. Throws
/// UnsupportedError for an unknown family or a tensor that the family has no use for, and FileError
/// for a key or tensor that is missing or does not fit the rest.
Model build_model(const Metadata& metadata, std::span<const Tensor> tensors,
                  const RopeOverrides& rope = {});

}  // namespace kamerton
