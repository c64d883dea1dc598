// What latent attention does around its products. A cached head is the latent, VALUE_WIDTH long,
// and then the rotated key. An *absorbed* query lies the same way.

#define ROPE_PAIRS ((HEAD_WIDTH - VALUE_WIDTH) / 2)

LOCAL_ARRAY(float2, turns, [ROPE_PAIRS]);

// A work-group for each row, which works out each angle once for all heads. It caches the row's
// entry, and puts the rotated part of each query at the end of its absorbed one.
KERNEL(prepare_latents, group_lanes, 1)
(IN(float) queries, IN(float) latents, OUT(float) absorbed, OUT(uchar) keys, IN(int) batch,
 AttentionShape shape, IN(float) norm, IN(float) frequencies, int query_width) {
  LOCAL(room);
  LOCAL(held);
  LOCAL(turns);
  const int lane = get_local_id(0);
  const size_t row = get_group_id(0);
  const RowPlace place = place_of(batch, shape, get_group_id(0));
  latents += row * HEAD_WIDTH;

  const float factor =
      rsqrt(group_dot(PASS(room), latents, latents, VALUE_WIDTH) / VALUE_WIDTH + shape.key_epsilon);
  for (int i = lane; i < VALUE_WIDTH; i += group_lanes) {
    LOCAL_FLOAT(held, i) = AT(latents, i) * factor * AT(norm, i);
  }
  for (int pair = lane; pair < ROPE_PAIRS; pair += group_lanes) {
    const int2 at = VALUE_WIDTH + pair_of(shape, pair);
    turns[pair] = turn_of(shape, place, rate_of(shape, frequencies, pair));
    const float2 turned = turn_pair(AT(latents, at.x), AT(latents, at.y), turns[pair]);
    LOCAL_FLOAT(held, at.x) = turned.x;
    LOCAL_FLOAT(held, at.y) = turned.y;
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  cache_head(KEY_BITS, keys, shape, place, 0, PASS(held), 0);
  UNROLLED_BY(4) for (int item = lane; item < shape.heads * ROPE_PAIRS; item += group_lanes) {
    const size_t head = row * shape.heads + item / ROPE_PAIRS;
    const int2 at = pair_of(shape, item % ROPE_PAIRS);
    IN(float) source = queries + (head + 1) * query_width - 2 * ROPE_PAIRS;
    OUT(float) target = absorbed + head * HEAD_WIDTH + VALUE_WIDTH;
    const float2 turned = turn_pair(AT(source, at.x), AT(source, at.y), turns[item % ROPE_PAIRS]);
    AT(target, at.x) = turned.x;
    AT(target, at.y) = turned.y;
  }
}
