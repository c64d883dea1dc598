// matvec.cl in integer dot products, which take a third of its instructions.
//
// A slice lies within a subgroup, and takes BURST consecutive runs of its panel in each turn. Only
// that slice needs their part of the input, so it rounds that part to bytes itself, a quad to a
// lane, while the weights are on their way. The loop has no barrier but the subgroup's, and no
// limit on the width. Sums of bytes are exact, so a token's bits depend on no other token.

#define BURST_QUADS (BURST * RUN_QUADS)
#define PASSES DIVIDE_UP(BURST_QUADS, PANEL)

shared RoundedRun rounded[SLICES][TOKENS][BURST];
shared float slice_sums[TOKENS][SLICES][PANEL];
shared float slice_squares[TOKENS][SLICES];

KERNEL(matvec_dots, PANEL, SLICES)(PRODUCT_ARGUMENTS) {
  const Tile tile = find_tile(tiles, shape, TOKENS);
  if (tile.count == 0) {
    return;
  }
  const int lane = get_local_id(0);
  const int slice = get_local_id(1);
  const uint bursts = uint(shape.width) / (BURST * run_weights);
  Row row = row_of(matrix, shape, tile, get_global_id(0));
  IN(float4) sources[TOKENS];
  vec2 partials[TOKENS];
  UNROLLED for (int token = 0; token < TOKENS; ++token) {
    sources[token] = input_of(input, shape, token_of(order, tile, token));
    partials[token] = vec2(0);
  }
  // A slice finishes the token of its own number. It asks now for what the output holds.
  const int own_token = token_of(order, tile, slice);
  const bool finishes = slice < tile.count && get_global_id(0) < shape.rows;
  OUT(float) target = target_of(shape, output, own_token, get_global_id(0));
  const float held = finishes && reads_output(shape) ? AT(target, 0) : 0;
  list_levels(slice * PANEL + lane);

  // All slices make as many turns, for `round_quad`. One that is past the end takes zeros.
  ROLLED for (uint first = 0; first < bursts; first += SLICES) {
    const uint burst = first + slice;
    const uint first_run = (burst < bursts ? burst : 0) * BURST;
    vec4 values[TOKENS][PASSES];
    vec4 norms[PASSES];
    UNROLLED for (int pass = 0; pass < PASSES; ++pass) {
      const int place = int(first_run * RUN_QUADS) + min(pass * PANEL + lane, BURST_QUADS - 1);
      UNROLLED for (int token = 0; token < TOKENS; ++token) {
        values[token][pass] = AT(sources[token], place);
      }
      norms[pass] = weigh(vec4(1), norm, place);
    }
    Run runs[BURST];
    UNROLLED for (int turn = 0; turn < BURST; ++turn) {
      runs[turn] = request_run(skip_runs(row, first_run), turn);
    }

    UNROLLED for (int pass = 0; pass < PASSES; ++pass) {
      const int quad = pass * PANEL + lane;
      const bool inside = burst < bursts && (BURST_QUADS % PANEL == 0 || quad < BURST_QUADS);
      UNROLLED for (int token = 0; token < TOKENS; ++token) {
        const vec4 raw = inside ? values[token][pass] : vec4(0);
        partials[token].y = add_products(partials[token].y, raw, raw);
        const RoundedQuad own = round_quad(raw * norms[pass]);
        if (BURST_QUADS % PANEL == 0 || quad < BURST_QUADS) {
          STORE_QUAD(rounded[slice][token][quad / RUN_QUADS], uint(quad), own);
        }
      }
    }
    subgroupBarrier();
    UNROLLED for (int turn = 0; turn < BURST; ++turn) {
      const DecodedRun weights = decode_run(row, unwrap_run(runs[turn], first_run + turn));
      UNROLLED for (int token = 0; token < TOKENS; ++token) {
        partials[token].x = add_run(partials[token].x, weights, rounded[slice][token][turn]);
      }
    }
    subgroupBarrier();
  }

  UNROLLED for (int token = 0; token < TOKENS; ++token) {
    slice_sums[token][slice][lane] = partials[token].x;
    if (GIVEN(norm)) {
      UNROLLED for (uint step = 1; step < PANEL; step *= 2) {
        partials[token].y += subgroupShuffleXor(partials[token].y, step);
      }
      if (lane == 0) {
        slice_squares[token][slice] = partials[token].y;
      }
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (slice < tile.count) {
    vec2 total = vec2(0);
    UNROLLED for (int other = 0; other < SLICES; ++other) {
      total += vec2(slice_sums[slice][other][lane], slice_squares[slice][other]);
    }
    float value = total.x * norm_factor(norm, shape, total.y);
    if (finishes && GIVEN(bias)) {
      value += AT(bias_of(shape, bias, tile.expert, own_token, get_global_id(0)), 0);
    }
    const float next = subgroupShuffleXor(value, 1);
    const bool gates = shape.finish == finish_gate;
    if (finishes && !(gates && (lane & 1) != 0)) {
      AT(target, 0) = finished(shape, value, gates ? next : held);
    }
  }
}
