// Normalises and rotates one row's heads: up to QUERIES queries, then the key and the value that
// they share. A work-group holds them in local memory, so that each angle is worked out once. All
// that it reads is requested at the start, so it waits for memory only once. NORMS is 0 if no head
// has a norm. The results' bits depend on neither QUERIES nor HEAD_LANES.

#ifndef HEAD_LANES
#define HEAD_LANES group_lanes
#endif
#define HELD_HEADS (QUERIES + 2)
// The norms may be null. With ROPE_AXES, each pair's axis follows the frequencies.
#define HEAD_ARGUMENTS IN(float) query_norm, IN(float) key_norm, IN(float) frequencies

#define HELD_KEY QUERIES
#define HELD_VALUE (QUERIES + 1)

#define OWN_HELD DIVIDE_UP(HELD_HEADS* HEAD_QUADS, HEAD_LANES)
#define OWN_PAIRS DIVIDE_UP(HEAD_WIDTH / 2, HEAD_LANES)

LOCAL_ARRAY(float4, held, [HELD_HEADS * HEAD_QUADS]);
LOCAL_ARRAY(float4, squares, [HELD_HEADS * 2]);  // Each head's, in eight shares.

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

// A pair's frequency and axis.
INLINE float2 rate_of(AttentionShape shape, IN(float) frequencies, int pair) {
  return float2(AT(frequencies, pair),
                ROPE_AXES != 0 ? AT(frequencies, shape.rope_pairs + pair) : 0.0f);
}

// A lane's share of a tile's heads, of their norms' weights, and of RoPE's rates.
STRUCT(RawHeads) {
  float4 quads[OWN_HELD];
  float4 weights[OWN_HELD];
  float2 rates[OWN_PAIRS];
  bool prepared;  // The queries are already as they should be.
};

// The lane's item of that number, among a work-group's quads or pairs.
INLINE int own_item(int own) {
  return own * HEAD_LANES + get_local_id(0);
}

INLINE RawHeads request_heads(IN(float) input, AttentionShape shape, HeadTile tile, bool prepared,
                              HEAD_ARGUMENTS) {
  RawHeads raw;
  raw.prepared = prepared;
  UNROLLED for (int own = 0; own < OWN_HELD; ++own) {
    const int index = own_item(own) / HEAD_QUADS;
    const int quad = own_item(own) % HEAD_QUADS;
    const int head = index < QUERIES
                         ? tile.first + index
                         : shape.heads + (index - QUERIES) * shape.kv_heads + tile.kv_head;
    const bool present = index < QUERIES ? index < tile.count : STORES != 0 && index < HELD_HEADS;
    raw.quads[own] = present ? load_input(input, shape, tile.row, head, quad) : splat4(0);
    IN(float) norm = index < QUERIES ? query_norm : key_norm;
    const bool weighs = NORMS != 0 && (index < QUERIES ? !prepared : index == HELD_KEY);
    raw.weights[own] = weighs && GIVEN(norm) ? AT(AS_IN(float4, norm), quad) : splat4(1);
  }
  UNROLLED for (int own = 0; own < OWN_PAIRS; ++own) {
    raw.rates[own] =
        own_item(own) < shape.rope_pairs ? rate_of(shape, frequencies, own_item(own)) : splat2(0);
  }
  return raw;
}

