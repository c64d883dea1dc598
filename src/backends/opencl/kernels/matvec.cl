// A matrix times TOKENS vectors, for which memory sets the pace.
//
// A work-group takes one panel: a lane for each row, in SLICES slices that take turns along it.
// Lanes never exchange weights, and all of a slice reads the same input from local memory, which is
// a broadcast. Each run is fetched while the one before it is multiplied. Scales apply to a
// half-run's sum, not to its weights.

#define STAGED_FLOATS 4096
#define CHUNK_RUNS (STAGED_FLOATS / TOKENS / run_weights)
#define CHUNK_HALVES (2 * CHUNK_RUNS)

kernel WORK_GROUP(PANEL, SLICES) void matvec(PRODUCT_ARGUMENTS) {
  local float4 inputs[TOKENS][CHUNK_HALVES][HALF_QUADS];
  local float input_sums[TOKENS][CHUNK_HALVES];
  local float squares[TOKENS][CHUNK_HALVES];

  const struct Tile tile = find_tile(tiles, shape.tokens, TOKENS);
  const int lane = get_local_id(0);
  const int slice = get_local_id(1);
  const int runs = runs_for(shape, tile);
  const Row row = row_of(matrix, shape, tile, get_global_id(0));
  Run next = fetch_run(row, slice < runs ? slice : 0);
  float sums[TOKENS] = {0};

  for (int first = 0; first < runs; first += CHUNK_RUNS) {
    const int count = min(CHUNK_RUNS, runs - first);
    for (int item = slice * PANEL + lane; item < TOKENS * CHUNK_HALVES; item += SLICES * PANEL) {
      const int token = item / CHUNK_HALVES;
      const int part = item % CHUNK_HALVES;
      float4 sum = 0;
      float4 square = 0;
      if (part < 2 * count) {
        global const float4* source = input_of(input, shape, token_of(order, tile, token));
        UNROLLED for (int quad = 0; quad < HALF_QUADS; ++quad) {
          const int index = first * RUN_QUADS + part * HALF_QUADS + quad;
          const float4 values = weigh(source[index], norm, index);
          inputs[token][part][quad] = values;
          sum += values;
          square += source[index] * source[index];
        }
      }
      input_sums[token][part] = sum_of(sum);
      squares[token][part] = (first == 0 ? 0 : squares[token][part]) + sum_of(square);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int index = slice; index < count; index += SLICES) {
      const Run run = next;
      next = fetch_run(row, min(first + index + SLICES, runs - 1));
      UNROLLED for (int side = 0; side < 2; ++side) {
        const int part = 2 * index + side;
        const int start = side * HALF_QUADS;
        float dots[TOKENS] = {0};
        UNROLLED for (int quad = 0; quad < HALF_QUADS; ++quad) {
          const float4 levels = levels_of(row, &run, start + quad);
          UNROLLED for (int token = 0; token < TOKENS; ++token) {
            dots[token] = add_products(dots[token], levels, inputs[token][part][quad]);
          }
        }
        UNROLLED for (int token = 0; token < TOKENS; ++token) {
          sums[token] += dots[token] * step_of(&run, start);
          if (SCALE_BITS == 32) {
            sums[token] += input_sums[token][part] * offset_of(&run, start);
          }
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  local float* partial_sums = (local float*)inputs;
  UNROLLED for (int token = 0; token < TOKENS; ++token) {
    partial_sums[(token * SLICES + slice) * PANEL + lane] = sums[token];
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  const int token = slice;
  if (token < tile.count) {
    float2 pair = 0;
    for (int other = 0; other < SLICES; ++other) {
      local const float* results = partial_sums + (token * SLICES + other) * PANEL;
      pair += (float2)(results[lane], results[lane | 1]);
    }
    float4 square = 0;
    for (int quad = 0; quad < (norm ? CHUNK_HALVES / 4 : 0); ++quad) {
      square += vload4(quad, squares[token]);
    }
    pair *= norm_factor(norm, shape, sum_of(square));
    finish(shape, bias, output, token_of(order, tile, token), get_global_id(0), pair.x, pair.y);
  }
}
