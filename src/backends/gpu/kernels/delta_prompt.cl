// The gated delta rule over a prompt. All that can be done for the tokens at once is left to other
// launches, so `delta_rule`, which must take them in turn, does nothing but multiply and add.
//
// Its input is *drives*: for each row, what `silu_conv` makes of the channels, and then each value
// head's `factors_of`.

#define DRIVE_QUADS (CHANNELS / 4 + VALUE_HEADS)

LOCAL_ARRAY(float4, squares, [2 * KEY_HEADS]);  // Of each query and key, in four shares.

// A work-group for each row of each piece.
KERNEL(delta_factors, group_lanes, 1)
(IN(float) input, OUT(float4) drives, PIECE_ARGUMENTS, IN(float2) timings, float epsilon) {
  LOCAL(squares);
  const PackedSegment piece = find_piece(batch, pieces, kept);
  const bool works = get_group_id(0) < piece.rows;
  const size_t row = piece.first_row + (works ? get_group_id(0) : 0);
  drives += row * DRIVE_QUADS;
  for (int share = get_local_id(0); share < 8 * KEY_HEADS; share += group_lanes) {
    float4 sum = splat4(0);
    UNROLLED for (int first = 0; first < KEY_QUADS; first += 4) {
      const int quad = first + share % 4;
      const float4 part = quad < KEY_QUADS ? AT(drives, share / 4 * KEY_QUADS + quad) : splat4(0);
      sum = MULTIPLY_ADD(part, part, sum);
    }
    LOCAL_FLOAT(squares, share) = sum_of(sum);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int head = get_local_id(0); works && head < VALUE_HEADS; head += group_lanes) {
    const int query = key_head_of(head);
    AT(drives, CHANNELS / 4 + head) =
        factors_of(load_logits(input + row * INPUT_WIDTH, head), AT(timings, head),
                   float2(sum_of(squares[KEY_HEADS + query]), sum_of(squares[query])), epsilon);
  }
}

// The columns of a matrix never meet. A *team* of RULE_TEAM lanes keeps RULE_COLUMNS of them in
// registers, which spreads a few heads over a whole device. A work-group takes RULE_TOKENS at a
// time through local memory, and fetches the next ones meanwhile. Only the product with the key is
// summed over a team at once; that with the query waits until those tokens are done.
#define TEAMS (group_lanes / RULE_TEAM)
#define COLUMNS (TEAMS * RULE_COLUMNS)
#define COLUMN_GROUPS DIVIDE_UP(VALUE_WIDTH, COLUMNS)
#define OWN_QUADS (KEY_QUADS / RULE_TEAM)
// A token's query, its key, the values of the work-group's columns, and its factors.
#define TOKEN_QUADS (2 * KEY_QUADS + COLUMNS / 4 + 1)
#define OWN_STAGED DIVIDE_UP(RULE_TOKENS* TOKEN_QUADS, group_lanes)

#if RULE_TEAM > 1 && !ON_CPU
#define OVER_TOKENS UNROLLED
#else
#define OVER_TOKENS ROLLED
#endif

LOCAL_ARRAY(float4, staged, [RULE_TOKENS * TOKEN_QUADS]);
LOCAL_ARRAY(float, answers, [RULE_TOKENS * COLUMNS * RULE_TEAM]);

// Only GLSL has teams.
INLINE float team_sum(float value) {
#if RULE_TEAM > 1
  UNROLLED for (uint apart = 1; apart < RULE_TEAM; apart *= 2) {
    value += subgroupShuffleXor(value, apart);
  }
#endif
  return value;
}

// Where one of a token's staged quads is in its drives.
INLINE int source_of(int head, int first_column, int quad) {
  if (quad < 2 * KEY_QUADS) {
    return (quad / KEY_QUADS * KEY_HEADS + key_head_of(head)) * KEY_QUADS + quad % KEY_QUADS;
  }
  return quad == TOKEN_QUADS - 1
             ? CHANNELS / 4 + head
             : FIRST_VALUE / 4 + head * VALUE_QUADS +
                   min(first_column / 4 + quad - 2 * KEY_QUADS, VALUE_QUADS - 1);
}

INLINE void request_tokens(INOUT float4 next[OWN_STAGED], IN(float4) drives,
                           INOUT int sources[OWN_STAGED], int first, int rows) {
  UNROLLED for (int own = 0; own < OWN_STAGED; ++own) {
    const int token = (own * group_lanes + get_local_id(0)) / TOKEN_QUADS;
    next[own] = AT(drives, size_t(min(first + token, rows - 1)) * DRIVE_QUADS + sources[own]);
  }
}

