#pragma once

#include <vector>

#include "formats/gguf/metadata.h"
#include "formats/tensor.h"

namespace kamerton::gguf {

/// Gives a file that Ollama's converter wrote the keys, names and shapes that other GGUF files of
/// its family have. Without `tensors`, it does what the keys allow.
void adapt_ollama_file(Metadata& metadata, std::vector<Tensor>& tensors);

}  // namespace kamerton::gguf
