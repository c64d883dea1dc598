// A matrix times many vectors, for which arithmetic sets the pace.
//
// A work-group takes 128 rows and 64 tokens, a run at a time. Each lane decodes one row's run into
// local memory, so a weight is decoded once for 64 tokens. Then it sums 8 rows by 8 tokens in
// registers: 64 multiply-adds for four loads. The next run is fetched meanwhile.

#define ROW_QUADS (tile_rows / 4)
#define TOKEN_QUADS (tile_tokens / 4)

// Each holds a run, by columns.
LOCAL_ARRAY(float4, weights, [run_weights][ROW_QUADS]);
LOCAL_ARRAY(float4, inputs, [run_weights][TOKEN_QUADS]);
LOCAL_ARRAY(float, squares, [2][tile_tokens]);

#define STORE_COLUMNS(array, quad, lane, values)         \
  LOCAL_FLOAT(array[4 * (quad)], lane) = (values).x;     \
  LOCAL_FLOAT(array[4 * (quad) + 1], lane) = (values).y; \
  LOCAL_FLOAT(array[4 * (quad) + 2], lane) = (values).z; \
  LOCAL_FLOAT(array[4 * (quad) + 3], lane) = (values).w

KERNEL(matmul, group_lanes, 1)(PRODUCT_ARGUMENTS) {
  LOCAL(weights);
  LOCAL(inputs);
  LOCAL(squares);

  const Tile tile = find_tile(tiles, shape, tile_tokens);
  const int lane = get_local_id(0);
  const int runs = runs_for(shape, tile);
  Row row = row_of(matrix, shape, tile, get_global_id(0));
  // A lane also brings in one half of one token's run.
  const int own_token = lane % tile_tokens;
  const int own_side = lane / tile_tokens;
  IN(float4) source = input_of(input, shape, token_of(order, tile, own_token));
  // It sums these quads of rows and of tokens, in both halves of the tile.
  const int row_quad = lane % (ROW_QUADS / 2);
  const int token_quad = lane / (ROW_QUADS / 2);

  Run next = request_run(row, 0);
  float4 values[HALF_QUADS];
  UNROLLED for (int quad = 0; quad < HALF_QUADS; ++quad) {
    values[quad] = AT(source, own_side * HALF_QUADS + quad);
  }
  float4 sums[2][2][4];
  UNROLLED for (int index = 0; index < 16; ++index) {
    sums[index / 8][index / 4 % 2][index % 4] = splat4(0);
  }
  float square = 0;

  for (int index = 0; index < runs; ++index) {
    const Run run = unwrap_run(next, index);
    const int following = min(index + 1, runs - 1);
    UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
      const float4 decoded = weights_of(row, run, quad);
      STORE_COLUMNS(weights, quad, lane, decoded);
    }
    next = request_run(row, following);
    UNROLLED for (int own = 0; own < HALF_QUADS; ++own) {
      const int quad = own_side * HALF_QUADS + own;
      square = add_products(square, values[own], values[own]);
      const float4 weighed = weigh(values[own], norm, index * RUN_QUADS + quad);
      STORE_COLUMNS(inputs, quad, own_token, weighed);
      values[own] = AT(source, following * RUN_QUADS + quad);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLLED_BY(4) for (int column = 0; column < run_weights; ++column) {
      UNROLLED for (int tokens = 0; tokens < 2; ++tokens) {
        const float4 right = inputs[column][tokens * TOKEN_QUADS / 2 + token_quad];
        UNROLLED for (int rows = 0; rows < 2; ++rows) {
          const float4 left = weights[column][rows * ROW_QUADS / 2 + row_quad];
          sums[tokens][rows][0] += left * right.x;
          sums[tokens][rows][1] += left * right.y;
          sums[tokens][rows][2] += left * right.z;
          sums[tokens][rows][3] += left * right.w;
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
      const float factor = norm_factor(norm, shape, squares[0][token] + squares[1][token]);
      finish(shape, bias, output, tile.expert, token_of(order, tile, token), get_global_id(0),
             LOCAL_FLOAT(weights[token - first], lane) * factor,
             LOCAL_FLOAT(weights[token - first], lane | 1) * factor);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
