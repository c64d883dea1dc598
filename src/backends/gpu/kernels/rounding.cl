// What matmul_rounded.cl and its kinds of arithmetic share. Each kind defines:
//
//   Operand        one run of a tile's tokens, in its narrow numbers
//   round_input    fills in one token of an Operand
//   add_run        adds a row's run, times an Operand, to the row's sum for each token

// Scales a run to within `limit`, since real inputs have outliers that no narrow number holds.
// Returns the factor that undoes it, which is NaN if a value is not finite.
INLINE float fit_run(float4* values, float limit) {
  float4 largest = 0;
  float4 poison = 0;
  UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
    largest = fmax(largest, fabs(values[quad]));
    poison += values[quad] * 0;
  }
  const float top = largest_of(largest);
  const float factor = top > 0x1p-100f ? limit / top : 0;
  UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
    values[quad] *= factor;
  }
  return top / limit + sum_of(poison);
}

INLINE float fit_weights(float4* weights, Row row, Run run, float limit) {
  UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
    weights[quad] = weights_of(row, run, quad);
  }
  return fit_run(weights, limit);
}
