// Integer dot products, four multiply-adds to an instruction. Only the inputs are rounded.

typedef struct {
  uint4 sides[tile_tokens][2];
  float4 summaries[tile_tokens];  // The scale, then each side's sum.
} Operand;

INLINE uint4 pack_side(const float4* quads) {
  return (uint4)(as_uint(convert_char4_sat(quads[0])), as_uint(convert_char4_sat(quads[1])),
                 as_uint(convert_char4_sat(quads[2])), as_uint(convert_char4_sat(quads[3])));
}

INLINE int dot_side(uint4 left, uint4 right) {
  return dot_4x8packed_ss_int(left.x, right.x) + dot_4x8packed_ss_int(left.y, right.y) +
         dot_4x8packed_ss_int(left.z, right.z) + dot_4x8packed_ss_int(left.w, right.w);
}

INLINE void round_input(local Operand* operand, int token, float4* values) {
  const float scale = fit_run(values, 127);
  float sums[2] = {0};
  UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
    values[quad] = rint(values[quad]);
    sums[quad / HALF_QUADS] += sum_of(values[quad]);
  }
  operand->sides[token][0] = pack_side(values);
  operand->sides[token][1] = pack_side(values + HALF_QUADS);
  operand->summaries[token] = (float4)(1, sums[0], sums[1], sums[0] + sums[1]) * scale;
}

INLINE void add_run(float* sums, Row row, Run run, local const Operand* operand) {
  float4 levels[RUN_QUADS];
  UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
    levels[quad] = levels_of(row, run, quad);
  }
  const uint4 low = pack_side(levels);
  const uint4 high = pack_side(levels + HALF_QUADS);
  const float2 steps = (float2)(step_of(run, 0), step_of(run, HALF_QUADS));
  const float2 offsets = (float2)(offset_of(run, 0), offset_of(run, HALF_QUADS));
  UNROLLED_ON_GPU for (int token = 0; token < tile_tokens; ++token) {
    const int first = dot_side(low, operand->sides[token][0]);
    const int second = dot_side(high, operand->sides[token][1]);
    const float4 summary = operand->summaries[token];
    sums[token] +=
        summary.x * (GROUPS == 1 ? (first + second) * steps.x : first * steps.x + second * steps.y);
    if (SCALE_BITS == 32) {
      sums[token] +=
          GROUPS == 1 ? summary.w * offsets.x : summary.y * offsets.x + summary.z * offsets.y;
    }
  }
}
