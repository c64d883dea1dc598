// matmul.cl on cooperative matrices, in halves with float sums. Its input comes from
// round_rows.glsl.
//
// A work-group takes ROWS rows and TOKENS tokens, STEP_RUNS runs at a time. In each step a lane
// decodes one run of one row into `lines`, and copies its share of the tokens' halves there. A line
// is one row or token, and its length in 16-byte chunks is odd, which spreads lines over all banks.
// Weights are fetched two steps early, since memory takes longer than a step, and tokens one.
//
// A subgroup multiplies as many rows as it has lanes. Those with the same rows divide the tokens in
// TOKEN_TEAMS, and otherwise the step's depth. Tokens are the left operand, so a result has the
// output's own order. The matrices' shape is the device's.

#define LANES (ROWS * STEP_RUNS)
#define ROW_TEAMS (ROWS / SUBGROUP)
#define DEPTH_TEAMS (STEP_RUNS / TOKEN_TEAMS)
#define STEP_CHUNKS (4 * STEP_RUNS)
#define PITCH (STEP_CHUNKS + 1)
#define AHEAD 2
#define OWN_CHUNKS DIVIDE_UP(TOKENS* STEP_CHUNKS, LANES)
// A subgroup's matrices, along each side.
#define ROW_BLOCKS (SUBGROUP / MATRIX_N)
#define TOKEN_BLOCKS (TOKENS / TOKEN_TEAMS / MATRIX_M)
#define DEPTH_BLOCKS (TOKEN_TEAMS * run_weights / MATRIX_K)
// Results leave in rounds, of ROUND_BLOCKS blocks of tokens from each team.
#define BLOCK_TOKENS (TOKEN_TEAMS * MATRIX_M)
#define ROUND_BLOCKS                                                  \
  (TOKEN_BLOCKS % 2 == 0 && DEPTH_TEAMS == 1 &&                       \
           2 * BLOCK_TOKENS * RESULT_PITCH <= (ROWS + TOKENS) * PITCH \
       ? 2                                                            \
       : 1)
#define ROUND_TOKENS (ROUND_BLOCKS * BLOCK_TOKENS)
#define RESULT_PITCH (ROWS / 4 + 1)
#define OWN_RESULTS DIVIDE_UP(ROUND_TOKENS* ROWS / 4, LANES)

#define Tokens coopmat<float16_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Weights coopmat<float16_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>

shared uvec4 lines[max((ROWS + TOKENS) * PITCH, DEPTH_TEAMS* ROUND_TOKENS* RESULT_PITCH)];
shared int token_numbers[TOKENS];
shared float token_factors[TOKENS];

// In chunks, from the start of the input.
uint halves_of(ProductShape shape, int token) {
  return uint(input_row_of(shape, token)) * (uint(shape.width + rounded_gap) / 8);
}

// A quad's weights as halves, in the order 0, 2, 1, 3, which round_rows.glsl gives the input too.
uvec2 decode_quad(Row row, Run run, int quad) {
#if LOW_BITS < 16 && !HAS_LEVELS
  // As in `convert_fields`, for two at a time.
  const bool in_place = ENTRY_QUADS == 0 && HIGH_BITS == 0;
  const uint word = in_place ? run.words[quad * LOW_BITS / 8] : codes_of(row, run, quad);
  const int first = in_place ? quad * LOW_BITS % 8 : 0;
  const uint mask = ((1u << (in_place ? LOW_BITS : 8)) - 1 << first) * 0x00010001u;
  const uint exponent = (25 - first) * 0x04000400u;
  const uint hidden = exponent + (row.exponent - BITS_OF_2_23);
  const f16vec2 zero = f16vec2(float((1024 >> first) + ZERO));
  const f16vec2 step = f16vec2(step_of(run, quad));
  const f16vec2 offset = f16vec2(offset_of(run, quad));
  return uvec2(packFloat2x16(fma(unpackFloat2x16(word & mask | hidden) - zero, step, offset)),
               packFloat2x16(fma(unpackFloat2x16(word >> 8 & mask | hidden) - zero, step, offset)));
#else
  const vec4 weights = weights_of(row, run, quad);
  return uvec2(packHalf2x16(weights.xz), packHalf2x16(weights.yw));
#endif
}

void store_run(Row row, Run run, uint first_chunk) {
  UNROLLED for (int chunk = 0; chunk < 4; ++chunk) {
    lines[first_chunk + chunk] =
        uvec4(decode_quad(row, run, 2 * chunk), decode_quad(row, run, 2 * chunk + 1));
  }
}

