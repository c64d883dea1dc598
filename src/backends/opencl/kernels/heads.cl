// Normalises and rotates one head of one row in each work-group. Queries go back where they were,
// and keys and values go to the cache. The norms may be null.
kernel WORK_GROUP(group_lanes, 1) void prepare_heads(global float* input, global uchar* keys,
                                                     global uchar* values, global const int* step,
                                                     global const float* query_norm,
                                                     global const float* key_norm,
                                                     global const float* frequencies,
                                                     const struct AttentionShape shape) {
  local float room[REDUCTION_ROOM];
  local float head[HEAD_WIDTH];
  const int lane = get_local_id(0);
  const int index = get_group_id(0);
  const struct StepRow row = step_row(step, get_group_id(1));
  const bool is_query = index < shape.heads;
  const bool is_value = index >= shape.heads + shape.kv_heads;
  global float* source = input + input_offset(shape, get_group_id(1), index);
  global const float* norm = is_value ? 0 : is_query ? query_norm : key_norm;

  float squares = 0;
  for (int i = lane; i < HEAD_WIDTH; i += group_lanes) {
    squares += source[i] * source[i];
  }
  const float epsilon = is_query ? shape.query_epsilon : shape.key_epsilon;
  const float factor = rsqrt(group_sum(room, squares) / HEAD_WIDTH + epsilon);
  for (int i = lane; i < HEAD_WIDTH; i += group_lanes) {
    head[i] = norm ? source[i] * factor * norm[i] : source[i];
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  for (int pair = lane; !is_value && pair < shape.rope_pairs; pair += group_lanes) {
    const float angle = row.position * frequencies[pair];
    const float cosine = cos(angle) * shape.rope_magnitude;
    const float sine = sin(angle) * shape.rope_magnitude;
    const int first = shape.rope_adjacent ? 2 * pair : pair;
    const int second = first + (shape.rope_adjacent ? 1 : shape.rope_pairs);
    const float turned = head[first] * cosine - head[second] * sine;
    head[second] = head[first] * sine + head[second] * cosine;
    head[first] = turned;
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  const int kv_head = (index - shape.heads) % shape.kv_heads;
  const int slot = row.position % page_slots;
  if (is_query) {
    for (int i = lane; i < HEAD_WIDTH; i += group_lanes) {
      source[i] = head[i] * shape.scale;
    }
  } else if (is_value) {
    store_cached(VALUE_BITS,
                 values + head_offset(VALUE_BITS, shape.kv_heads, row.page, kv_head, slot), head);
  } else {
    store_cached(KEY_BITS, keys + head_offset(KEY_BITS, shape.kv_heads, row.page, kv_head, slot),
                 head);
  }
}
