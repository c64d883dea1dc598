// Convolutions of TAPS taps, DILATION tokens apart. A lane follows one channel through one segment,
// with the last inputs in registers. A centred window is a causal one that has read LEAD tokens
// ahead, from no history.

#define HISTORY ((TAPS - 1) * DILATION)
#define ROWS_AT_ONCE 8  // That `silu_conv` requests before it stores any.

STRUCT(Window) {
  float weights[TAPS];
  float inputs[HISTORY + 1];
};

INLINE Window open_window(IN(float) weights, OUT(float) history, int channels, int channel,
                          bool fresh) {
  Window window;
  UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
    window.weights[tap] = AT(weights, channel * TAPS + tap);
  }
  UNROLLED for (int at = 0; at <= HISTORY; ++at) {
    window.inputs[at] = at == 0 || fresh ? 0 : AT(history, (at - 1) * channels + channel);
  }
  return window;
}

INLINE Window slide(Window window, float input) {
  UNROLLED for (int at = 0; at < HISTORY; ++at) {
    window.inputs[at] = window.inputs[at + 1];
  }
  window.inputs[HISTORY] = input;
  return window;
}

INLINE float convolve(Window window) {
  float sum = 0;
  UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
    sum = MULTIPLY_ADD(window.weights[tap], window.inputs[tap * DILATION], sum);
  }
  return sum;
}

INLINE void close_window(Window window, OUT(float) history, int channels, int channel) {
  UNROLLED for (int at = 1; at <= HISTORY; ++at) {
    AT(history, (at - 1) * channels + channel) = window.inputs[at];
  }
}

KERNEL(short_conv, group_lanes, 1)
(IN(float) input, OUT(float) output, IN(float) weights, OUT(float) states, PIECE_ARGUMENTS,
 int channels) {
  const PackedSegment segment = find_piece(batch, pieces, kept);
  const int channel = get_global_id(0);
  if (channel >= channels || segment.rows == 0) {
    return;
  }
  OUT(float) history = states + size_t(segment.state) * HISTORY * channels;
  Window window = open_window(weights, history, channels, channel, segment.position == 0);
  const size_t stride = 3 * size_t(channels);
  input += segment.first_row * stride + channel;
  output += size_t(segment.first_row) * channels + channel;
  for (int newest = 0; newest < segment.rows + LEAD; ++newest) {
    const float product = newest < segment.rows ? AT(input, newest * stride) *
                                                      AT(input, newest * stride + 2 * channels)
                                                : 0;
    window = slide(window, product);
    if (newest >= LEAD) {
      const size_t token = newest - LEAD;
      AT(output, token * channels) = AT(input, token * stride + channels) * convolve(window);
    }
  }
  if (!is_tentative(segment)) {
    close_window(window, history, channels, channel);
  }
}

// The input stays as it is, so work-groups divide a segment's rows too. The history is shorter than
// their shares, and only the first one reads or writes it. `bias` may be null.
KERNEL(silu_conv, group_lanes, 1)
(IN(float) input, OUT(float) output, IN(float) weights, IN(float) bias, OUT(float) states,
 PIECE_ARGUMENTS, int channels, int state_floats, Strip strip, int output_width, int accumulates) {
  const PackedSegment segment = find_piece(batch, pieces, kept);
  const int channel = get_global_id(0);
  const int skipped = get_group_id(2) * convolved_rows;
  if (channel >= channels || skipped >= segment.rows) {
    return;
  }
  const int last = segment.first_row + segment.rows;
  const int begin = segment.first_row + skipped;
  const int end = min(begin + convolved_rows, last);
  OUT(float) history = states + size_t(segment.state) * state_floats;
  Window window =
      open_window(weights, history, channels, channel, segment.position == 0 || skipped > 0);
  if (skipped > 0) {
    UNROLLED for (int back = HISTORY; back > 0; --back) {
      window = slide(window, read_strip(input, strip, begin - back, channel));
    }
  }
  const float offset = GIVEN(bias) ? AT(bias, channel) : 0;
  for (int first = begin; first < end; first += ROWS_AT_ONCE) {
    float inputs[ROWS_AT_ONCE];
    UNROLLED for (int own = 0; own < ROWS_AT_ONCE; ++own) {
      inputs[own] = read_strip(input, strip, min(first + own, end - 1), channel);
    }
    UNROLLED for (int own = 0; own < ROWS_AT_ONCE; ++own) {
      if (first + own < end) {
        window = slide(window, inputs[own]);
        const float sum = convolve(window) + offset;
        OUT(float) target = output + size_t(first + own) * output_width + channel;
        AT(target, 0) = sum * sigmoid(sum) + (accumulates != 0 ? AT(target, 0) : 0);
      }
    }
  }
  if (skipped == 0 && !is_tentative(segment)) {
    for (int row = max(end, last - HISTORY); row < last; ++row) {
      window = slide(window, read_strip(input, strip, row, channel));
    }
    close_window(window, history, channels, channel);
  }
}

// `input` may be null.
KERNEL(carry, group_lanes, 1)
(IN(float) input, OUT(float) output, OUT(float) states, PIECE_ARGUMENTS, int channels) {
  const PackedSegment segment = find_piece(batch, pieces, kept);
  const int channel = get_global_id(0);
  if (channel >= channels || segment.rows == 0) {
    return;
  }
  OUT(float) state = states + size_t(segment.state) * channels + channel;
  float carried = segment.position > 0 ? AT(state, 0) : 0;
  for (size_t row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
    AT(output, row * channels + channel) = carried;
    carried = GIVEN(input) ? AT(input, row * channels + channel) : 0;
  }
  if (GIVEN(input) && !is_tentative(segment)) {
    AT(state, 0) = carried;
  }
}
