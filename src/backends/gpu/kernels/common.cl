// What every program starts with, after packed_layout.h and shared.h. All of it is OpenCL C 1.2
// with no extension.
//
// No kernel returns before a barrier, even as a whole work-group: PoCL then miscompiles lane 0.

#define INLINE static inline __attribute__((always_inline))
#define WORK_GROUP(x, y) __attribute__((reqd_work_group_size(x, y, 1)))
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")  // For cold loops, to compile quickly.
#define DIVIDE_UP(value, divisor) (((value) + (divisor)-1) / (divisor))

// A strict Recipe defines it as a built-in function, so its operands must be of one type.
#ifndef MULTIPLY_ADD
#define MULTIPLY_ADD(left, right, sum) ((left) * (right) + (sum))
#endif

INLINE global const struct PackedHeader* batch_header(global const int* batch) {
  return (global const struct PackedHeader*)batch;
}

INLINE int row_token(global const int* batch, int row) {
  return batch[batch_header(batch)->tokens + row];
}

INLINE int row_position(global const int* batch, int row) {
  return batch[batch_header(batch)->positions + row];
}

INLINE struct PackedSegment batch_segment(global const int* batch, int index) {
  return ((global const struct PackedSegment*)(batch + batch_header(batch)->segments))[index];
}

INLINE struct PackedOutput batch_output(global const int* batch, int index) {
  return ((global const struct PackedOutput*)(batch + batch_header(batch)->outputs))[index];
}

INLINE float read_strip(global const float* rows, struct Strip strip, size_t row, int column) {
  return rows[row * strip.stride + strip.first + column];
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

INLINE float add(float left, float right) {
  return left + right;
}

// A reduction over a work-group of `group_lanes` takes two barriers, and every lane gets the
// result. Its `room` can be used for the next one at once.
#define LEADERS 8
#define REDUCTION_ROOM (group_lanes + LEADERS)
#define DEFINE_REDUCTION(name, Type, combine)                            \
  INLINE Type name(local Type* room, Type value) {                       \
    const int lane = get_local_id(0);                                    \
    room[lane] = value;                                                  \
    barrier(CLK_LOCAL_MEM_FENCE);                                        \
    if (lane < LEADERS) {                                                \
      for (int other = LEADERS; other < group_lanes; other += LEADERS) { \
        value = combine(value, room[lane + other]);                      \
      }                                                                  \
      room[group_lanes + lane] = value;                                  \
    }                                                                    \
    barrier(CLK_LOCAL_MEM_FENCE);                                        \
    value = room[group_lanes];                                           \
    for (int leader = 1; leader < LEADERS; ++leader) {                   \
      value = combine(value, room[group_lanes + leader]);                \
    }                                                                    \
    return value;                                                        \
  }

DEFINE_REDUCTION(group_sum, float, add)
DEFINE_REDUCTION(group_largest, float, fmax)
DEFINE_REDUCTION(group_best, ulong, max)

INLINE float group_dot(local float* room, global const float* left, global const float* right,
                       int length) {
  float sum = 0;
  _Pragma("unroll 8") for (int i = get_local_id(0); i < length; i += group_lanes) {
    sum = MULTIPLY_ADD(left[i], right[i], sum);
  }
  return group_sum(room, sum);
}

// A rank orders values as floats, and equal ones by the lower index. No rank is 0.
INLINE ulong rank_of(float value, int index) {
  const uint bits = as_uint(value + 0.0f);
  return upsample(bits >> 31 ? ~bits : bits | 0x80000000u, ~(uint)index);
}

INLINE int index_of(ulong rank) {
  return ~(uint)rank;
}

INLINE float value_of(ulong rank) {
  const uint bits = rank >> 32;
  return as_float(bits >> 31 ? bits & 0x7FFFFFFFu : ~bits);
}
