// round_rows.glsl for OpenCL, which cannot count on subgroups: it makes the input of matmul_xmx.cl
// and matmul_images.cl. Each row, times the norm's weights, becomes halves that are under 2^14. The
// float after it undoes the scaling, and applies the norm's divisor. A work-group takes a row, and
// finds it in the cache the second time.

KERNEL(round_rows, group_lanes, 1)
(IN(float) input, IN(float) norm, OUT(half) output, int width, int padding, int input_gap,
 float epsilon) {
  LOCAL(room);
  const size_t row = get_group_id(0) * get_num_groups(1) + get_group_id(1);
  IN(float4) source = AS_IN(float4, input + row * (width + input_gap));
  output += row * (width + rounded_gap);

  float squares = 0;
  float largest = 0;
  for (int quad = get_local_id(0); quad < width / 4; quad += group_lanes) {
    const float4 values = source[quad];
    squares = add_products(squares, values, values);
    largest = fmax(largest, largest_of(fabs(norm ? values * vload4(quad, norm) : values)));
  }
  squares = group_sum(room, squares);
  const int exponent = clamp((as_int(group_largest(room, largest)) >> 23) - 127 - 13, -100, 120);

  for (int quad = get_local_id(0); quad < width / 4; quad += group_lanes) {
    const float4 values = norm ? source[quad] * vload4(quad, norm) : source[quad];
    vstore_half4(values * ldexp(1.0f, -exponent), quad, output);
  }
  if (get_local_id(0) == 0) {
    const float divisor = norm ? rsqrt(squares / (width - padding) + epsilon) : 1;
    *AS_OUT(float, output + width) = ldexp(divisor, exponent);
  }
}
