// Half arithmetic, which has twice the rate of floats on Adreno and Arc. No half sums more than
// eight products, each of at most 32 times 32.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define HALF_LIMIT 32

typedef struct {
  half4 quads[tile_tokens][RUN_QUADS];
  float scales[tile_tokens];
} Operand;

INLINE void round_input(local Operand* operand, int token, float4* values) {
  operand->scales[token] = fit_run(values, HALF_LIMIT);
  UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
    operand->quads[token][quad] = convert_half4(values[quad]);
  }
}

INLINE void add_run(float* sums, Row row, Run run, local const Operand* operand) {
  float4 weights[RUN_QUADS];
  const float scale = fit_weights(weights, row, run, HALF_LIMIT);
  UNROLLED_ON_GPU for (int token = 0; token < tile_tokens; ++token) {
    half4 products = 0;
    UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
      products += convert_half4(weights[quad]) * operand->quads[token][quad];
    }
    const float2 pair = convert_float2(products.lo + products.hi);
    sums[token] += (pair.x + pair.y) * (scale * operand->scales[token]);
  }
}
