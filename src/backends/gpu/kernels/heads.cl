// Normalises and rotates one row's heads: up to QUERIES queries, then the key and the value that
// they share. A work-group holds them in local memory, so that each angle is worked out once.

#define HELD_HEADS (QUERIES + 2)
// The norms may be null. With ROPE_AXES, each pair's axis follows the frequencies.
#define HEAD_ARGUMENTS IN(float) query_norm, IN(float) key_norm, IN(float) frequencies

#define HELD_KEY QUERIES
#define HELD_VALUE (QUERIES + 1)

LOCAL_ARRAY(float4, held, [HELD_HEADS * HEAD_QUADS]);
LOCAL_ARRAY(float, factors, [HELD_HEADS]);

// The queries of one work-group.
STRUCT(HeadTile) {
  int row;
  int kv_head;
  int first;
  int count;
};

INLINE HeadTile find_tile(AttentionShape shape, int row, int kv_head) {
  const int group = shape.heads / shape.kv_heads;
  const int skipped = get_group_id(0) * QUERIES;
  const HeadTile tile = {row, kv_head, kv_head * group + skipped, min(QUERIES, group - skipped)};
  return tile;
}

INLINE void load_heads(LOCAL(held), IN(float) input, AttentionShape shape, HeadTile tile) {
  for (int item = get_local_id(0); item < HELD_HEADS * HEAD_QUADS; item += group_lanes) {
    const int index = item / HEAD_QUADS;
    const int head = index < QUERIES
                         ? tile.first + index
                         : shape.heads + (index - QUERIES) * shape.kv_heads + tile.kv_head;
    const bool present = index < QUERIES ? index < tile.count : STORES != 0;
    held[item] = present ? vload4(item % HEAD_QUADS, input + input_offset(shape, tile.row, head))
                         : splat4(0);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

// The cosine and the sine that a pair turns by.
INLINE float2 turn_of(AttentionShape shape, IN(float) frequencies, RowPlace row, int pair) {
  int position = row.position;
  if (ROPE_AXES != 0) {
    const float axis = AT(frequencies, shape.rope_pairs + pair);
    position = axis == 0 ? row.axes.x : axis == 1 ? row.axes.y : row.axes.z;
  }
  const float angle = (position + shape.rope_offset) * AT(frequencies, pair);
  return float2(cos(angle), sin(angle)) * shape.rope_magnitude;
}

// Where a pair's two elements are.
INLINE int2 pair_of(AttentionShape shape, int pair) {
  int2 places;
  places.x = shape.rope_adjacent != 0 ? 2 * pair : pair;
  places.y = places.x + (shape.rope_adjacent != 0 ? 1 : shape.rope_pairs);
  return places;
}

INLINE float2 turn_pair(float first, float second, float2 turn) {
  return float2(MULTIPLY_ADD(first, turn.x, -second * turn.y),
                MULTIPLY_ADD(first, turn.y, second * turn.x));
}

INLINE float query_scale(AttentionShape shape, int position) {
  return shape.scale * (1 + shape.growth_rate * log1p(float(position / shape.growth_period)));
}

// Queries are scaled too. Without `norms_queries`, their norm counts as null.
INLINE void transform_heads(LOCAL(held), LOCAL(factors), AttentionShape shape, RowPlace row,
                            bool norms_queries, HEAD_ARGUMENTS) {
  const int lane = get_local_id(0);
  norms_queries = norms_queries && GIVEN(query_norm);
  if (lane < HELD_HEADS) {
    const bool is_query = lane < QUERIES;
    const bool is_key = lane == HELD_KEY;
    float factor = is_query ? query_scale(shape, row.position) : 1;
    if (is_query ? norms_queries : is_key ? GIVEN(key_norm) : shape.normalizes_values != 0) {
      float4 squares = splat4(0);
      for (int quad = lane * HEAD_QUADS; quad < (lane + 1) * HEAD_QUADS; ++quad) {
        squares = MULTIPLY_ADD(held[quad], held[quad], squares);
      }
      const float epsilon = is_query ? shape.query_epsilon
                            : is_key ? shape.key_epsilon
                                     : shape.value_epsilon;
      factor *= rsqrt(sum_of(squares) / HEAD_WIDTH + epsilon);
    }
    factors[lane] = factor;
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  for (int item = lane; item < HELD_HEADS * HEAD_QUADS; item += group_lanes) {
    const int index = item / HEAD_QUADS;
    float4 weights = splat4(1);
    if (index < QUERIES && norms_queries) {
      weights = vload4(item % HEAD_QUADS, query_norm);
    } else if (index == HELD_KEY && GIVEN(key_norm)) {
      weights = vload4(item % HEAD_QUADS, key_norm);
    }
    held[item] *= factors[index] * weights;
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  for (int pair = lane; pair < shape.rope_pairs; pair += group_lanes) {
    const float2 turn = turn_of(shape, frequencies, row, pair);
    UNROLLED for (int index = 0; index <= HELD_KEY; ++index) {
      const int2 at = index * HEAD_WIDTH + pair_of(shape, pair);
      const float2 turned = turn_pair(LOCAL_FLOAT(held, at.x), LOCAL_FLOAT(held, at.y), turn);
      LOCAL_FLOAT(held, at.x) = turned.x;
      LOCAL_FLOAT(held, at.y) = turned.y;
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

// Stores 32 floats of `held`, rounded as formats/quant/encode.cpp does. A value that is not finite
// makes the scale NaN.
INLINE void store_block(int bits, OUT(uchar) block, LOCAL(held), int first) {
  float extreme = 0;
  bool finite = true;
  ROLLED for (int i = first; i < first + 32; ++i) {
    const float value = LOCAL_FLOAT(held, i);
    extreme = fabs(value) > fabs(extreme) ? value : extreme;
    finite = finite && is_finite(value);
  }
  const float scale = block_scale(bits, extreme);
  vstore_half(finite ? scale : as_float(0x7FC00000u), 0, AS_OUT(half, block));
  ROLLED for (int i = 0; i < 4 * bits; ++i) {
    const uint upper = bits == 8 ? 0 : level_of(bits, scale, LOCAL_FLOAT(held, first + i + 16));
    AT(block, 2 + i) = uchar(level_of(bits, scale, LOCAL_FLOAT(held, first + i)) | upper << 4);
  }
}

// `index` is that of a held head.
INLINE void cache_head(int bits, OUT(uchar) cache, AttentionShape shape, RowPlace row, int kv_head,
                       LOCAL(held), int index) {
  cache += head_offset(bits, shape.kv_heads, row.page, kv_head, row.position % page_slots);
  for (int i = get_local_id(0); i < (bits == 16 ? HEAD_WIDTH : HEAD_WIDTH / 32); i += group_lanes) {
    if (bits == 16) {
      vstore_half(LOCAL_FLOAT(held, index * HEAD_WIDTH + i), i, AS_OUT(half, cache));
    } else {
      store_block(bits, cache + i * BLOCK_BYTES(bits), PASS(held), index * HEAD_WIDTH + 32 * i);
    }
  }
}

INLINE void cache_heads(LOCAL(held), OUT(uchar) keys, OUT(uchar) values, AttentionShape shape,
                        RowPlace row, int kv_head) {
  cache_head(KEY_BITS, keys, shape, row, kv_head, PASS(held), HELD_KEY);
  cache_head(VALUE_BITS, values, shape, row, kv_head, PASS(held), HELD_VALUE);
}

// Queries go back where they were, and any key and value stay in `held`.
INLINE void prepare_tile(LOCAL(held), LOCAL(factors), OUT(float) input, AttentionShape shape,
                         HeadTile tile, RowPlace row, HEAD_ARGUMENTS) {
  load_heads(PASS(held), AS_IN(float, input), shape, tile);
  transform_heads(PASS(held), PASS(factors), shape, row, true, query_norm, key_norm, frequencies);
  for (int item = get_local_id(0); item < tile.count * HEAD_QUADS; item += group_lanes) {
    vstore4(held[item], item % HEAD_QUADS,
            input + input_offset(shape, tile.row, tile.first + item / HEAD_QUADS));
  }
}

// A work-group for each tile of each row. Keys and values go to the cache.
KERNEL(prepare_heads, group_lanes, 1)
(OUT(float) input, OUT(uchar) keys, OUT(uchar) values, IN(int) batch, AttentionShape shape,
 HEAD_ARGUMENTS) {
  LOCAL(held);
  LOCAL(factors);
  const HeadTile tile = find_tile(shape, get_group_id(2), get_group_id(1));
  const RowPlace row = place_of(batch, shape, tile.row);
  prepare_tile(PASS(held), PASS(factors), input, shape, tile, row, query_norm, key_norm,
               frequencies);
  if (get_group_id(0) == 0 && STORES != 0) {
    cache_heads(PASS(held), keys, values, shape, row, tile.kv_head);
  }
}
