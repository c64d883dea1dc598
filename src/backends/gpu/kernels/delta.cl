// What the kernels of the gated delta rule share. A head's matrix is KEY_WIDTH by VALUE_WIDTH. Keys
// and queries meet it as the convolution leaves them, and their lengths divide the sums.

#define KEY_QUADS (KEY_WIDTH / 4)
#define VALUE_QUADS (VALUE_WIDTH / 4)
// Where the input's parts start, after the queries.
#define FIRST_KEY (KEY_HEADS * KEY_WIDTH)
#define FIRST_VALUE (2 * FIRST_KEY)
#define FIRST_GATE (FIRST_VALUE + VALUE_HEADS * VALUE_WIDTH)
#define FIRST_ALPHA (FIRST_GATE + VALUE_HEADS * VALUE_WIDTH)
#define INPUT_WIDTH (FIRST_ALPHA + 2 * VALUE_HEADS)
#define CHANNELS FIRST_GATE
#define STATE_FLOATS (HISTORY * CHANNELS + VALUE_HEADS * KEY_WIDTH * VALUE_WIDTH)

INLINE int key_head_of(int head) {
  return ADJACENT_VALUES != 0 ? head / (VALUE_HEADS / KEY_HEADS) : head % KEY_HEADS;
}

INLINE OUT(float) matrix_of(OUT(float) states, PackedSegment piece, int head) {
  return states + size_t(piece.state) * STATE_FLOATS +
         (HISTORY * CHANNELS + head * KEY_WIDTH * VALUE_WIDTH);
}

// A head's alpha and beta.
INLINE float2 load_logits(IN(float) token, int head) {
  return float2(AT(token, FIRST_ALPHA + head), AT(token, FIRST_ALPHA + VALUE_HEADS + head));
}

// A token's decay, its beta, and the factors of its key and of its query. `timing` is the head's
// decay rate and time bias, and `squares` are the sums of those of the key and of the query.
INLINE float4 factors_of(float2 logits, float2 timing, float2 squares, float epsilon) {
  return float4(exp(timing.x * softplus(logits.x + timing.y)), sigmoid(logits.y),
                rsqrt(squares.x + epsilon), rsqrt((squares.y + epsilon) * KEY_WIDTH));
}

// The multiple of the key that a column gains as it decays. `recalled` is their product before.
INLINE float change_of(float4 factors, float recalled, float value) {
  return factors.y * factors.z * MULTIPLY_ADD(-factors.x * factors.z, recalled, value);
}

INLINE float gate_factor(float gate) {
  return (SIGMOID_GATES != 0 ? 1 : gate) * sigmoid(gate);
}
