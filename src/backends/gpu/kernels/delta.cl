// The gated delta rule. The columns of a head's matrix never meet, so a lane keeps one in registers
// for a whole segment, and there is no barrier. Its neighbours read the same keys and queries.

KERNEL(delta_rule, group_lanes, 1)
(global const float* input, global float* output, global float* states, PIECE_ARGUMENTS,
 global const float* decay_rate, global const float* time_bias, const struct DeltaShape shape) {
  const struct PackedSegment segment = find_piece(batch, first_piece, kept);
  const int columns = shape.value_heads * shape.value_width;
  const int column = get_global_id(0);
  if (column >= columns || segment.rows == 0) {
    return;
  }
  const int head = column / shape.value_width;
  const int key_head =
      shape.adjacent_values ? head / (shape.value_heads / shape.key_heads) : head % shape.key_heads;
  const int key_floats = shape.key_heads * KEY_WIDTH;
  global float* stored = states + (size_t)segment.state * shape.state_floats +
                         shape.history_floats + head * KEY_WIDTH * shape.value_width +
                         column % shape.value_width;
  float memory[KEY_WIDTH];
  UNROLLED for (int i = 0; i < KEY_WIDTH; ++i) {
    memory[i] = segment.position == 0 ? 0 : stored[i * shape.value_width];
  }

  for (size_t row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
    global const float* token = input + row * shape.input_width;
    global const float* query = token + key_head * KEY_WIDTH;
    global const float* key = query + key_floats;
    global const float* alpha = token + 2 * (key_floats + columns) + head;
    const float decay = exp(decay_rate[head] * softplus(*alpha + time_bias[head]));

    float recalled = 0;
    float key_squares = shape.l2_epsilon;
    UNROLLED for (int i = 0; i < KEY_WIDTH; ++i) {
      recalled = MULTIPLY_ADD(memory[i], key[i], recalled);
      key_squares = MULTIPLY_ADD(key[i], key[i], key_squares);
    }
    const float key_factor = rsqrt(key_squares);
    const float surprise =
        MULTIPLY_ADD(-decay * recalled, key_factor, token[2 * key_floats + column]);
    const float change = sigmoid(alpha[shape.value_heads]) * surprise * key_factor;

    float result = 0;
    float query_squares = shape.l2_epsilon;
    UNROLLED for (int i = 0; i < KEY_WIDTH; ++i) {
      memory[i] = MULTIPLY_ADD(key[i], change, decay * memory[i]);
      result = MULTIPLY_ADD(memory[i], query[i], result);
      query_squares = MULTIPLY_ADD(query[i], query[i], query_squares);
    }
    output[row * columns + column] = result * rsqrt(query_squares * KEY_WIDTH);
  }

  if (!is_tentative(segment)) {
    UNROLLED for (int i = 0; i < KEY_WIDTH; ++i) {
      stored[i * shape.value_width] = memory[i];
    }
  }
}

// Normalises and gates one head of one row in each work-group.
KERNEL(delta_output, group_lanes, 1)
(global const float* input, global float* output, global const float* norm,
 const struct DeltaShape shape) {
  local float room[REDUCTION_ROOM];
  const int width = shape.value_width;
  const int head = get_group_id(0);
  const size_t row = get_group_id(1);
  global const float* gates = input + row * shape.input_width + 2 * shape.key_heads * KEY_WIDTH +
                              (shape.value_heads + head) * width;
  output += (row * shape.value_heads + head) * width;

  float squares = 0;
  for (int i = get_local_id(0); i < width; i += group_lanes) {
    squares += output[i] * output[i];
  }
  const float factor = rsqrt(group_sum(room, squares) / width + shape.norm_epsilon);
  for (int i = get_local_id(0); i < width; i += group_lanes) {
    output[i] *= factor * norm[i] * (shape.sigmoid_gates ? 1 : gates[i]) * sigmoid(gates[i]);
  }
}
