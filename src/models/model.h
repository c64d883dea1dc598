#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "models/rope.h"
#include "program/program.h"

namespace kamerton {

class Metadata;

/// A language model, ready to be placed on devices. It keeps its weights alive.
struct Model {
  std::string family;  ///< "llama".
  Program program;
  int vocabulary = 0;
  int trained_context = 0;
  std::uint64_t parameters = 0;
  std::uint64_t weight_bytes = 0;
};

/// Turns a GGUF file's contents into a valid program, without reading its matrices. Throws
/// UnsupportedError for an unknown family or a tensor that the family has no use for, and FileError
/// for a key or tensor that is missing or does not fit the rest.
Model build_model(const Metadata& metadata, std::span<const Tensor> tensors,
                  const RopeOverrides& rope = {});

}  // namespace kamerton
