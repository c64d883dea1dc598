#pragma once

#include "base/token.h"

namespace kamerton {

struct Model;

/// How a language model takes a projector's rows, which come in *spans*: one for an image, for one
/// of its tiles, or for a recording.
struct MediaUse {
  /// In which attention layers the rows of a span all see each other.
  enum class BothWays { never, windowed_layers, always };

  /// A row is 1 + `later_layers` parts, each as wide as the residual stream. The first replaces a
  /// token's embedding, and part i is added to the stream after layer i - 1.
  int width = 0;
  int later_layers = 0;
  /// The token that any other table sees in a span.
  Token stand_in = 0;
  BothWays both_ways = BothWays::never;
  /// The length of the longest span, if `both_ways` makes it run in one batch.
  int longest_span = 0;
  /// IndexOp::span_tokens, or 0 if the model has no such op. `add_media_input` finds it.
  int index_span_tokens = 0;
};

/// Makes a finished model take spans, with or without its drafters. Throws UnsupportedError if one
/// of its ops cannot.
void add_media_input(Model& model, const MediaUse& use);

}  // namespace kamerton
