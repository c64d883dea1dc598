// The gated delta rule. The columns of a head's matrix never meet, so a lane keeps one in registers
// for a whole segment, and there is no barrier. Its neighbours read the same keys and queries.

KERNEL(delta_rule, group_lanes, 1)
(IN(float) input, OUT(float) output, OUT(float) states, PIECE_ARGUMENTS, IN(float) decay_rate,
 IN(float) time_bias, DeltaShape shape) {
  const PackedSegment segment = find_piece(batch, first_piece, kept);
  const int columns = shape.value_heads * shape.value_width;
  const int column = get_global_id(0);
  if (column >= columns || segment.rows == 0) {
    return;
  }
  const int head = column / shape.value_width;
  const int key_head = shape.adjacent_values != 0 ? head / (shape.value_heads / shape.key_heads)
                                                  : head % shape.key_heads;
  const int key_floats = shape.key_heads * KEY_WIDTH;
  OUT(float)
  stored = states + size_t(segment.state) * shape.state_floats + shape.history_floats +
           head * KEY_WIDTH * shape.value_width + column % shape.value_width;
  float memory[KEY_WIDTH];
  UNROLLED for (int i = 0; i < KEY_WIDTH; ++i) {
    memory[i] = segment.position == 0 ? 0 : AT(stored, i * shape.value_width);
  }

  for (size_t row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
    IN(float) token = input + row * shape.input_width;
    IN(float) query = token + key_head * KEY_WIDTH;
    IN(float) key = query + key_floats;
    IN(float) alpha = token + 2 * (key_floats + columns) + head;
    const float decay = exp(AT(decay_rate, head) * softplus(AT(alpha, 0) + AT(time_bias, head)));

    float recalled = 0;
    float key_squares = shape.l2_epsilon;
    UNROLLED for (int i = 0; i < KEY_WIDTH; ++i) {
      recalled = MULTIPLY_ADD(memory[i], AT(key, i), recalled);
      key_squares = MULTIPLY_ADD(AT(key, i), AT(key, i), key_squares);
    }
    const float key_factor = rsqrt(key_squares);
    const float surprise =
        MULTIPLY_ADD(-decay * recalled, key_factor, AT(token, 2 * key_floats + column));
    const float change = sigmoid(AT(alpha, shape.value_heads)) * surprise * key_factor;

    float result = 0;
    float query_squares = shape.l2_epsilon;
    UNROLLED for (int i = 0; i < KEY_WIDTH; ++i) {
      memory[i] = MULTIPLY_ADD(AT(key, i), change, decay * memory[i]);
      result = MULTIPLY_ADD(memory[i], AT(query, i), result);
      query_squares = MULTIPLY_ADD(AT(query, i), AT(query, i), query_squares);
    }
    AT(output, row * columns + column) = result * rsqrt(query_squares * KEY_WIDTH);
  }

  if (!is_tentative(segment)) {
    UNROLLED for (int i = 0; i < KEY_WIDTH; ++i) {
      AT(stored, i * shape.value_width) = memory[i];
    }
  }
}

// Normalises and gates one head of one row in each work-group.
KERNEL(delta_output, group_lanes, 1)
(IN(float) input, OUT(float) output, IN(float) norm, DeltaShape shape) {
  LOCAL(room);
  const int width = shape.value_width;
  const int head = get_group_id(0);
  const size_t row = get_group_id(1);
  IN(float)
  gates = input + row * shape.input_width + 2 * shape.key_heads * KEY_WIDTH +
          (shape.value_heads + head) * width;
  output += (row * shape.value_heads + head) * width;

  float squares = 0;
  for (int i = get_local_id(0); i < width; i += group_lanes) {
    squares += AT(output, i) * AT(output, i);
  }
  const float factor = rsqrt(group_sum(PASS(room), squares) / width + shape.norm_epsilon);
  for (int i = get_local_id(0); i < width; i += group_lanes) {
    AT(output, i) *= factor * AT(norm, i) * (shape.sigmoid_gates != 0 ? 1 : AT(gates, i)) *
                     sigmoid(AT(gates, i));
  }
}
