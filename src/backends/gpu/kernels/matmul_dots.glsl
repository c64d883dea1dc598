// matmul.cl in integer dot products, for GPUs that have no cooperative matrices.
//
// A work-group takes ROWS rows and a tile of tokens, a run at a time. Its lanes round the tokens'
// run into local memory, in two buffers by turns, so a run needs one barrier. A lane then keeps the
// runs of two rows in registers, while half of the tokens pass over them. The next run is fetched
// meanwhile.

#define LANES ROWS
#define OWN_TOKENS (tile_tokens / 2)
#define OWN_QUADS (tile_tokens * RUN_QUADS / LANES)
#define ROUND_TOKENS 8

shared RoundedRun rounded[2][tile_tokens];
shared float factors[tile_tokens];
shared float results[2][ROUND_TOKENS][ROWS];

KERNEL(matmul_dots, LANES, 1)(PRODUCT_ARGUMENTS) {
  const Tile tile = find_tile(tiles, shape, tile_tokens);
  if (tile.count == 0) {
    return;
  }
  const uint lane = get_local_id(0);
  const uint runs = uint(shape.width) / run_weights;
  const uint team = lane / (LANES / 2);
  const uint own_quad = lane % RUN_QUADS;
  list_levels(int(lane));

  Row rows[2];
  Run next[2];
  float sums[2][OWN_TOKENS];
  UNROLLED for (int side = 0; side < 2; ++side) {
    const uint row = get_group_id(0) * ROWS + side * ROWS / 2 + lane % (LANES / 2);
    rows[side] = row_of(matrix, shape, tile, int(row));
    next[side] = request_run(rows[side], 0);
    UNROLLED for (int token = 0; token < OWN_TOKENS; ++token) {
      sums[side][token] = 0;
    }
  }
  IN(float4) sources[OWN_QUADS];
  vec4 values[OWN_QUADS];
  float squares[OWN_QUADS];
  UNROLLED for (int own = 0; own < OWN_QUADS; ++own) {
    const int token = token_of(order, tile, int(own * LANES + lane) / RUN_QUADS);
    sources[own] = input_of(input, shape, token) + own_quad;
    values[own] = AT(sources[own], 0);
    squares[own] = 0;
  }

  ROLLED for (uint index = 0; index < runs; ++index) {
    const uint following = min(index + 1, runs - 1);
    const vec4 norms = weigh(vec4(1), norm, int(index * RUN_QUADS + own_quad));
    UNROLLED for (int own = 0; own < OWN_QUADS; ++own) {
      squares[own] = add_products(squares[own], values[own], values[own]);
      const RoundedQuad quad = round_quad(values[own] * norms);
      STORE_QUAD(rounded[index % 2][(own * LANES + lane) / RUN_QUADS], own_quad, quad);
      values[own] = AT(sources[own], following * RUN_QUADS);
    }
    DecodedRun weights[2];
    UNROLLED for (int side = 0; side < 2; ++side) {
      weights[side] = decode_run(rows[side], unwrap_run(next[side], index));
      next[side] = request_run(rows[side], following);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLLED_ON_GPU for (int token = 0; token < OWN_TOKENS; ++token) {
      const RoundedRun inputs = rounded[index % 2][team * OWN_TOKENS + token];
      sums[0][token] = add_run(sums[0][token], weights[0], inputs);
      sums[1][token] = add_run(sums[1][token], weights[1], inputs);
    }
  }

  UNROLLED for (int own = 0; own < OWN_QUADS; ++own) {
    const float total = subgroupClusteredAdd(squares[own], RUN_QUADS);
    if (own_quad == 0) {
      factors[(own * LANES + lane) / RUN_QUADS] = norm_factor(norm, shape, total);
    }
  }
  // A few tokens of each team at a time pass through local memory, where a lane takes one row.
  UNROLLED_ON_GPU for (int first = 0; first < OWN_TOKENS; first += ROUND_TOKENS) {
    UNROLLED for (int token = 0; token < ROUND_TOKENS; ++token) {
      results[team][token][lane % (LANES / 2)] = sums[0][first + token];
      results[team][token][lane % (LANES / 2) + ROWS / 2] = sums[1][first + token];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    ROLLED for (uint item = 0; item < 2 * ROUND_TOKENS; ++item) {
      const uint side = item / ROUND_TOKENS;
      const int token = int(side * OWN_TOKENS + first + item % ROUND_TOKENS);
      if (token < tile.count) {
        finish(shape, bias, output, tile.expert, token_of(order, tile, token), get_global_id(0),
               results[side][item % ROUND_TOKENS][lane] * factors[token],
               results[side][item % ROUND_TOKENS][lane | 1] * factors[token]);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
