#pragma once

#include "models/program_builder.h"

namespace kamerton {

/// The number of KV heads in a layer. Files give one number, or a list with 0 for recurrent layers.
int kv_heads_in(const ModelReader& reader, int layer);

/// `attention.sliding_window`, or 0 if there is none.
int read_window(const ModelReader& reader);

/// An encoder's window, which has its token in the middle.
BidirectionalMask read_two_sided_window(const ModelReader& reader);

/// How a layer's projection departs from plain queries, keys and values.
struct AttentionForm {
  bool gated = false;               ///< As in Heads.
  bool head_gates = false;          ///< The same. They come from `attn_gate`.
  bool windowed = false;            ///< Its heads may have a width of their own.
  bool keys_may_be_values = false;  ///< Where there is no `attn_v`.
  CacheChoice cache;
};

/// Completes and adds `linear`, which gives its input and any norm, as the op that makes a layer's
/// queries, keys and values. Returns the Attention op that follows it, which still lacks RoPE, head
/// norms and a window.
AttentionOp project_attention(ProgramBuilder& builder, int layer, LinearOp linear,
                              const AttentionForm& form = {});

/// Adds such a pair of ops without their queries, so that they only fill the cache.
void store_keys(ProgramBuilder& builder, LinearOp linear, AttentionOp op);

}  // namespace kamerton
