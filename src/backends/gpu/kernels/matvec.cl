// A matrix times TOKENS vectors, for which memory sets the pace.
//
// Lanes never exchange weights, and all of a slice reads the same input from local memory, which is
// a broadcast. Each lane keeps DEPTH runs in flight, and asks for the first ones before it waits
// for the input.
//
// However long a chunk is, slice r % SLICES takes run r, and lane q % LANES stages quad q.

#define CHUNK_QUADS (STAGED_QUADS / TOKENS)
#define CHUNK_RUNS (CHUNK_QUADS / RUN_QUADS)
#define SLICE_RUNS (CHUNK_RUNS / SLICES)
#define DEPTH (RUNS_AHEAD < SLICE_RUNS ? RUNS_AHEAD : SLICE_RUNS)

LOCAL_ARRAY(float4, quad_sums, [STAGED_QUADS / 4]);

// `index` is the run's, in the chunk.
INLINE void add_run(LOCAL(staged), LOCAL(quad_sums), INOUT float2 partials[TOKENS], Row row,
                    Run run, int index) {
  UNROLLED for (int start = 0; start < RUN_QUADS; start += GROUP_QUADS) {
    float dots[TOKENS];
    UNROLLED for (int token = 0; token < TOKENS; ++token) {
      dots[token] = 0;
    }
    UNROLLED for (int quad = start; quad < start + GROUP_QUADS; ++quad) {
      const float4 levels = levels_of(row, run, quad);
      UNROLLED for (int token = 0; token < TOKENS; ++token) {
        const float4 values = staged[token * CHUNK_QUADS + index * RUN_QUADS + quad];
        dots[token] = add_products(dots[token], levels, values);
      }
    }
    UNROLLED for (int token = 0; token < TOKENS; ++token) {
      partials[token].x = MULTIPLY_ADD(dots[token], step_of(run, start), partials[token].x);
      if (HAS_OFFSETS) {
        const int place = (token * CHUNK_QUADS + start) / 4 + 2 * index;
        const float sum =
            sum_of(GROUPS == 1 ? quad_sums[place] + quad_sums[place + 1] : quad_sums[place]);
        partials[token].x = MULTIPLY_ADD(sum, offset_of(run, start), partials[token].x);
      }
    }
  }
}

KERNEL(matvec, PANEL, SLICES)(PRODUCT_ARGUMENTS) {
  LOCAL(staged);
  LOCAL(quad_sums);
  LOCAL(totals);

  const Tile tile = find_tile(tiles, shape, TOKENS);
  const int slice = get_local_id(1);
  const int lane = slice * PANEL + get_local_id(0);
  const int runs = runs_for(shape, tile);
  Row row = row_of(matrix, shape, tile, get_global_id(0));
  Run ahead[DEPTH];
  UNROLLED for (int turn = 0; turn < DEPTH; ++turn) {
    ahead[turn] = request_run(row, slice + turn * SLICES < runs ? slice + turn * SLICES : 0);
  }
  float2 partials[TOKENS];
  UNROLLED for (int token = 0; token < TOKENS; ++token) {
    partials[token] = splat2(0);
  }

  for (int first = 0; first < runs; first += CHUNK_RUNS) {
    const int count = min(CHUNK_RUNS, runs - first);
    const int own_quad = CHUNK_QUADS < LANES ? (lane - first * RUN_QUADS) & (LANES - 1) : lane;
    UNROLLED for (int token = 0; token < TOKENS; ++token) {
      IN(float4) source = input_of(input, shape, token_of(order, tile, token));
      UNROLLED for (int start = 0; start < CHUNK_QUADS; start += LANES) {
        const int quad = start + own_quad;
        // No branch comes before the loads, so that they all leave together.
        const int place = first * RUN_QUADS + min(quad, count * RUN_QUADS - 1);
        const float4 raw = AT(source, place);
        const float4 values = weigh(raw, norm, place);
        if (quad < count * RUN_QUADS) {
          partials[token].y = add_products(partials[token].y, raw, raw);
          staged[token * CHUNK_QUADS + quad] = values;
          if (HAS_OFFSETS) {
            LOCAL_FLOAT(quad_sums, token * CHUNK_QUADS + quad) = sum_of(values);
          }
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    ROLLED for (int start = slice; start < count; start += DEPTH * SLICES) {
      UNROLLED for (int turn = 0; turn < DEPTH; ++turn) {
        const int index = start + turn * SLICES;
        if (index < count) {
          add_run(PASS(staged), PASS(quad_sums), partials, row,
                  unwrap_run(ahead[turn], first + index), index);
        }
        if (first + index + DEPTH * SLICES < runs) {
          ahead[turn] = request_run(row, first + index + DEPTH * SLICES);
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  join_slices(PASS(staged), PASS(totals), partials, tile, bias, norm, output, order, shape);
}