// A token that is not `present` changes nothing.
INLINE void take_token(INOUT float4 memory[RULE_COLUMNS * OWN_QUADS], LOCAL(staged), LOCAL(answers),
                       int token, bool present) {
  const int lane = get_local_id(0);
  const int first = token * TOKEN_QUADS;
  const int first_own = first + lane % RULE_TEAM;
  const float4 factors = present ? staged[first + TOKEN_QUADS - 1] : float4(1, 0, 0, 0);
  float changes[RULE_COLUMNS];
  UNROLLED for (int column = 0; column < RULE_COLUMNS; ++column) {
    float4 sum = splat4(0);
    UNROLLED for (int own = 0; own < OWN_QUADS; ++own) {
      sum = MULTIPLY_ADD(memory[column * OWN_QUADS + own],
                         staged[first_own + KEY_QUADS + own * RULE_TEAM], sum);
    }
    const float value =
        LOCAL_FLOAT(staged, 4 * first + 2 * KEY_WIDTH + column * TEAMS + lane / RULE_TEAM);
    changes[column] = change_of(factors, team_sum(sum_of(sum)), value);
  }
  float results[RULE_COLUMNS];
  UNROLLED for (int column = 0; column < RULE_COLUMNS; ++column) {
    float4 sum = splat4(0);
    UNROLLED for (int own = 0; own < OWN_QUADS; ++own) {
      const int at = column * OWN_QUADS + own;
      memory[at] = MULTIPLY_ADD(staged[first_own + KEY_QUADS + own * RULE_TEAM],
                                splat4(changes[column]), factors.x * memory[at]);
      sum = MULTIPLY_ADD(memory[at], staged[first_own + own * RULE_TEAM], sum);
    }
    results[column] = sum_of(sum) * factors.w;
  }
  UNROLLED for (int column = 0; column < RULE_COLUMNS; ++column) {
    answers[(token * RULE_COLUMNS + column) * group_lanes + lane] = results[column];
  }
}

// Where a lane's quad of that number starts in a head's matrix. Its floats are a row apart.
INLINE int place_in_matrix(int first_column, int own) {
  const int lane = get_local_id(0);
  const int column = first_column + own / OWN_QUADS * TEAMS + lane / RULE_TEAM;
  const int row = 4 * (own % OWN_QUADS * RULE_TEAM + lane % RULE_TEAM);
  return column < VALUE_WIDTH ? row * VALUE_WIDTH + column : -1;
}

