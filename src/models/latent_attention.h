#pragma once

#include "models/decoder.h"

/// DeepSeek's multi-head latent attention.
namespace kamerton {

/// The whole block, up to the residual stream.
void add_latent_attention(Decoder& decoder, int layer);

/// Only what fills a draft head's cache, with `input` in place of the residual stream.
void store_latents(Decoder& decoder, int layer, ActivationId input);

}  // namespace kamerton
