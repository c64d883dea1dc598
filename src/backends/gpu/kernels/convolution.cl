// Convolutions of TAPS taps, DILATION tokens apart. A lane follows one channel through one segment,
// with the last inputs in registers. A centred window is a causal one that has read LEAD tokens
// ahead, from no history.

#define HISTORY ((TAPS - 1) * DILATION)

typedef struct {
  float weights[TAPS];
  float inputs[HISTORY + 1];
} Window;

INLINE Window open_window(global const float* weights, global const float* history, int channels,
                          bool fresh) {
  const int channel = get_global_id(0);
  Window window;
  UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
    window.weights[tap] = weights[channel * TAPS + tap];
  }
  UNROLLED for (int at = 0; at <= HISTORY; ++at) {
    window.inputs[at] = at == 0 || fresh ? 0 : history[(at - 1) * channels + channel];
  }
  return window;
}

INLINE float slide(Window* window, float input) {
  UNROLLED for (int at = 0; at < HISTORY; ++at) {
    window->inputs[at] = window->inputs[at + 1];
  }
  window->inputs[HISTORY] = input;
  float sum = 0;
  UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
    sum = MULTIPLY_ADD(window->weights[tap], window->inputs[tap * DILATION], sum);
  }
  return sum;
}

INLINE void close_window(const Window* window, global float* history, int channels) {
  UNROLLED for (int at = 1; at <= HISTORY; ++at) {
    history[(at - 1) * channels + get_global_id(0)] = window->inputs[at];
  }
}

KERNEL(short_conv, group_lanes, 1)
(global const float* input, global float* output, global const float* weights, global float* states,
 PIECE_ARGUMENTS, int channels) {
  const struct PackedSegment segment = find_piece(batch, first_piece, kept);
  const int channel = get_global_id(0);
  if (channel >= channels || segment.rows == 0) {
    return;
  }
  global float* history = states + (size_t)segment.state * HISTORY * channels;
  Window window = open_window(weights, history, channels, segment.position == 0);
  const size_t stride = 3 * (size_t)channels;
  input += segment.first_row * stride + channel;
  output += (size_t)segment.first_row * channels + channel;
  for (int newest = 0; newest < segment.rows + LEAD; ++newest) {
    const float product =
        newest < segment.rows ? input[newest * stride] * input[newest * stride + 2 * channels] : 0;
    const float sum = slide(&window, product);
    if (newest >= LEAD) {
      const size_t token = newest - LEAD;
      output[token * channels] = input[token * stride + channels] * sum;
    }
  }
  if (!is_tentative(segment)) {
    close_window(&window, history, channels);
  }
}

// The input stays as it is, so work-groups divide a segment's rows too. The history is shorter than
// their shares, and only the first one reads or writes it. `bias` may be null.
KERNEL(silu_conv, group_lanes, 1)
(global const float* restrict input, global float* restrict output, global const float* weights,
 global const float* bias, global float* states, PIECE_ARGUMENTS, int channels,
 const struct Strip strip, int accumulates) {
  const struct PackedSegment segment = find_piece(batch, first_piece, kept);
  const int channel = get_global_id(0);
  const int skipped = get_group_id(2) * convolved_rows;
  if (channel >= channels || skipped >= segment.rows) {
    return;
  }
  const int last = segment.first_row + segment.rows;
  const int begin = segment.first_row + skipped;
  const int end = min(begin + convolved_rows, last);
  global float* history = states + (size_t)segment.state * HISTORY * channels;
  Window window = open_window(weights, history, channels, segment.position == 0 || skipped > 0);
  for (int row = begin - min(skipped, HISTORY); row < begin; ++row) {
    slide(&window, read_strip(input, strip, row, channel));
  }
  const float offset = bias ? bias[channel] : 0;
  UNROLLED_BY(4) for (int row = begin; row < end; ++row) {
    const float sum = slide(&window, read_strip(input, strip, row, channel)) + offset;
    global float* target = output + (size_t)row * channels + channel;
    *target = sum * sigmoid(sum) + (accumulates ? *target : 0);
  }
  if (skipped == 0 && !is_tentative(segment)) {
    for (int row = max(end, last - HISTORY); row < last; ++row) {
      slide(&window, read_strip(input, strip, row, channel));
    }
    close_window(&window, history, channels);
  }
}

// `input` may be null.
KERNEL(carry, group_lanes, 1)
(global const float* input, global float* output, global float* states, PIECE_ARGUMENTS,
 int channels) {
  const struct PackedSegment segment = find_piece(batch, first_piece, kept);
  const int channel = get_global_id(0);
  if (channel >= channels || segment.rows == 0) {
    return;
  }
  global float* state = states + (size_t)segment.state * channels + channel;
  float carried = segment.position > 0 ? *state : 0;
  for (size_t row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
    output[row * channels + channel] = carried;
    carried = input ? input[row * channels + channel] : 0;
  }
  if (input && !is_tentative(segment)) {
    *state = carried;
  }
}

// Replaces the first `channels` columns with silu(conv()).
KERNEL(delta_conv, group_lanes, 1)
(global float* input, global const float* weights, global float* states, PIECE_ARGUMENTS,
 int channels, const struct DeltaShape shape) {
  const struct PackedSegment segment = find_piece(batch, first_piece, kept);
  if (get_global_id(0) >= channels || segment.rows == 0) {
    return;
  }
  global float* history = states + (size_t)segment.state * shape.state_floats;
  Window window = open_window(weights, history, channels, segment.position == 0);
  for (size_t row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
    global float* value = input + row * shape.input_width + get_global_id(0);
    const float sum = slide(&window, *value);
    *value = sum * sigmoid(sum);
  }
  if (!is_tentative(segment)) {
    close_window(&window, history, channels);
  }
}
