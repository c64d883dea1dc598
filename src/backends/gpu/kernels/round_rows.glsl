// Makes the input of matmul_matrices.glsl: each row, times the norm's weights, as halves. A row is
// scaled to put its largest value near 2^13, since real inputs have outliers that no half holds.
// The float after it undoes that, and applies the norm's divisor. A work-group takes a row, and
// each lane holds up to OWN_QUADS of it in registers.

shared vec2 measures[LANES / SUBGROUP];

KERNEL(round_rows, LANES, 1)
(IN(float) input, IN(float) norm, OUT(uint2) output, int width, int padding, int input_gap,
 float epsilon) {
  const int lane = get_local_id(0);
  const int quads = width / 4;
  const size_t row = get_group_id(0) * get_num_groups(1) + get_group_id(1);
  IN(float4) source = AS_IN(float4, input + row * (width + input_gap));
  output += row * (quads + rounded_gap / 4);

  vec4 values[OWN_QUADS];
  UNROLLED for (int own = 0; own < OWN_QUADS; ++own) {
    values[own] = own * LANES + lane < quads ? AT(source, own * LANES + lane) : vec4(0);
  }
  vec2 measure = vec2(0);  // The sum of the squares, and the largest value.
  UNROLLED for (int own = 0; own < OWN_QUADS; ++own) {
    measure.x = add_products(measure.x, values[own], values[own]);
    if (GIVEN(norm)) {
      values[own] *= AT(AS_IN(float4, norm), min(own * LANES + lane, quads - 1));
    }
    measure.y = fmax(measure.y, largest_of(abs(values[own])));
  }
  measure = vec2(subgroupAdd(measure.x), subgroupMax(measure.y));
  if (subgroupElect()) {
    measures[gl_SubgroupID] = measure;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  measure = measures[0];
  UNROLLED for (int other = 1; other < LANES / SUBGROUP; ++other) {
    measure = vec2(measure.x + measures[other].x, fmax(measure.y, measures[other].y));
  }

  const int exponent = clamp(int(floatBitsToUint(measure.y) >> 23) - 127 - 13, -100, 120);
  UNROLLED for (int own = 0; own < OWN_QUADS; ++own) {
    const vec4 scaled = values[own] * ldexp(1.0, -exponent);
    if (own * LANES + lane < quads) {
      AT(output, own * LANES + lane) = uvec2(packHalf2x16(scaled.xz), packHalf2x16(scaled.yw));
    }
  }
  if (lane == 0) {
    const float divisor = GIVEN(norm) ? rsqrt(measure.x / (width - padding) + epsilon) : 1;
    AT(output, quads) = uvec2(floatBitsToUint(ldexp(divisor, exponent)), 0);
  }
}
