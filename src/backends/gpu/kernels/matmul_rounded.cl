// matmul.cl in narrow arithmetic: bytes or halves. See rounding.cl.
//
// A lane decodes its own row, and keeps that run in registers for all 64 tokens, whose inputs every
// lane reads from the same place in local memory. Sums return to floats after each run. Half of the
// lanes round one run's inputs, and the others the next run's.

KERNEL(matmul_rounded, group_lanes, 1)(PRODUCT_ARGUMENTS) {
  local Operand operands[2];
  local float squares[2][tile_tokens];
  local float results[8][tile_rows];

  const struct Tile tile = find_tile(tiles, shape, tile_tokens);
  const int lane = get_local_id(0);
  const int runs = runs_for(shape, tile);
  const Row row = row_of(matrix, shape, tile, get_global_id(0));
  const int own_token = lane % tile_tokens;
  const int own_turn = lane / tile_tokens;
  global const float4* source = input_of(input, shape, token_of(order, tile, own_token));
  float sums[tile_tokens] = {0};
  float square = 0;

  for (int first = 0; first < runs; first += 2) {
    if (first + own_turn < runs) {
      float4 values[RUN_QUADS];
      UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
        const int place = (first + own_turn) * RUN_QUADS + quad;
        square = add_products(square, source[place], source[place]);
        values[quad] = weigh(source[place], norm, place);
      }
      round_input(&operands[own_turn], own_token, values);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    ROLLED for (int index = first; index < min(runs, first + 2); ++index) {
      const Run run = fetch_run(row, index);
      add_run(sums, row, run, &operands[index - first]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  // A gate needs its neighbour's result, so eight tokens at a time pass through local memory.
  squares[own_turn][own_token] = square;
  ROLLED for (int first = 0; first < tile.count; first += 8) {
    UNROLLED_ON_GPU for (int token = 0; token < tile_tokens; ++token) {
      if (token / 8 == first / 8) {
        results[token % 8][lane] = sums[token];
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    ROLLED for (int token = first; token < min(tile.count, first + 8); ++token) {
      const float factor = norm_factor(norm, shape, squares[0][token] + squares[1][token]);
      finish(shape, bias, output, tile.expert, token_of(order, tile, token), get_global_id(0),
             results[token % 8][lane] * factor, results[token % 8][lane | 1] * factor);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
