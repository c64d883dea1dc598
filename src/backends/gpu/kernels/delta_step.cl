// The whole DeltaNet op for a few tokens, in one launch. A work-group takes a value head, and asks
// for all of its matrix at once: a lane holds four columns of one *band* of rows. One pass over it
// serves the key and the query, since the new matrix's answer to a query follows from the old
// one's.
//
// The value heads that share a key head all convolve its channels. With COUNTS_READERS, the last of
// them to have read that history writes it. OpenCL promises no order between work-groups, so there
// `advance_key_history` follows instead.

#define BANDS (STEP_LANES / VALUE_QUADS < KEY_QUADS ? STEP_LANES / VALUE_QUADS : KEY_QUADS)
#define BAND_QUADS DIVIDE_UP(KEY_QUADS, BANDS)
#define HEAD_CHANNELS (2 * KEY_WIDTH + VALUE_WIDTH)
#define OWN_CHANNELS DIVIDE_UP(HEAD_CHANNELS, STEP_LANES)
#define OWN_COLUMNS DIVIDE_UP(VALUE_WIDTH, STEP_LANES)
// In OpenCL, spare lanes fill a padding instead of idling, since PoCL miscompiles that branch.
#ifdef VULKAN
#define SPARE_LANES_IDLE true
#define PADDED_QUADS VALUE_QUADS
#else
#define SPARE_LANES_IDLE false
#define PADDED_QUADS (OWN_COLUMNS * STEP_LANES / 4)
#endif

LOCAL_ARRAY(float4, convolved, [HEAD_CHANNELS / 4]);  // The query, the key and the value.
// By band: the matrix's products with the key and with the query,
LOCAL_ARRAY(float4, recalled, [BANDS * VALUE_QUADS]);
LOCAL_ARRAY(float4, answered, [BANDS * VALUE_QUADS]);
// and the key's with itself, the query's with itself, and theirs with each other.
LOCAL_ARRAY(float4, overlaps, [BANDS]);
LOCAL_ARRAY(float4, changes, [PADDED_QUADS + 1]);  // The decay follows them.
LOCAL_ARRAY(float4, results, [PADDED_QUADS]);
LOCAL_ARRAY(int, earlier_readers, [1]);

// `item` counts the head's channels, as `convolved` has them.
INLINE int channel_of(int head, int item) {
  item = min(item, HEAD_CHANNELS - 1);
  return item < 2 * KEY_WIDTH
             ? item / KEY_WIDTH * FIRST_KEY + key_head_of(head) * KEY_WIDTH + item % KEY_WIDTH
             : FIRST_VALUE + head * VALUE_WIDTH + item - 2 * KEY_WIDTH;
}

INLINE int own_column(int own) {
  return min(own * STEP_LANES + int(get_local_id(0)), VALUE_WIDTH - 1);
}

// Among a key's quads. A lane may have fewer than BAND_QUADS, or none.
INLINE int band_quad(int own) {
  const int band = get_local_id(0) / VALUE_QUADS;
  return band < BANDS ? band * BAND_QUADS + own : KEY_QUADS;
}

INLINE float element_of(float4 values, int index) {
  return index == 0 ? values.x : index == 1 ? values.y : index == 2 ? values.z : values.w;
}

// One of the band's quads, of the key or the query that starts at `first`.
INLINE float4 band_part(LOCAL(convolved), int first, int own) {
  return band_quad(own) < KEY_QUADS ? convolved[first + band_quad(own)] : splat4(0);
}

