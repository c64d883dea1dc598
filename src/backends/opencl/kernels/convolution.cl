// Convolutions of TAPS taps. A lane follows one channel through one segment, with the last inputs
// in registers. A centred window is a causal one that has read LEAD tokens ahead, from no history.

typedef struct {
  float weights[TAPS];
  float inputs[TAPS];
} Window;

INLINE Window open_window(global const float* weights, global const float* history, int channels,
                          bool fresh) {
  const int channel = get_global_id(0);
  Window window;
  UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
    window.weights[tap] = weights[channel * TAPS + tap];
    window.inputs[tap] = tap == 0 || fresh ? 0 : history[(tap - 1) * channels + channel];
  }
  return window;
}

INLINE float slide(Window* window, float input) {
  float sum = 0;
  UNROLLED for (int tap = 0; tap < TAPS; ++tap) {
    window->inputs[tap] = tap + 1 < TAPS ? window->inputs[tap + 1] : input;
    sum = MULTIPLY_ADD(window->weights[tap], window->inputs[tap], sum);
  }
  return sum;
}

INLINE void close_window(const Window* window, global float* history, int channels) {
  UNROLLED for (int tap = 1; tap < TAPS; ++tap) {
    history[(tap - 1) * channels + get_global_id(0)] = window->inputs[tap];
  }
}

kernel WORK_GROUP(group_lanes, 1) void short_conv(global const float* input, global float* output,
                                                  global const float* weights, global float* states,
                                                  PIECE_ARGUMENTS, int channels) {
  const struct PackedSegment segment = find_piece(batch, first_piece, kept);
  const int channel = get_global_id(0);
  if (channel >= channels || segment.rows == 0) {
    return;
  }
  global float* history = states + (size_t)segment.state * (TAPS - 1) * channels;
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

// `input` may be null.
kernel WORK_GROUP(group_lanes, 1) void carry(global const float* input, global float* output,
                                             global float* states, PIECE_ARGUMENTS, int channels) {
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
kernel WORK_GROUP(group_lanes, 1) void delta_conv(global float* input, global const float* weights,
                                                  global float* states, PIECE_ARGUMENTS,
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
