#pragma once

#include "models/model_reader.h"
#include "program/program.h"

namespace kamerton {

/// How a family departs from the plain decoder.
struct DecoderStyle {
  RopePairing rope_pairing = RopePairing::halves;
  /// The query, key and value biases are required. Any projection uses a bias that the file has.
  bool attention_bias = false;
  /// Each query and key head is normalised before RoPE.
  bool head_norms = false;
};

/// The dense pre-norm transformer: grouped-query attention and a SiLU-gated feed-forward network in
/// every layer, and an output matrix that may be tied to the token table.
Program build_decoder(ModelReader& reader, const DecoderStyle& style);

}  // namespace kamerton
