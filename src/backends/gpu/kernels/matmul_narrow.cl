// A matrix of few rows times many vectors, in floats. The tiles of matmul.cl would leave most of a
// GPU idle, so this has the work-groups of slices.cl, for TOKENS tokens each. All lanes of a slice
// read the same input, which the cache broadcasts, and the norm's weights scale the matrix instead.

KERNEL(matmul_narrow, PANEL, SLICES)(PRODUCT_ARGUMENTS) {
  LOCAL(staged);
  LOCAL(totals);

  const Tile tile = find_tile(tiles, shape, TOKENS);
  Row row = row_of(matrix, shape, tile, get_global_id(0));
  float2 partials[TOKENS];
  UNROLLED for (int token = 0; token < TOKENS; ++token) {
    partials[token] = splat2(0);
  }
  IN(float) first = AS_IN(float, input_of(input, shape, tile.first));
  const int stride = tile.stride * (shape.width + shape.input_gap);

  ROLLED for (int index = get_local_id(1); index < runs_for(shape, tile); index += SLICES) {
    const Run run = fetch_run(row, index);
    IN(float) columns = first + index * run_weights;
    // These loads also bring in all that the products read.
    UNROLLED for (int token = 0; token < TOKENS; ++token) {
      UNROLLED for (int start = 0; start < run_weights; start += PANEL) {
        const float value =
            AT(columns, min(token, tile.count - 1) * stride + start + get_local_id(0));
        partials[token].y += value * value;
      }
    }
    float4 weights[RUN_QUADS];
    UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
      weights[quad] = weigh(weights_of(row, run, quad), norm, index * RUN_QUADS + quad);
    }
    UNROLLED for (int token = 0; token < TOKENS; ++token) {
      IN(float4) quads = AS_IN(float4, columns + min(token, tile.count - 1) * stride);
      UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
        partials[token].x = add_products(partials[token].x, weights[quad], AT(quads, quad));
      }
    }
  }
  join_slices(PASS(staged), PASS(totals), partials, tile, bias, norm, output, order, shape);
}
