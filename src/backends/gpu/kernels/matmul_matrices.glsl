// matmul.cl on cooperative matrices, in halves with float sums. Its input comes from
// round_rows.glsl.
//
// A work-group takes ROWS rows and TOKENS tokens, STEP_RUNS runs at a time. For each step its lanes
// decode the rows' weights and copy the tokens' halves into `lines`, one line to a row or token. A
// line holds STAGES steps, so that with two, one step is written while the last is multiplied, and
// a step needs one barrier. Its length in 16-byte chunks is odd, which spreads lines over all
// banks. Weights are fetched AHEAD steps early, and tokens one.
//
// Subgroups divide the tile by rows, by tokens and by depth. Tokens are the left operand, so a
// result has the output's own order. The matrices' shape is the device's.

#define LANES (ROW_TEAMS * TOKEN_TEAMS * DEPTH_TEAMS * SUBGROUP)
#define STEP_CHUNKS (4 * STEP_RUNS)
#define PITCH (STAGES * STEP_CHUNKS + 1)
// A subgroup's matrices, along each side.
#define ROW_BLOCKS (ROWS / ROW_TEAMS / MATRIX_N)
#define TOKEN_BLOCKS (TOKENS / TOKEN_TEAMS / MATRIX_M)
#define DEPTH_BLOCKS (STEP_RUNS * run_weights / DEPTH_TEAMS / MATRIX_K)
// What a lane fetches for each step.
#define OWN_RUNS DIVIDE_UP(ROWS* STEP_RUNS, LANES)
#define OWN_CHUNKS DIVIDE_UP(TOKENS* STEP_CHUNKS, LANES)
// Results leave in rounds, of one block of tokens from each team.
#define ROUND_TOKENS (TOKEN_TEAMS * MATRIX_M)
#define RESULT_PITCH (ROWS / 4 + 1)
#define OWN_RESULTS DIVIDE_UP(ROUND_TOKENS* ROWS / 4, LANES)

// A CPU would only compile longer.
#if ON_CPU
#define OVER_DEPTH ROLLED
#else
#define OVER_DEPTH UNROLLED
#endif

#define Tokens coopmat<float16_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Weights coopmat<float16_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>

shared uvec4 lines[max((ROWS + TOKENS) * PITCH, DEPTH_TEAMS* ROUND_TOKENS* RESULT_PITCH)];
shared int token_numbers[TOKENS];
shared float token_factors[TOKENS];

// A lane's share of a step: the run of a row, or the chunk of a token.
struct Share {
  bool exists;
  uint line;
  uint part;
};

Share run_share(int own) {
  const uint item = own * LANES + get_local_id(0);
  return Share(ROWS * STEP_RUNS % LANES == 0 || item < ROWS * STEP_RUNS, item % ROWS, item / ROWS);
}

// Eight lanes store at once. If they have two tokens, those lie four lines apart, in other banks.
Share chunk_share(int own) {
  const uint item = own * LANES + LANES - 1 - get_local_id(0);
  const uint token = item / STEP_CHUNKS;
  return Share(TOKENS * STEP_CHUNKS % LANES == 0 || token < TOKENS,
               STEP_CHUNKS < 8 ? (token & ~7u) | (token & 1) << 2 | (token >> 1 & 3) : token,
               item % STEP_CHUNKS);
}

IN(uint4) halves_of(IN(float) input, ProductShape shape, int token) {
  return AS_IN(uint4, input) +
         size_t(input_row_of(shape, token)) * ((shape.width + rounded_gap) / 8);
}

void store_run(Row row, Run run, uint first_chunk) {
  UNROLLED for (int chunk = 0; chunk < 4; ++chunk) {
    const vec4 front = weights_of(row, run, 2 * chunk);
    const vec4 back = weights_of(row, run, 2 * chunk + 1);
    lines[first_chunk + chunk] = uvec4(packHalf2x16(front.xy), packHalf2x16(front.zw),
                                       packHalf2x16(back.xy), packHalf2x16(back.zw));
  }
}

