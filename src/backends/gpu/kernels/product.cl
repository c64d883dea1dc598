// What the products share. A product takes one piece of a matrix, or of a stack of experts or
// heads. The input's norm is fused: its weights scale the input, and its divisor the results.

#define HALF_QUADS (RUN_QUADS / 2)

// `bias`, `norm`, `tiles` and `order` may be null.
#define PRODUCT_ARGUMENTS                                                                     \
  IN(uint)                                                                                    \
  matrix, IN(float) bias, IN(float) norm, IN(float) input, OUT(float) output, IN(Tile) tiles, \
      IN(int) order, ProductShape shape

// The tile of that index, among those of `size` tokens. Pairs that are too few to share experts
// need no sorting: each is a tile.
INLINE Tile tile_at(IN(Tile) tiles, ProductShape shape, int size, int index) {
  if (size == 1 && shape.routed_from > 0) {
    const int expert = expert_of(AS_IN(float, tiles), shape.routed_from, shape.routed_to, index);
    const Tile pair = {expert, index, 1, 1, expert};
    return pair;
  }
  const int first = index * size;
  const int head = get_group_id(2);
  const int stride = max(shape.heads, 1);
  const Tile dense = {head, first * stride + head, min(size, shape.tokens - first), stride, head};
  return GIVEN(tiles) ? AT(tiles, index) : dense;
}

INLINE Tile find_tile(IN(Tile) tiles, ProductShape shape, int size) {
  return tile_at(tiles, shape, size, get_group_id(1));
}

INLINE int runs_for(ProductShape shape, Tile tile) {
  return tile.count > 0 ? shape.width / run_weights : 0;
}

// Past the tile's end, it repeats the last one.
INLINE int token_of(IN(int) order, Tile tile, int index) {
  const int entry = tile.first + max(0, min(index, tile.count - 1)) * tile.stride;
  return GIVEN(order) ? AT(order, entry) : entry;
}

// Division is slow, and only experts need it.
INLINE int input_row_of(ProductShape shape, int token) {
  return shape.tokens_per_input == 1 ? token : token / shape.tokens_per_input;
}

INLINE IN(float4) input_of(IN(float) input, ProductShape shape, int token) {
  return AS_IN(float4,
               input + size_t(input_row_of(shape, token)) * (shape.width + shape.input_gap));
}

INLINE Row row_of(IN(uint) matrix, ProductShape shape, Tile tile, int row) {
  const int padded_rows = DIVIDE_UP(shape.rows, PANEL) * PANEL;
  Row result = find_row(matrix, shape.width, tile.slot * padded_rows + min(row, padded_rows - 1));
  result.exponent += shape.zero;
  return result;
}

INLINE float4 weigh(float4 values, IN(float) norm, int quad) {
  return GIVEN(norm) ? values * AT(AS_IN(float4, norm), quad) : values;
}

INLINE float norm_factor(IN(float) norm, ProductShape shape, float squares) {
  return GIVEN(norm) ? rsqrt(squares / (shape.width - shape.padding) + shape.epsilon) : 1;
}

INLINE float activate(ProductShape shape, float x) {
  if (shape.curve == curve_clamped) {
    x = x > shape.limit ? shape.limit : x;
    return x * sigmoid(shape.slope * x);
  }
  return apply_curve(shape.curve, x);
}

// What a gate makes of its second factor.
INLINE float gated(ProductShape shape, float x) {
  return shape.curve == curve_clamped ? clamp(x, -shape.limit, shape.limit) + 1 : x;
}

INLINE bool reads_output(ProductShape shape) {
  return shape.finish == finish_add || shape.finish == finish_multiply;
}

// `other` is the following row's result for a gate, or else what the output held.
INLINE float finished(ProductShape shape, float value, float other) {
  if (shape.finish == finish_gate) {
    return activate(shape, value) * gated(shape, other);
  }
  if (shape.finish == finish_activate) {
    return activate(shape, value);
  }
  if (shape.finish == finish_multiply) {
    return gated(shape, value) * other;
  }
  return shape.finish == finish_add ? value + other : value;
}

// Of a row of the piece.
INLINE OUT(float) target_of(ProductShape shape, OUT(float) output, int token, int row) {
  const int column = (shape.first_row + row) >> (shape.finish == finish_gate ? 1 : 0);
  return output + (size_t(token) * shape.output_width + shape.first_column + column);
}

INLINE IN(float) bias_of(ProductShape shape, IN(float) bias, int expert, int token, int row) {
  return bias + (size_t(token) * shape.bias_stride + expert * shape.expert_bias_stride +
                 shape.first_row + row);
}

// `next` is the result of the following row, which only a gate uses.
INLINE void finish(ProductShape shape, IN(float) bias, OUT(float) output, int expert, int token,
                   int row, float value, float next) {
  const bool gates = shape.finish == finish_gate;
  if (row >= shape.rows || (gates && (row & 1) != 0)) {
    return;
  }
  if (GIVEN(bias)) {
    IN(float) own = bias_of(shape, bias, expert, token, row);
    value += AT(own, 0);
    next += gates ? AT(own, 1) : 0;
  }
  OUT(float) target = target_of(shape, output, token, row);
  AT(target, 0) = finished(shape, value, reads_output(shape) ? AT(target, 0) : next);
}
