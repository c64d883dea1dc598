// A matrix times many vectors, for which arithmetic sets the pace.
//
// A work-group takes 128 rows and 64 tokens, a run at a time. Each lane decodes one row's run into
// local memory, so a weight is decoded once for 64 tokens. Then it sums 8 rows by 8 tokens in
// registers: 64 multiply-adds for four loads. The next run is fetched meanwhile.

#define ROW_QUADS (tile_rows / 4)
#define TOKEN_QUADS (tile_tokens / 4)

INLINE void store_column(local float* column, int stride, float4 values) {
  column[0] = values.x;
  column[stride] = values.y;
  column[2 * stride] = values.z;
  column[3 * stride] = values.w;
}

INLINE void add_outer(float4* sums, float4 weights, float4 inputs) {
  sums[0] += weights * inputs.x;
  sums[1] += weights * inputs.y;
  sums[2] += weights * inputs.z;
  sums[3] += weights * inputs.w;
}

kernel WORK_GROUP(group_lanes, 1) void matmul(PRODUCT_ARGUMENTS) {
  local float4 weights[run_weights][ROW_QUADS];
  local float4 inputs[run_weights][TOKEN_QUADS];
  local float squares[2][tile_tokens];

  const struct Tile tile = find_tile(tiles, shape, tile_tokens);
  const int lane = get_local_id(0);
  const int runs = runs_for(shape, tile);
  const Row row = row_of(matrix, shape, tile, get_global_id(0));
  // A lane also brings in one half of one token's run.
  const int own_token = lane % tile_tokens;
  const int own_side = lane / tile_tokens;
  global const float4* source = input_of(input, shape, token_of(order, tile, own_token));
  // It sums these quads of rows and of tokens, in both halves of the tile.
  const int row_quad = lane % (ROW_QUADS / 2);
  const int token_quad = lane / (ROW_QUADS / 2);

  Run next = request_run(row, 0);
  float4 values[HALF_QUADS];
  UNROLLED for (int quad = 0; quad < HALF_QUADS; ++quad) {
    values[quad] = source[own_side * HALF_QUADS + quad];
  }
  float4 sums[2][2][4] = {{{0}}};
  float square = 0;

  for (int index = 0; index < runs; ++index) {
    const Run run = unwrap_run(next, index);
    const int following = min(index + 1, runs - 1);
    UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
      store_column((local float*)weights[4 * quad] + lane, tile_rows, weights_of(row, &run, quad));
    }
    next = request_run(row, following);
    UNROLLED for (int own = 0; own < HALF_QUADS; ++own) {
      const int quad = own_side * HALF_QUADS + own;
      square = add_products(square, values[own], values[own]);
      store_column((local float*)inputs[4 * quad] + own_token, tile_tokens,
                   weigh(values[own], norm, index * RUN_QUADS + quad));
      values[own] = source[following * RUN_QUADS + quad];
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    _Pragma("unroll 4") for (int column = 0; column < run_weights; ++column) {
      UNROLLED for (int tokens = 0; tokens < 2; ++tokens) {
        UNROLLED for (int rows = 0; rows < 2; ++rows) {
          add_outer(sums[tokens][rows], weights[column][rows * ROW_QUADS / 2 + row_quad],
                    inputs[column][tokens * TOKEN_QUADS / 2 + token_quad]);
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  // Half of the tokens at a time pass through local memory, so that stores are contiguous.
  squares[own_side][own_token] = square;
  for (int tokens = 0; tokens < 2; ++tokens) {
    UNROLLED for (int rows = 0; rows < 2; ++rows) {
      UNROLLED for (int token = 0; token < 4; ++token) {
        weights[4 * token_quad + token][rows * ROW_QUADS / 2 + row_quad] =
            tokens == 0 ? sums[0][rows][token] : sums[1][rows][token];
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const int first = tokens * tile_tokens / 2;
    for (int token = first; token < min(tile.count, first + tile_tokens / 2); ++token) {
      local const float* results = (local const float*)weights[token - first];
      const float factor = norm_factor(norm, shape, squares[0][token] + squares[1][token]);
      finish(shape, bias, output, tile.expert, token_of(order, tile, token), get_global_id(0),
             results[lane] * factor, results[lane | 1] * factor);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
