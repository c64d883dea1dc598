#pragma once

#include <vector>

#include "formats/gguf/metadata.h"
#include "formats/tensor.h"

/// Ollama keeps a model's vision tower in the model's own file, under names of its own.
namespace kamerton::gguf {

/// Whether these are the keys of such a file, of a family whose tower can be taken from it.
bool holds_ollama_tower(const Metadata& metadata);
/// Whether a file that starts with these keys may be one. If not, the rest need not be read.
bool may_hold_ollama_tower(const Metadata& leading_keys);

/// Turns such a file's keys and tensors into those of its `mmproj` file. Throws FileError.
void keep_ollama_tower(Metadata& metadata, std::vector<Tensor>& tensors);

}  // namespace kamerton::gguf
