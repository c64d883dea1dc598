// What every program starts with, after its dialect, packed_layout.h, shared.h and the reductions.
//
// No kernel returns before a barrier, even as a whole work-group: PoCL then miscompiles lane 0.

#define DIVIDE_UP(value, divisor) (((value) + (divisor)-1) / (divisor))

// A strict Recipe defines it as a built-in function, so its operands must be of one type.
#ifndef MULTIPLY_ADD
#define MULTIPLY_ADD(left, right, sum) ((left) * (right) + (sum))
#endif

POINTERS_TO(PackedHeader, 4)
POINTERS_TO(PackedSegment, 4)
POINTERS_TO(PackedOutput, 4)
POINTERS_TO(Tile, 4)

INLINE PackedHeader batch_header(IN(int) batch) {
  return AT(AS_IN(PackedHeader, batch), 0);
}

INLINE int row_token(IN(int) batch, int row) {
  return AT(batch, batch_header(batch).tokens + row);
}

INLINE int row_position(IN(int) batch, int row) {
  return AT(batch, batch_header(batch).positions + row);
}

INLINE PackedSegment batch_segment(IN(int) batch, int index) {
  return AT(AS_IN(PackedSegment, batch + batch_header(batch).segments), index);
}

INLINE PackedOutput batch_output(IN(int) batch, int index) {
  return AT(AS_IN(PackedOutput, batch + batch_header(batch).outputs), index);
}

INLINE float read_strip(IN(float) rows, Strip strip, size_t row, int column) {
  return AT(rows, row * strip.stride + strip.first + column);
}

// A *pair* is one row's use of one expert, numbered row * used + slot.
INLINE int expert_of(IN(float) route, int experts, int used, int pair) {
  const int row = pair < used ? 0 : pair / used;
  return clamp(int(AT(route, pair + row * (used + 1))), 0, experts - 1);
}

INLINE float sigmoid(float x) {
  return 1 / (1 + exp(-x));
}

// Any but curve_clamped.
INLINE float apply_curve(int curve, float x) {
  if (curve == curve_squared_relu) {
    return x < 0 ? 0 : x * x;
  }
  if (curve == curve_gelu_erf) {
    return x / 2 * (1 + erf(x * M_SQRT1_2_F));
  }
  // (1 + tanh(y)) / 2 is sigmoid(2y).
  const float inner = 2 * M_2_SQRTPI_F * M_SQRT1_2_F * (x + 0.044715f * x * x * x);
  return x * sigmoid(curve == curve_silu ? x : inner);
}

INLINE float softplus(float x) {
  return fmax(x, 0) + log1p(exp(-fabs(x)));
}

INLINE float sum_of(float4 values) {
  return (values.x + values.y) + (values.z + values.w);
}

INLINE float largest_of(float4 values) {
  return fmax(fmax(values.x, values.y), fmax(values.z, values.w));
}

// As one chain of multiply-adds, which `dot` does not promise.
INLINE float add_products(float sum, float4 left, float4 right) {
  sum = MULTIPLY_ADD(left.x, right.x, sum);
  sum = MULTIPLY_ADD(left.y, right.y, sum);
  sum = MULTIPLY_ADD(left.z, right.z, sum);
  return MULTIPLY_ADD(left.w, right.w, sum);
}

INLINE float group_dot(LOCAL(room), IN(float) left, IN(float) right, int length) {
  float sum = 0;
  UNROLLED_BY(8) for (int i = get_local_id(0); i < length; i += group_lanes) {
    sum = MULTIPLY_ADD(AT(left, i), AT(right, i), sum);
  }
  return group_sum(PASS(room), sum);
}

// A rank orders values as floats, and equal ones by the lower index. No rank is 0.
INLINE ulong rank_of(float value, int index) {
  const uint bits = value == 0 ? 0 : as_uint(value);
  return upsample(bits >> 31 != 0 ? ~bits : bits | 0x80000000u, ~uint(index));
}

INLINE int index_of(ulong rank) {
  return int(~uint(rank));
}

INLINE float value_of(ulong rank) {
  const uint bits = uint(rank >> 32);
  return as_float(bits >> 31 != 0 ? bits & 0x7FFFFFFFu : ~bits);
}