KERNEL(delta_rule, group_lanes, 1)
(IN(float4) drives, OUT(float) output, OUT(float) states, PIECE_ARGUMENTS) {
  LOCAL(staged);
  LOCAL(answers);
  const PackedSegment piece = find_piece(batch, pieces, kept);
  const int lane = get_local_id(0);
  const int head = get_group_id(0) / COLUMN_GROUPS;
  const int first_column = get_group_id(0) % COLUMN_GROUPS * COLUMNS;
  OUT(float) stored = matrix_of(states, piece, head);
  drives += size_t(piece.first_row) * DRIVE_QUADS;
  output += (size_t(piece.first_row) * VALUE_HEADS + head) * VALUE_WIDTH + first_column;

  int sources[OWN_STAGED];
  UNROLLED for (int own = 0; own < OWN_STAGED; ++own) {
    sources[own] = source_of(head, first_column, (own * group_lanes + lane) % TOKEN_QUADS);
  }
  float4 next[OWN_STAGED];
  request_tokens(next, drives, sources, 0, piece.rows);
  float4 memory[RULE_COLUMNS * OWN_QUADS];
  UNROLLED for (int own = 0; own < RULE_COLUMNS * OWN_QUADS; ++own) {
    const int at = place_in_matrix(first_column, own);
    memory[own] = splat4(0);
    if (piece.position > 0 && at >= 0) {
      memory[own] = float4(AT(stored, at), AT(stored, at + VALUE_WIDTH),
                           AT(stored, at + 2 * VALUE_WIDTH), AT(stored, at + 3 * VALUE_WIDTH));
    }
  }

  ROLLED for (int done = 0; done < piece.rows; done += RULE_TOKENS) {
    UNROLLED for (int own = 0; own < OWN_STAGED; ++own) {
      if (own * group_lanes + lane < RULE_TOKENS * TOKEN_QUADS) {
        staged[own * group_lanes + lane] = next[own];
      }
    }
    request_tokens(next, drives, sources, done + RULE_TOKENS, piece.rows);
    barrier(CLK_LOCAL_MEM_FENCE);

    OVER_TOKENS for (int token = 0; token < RULE_TOKENS; ++token) {
      take_token(memory, PASS(staged), PASS(answers), token, done + token < piece.rows);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLLED for (int first = 0; first < RULE_TOKENS * COLUMNS; first += group_lanes) {
      const int item = first + lane;
      const int token = item / COLUMNS;
      if (token < min(RULE_TOKENS, piece.rows - done) &&
          first_column + item % COLUMNS < VALUE_WIDTH) {
        float sum = 0;
        // Lanes start at different members, which lie in different banks.
        UNROLLED for (int member = 0; member < RULE_TEAM; ++member) {
          sum += answers[item * RULE_TEAM + (member + item % COLUMNS * RULE_TEAM / 32) % RULE_TEAM];
        }
        AT(output, size_t(done + token) * (VALUE_HEADS * VALUE_WIDTH) + item % COLUMNS) = sum;
      }
    }
  }

  // PoCL miscompiles the branch that follows without it.
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLLED for (int own = 0; own < RULE_COLUMNS * OWN_QUADS; ++own) {
    const int at = place_in_matrix(first_column, own);
    if (at >= 0) {
      AT(stored, at) = memory[own].x;
      AT(stored, at + VALUE_WIDTH) = memory[own].y;
      AT(stored, at + 2 * VALUE_WIDTH) = memory[own].z;
      AT(stored, at + 3 * VALUE_WIDTH) = memory[own].w;
    }
  }
}

#define OWN_OUTPUTS DIVIDE_UP(VALUE_QUADS, OUTPUT_TEAM)

LOCAL_ARRAY(float, output_squares, [group_lanes]);

// Normalises and gates the heads of a row of each piece, with OUTPUT_TEAM lanes for each.
KERNEL(delta_output, group_lanes, 1)
(IN(float) input, OUT(float4) output, PIECE_ARGUMENTS, IN(float4) norm, float epsilon) {
  LOCAL(output_squares);
  const PackedSegment piece = find_piece(batch, pieces, kept);
  const int lane = get_local_id(0);
  const int head = get_global_id(0) / OUTPUT_TEAM;
  const bool works = get_group_id(2) < piece.rows && head < VALUE_HEADS;
  const size_t row = piece.first_row + get_group_id(2);
  input += row * INPUT_WIDTH + (FIRST_GATE + head * VALUE_WIDTH);
  output += (row * VALUE_HEADS + head) * VALUE_QUADS;

  float4 values[OWN_OUTPUTS];
  float4 gates[OWN_OUTPUTS];
  UNROLLED for (int own = 0; own < OWN_OUTPUTS; ++own) {
    const int quad = own * OUTPUT_TEAM + lane % OUTPUT_TEAM;
    values[own] = works && quad < VALUE_QUADS ? AT(output, quad) : splat4(0);
    gates[own] = works && quad < VALUE_QUADS ? vload4(quad, input) : splat4(0);
  }
  float sum = 0;
  UNROLLED for (int own = 0; own < OWN_OUTPUTS; ++own) {
    sum = add_products(sum, values[own], values[own]);
  }
  output_squares[lane] = sum;
  barrier(CLK_LOCAL_MEM_FENCE);

  sum = 0;
  UNROLLED for (int member = 0; member < OUTPUT_TEAM; ++member) {
    sum += output_squares[lane / OUTPUT_TEAM * OUTPUT_TEAM + member];
  }
  const float factor = rsqrt(sum / VALUE_WIDTH + epsilon);
  UNROLLED for (int own = 0; own < OWN_OUTPUTS; ++own) {
    const int quad = own * OUTPUT_TEAM + lane % OUTPUT_TEAM;
    const float4 gate = gates[own];
    if (works && quad < VALUE_QUADS) {
      AT(output, quad) = values[own] * factor * AT(norm, quad) *
                         float4(gate_factor(gate.x), gate_factor(gate.y), gate_factor(gate.z),
                                gate_factor(gate.w));
    }
  }
}
