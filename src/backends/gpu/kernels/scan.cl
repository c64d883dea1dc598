// Mamba's selective scan. A *column* is one element of one head, and has STATE_WIDTH floats of
// state. TEAM neighbouring lanes keep those in registers for a whole segment, so a state is read
// and written once, in whole lines.
//
// A work-group's columns belong to one group. It takes CHUNK tokens at a time: it stages what they
// need, runs the recurrence with no barrier or global load, and then adds up each team's sums.

#define STATE_QUADS (STATE_WIDTH / 4)
#define OWN_QUADS DIVIDE_UP(STATE_QUADS, TEAM)
#define COLUMNS (group_lanes / TEAM)
#define CHUNK 8

// Lanes take turns at a column's quads.
INLINE int state_quad(int own) {
  return own * TEAM + get_local_id(0) % TEAM;
}

INLINE bool has_quad(int own) {
  return STATE_QUADS % TEAM == 0 || state_quad(own) < STATE_QUADS;
}

LOCAL_ARRAY(float4, selected, [CHUNK * 2 * STATE_QUADS]);  // Each token's b and c.
// The step times the value. Then the decay if a head has only one, or else the step.
LOCAL_ARRAY(float2, drives, [CHUNK][COLUMNS]);
LOCAL_ARRAY(float, sums, [CHUNK][group_lanes]);

KERNEL(scan, group_lanes, 1)
(IN(float) values, IN(float) gates, IN(float) steps, IN(float) selections, OUT(float) output,
 OUT(float4) states, PIECE_ARGUMENTS, IN(float) decay_rate, IN(float) time_bias, IN(float) skip,
 ScanShape shape) {
  LOCAL(selected);
  LOCAL(drives);
  LOCAL(sums);

  const PackedSegment segment = find_piece(batch, pieces, kept);
  const int lane = get_local_id(0);
  const int group = get_group_id(2);
  const int columns = shape.groups * shape.group_columns;
  const int first = group * shape.group_columns + get_group_id(0) * COLUMNS;
  const int last = (group + 1) * shape.group_columns - 1;
  const int own_column = min(first + lane / TEAM, last);
  const bool works = segment.rows > 0 && first + lane / TEAM <= last;
  states += (size_t(segment.state) * columns + own_column) * STATE_QUADS;

  float4 state[OWN_QUADS];
  float4 rates[OWN_QUADS];
  UNROLLED for (int own = 0; own < OWN_QUADS; ++own) {
    const int rate = own_column / shape.head_width * STATE_QUADS + state_quad(own);
    state[own] =
        works && has_quad(own) && segment.position > 0 ? AT(states, state_quad(own)) : splat4(0);
    rates[own] =
        DECAYS_BY_HEAD == 0 && has_quad(own) ? AT(AS_IN(float4, decay_rate), rate) : splat4(0);
  }

  for (int done = 0; done < segment.rows; done += CHUNK) {
    const int tokens = min(CHUNK, segment.rows - done);
    const size_t row = segment.first_row + done;
    UNROLLED_BY(4) for (int item = lane; item < tokens * 2 * STATE_WIDTH; item += group_lanes) {
      const int vector = item / STATE_WIDTH;
      const int place = (vector % 2 * shape.groups + group) * STATE_WIDTH + item % STATE_WIDTH;
      LOCAL_FLOAT(selected, item) =
          read_strip(selections, shape.selections, row + vector / 2, place);
    }
    for (int item = lane; item < tokens * COLUMNS; item += group_lanes) {
      const int token = item / COLUMNS;
      const int column = min(first + item % COLUMNS, last);
      const int head = column / shape.head_width;
      const float step =
          softplus(read_strip(steps, shape.steps, row + token, head) + AT(time_bias, head));
      drives[token][item % COLUMNS] =
          float2(step * read_strip(values, shape.values, row + token, column),
                 DECAYS_BY_HEAD != 0 ? exp(step * AT(decay_rate, head)) : step);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int token = 0; token < tokens; ++token) {
      const float2 drive = drives[token][lane / TEAM];
      float4 sum = splat4(0);
      UNROLLED for (int own = 0; own < OWN_QUADS; ++own) {
        if (has_quad(own)) {
          const float4 decay = DECAYS_BY_HEAD != 0 ? splat4(drive.y) : exp(drive.y * rates[own]);
          state[own] = MULTIPLY_ADD(state[own], decay,
                                    drive.x * selected[2 * token * STATE_QUADS + state_quad(own)]);
          sum = MULTIPLY_ADD(state[own], selected[(2 * token + 1) * STATE_QUADS + state_quad(own)],
                             sum);
        }
      }
      sums[token][lane] = sum_of(sum);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int item = lane; item < tokens * COLUMNS; item += group_lanes) {
      const int token = item / COLUMNS;
      const int column = first + item % COLUMNS;
      if (column <= last) {
        float sum = AT(skip, column / shape.head_width) *
                    read_strip(values, shape.values, row + token, column);
        UNROLLED for (int member = 0; member < TEAM; ++member) {
          sum += sums[token][item % COLUMNS * TEAM + member];
        }
        const float gate = read_strip(gates, shape.gates, row + token, column);
        AT(output, (row + token) * columns + column) = sum * gate * sigmoid(gate);
      }
    }
  }

  // PoCL miscompiles the branch that follows without it.
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLLED for (int own = 0; own < OWN_QUADS; ++own) {
    if (works && has_quad(own) && !is_tentative(segment)) {
      AT(states, state_quad(own)) = state[own];
    }
  }
}