// Finishes one round's results, four rows to a lane. `first` is its first token in the tile.
void finish_round(ProductShape shape, IN(float) bias, OUT(float) output, Tile tile, int first_row,
                  int first) {
  const bool whole = first_row + ROWS <= shape.rows &&
                     ((shape.output_width | shape.first_column | shape.first_row) & 3) == 0;
  vec4 others[OWN_RESULTS];
  UNROLLED for (int own = 0; own < OWN_RESULTS; ++own) {
    const uint item = own * LANES + get_local_id(0);
    const int token = token_numbers[min(first + item / (ROWS / 4), TOKENS - 1)];
    OUT(float) target = target_of(shape, output, token, first_row + int(item % (ROWS / 4)) * 4);
    const bool counts = item / (ROWS / 4) < min(ROUND_TOKENS, tile.count - first);
    others[own] = whole && counts && reads_output(shape) ? AT(AS_OUT(float4, target), 0) : vec4(0);
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  UNROLLED for (int own = 0; own < OWN_RESULTS; ++own) {
    const uint item = own * LANES + get_local_id(0);
    const uint line = item / (ROWS / 4);
    const uint quad = item % (ROWS / 4);
    if (line >= min(ROUND_TOKENS, tile.count - first)) {
      break;
    }
    vec4 values = vec4(0);
    UNROLLED for (int team = 0; team < DEPTH_TEAMS; ++team) {
      values += uintBitsToFloat(lines[(team * ROUND_TOKENS + line) * RESULT_PITCH + quad]);
    }
    values *= token_factors[first + line];
    const int token = token_numbers[first + line];
    const int row = first_row + int(quad) * 4;
    if (!whole) {
      ROLLED for (int index = 0; index < 4; ++index) {
        finish(shape, bias, output, tile.expert, token, row + index, values.x, values.y);
        values = values.yzwx;
      }
      continue;
    }
    if (GIVEN(bias)) {
      values += vload4(0, bias_of(shape, bias, tile.expert, token, row));
    }
    OUT(float) target = target_of(shape, output, token, row);
    if (shape.finish == finish_gate) {
      AT(AS_OUT(float2, target), 0) =
          vec2(finished(shape, values.x, values.y), finished(shape, values.z, values.w));
    } else {
      UNROLLED for (int index = 0; index < 4; ++index) {
        values[index] = finished(shape, values[index], others[own][index]);
      }
      AT(AS_OUT(float4, target), 0) = values;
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

  Row rows[OWN_RUNS];
  Run runs[AHEAD][OWN_RUNS];
  UNROLLED for (int own = 0; own < OWN_RUNS; ++own) {
    const Share share = run_share(own);
    rows[own] = row_of(matrix, shape, tile, first_row + int(share.line));
    UNROLLED for (int step = 0; share.exists && step < AHEAD; ++step) {
      runs[step][own] = request_run(rows[own], min(step, steps - 1) * STEP_RUNS + share.part);
    }
  }
  IN(uint4) sources[OWN_CHUNKS];
  uvec4 chunks[OWN_CHUNKS];
  UNROLLED for (int own = 0; own < OWN_CHUNKS; ++own) {
    const Share share = chunk_share(own);
    sources[own] = halves_of(input, shape, token_of(order, tile, int(share.line))) + share.part;
    chunks[own] = AT(sources[own], 0);
  }
  for (int index = get_local_id(0); index < TOKENS; index += LANES) {
    const int token = token_of(order, tile, index);
    token_numbers[index] = token;
    token_factors[index] = AT(AS_IN(float, halves_of(input, shape, token) + shape.width / 8), 0);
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
        OVER_DEPTH for (int depth = 0; depth < DEPTH_BLOCKS; ++depth) {
          const uint chunk = (turn + 1) % STAGES * STEP_CHUNKS +
                             (depth_team * DEPTH_BLOCKS + depth) * (MATRIX_K / 8);
          Weights weights[ROW_BLOCKS];
          UNROLLED for (int block = 0; block < ROW_BLOCKS; ++block) {
            const uint line = (row_team * ROW_BLOCKS + block) * MATRIX_N;
            coopMatLoad(weights[block], lines, line * PITCH + chunk, PITCH,
                        gl_CooperativeMatrixLayoutColumnMajor);
          }
          UNROLLED for (int block = 0; block < TOKEN_BLOCKS; ++block) {
            const uint token = block * ROUND_TOKENS + token_team * MATRIX_M;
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
      if (STAGES == 1) {
        barrier(CLK_LOCAL_MEM_FENCE);
      }

      // Past the end it stores the last step again, which costs less than a branch.
      const uint stage = turn % STAGES * STEP_CHUNKS;
      UNROLLED for (int own = 0; own < OWN_CHUNKS; ++own) {
        const Share share = chunk_share(own);
        if (share.exists) {
          lines[(ROWS + share.line) * PITCH + stage + share.part] = chunks[own];
          chunks[own] = AT(sources[own], min(step + 1, steps - 1) * STEP_CHUNKS);
        }
      }
      UNROLLED for (int own = 0; own < OWN_RUNS; ++own) {
        const Share share = run_share(own);
        if (share.exists) {
          store_run(rows[own], unwrap_run(runs[turn][own], step * STEP_RUNS + share.part),
                    share.line * PITCH + stage + 4 * share.part);
          runs[turn][own] =
              request_run(rows[own], min(step + AHEAD, steps - 1) * STEP_RUNS + share.part);
        }
      }
      barrier(CLK_LOCAL_MEM_FENCE);
    }
  }

  ROLLED for (int number = 0; number * ROUND_TOKENS < tile.count; ++number) {
    UNROLLED for (int block = 0; block < ROW_BLOCKS; ++block) {
      const uint line = depth_team * ROUND_TOKENS + token_team * MATRIX_M;
      const uint row = (row_team * ROW_BLOCKS + block) * MATRIX_N;
      coopMatStore(sums[0][block], lines, line * RESULT_PITCH + row / 4, RESULT_PITCH,
                   gl_CooperativeMatrixLayoutRowMajor);
      // An index that varied would put the sums in memory.
      UNROLLED for (int next = 1; next < TOKEN_BLOCKS; ++next) {
        sums[next - 1][block] = sums[next][block];
      }
    }
    finish_round(shape, bias, output, tile, first_row, number * ROUND_TOKENS);
  }
}
