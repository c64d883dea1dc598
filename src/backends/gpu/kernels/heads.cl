// Normalises and rotates one row's heads: up to QUERIES queries, then the key and the value that
// they share. A work-group holds them in local memory, so that each angle is worked out once.

#define HELD_HEADS (QUERIES + 2)
// The norms may be null. With ROPE_AXES, each pair's axis follows the frequencies.
#define HEAD_ARGUMENTS \
  global const float *query_norm, global const float *key_norm, global const float *frequencies

typedef struct {
  float4 quads[HELD_HEADS * HEAD_QUADS];
  float factors[HELD_HEADS];
} Heads;

// The queries of one work-group.
typedef struct {
  int row;
  int kv_head;
  int first;
  int count;
} HeadTile;

INLINE HeadTile find_tile(struct AttentionShape shape, int row, int kv_head) {
  const int group = shape.heads / shape.kv_heads;
  const int skipped = get_group_id(0) * QUERIES;
  const HeadTile tile = {row, kv_head, kv_head * group + skipped, min(QUERIES, group - skipped)};
  return tile;
}

INLINE void load_heads(local Heads* heads, global const float* input, struct AttentionShape shape,
                       HeadTile tile) {
  for (int item = get_local_id(0); item < HELD_HEADS * HEAD_QUADS; item += group_lanes) {
    const int held = item / HEAD_QUADS;
    const int head = held < QUERIES
                         ? tile.first + held
                         : shape.heads + (held - QUERIES) * shape.kv_heads + tile.kv_head;
    const bool present = held < QUERIES ? held < tile.count : STORES;
    heads->quads[item] =
        present ? vload4(item % HEAD_QUADS, input + input_offset(shape, tile.row, head)) : 0;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

// The cosine and the sine that a pair turns by.
INLINE float2 turn_of(struct AttentionShape shape, global const float* frequencies, RowPlace row,
                      int pair) {
  int position = row.position;
  if (ROPE_AXES) {
    const float axis = frequencies[shape.rope_pairs + pair];
    position = axis == 0 ? row.axes.x : axis == 1 ? row.axes.y : row.axes.z;
  }
  const float angle = (position + shape.rope_offset) * frequencies[pair];
  return (float2)(cos(angle), sin(angle)) * shape.rope_magnitude;
}

// Where a pair's two elements are.
INLINE int2 pair_of(struct AttentionShape shape, int pair) {
  return shape.rope_adjacent ? (int2)(2 * pair, 2 * pair + 1)
                             : (int2)(pair, pair + shape.rope_pairs);
}

INLINE float2 turn_pair(float first, float second, float2 turn) {
  return (float2)(MULTIPLY_ADD(first, turn.x, -second * turn.y),
                  MULTIPLY_ADD(first, turn.y, second * turn.x));
}

// Queries are scaled too.
INLINE void transform_heads(local Heads* heads, struct AttentionShape shape, RowPlace row,
                            HEAD_ARGUMENTS) {
  const int lane = get_local_id(0);
  if (lane < HELD_HEADS) {
    const bool is_query = lane < QUERIES;
    const bool is_key = lane == QUERIES;
    const float growth = 1 + shape.growth_rate * log1p((float)(row.position / shape.growth_period));
    float factor = is_query ? shape.scale * growth : 1;
    if (is_query ? query_norm != 0 : is_key ? key_norm != 0 : shape.normalizes_values) {
      float4 squares = 0;
      for (int quad = lane * HEAD_QUADS; quad < (lane + 1) * HEAD_QUADS; ++quad) {
        squares = MULTIPLY_ADD(heads->quads[quad], heads->quads[quad], squares);
      }
      const float epsilon = is_query ? shape.query_epsilon
                            : is_key ? shape.key_epsilon
                                     : shape.value_epsilon;
      factor *= rsqrt(sum_of(squares) / HEAD_WIDTH + epsilon);
    }
    heads->factors[lane] = factor;
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  for (int item = lane; item < HELD_HEADS * HEAD_QUADS; item += group_lanes) {
    const int held = item / HEAD_QUADS;
    global const float* norm = held < QUERIES ? query_norm : held == QUERIES ? key_norm : 0;
    heads->quads[item] *= heads->factors[held] * (norm ? vload4(item % HEAD_QUADS, norm) : 1);
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  for (int pair = lane; pair < shape.rope_pairs; pair += group_lanes) {
    const float2 turn = turn_of(shape, frequencies, row, pair);
    local float* first = (local float*)heads->quads + pair_of(shape, pair).x;
    local float* second = (local float*)heads->quads + pair_of(shape, pair).y;
    UNROLLED for (int at = 0; at <= QUERIES * HEAD_WIDTH; at += HEAD_WIDTH) {
      const float2 turned = turn_pair(first[at], second[at], turn);
      first[at] = turned.x;
      second[at] = turned.y;
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE local float4* held_key(local Heads* heads) {
  return heads->quads + QUERIES * HEAD_QUADS;
}

INLINE void cache_head(int bits, global uchar* cache, struct AttentionShape shape, RowPlace row,
                       int kv_head, local const float4* head) {
  store_cached(
      bits, cache + head_offset(bits, shape.kv_heads, row.page, kv_head, row.position % page_slots),
      (local const float*)head);
}

INLINE void cache_heads(local Heads* heads, global uchar* keys, global uchar* values,
                        struct AttentionShape shape, RowPlace row, int kv_head) {
  cache_head(KEY_BITS, keys, shape, row, kv_head, held_key(heads));
  cache_head(VALUE_BITS, values, shape, row, kv_head, held_key(heads) + HEAD_QUADS);
}

// Queries go back where they were, and any key and value stay in `heads`.
INLINE void prepare_tile(local Heads* heads, global float* input, struct AttentionShape shape,
                         HeadTile tile, RowPlace row, HEAD_ARGUMENTS) {
  load_heads(heads, input, shape, tile);
  transform_heads(heads, shape, row, query_norm, key_norm, frequencies);
  for (int item = get_local_id(0); item < tile.count * HEAD_QUADS; item += group_lanes) {
    vstore4(heads->quads[item], item % HEAD_QUADS,
            input + input_offset(shape, tile.row, tile.first + item / HEAD_QUADS));
  }
}

// A work-group for each tile of each row. Keys and values go to the cache.
KERNEL(prepare_heads, group_lanes, 1)
(global float* input, global uchar* keys, global uchar* values, global const int* batch,
 const struct AttentionShape shape, HEAD_ARGUMENTS) {
  local Heads heads;
  const HeadTile tile = find_tile(shape, get_group_id(2), get_group_id(1));
  const RowPlace row = place_of(batch, shape, tile.row);
  prepare_tile(&heads, input, shape, tile, row, query_norm, key_norm, frequencies);
  if (get_group_id(0) == 0 && STORES) {
    cache_heads(&heads, keys, values, shape, row, tile.kv_head);
  }
}