// The cosine and the sine that a pair turns by.
INLINE float2 turn_of(AttentionShape shape, RowPlace row, float2 rate) {
  const int place = rate.y == 0 ? row.axes.x : rate.y == 1 ? row.axes.y : row.axes.z;
  const float angle = ((ROPE_AXES != 0 ? place : row.position) + shape.rope_offset) * rate.x;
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

INLINE void sum_squares(LOCAL(held), LOCAL(squares), RawHeads raw) {
  UNROLLED for (int own = 0; own < OWN_HELD; ++own) {
    if (own_item(own) < HELD_HEADS * HEAD_QUADS) {
      held[own_item(own)] = raw.quads[own];
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int share = get_local_id(0); share < 8 * HELD_HEADS; share += HEAD_LANES) {
    float4 sum = splat4(0);
    UNROLLED for (int first = 0; first < HEAD_QUADS; first += 8) {
      const int quad = first + share % 8;
      const float4 part = quad < HEAD_QUADS ? held[share / 8 * HEAD_QUADS + quad] : splat4(0);
      sum = MULTIPLY_ADD(part, part, sum);
    }
    LOCAL_FLOAT(squares, share) = sum_of(sum);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

// What the norm of a held head divides it by, inverted.
INLINE float norm_factor(LOCAL(squares), AttentionShape shape, int index, HEAD_ARGUMENTS) {
  const bool is_query = index < QUERIES;
  const bool is_key = index == HELD_KEY;
  const bool norms = is_query ? GIVEN(query_norm)
                     : is_key ? GIVEN(key_norm)
                              : shape.normalizes_values != 0;
  const float epsilon = is_query ? shape.query_epsilon
                        : is_key ? shape.key_epsilon
                                 : shape.value_epsilon;
  return NORMS != 0 && norms
             ? rsqrt(sum_of(squares[2 * index] + squares[2 * index + 1]) / HEAD_WIDTH + epsilon)
             : 1;
}

// Leaves the heads in `held`, with the queries scaled too.
INLINE void transform_heads(LOCAL(held), LOCAL(squares), RawHeads raw, AttentionShape shape,
                            RowPlace row, HEAD_ARGUMENTS) {
#if NORMS
  sum_squares(PASS(held), PASS(squares), raw);
#endif
  float scale = shape.scale;
  if (shape.growth_rate != 0) {
    scale *= 1 + shape.growth_rate * log1p(float(row.position / shape.growth_period));
  }
  UNROLLED for (int own = 0; own < OWN_HELD; ++own) {
    const int index = own_item(own) / HEAD_QUADS;
    if (index < HELD_HEADS) {
      float factor = norm_factor(PASS(squares), shape, index, query_norm, key_norm, frequencies);
      factor = index >= QUERIES ? factor : raw.prepared ? 1 : factor * scale;
      held[own_item(own)] = raw.quads[own] * (factor * raw.weights[own]);
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  UNROLLED for (int own = 0; own < OWN_PAIRS; ++own) {
    if (own_item(own) < shape.rope_pairs) {
      const float2 turn = turn_of(shape, row, raw.rates[own]);
      UNROLLED for (int index = 0; index <= HELD_KEY; ++index) {
        const int2 at = index * HEAD_WIDTH + pair_of(shape, own_item(own));
        const float2 turned = turn_pair(LOCAL_FLOAT(held, at.x), LOCAL_FLOAT(held, at.y), turn);
        if (index == HELD_KEY || !raw.prepared) {
          LOCAL_FLOAT(held, at.x) = turned.x;
          LOCAL_FLOAT(held, at.y) = turned.y;
        }
      }
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

// The scale of the block that a held quad lies in, as formats/quant/encode.cpp chooses it. A value
// that is not finite makes it NaN.
INLINE float block_scale(int bits, LOCAL(held), int quad) {
  float extreme = 0;
  uint largest = 0;
  UNROLLED_BY(8) for (int i = 0; i < 32; ++i) {
    const float value = LOCAL_FLOAT(held, quad / 8 * 32 + i);
    extreme = fabs(value) > fabs(extreme) ? value : extreme;
    largest = max(largest, as_uint(value) & 0x7FFFFFFFu);
  }
  return largest >= 0x7F800000u ? as_float(0x7FC00000u)
         : bits == 8            ? fabs(extreme) / 127
                                : extreme / -8;
}

// `index` is that of a held head.
INLINE void cache_head(int bits, OUT(uchar) cache, AttentionShape shape, RowPlace row, int kv_head,
                       LOCAL(held), int index) {
  cache += head_offset(bits, shape.kv_heads, row.page, kv_head, row.position % page_slots);
  for (int quad = get_local_id(0); quad < HEAD_QUADS; quad += HEAD_LANES) {
    const int source = index * HEAD_QUADS + quad;
    if (bits == 16) {
      store_halves(held[source], quad, cache);
    } else if (quad % 8 < bits) {
      const float scale = block_scale(bits, PASS(held), source);
      const uint word = bits == 8 ? encode_levels(8, scale, held[source])
                                  : encode_levels(4, scale, held[source]) |
                                        encode_levels(4, scale, held[source + 4]) << 4;
      OUT(uchar) block = cache + quad / 8 * BLOCK_BYTES(bits);
      UNROLLED for (int byte = 0; byte < 4; ++byte) {
        AT(block, 2 + quad % 8 * 4 + byte) = uchar(word >> 8 * byte);
      }
      if (quad % 8 == 0) {
        vstore_half(scale, 0, AS_OUT(half, block));
      }
    }
  }
}

INLINE void cache_heads(LOCAL(held), OUT(uchar) keys, OUT(uchar) values, AttentionShape shape,
                        RowPlace row, int kv_head) {
  cache_head(KEY_BITS, keys, shape, row, kv_head, PASS(held), HELD_KEY);
  cache_head(VALUE_BITS, values, shape, row, kv_head, PASS(held), HELD_VALUE);
}

// Queries go back where they were, and any key and value stay in `held`.
INLINE void prepare_tile(LOCAL(held), LOCAL(squares), OUT(float) input, AttentionShape shape,
                         HeadTile tile, RowPlace row, HEAD_ARGUMENTS) {
  const RawHeads raw =
      request_heads(AS_IN(float, input), shape, tile, false, query_norm, key_norm, frequencies);
  transform_heads(PASS(held), PASS(squares), raw, shape, row, query_norm, key_norm, frequencies);
  for (int item = get_local_id(0); item < tile.count * HEAD_QUADS; item += HEAD_LANES) {
    OUT(float) head = input + input_offset(shape, tile.row, tile.first + item / HEAD_QUADS);
    if (ALIGNED_ROWS != 0) {
      AT(AS_OUT(float4, head), item % HEAD_QUADS) = held[item];
    } else {
      vstore4(held[item], item % HEAD_QUADS, head);
    }
  }
}

// A work-group for each tile of each row. Keys and values go to the cache.
KERNEL(prepare_heads, HEAD_LANES, 1)
(OUT(float) input, OUT(uchar) keys, OUT(uchar) values, IN(int) batch, AttentionShape shape,
 HEAD_ARGUMENTS) {
  LOCAL(held);
  LOCAL(squares);
  const HeadTile tile = find_tile(shape, get_group_id(2), get_group_id(1));
  const RowPlace row = place_of(batch, shape, tile.row);
  prepare_tile(PASS(held), PASS(squares), input, shape, tile, row, query_norm, key_norm,
               frequencies);
  if (get_group_id(0) == 0 && STORES != 0) {
    cache_heads(PASS(held), keys, values, shape, row, tile.kv_head);
  }
}