// Four rows' results for one token of a round, whose first token in the tile is `first`.
vec4 results_of(int first, uint line, uint quad) {
  vec4 values = uintBitsToFloat(lines[line * RESULT_PITCH + quad]);
  UNROLLED for (int team = 1; team < DEPTH_TEAMS; ++team) {
    values += uintBitsToFloat(lines[(team * ROUND_TOKENS + line) * RESULT_PITCH + quad]);
  }
  return values * token_factors[first + line];
}

// A lane takes four rows of every few tokens. Each kind of finish has a loop of its own, since one
// loop for all would be longer than the instruction cache.
void finish_round(ProductShape shape, IN(float) bias, OUT(float) output, Tile tile, int first_row,
                  int first) {
  const uint quad = uint(get_local_id(0)) % (ROWS / 4);
  const uint first_line = uint(get_local_id(0)) / (ROWS / 4);
  const uint line_step = LANES / (ROWS / 4);
  const uint count = min(ROUND_TOKENS, tile.count - first);
  const int row = first_row + int(quad) * 4;
  const bool whole = row + 4 <= shape.rows && (shape.bias_stride == 0 || !GIVEN(bias)) &&
                     ((shape.output_width | shape.first_column | shape.first_row) & 3) == 0;
  const vec4 biases =
      whole && GIVEN(bias) ? vload4(0, bias_of(shape, bias, tile.expert, 0, row)) : vec4(0);
  OUT(float) targets = target_of(shape, output, 0, row);
#define TARGET(Type, line) \
  AT(AS_OUT(Type, targets + size_t(token_numbers[first + (line)]) * shape.output_width), 0)

  vec4 held[OWN_RESULTS];
  UNROLLED for (int own = 0; own < OWN_RESULTS; ++own) {
    const uint line = first_line + own * line_step;
    held[own] =
        whole && shape.finish == finish_add && line < count ? TARGET(float4, line) : vec4(0);
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  if (whole && shape.finish <= finish_add) {
    UNROLLED for (int own = 0; own < OWN_RESULTS; ++own) {
      const uint line = first_line + own * line_step;
      if (line < count) {
        TARGET(float4, line) = results_of(first, line, quad) + biases + held[own];
      }
    }
  } else if (whole && shape.finish == finish_gate) {
    ROLLED for (uint line = first_line; line < count; line += line_step) {
      const vec4 values = results_of(first, line, quad) + biases;
      TARGET(float2, line) = vec2(activate(shape, values.x) * gated(shape, values.y),
                                  activate(shape, values.z) * gated(shape, values.w));
    }
  } else if (whole && shape.finish == finish_activate) {
    ROLLED for (uint line = first_line; line < count; line += line_step) {
      vec4 values = results_of(first, line, quad) + biases;
      UNROLLED for (int index = 0; index < 4; ++index) {
        values[index] = activate(shape, values[index]);
      }
      TARGET(float4, line) = values;
    }
  } else {
    ROLLED for (uint line = first_line; line < count; line += line_step) {
      vec4 values = results_of(first, line, quad);
      ROLLED for (int index = 0; index < 4; ++index) {
        finish(shape, bias, output, tile.expert, token_numbers[first + line], row + index, values.x,
               values.y);
        values = values.yzwx;
      }
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

KERNEL(matmul_matrices, LANES, 1)(PRODUCT_ARGUMENTS) {
  // Neighbouring work-groups take the same rows of a dense matrix, so memory gives them once.
  const int serial = get_group_id(1) * get_num_groups(0) + get_group_id(0);
  const ivec2 place = GIVEN(tiles) ? ivec2(get_group_id(0), get_group_id(1))
                                   : ivec2(serial / get_num_groups(1), serial % get_num_groups(1));
  const Tile tile = tile_at(tiles, shape, TOKENS, place.y);
  if (tile.count == 0) {
    return;
  }
  const int first_row = place.x * ROWS;
  const uint steps = uint(shape.width) / (STEP_RUNS * run_weights);
  const uint row_team = gl_SubgroupID % ROW_TEAMS;
  const uint token_team = gl_SubgroupID / ROW_TEAMS % TOKEN_TEAMS;
  const uint depth_team = gl_SubgroupID / (ROW_TEAMS * TOKEN_TEAMS);

  const uint lane = get_local_id(0);
  const uint own_run = lane / ROWS;
  Row row = row_of(matrix, shape, tile, first_row + int(lane % ROWS));
  Run runs[AHEAD];
  UNROLLED for (int step = 0; step < AHEAD; ++step) {
    runs[step] = request_run(row, min(step, steps - 1) * STEP_RUNS + own_run);
  }
  // A lane copies the same chunk of every few tokens.
  const uint own_chunk = lane % STEP_CHUNKS;
  const uint first_token = lane / STEP_CHUNKS;
  const uint token_step = LANES / STEP_CHUNKS;
  IN(uint4) halves = AS_IN(uint4, input);
  uint sources[OWN_CHUNKS];
  uvec4 chunks[OWN_CHUNKS];
  UNROLLED for (int own = 0; own < OWN_CHUNKS; ++own) {
    const int token = token_of(order, tile, int(first_token + own * token_step));
    sources[own] = halves_of(shape, token) + own_chunk;
    chunks[own] = AT(halves, sources[own]);
  }
  for (int index = get_local_id(0); index < TOKENS; index += LANES) {
    const int token = token_of(order, tile, index);
    token_numbers[index] = token;
    token_factors[index] =
        AT(AS_IN(float, halves + (halves_of(shape, token) + shape.width / 8)), 0);
  }
  Sums sums[TOKEN_BLOCKS][ROW_BLOCKS];
  UNROLLED for (int block = 0; block < TOKEN_BLOCKS * ROW_BLOCKS; ++block) {
    sums[block / ROW_BLOCKS][block % ROW_BLOCKS] = Sums(0);
  }

  // Each turn multiplies the step before the one that it stores.
  ROLLED for (uint first = 0; first <= steps; first += AHEAD) {
    UNROLLED for (int turn = 0; turn < AHEAD; ++turn) {
      const uint step = first + turn;
      if (step > steps) {
        break;
      }
      if (step > 0) {
        UNROLLED_ON_GPU for (int depth = 0; depth < DEPTH_BLOCKS; ++depth) {
          const uint chunk = (depth_team * DEPTH_BLOCKS + depth) * (MATRIX_K / 8);
          Weights weights[ROW_BLOCKS];
          UNROLLED for (int block = 0; block < ROW_BLOCKS; ++block) {
            const uint line = (row_team * ROW_BLOCKS + block) * MATRIX_N;
            coopMatLoad(weights[block], lines, line * PITCH + chunk, PITCH,
                        gl_CooperativeMatrixLayoutColumnMajor);
          }
          UNROLLED for (int block = 0; block < TOKEN_BLOCKS; ++block) {
            const uint token = block * BLOCK_TOKENS + token_team * MATRIX_M;
            if (SKIPS_EMPTY == 0 || block == 0 || token < tile.count) {
              Tokens tokens;
              coopMatLoad(tokens, lines, (ROWS + token) * PITCH + chunk, PITCH,
                          gl_CooperativeMatrixLayoutRowMajor);
              UNROLLED for (int other = 0; other < ROW_BLOCKS; ++other) {
                sums[block][other] = coopMatMulAdd(tokens, weights[other], sums[block][other]);
              }
            }
          }
        }
      }
      barrier(CLK_LOCAL_MEM_FENCE);

      // Past the end it stores the last step again, which costs less than a branch.
      UNROLLED for (int own = 0; own < OWN_CHUNKS; ++own) {
        const uint token = first_token + own * token_step;
        if (TOKENS % token_step == 0 || token < TOKENS) {
          lines[(ROWS + token) * PITCH + own_chunk] = chunks[own];
          chunks[own] = AT(halves + min(step + 1, steps - 1) * STEP_CHUNKS, sources[own]);
        }
      }
      store_run(row, unwrap_run(runs[turn], step * STEP_RUNS + own_run),
                lane % ROWS * PITCH + 4 * own_run);
      runs[turn] = request_run(row, min(step + AHEAD, steps - 1) * STEP_RUNS + own_run);
      barrier(CLK_LOCAL_MEM_FENCE);
    }
  }

  ROLLED for (int number = 0; number * ROUND_TOKENS < tile.count; ++number) {
    UNROLLED for (int other = 0; other < ROW_BLOCKS; ++other) {
      const uint line = depth_team * ROUND_TOKENS + token_team * MATRIX_M;
      const uint place = line * RESULT_PITCH + (row_team * ROW_BLOCKS + other) * MATRIX_N / 4;
      UNROLLED for (int block = 0; block < ROUND_BLOCKS; ++block) {
        coopMatStore(sums[block][other], lines, place + block * BLOCK_TOKENS * RESULT_PITCH,
                     RESULT_PITCH, gl_CooperativeMatrixLayoutRowMajor);
      }
      // Later rounds move up: a choice among the sums would put them all in memory.
      UNROLLED for (int block = ROUND_BLOCKS; block < TOKEN_BLOCKS; ++block) {
        sums[block - ROUND_BLOCKS][other] = sums[block][other];
      }
    }
    finish_round(shape, bias, output, tile, first_row, number * ROUND_TOKENS);
  }
}
