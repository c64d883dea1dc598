// matvec.cl in integer dot products, which take a third of its instructions.
//
// A slice lies within a subgroup, and takes BURST consecutive runs of its panel in each turn. Only
// that slice needs their part of the input, so it rounds that part to bytes itself, a quad to a
// lane, while the weights are on their way. The loop has no barrier but the subgroup's, and no
// limit on the width. Sums of bytes are exact, so a token's bits depend on no other token.

#define BURST_QUADS (BURST * RUN_QUADS)
#define PASSES DIVIDE_UP(BURST_QUADS, PANEL)
#define ADDS_SUMS (HAS_OFFSETS || (ZERO != 0 && LOW_BITS < 8))

// OpSDot, on packed bytes. Compilers that are older than its GLSL extension can make it this way.
spirv_instruction(capabilities = [ 6019, 6018 ], id = 4450) int dot_bytes(uint left, uint right,
                                                                          spirv_literal int format);

shared uvec4 bytes[SLICES][TOKENS][BURST][2];
// A float from each lane of a run: the bytes' unit from even ones, and from odd ones the sum of the
// inputs in their group of weights.
shared vec2 units[SLICES][TOKENS][BURST][RUN_QUADS / 2];
shared uint level_bytes[16];
shared float slice_sums[TOKENS][SLICES][PANEL];
shared float slice_squares[TOKENS][SLICES];

// Rounds this lane's quad of the burst, together with the other lanes of its run.
void round_quad(int slice, int token, uint quad, vec4 values) {
  // As integers, so that a NaN is the largest, and reaches the results.
  const uvec4 sizes = floatBitsToUint(abs(values));
  uint largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
  UNROLLED for (uint step = 1; step < RUN_QUADS; step *= 2) {
    largest = max(largest, subgroupShuffleXor(largest, step));
  }
  const float top = uintBitsToFloat(largest);
  const float unit = top * (1.0 / 127);
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const uvec4 rounded =
      floatBitsToUint(fma(values, vec4(top > 1e-30 ? 127 / top : 0), vec4(12582912)));
  const uint word = pack32(u8vec4(rounded));
  int sum = dot_bytes(word, EACH_BYTE, 0);
  UNROLLED for (uint step = 1; ADDS_SUMS && step < GROUP_QUADS; step *= 2) {
    sum += subgroupShuffleXor(sum, step);
  }
  if (BURST_QUADS % PANEL == 0 || quad < BURST_QUADS) {
    const uint run = quad / RUN_QUADS;
    bytes[slice][token][run][quad / 4 % 2][quad % 4] = word;
    units[slice][token][run][quad % RUN_QUADS / 2][quad % 2] = unit * (quad % 2 == 0 ? 1 : sum);
  }
}

// Four levels as signed bytes. Codes of under 8 bits keep their ZERO, which `add_run` takes off.
uint bytes_of(Row row, Run run, int quad) {
  const uint codes = codes_of(row, run, quad);
  if (HAS_LEVELS) {
    const u8vec4 each = unpack8(codes);
    return level_bytes[each.x] | level_bytes[each.y] << 8 | level_bytes[each.z] << 16 |
           level_bytes[each.w] << 24;
  }
  return LOW_BITS == 8 ? codes ^ ZERO * EACH_BYTE : codes;
}

void add_run(inout vec2 partials[TOKENS], Row row, Run run, int slice, int turn) {
  uint levels[RUN_QUADS];
  UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
    levels[quad] = bytes_of(row, run, quad);
  }
  UNROLLED for (int token = 0; token < TOKENS; ++token) {
    const uvec4 values[2] = {bytes[slice][token][turn][0], bytes[slice][token][turn][1]};
    UNROLLED for (int group = 0; group < GROUPS; ++group) {
      int sum = 0;
      UNROLLED for (int quad = group * GROUP_QUADS; quad < (group + 1) * GROUP_QUADS; ++quad) {
        sum += dot_bytes(levels[quad], values[quad / 4][quad % 4], 0);
      }
      const vec2 own_units = units[slice][token][turn][group * GROUP_QUADS / 2];
      const float step = step_of(run, group * GROUP_QUADS);
      partials[token].x = fma(float(sum) * own_units.x, step, partials[token].x);
      if (ADDS_SUMS) {
        const float offset = offset_of(run, group * GROUP_QUADS);
        partials[token].x =
            fma(own_units.y, ZERO == 0 ? offset : fma(step, -ZERO, offset), partials[token].x);
      }
    }
  }
}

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
  if (HAS_LEVELS) {
    if (slice * PANEL + lane < 16) {
      level_bytes[slice * PANEL + lane] = look_up(slice * PANEL + lane) & 255;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  // All slices make as many turns, and one that is past the end takes zeros. Unless it can see that
  // no lanes part ways, NVIDIA's compiler puts a check that costs more around each shuffle.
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
        round_quad(slice, token, quad, raw * norms[pass]);
      }
    }
    subgroupBarrier();
    UNROLLED for (int turn = 0; turn < BURST; ++turn) {
      add_run(partials, row, unwrap_run(runs[turn], first_run + turn), slice, turn);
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
