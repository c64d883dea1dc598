// For the products whose input is from round_rows.cl.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

// Where a token's row starts, counted in eights of halves.
INLINE int first_eight_of(ProductShape shape, int token) {
  return input_row_of(shape, token) * ((shape.width + rounded_gap) / 8);
}

// What a token's sums must be multiplied by.
INLINE float factor_of(IN(float) input, ProductShape shape, int token) {
  return input[size_t(4) * first_eight_of(shape, token) + shape.width / 2];
}

// It lets a loop that is not unrolled take each in turn, without an index into registers.
INLINE float8 rotate_down(float8 values) {
  return values.s12345670;
}