INLINE void probe_matrix(INOUT float4 memory[4 * BAND_QUADS], LOCAL(convolved), LOCAL(recalled),
                         LOCAL(answered), LOCAL(overlaps)) {
  const int lane = get_local_id(0);
  float4 by_key = splat4(0);
  float4 by_query = splat4(0);
  float4 overlap = splat4(0);
  UNROLLED for (int own = 0; own < BAND_QUADS; ++own) {
    const float4 query = band_part(PASS(convolved), 0, own);
    const float4 key = band_part(PASS(convolved), KEY_QUADS, own);
    overlap = float4(add_products(overlap.x, key, key), add_products(overlap.y, query, query),
                     add_products(overlap.z, key, query), 0);
    UNROLLED for (int row = 0; row < 4; ++row) {
      by_key = MULTIPLY_ADD(splat4(element_of(key, row)), memory[4 * own + row], by_key);
      by_query = MULTIPLY_ADD(splat4(element_of(query, row)), memory[4 * own + row], by_query);
    }
  }
  if (lane < BANDS * VALUE_QUADS) {
    recalled[lane] = by_key;
    answered[lane] = by_query;
    if (lane % VALUE_QUADS == 0) {
      overlaps[lane / VALUE_QUADS] = overlap;
    }
  }
}

// `readers` counts, for each piece and key head, the work-groups that have read its history.
KERNEL(delta_step, STEP_LANES, 1)
(IN(float) input, OUT(float) output, OUT(float) states, PIECE_ARGUMENTS, IN(float) weights,
 IN(float2) timings, IN(float) norm, OUT(int) readers, float l2_epsilon, float norm_epsilon) {
  LOCAL(convolved);
  LOCAL(recalled);
  LOCAL(answered);
  LOCAL(overlaps);
  LOCAL(changes);
  LOCAL(results);
  LOCAL(earlier_readers);

  const int lane = get_local_id(0);
  const int head = get_group_id(0);
  const float2 timing = AT(timings, head);
  float norms[OWN_COLUMNS];
  UNROLLED for (int own = 0; own < OWN_COLUMNS; ++own) {
    norms[own] = AT(norm, own_column(own));
  }
  const PackedSegment piece = find_piece(batch, pieces, kept);
  const bool fresh = piece.position == 0 || piece.rows == 0;
  const bool advances = piece.rows > 0 && !is_tentative(piece);
  OUT(float) history = states + size_t(piece.state) * STATE_FLOATS;
  OUT(float4) stored = AS_OUT(float4, matrix_of(states, piece, head)) + lane % VALUE_QUADS;
  readers += get_group_id(1) * KEY_HEADS + key_head_of(head);

  Window windows[OWN_CHANNELS];
  UNROLLED for (int own = 0; own < OWN_CHANNELS; ++own) {
    const int item = own * STEP_LANES + lane;
    windows[own] = open_window(weights, history, CHANNELS, channel_of(head, item),
                               fresh || item >= HEAD_CHANNELS);
  }
  float4 memory[4 * BAND_QUADS];
  UNROLLED for (int row = 0; row < 4 * BAND_QUADS; ++row) {
    memory[row] = splat4(0);
    if (!fresh && band_quad(row / 4) < KEY_QUADS) {
      memory[row] = AT(stored, (4 * band_quad(0) + row) * VALUE_QUADS);
    }
  }

  int ticket = 0;
  ROLLED for (int done = 0; done < piece.rows; ++done) {
    IN(float) token = input + size_t(piece.first_row + done) * INPUT_WIDTH;
    const float2 logits = load_logits(token, head);
    float gates[OWN_COLUMNS];
    UNROLLED for (int own = 0; own < OWN_COLUMNS; ++own) {
      gates[own] = AT(token, FIRST_GATE + head * VALUE_WIDTH + own_column(own));
    }
    UNROLLED for (int own = 0; own < OWN_CHANNELS; ++own) {
      const int item = own * STEP_LANES + lane;
      windows[own] = slide(windows[own], AT(token, channel_of(head, item)));
      const float sum = convolve(windows[own]);
      if (item < HEAD_CHANNELS) {
        LOCAL_FLOAT(convolved, item) = sum * sigmoid(sum);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    if (COUNTS_READERS != 0 && advances && done == 0 && lane == STEP_LANES - 1) {
      ticket = atomic_increment(AT(readers, 0));
    }
    probe_matrix(memory, PASS(convolved), PASS(recalled), PASS(answered), PASS(overlaps));
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLLED for (int own = 0; own < OWN_COLUMNS; ++own) {
      const int place = own * STEP_LANES + lane;
      if (SPARE_LANES_IDLE && place >= VALUE_WIDTH) {
        break;
      }
      const int column = own_column(own);
      float4 overlap = splat4(0);
      float2 sums = splat2(0);
      UNROLLED for (int band = 0; band < BANDS; ++band) {
        overlap += overlaps[band];
        sums += float2(LOCAL_FLOAT(recalled, band * VALUE_WIDTH + column),
                       LOCAL_FLOAT(answered, band * VALUE_WIDTH + column));
      }
      const float4 factors = factors_of(logits, timing, overlap.xy, l2_epsilon);
      const float change =
          change_of(factors, sums.x, LOCAL_FLOAT(convolved, 2 * KEY_WIDTH + column));
      LOCAL_FLOAT(changes, place) = change;
      LOCAL_FLOAT(results, place) = MULTIPLY_ADD(overlap.z, change, factors.x * sums.y) * factors.w;
      if (place == 0) {
        changes[PADDED_QUADS] = factors;
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const float4 change = changes[lane % VALUE_QUADS];
    const float decay = changes[PADDED_QUADS].x;
    UNROLLED for (int row = 0; row < 4 * BAND_QUADS; ++row) {
      const float key = element_of(band_part(PASS(convolved), KEY_QUADS, row / 4), row % 4);
      memory[row] = MULTIPLY_ADD(splat4(key), change, decay * memory[row]);
      if (advances && done == piece.rows - 1 && band_quad(row / 4) < KEY_QUADS) {
        AT(stored, (4 * band_quad(0) + row) * VALUE_QUADS) = memory[row];
      }
    }
    if (lane < VALUE_WIDTH) {
      float4 squares = splat4(0);
      UNROLLED for (int quad = 0; quad < VALUE_QUADS; ++quad) {
        squares = MULTIPLY_ADD(results[quad], results[quad], squares);
      }
      const float factor = rsqrt(sum_of(squares) / VALUE_WIDTH + norm_epsilon);
      UNROLLED for (int own = 0; own < OWN_COLUMNS; ++own) {
        const int column = own * STEP_LANES + lane;
        if (column < VALUE_WIDTH) {
          AT(output, (size_t(piece.first_row + done) * VALUE_HEADS + head) * VALUE_WIDTH + column) =
              LOCAL_FLOAT(results, column) * factor * norms[own] * gate_factor(gates[own]);
        }
      }
    }
    if (lane == STEP_LANES - 1) {
      earlier_readers[0] = ticket;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  // PoCL miscompiles the branch that follows without it.
  barrier(CLK_LOCAL_MEM_FENCE);
  const bool is_last =
      COUNTS_READERS != 0 && advances && earlier_readers[0] == VALUE_HEADS / KEY_HEADS - 1;
  UNROLLED for (int own = 0; own < OWN_CHANNELS; ++own) {
    const int item = own * STEP_LANES + lane;
    if (item < 2 * KEY_WIDTH ? is_last : advances && item < HEAD_CHANNELS) {
      close_window(windows[own], history, CHANNELS, channel_of(head, item));
    }
  }
  if (is_last && lane == 0) {
    AT(readers, 0) = 0;
  }
}

KERNEL(advance_key_history, group_lanes, 1)
(IN(float) input, OUT(float) states, PIECE_ARGUMENTS, IN(float) weights) {
  const PackedSegment piece = find_piece(batch, pieces, kept);
  const int channel = get_global_id(0);
  if (channel >= FIRST_VALUE || piece.rows == 0 || is_tentative(piece)) {
    return;
  }
  OUT(float) history = states + size_t(piece.state) * STATE_FLOATS;
  Window window = open_window(weights, history, CHANNELS, channel, piece.position == 0);
  for (int row = piece.first_row; row < piece.first_row + piece.rows; ++row) {
    window = slide(window, AT(input, size_t(row) * INPUT_WIDTH + channel));
  }
  close_window(window, history, CHANNELS, channel);
}
