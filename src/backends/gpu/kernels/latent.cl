// What latent attention does around its products. A cached head is the latent, VALUE_WIDTH long,
// and then the rotated key. An *absorbed* query lies the same way.

#define ROPE_PAIRS ((HEAD_WIDTH - VALUE_WIDTH) / 2)

// A work-group for each row, which works out each angle once for all heads. It caches the row's
// entry, and puts the rotated part of each query at the end of its absorbed one.
KERNEL(prepare_latents, group_lanes, 1)
(global const float* restrict queries, global const float* latents, global float* restrict absorbed,
 global uchar* keys, global const int* batch, const struct AttentionShape shape,
 global const float* norm, global const float* frequencies, int query_width) {
  local float room[REDUCTION_ROOM];
  local float4 entry_quads[HEAD_QUADS];
  local float2 turns[ROPE_PAIRS];
  local float* entry = (local float*)entry_quads;
  const int lane = get_local_id(0);
  const size_t row = get_group_id(0);
  const RowPlace place = place_of(batch, shape, row);
  latents += row * HEAD_WIDTH;

  const float factor =
      rsqrt(group_dot(room, latents, latents, VALUE_WIDTH) / VALUE_WIDTH + shape.key_epsilon);
  for (int i = lane; i < VALUE_WIDTH; i += group_lanes) {
    entry[i] = latents[i] * factor * norm[i];
  }
  for (int pair = lane; pair < ROPE_PAIRS; pair += group_lanes) {
    const int2 at = VALUE_WIDTH + pair_of(shape, pair);
    turns[pair] = turn_of(shape, frequencies, place, pair);
    const float2 turned = turn_pair(latents[at.x], latents[at.y], turns[pair]);
    entry[at.x] = turned.x;
    entry[at.y] = turned.y;
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  cache_head(KEY_BITS, keys, shape, place, 0, entry_quads);
  UNROLLED_BY(4) for (int item = lane; item < shape.heads * ROPE_PAIRS; item += group_lanes) {
    const size_t head = row * shape.heads + item / ROPE_PAIRS;
    const int2 at = pair_of(shape, item % ROPE_PAIRS);
    global const float* source = queries + (head + 1) * query_width - 2 * ROPE_PAIRS;
    global float* target = absorbed + head * HEAD_WIDTH + VALUE_WIDTH;
    const float2 turned = turn_pair(source[at.x], source[at.y], turns[item % ROPE_PAIRS]);
    target[at.x] = turned.x;
    target[at.y] = turned.y;
  }
}
