// What matvec.cl and matmul.cl share. A product takes one piece of a matrix, or of a stack of
// experts or heads. The input's norm is fused: its weights scale the input, and its divisor the
// results.

#define HALF_QUADS (RUN_QUADS / 2)

// `bias`, `norm`, `tiles` and `order` may be null.
#define PRODUCT_ARGUMENTS                                                                      \
  global const uint *restrict matrix, global const float *restrict bias,                       \
      global const float *restrict norm, global const float *restrict input,                   \
      global float *restrict output, global const struct Tile *tiles, global const int *order, \
      const struct ProductShape shape

INLINE struct Tile find_tile(global const struct Tile* tiles, struct ProductShape shape, int size) {
  const int first = get_group_id(1) * size;
  const int head = get_group_id(2);
  const int stride = max(shape.heads, 1);
  const struct Tile dense = {head, first * stride + head, min(size, shape.tokens - first), stride};
  return tiles ? tiles[get_group_id(1)] : dense;
}

INLINE int runs_for(struct ProductShape shape, struct Tile tile) {
  return tile.count > 0 ? shape.width / run_weights : 0;
}

// Past the tile's end, it repeats the last one.
INLINE int token_of(global const int* order, struct Tile tile, int index) {
  const int entry = tile.first + max(0, min(index, tile.count - 1)) * tile.stride;
  return order ? order[entry] : entry;
}

INLINE global const float4* input_of(global const float* input, struct ProductShape shape,
                                     int token) {
  // Division is slow, and only experts need it.
  const int row = shape.tokens_per_input == 1 ? token : token / shape.tokens_per_input;
  return (global const float4*)(input + (size_t)row * (shape.width + shape.input_gap));
}

INLINE Row row_of(global const uint* matrix, struct ProductShape shape, struct Tile tile, int row) {
  const int padded_rows = DIVIDE_UP(shape.rows, PANEL) * PANEL;
  Row result = find_row(matrix, shape.width, tile.expert * padded_rows + min(row, padded_rows - 1));
  result.exponent += shape.zero;
  return result;
}

INLINE float4 weigh(float4 values, global const float* norm, int quad) {
  return norm ? values * ((global const float4*)norm)[quad] : values;
}

INLINE float norm_factor(global const float* norm, struct ProductShape shape, float squares) {
  return norm ? rsqrt(squares / (shape.width - shape.padding) + shape.epsilon) : 1;
}

INLINE float activate(struct ProductShape shape, float x) {
  if (shape.curve == curve_clamped) {
    x = x > shape.limit ? shape.limit : x;
    return x * sigmoid(shape.slope * x);
  }
  return apply_curve(shape.curve, x);
}

// What a gate makes of its second factor.
INLINE float gated(struct ProductShape shape, float x) {
  return shape.curve == curve_clamped ? clamp(x, -shape.limit, shape.limit) + 1 : x;
}

// `next` is the result of the following row, which only a gate uses.
INLINE void finish(struct ProductShape shape, global const float* bias, global float* output,
                   int expert, int token, int row, float value, float next) {
  const bool gates = shape.finish == finish_gate;
  if (row >= shape.rows || (gates && row % 2 == 1)) {
    return;
  }
  row += shape.first_row;
  global float* target =
      output + (size_t)token * shape.output_width + shape.first_column + (gates ? row / 2 : row);
  const size_t own_bias =
      (size_t)token * shape.bias_stride + expert * shape.expert_bias_stride + row;
  value += bias ? bias[own_bias] : 0;
  if (gates || shape.finish == finish_activate) {
    value = activate(shape, value);
  }
  if (gates) {
    value *= gated(shape, next + (bias ? bias[own_bias + 1] : 0));
  } else if (shape.finish == finish_add) {
    value += *target;
  } else if (shape.finish == finish_multiply) {
    value = gated(shape, value) * *target;
  }
  *target = value;
}
