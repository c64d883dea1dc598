// Arc's matrix engine. One call multiplies 8 tokens by a subgroup's rows, over 16 halves: a lane
// gives its row's 16, and an equal share of each token's. SUBGROUP is 8 on Alchemist, 16 later.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define HALF_LIMIT 1024
#define OCTETS (tile_tokens / 8)

#if SUBGROUP == 8
typedef int Share;
typedef int8 Shares;
#else
typedef short Share;
typedef short8 Shares;
#endif

typedef struct {
  Shares shares[2][OCTETS][SUBGROUP];  // A component for each token of the octet.
  float8 scales[OCTETS];
} Operand;

typedef union {
  half4 quads[RUN_QUADS];
  Share shares[2][SUBGROUP];
  int8 sides[2];
} Halves;

INLINE void to_halves(Halves* halves, const float4* values) {
  UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
    halves->quads[quad] = convert_half4(values[quad]);
  }
}

#if ON_CPU
// The engine's instruction as its specification defines it, for runtimes on the CPU.
static float8 multiply_tiles(Shares inputs, int8 weights, float8 sums) {
  union {
    Shares all;
    Share each[8];
  } own = {inputs};
  float results[8];
  vstore8(sums, 0, results);
  ROLLED for (int token = 0; token < 8; ++token) {
    Halves gathered;
    ROLLED for (int lane = 0; lane < SUBGROUP; ++lane) {
      gathered.shares[0][lane] = sub_group_broadcast((int)own.each[token], lane);
    }
    const float16 terms =
        convert_float16(as_half16(gathered.sides[0])) * convert_float16(as_half16(weights));
    results[token] += sum_of(terms.lo.lo + terms.lo.hi + terms.hi.lo + terms.hi.hi);
  }
  return vload8(0, results);
}
#else
#define multiply_tiles intel_sub_group_f16_f16_matrix_mad_k16
#endif

INLINE void round_input(local Operand* operand, int token, float4* values) {
  ((local float*)operand->scales)[token] = fit_run(values, HALF_LIMIT);
  Halves halves;
  to_halves(&halves, values);
  UNROLLED for (int side = 0; side < 2; ++side) {
    UNROLLED for (int lane = 0; lane < SUBGROUP; ++lane) {
      ((local Share*)&operand->shares[side][token / 8][lane])[token % 8] =
          halves.shares[side][lane];
    }
  }
}

INLINE void add_run(float* sums, Row row, Run run, local const Operand* operand) {
  float4 weights[RUN_QUADS];
  const float scale = fit_weights(weights, row, run, HALF_LIMIT);
  Halves halves;
  to_halves(&halves, weights);
  OVER_TOKENS for (int octet = 0; octet < OCTETS; ++octet) {
    float8 products = 0;
    UNROLLED for (int side = 0; side < 2; ++side) {
      products = multiply_tiles(operand->shares[side][octet][get_sub_group_local_id()],
                                halves.sides[side], products);
    }
    vstore8(vload8(octet, sums) + products * scale * operand->scales[octet], octet, sums);
  }
}
