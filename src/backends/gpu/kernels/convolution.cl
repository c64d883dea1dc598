// Convolutions of TAPS taps, DILATION tokens apart. A lane follows one channel through one segment,
// with the last inputs in registers. A centred window is a causal one that has read LEAD tokens
// ahead, from no history.

#define HISTORY ((TAPS - 1) * DILATION)

STRUCT(Window) {
  float weights[TAPS];
  float inputs[HISTORY + 1];
};

INLINE Window open_window(IN(float) weights, OUT(float) history, int channels, bool fresh) {
  const int channel = get_global_id(0);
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

INLINE void close_window(Window window, OUT(float) history, int channels) {
  UNROLLED for (int at = 1; at <= HISTORY; ++at) {
    AT(history, (at - 1) * channels + get_global_id(0)) = window.inputs[at];
  }
}

KERNEL(short_conv, group_lanes, 1)
(IN(float) input, OUT(float) output, IN(float) weights, OUT(float) states, PIECE_ARGUMENTS,
 int channels) {
  const PackedSegment segment = find_piece(batch, first_piece, kept);
  const int channel = get_global_id(0);
  if (channel >= channels || segment.rows == 0) {
    return;
  }
  OUT(float) history = states + size_t(segment.state) * HISTORY * channels;
  Window window = open_window(weights, history, channels, segment.position == 0);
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
    close_window(window, history, channels);
  }
}

// The input stays as it is, so work-groups divide a segment's rows too. The history is shorter than
// their shares, and only the first one reads or writes it. `bias` may be null.
KERNEL(silu_conv, group_lanes, 1)
(IN(float) input, OUT(float) output, IN(float) weights, IN(float) bias, OUT(float) states,
 PIECE_ARGUMENTS, int channels, Strip strip, int accumulates) {
  const PackedSegment segment = find_piece(batch, first_piece, kept);
  const int channel = get_global_id(0);
  const int skipped = get_group_id(2) * convolved_rows;
  if (channel >= channels || skipped >= segment.rows) {
    return;
  }
  const int last = segment.first_row + segment.rows;
  const int begin = segment.first_row + skipped;
  const int end = min(begin + convolved_rows, last);
  OUT(float) history = states + size_t(segment.state) * HISTORY * channels;
  Window window = open_window(weights, history, channels, segment.position == 0 || skipped > 0);
  for (int row = begin - min(skipped, HISTORY); row < begin; ++row) {
    window = slide(window, read_strip(input, strip, row, channel));
  }
  const float offset = GIVEN(bias) ? AT(bias, channel) : 0;
  UNROLLED_BY(4) for (int row = begin; row < end; ++row) {
    window = slide(window, read_strip(input, strip, row, channel));
    const float sum = convolve(window) + offset;
    OUT(float) target = output + size_t(row) * channels + channel;
    AT(target, 0) = sum * sigmoid(sum) + (accumulates != 0 ? AT(target, 0) : 0);
  }
  if (skipped == 0 && !is_tentative(segment)) {
    for (int row = max(end, last - HISTORY); row < last; ++row) {
      window = slide(window, read_strip(input, strip, row, channel));
    }
    close_window(window, history, channels);
  }
}

// `input` may be null.
KERNEL(carry, group_lanes, 1)
(IN(float) input, OUT(float) output, OUT(float) states, PIECE_ARGUMENTS, int channels) {
  const PackedSegment segment = find_piece(batch, first_piece, kept);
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

// Replaces the first `channels` columns with silu(conv()).
KERNEL(delta_conv, group_lanes, 1)
(OUT(float) input, IN(float) weights, OUT(float) states, PIECE_ARGUMENTS, int channels,
 DeltaShape shape) {
  const PackedSegment segment = find_piece(batch, first_piece, kept);
  if (get_global_id(0) >= channels || segment.rows == 0) {
    return;
  }
  OUT(float) history = states + size_t(segment.state) * shape.state_floats;
  Window window = open_window(weights, history, channels, segment.position == 0);
  for (size_t row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
    OUT(float) value = input + row * shape.input_width + get_global_id(0);
    window = slide(window, AT(value, 0));
    const float sum = convolve(window);
    AT(value, 0) = sum * sigmoid(sum);
  }
  if (!is_tentative(segment)) {
    close_window(window, history, channels);
  }
}
