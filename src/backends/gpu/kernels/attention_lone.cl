// Attention for segments of one row, a page at a time with a running softmax. Waiting for memory
// sets the pace, so a lane asks for all of its part of a page at once.
//
// A work-group takes QUERIES heads that share a KV head. For scores, 8 neighbouring lanes share a
// key. For sums, a lane takes one quad of the head, and crews of lanes divide the slots. One row is
// too little to fill a device, so its pages are dealt among several work-groups, which
// `merge_splits` joins. A launch has `most_splits` of those for each row, and the spare ones idle.
//
// Under an IndexedMask, a page is gathered from the row's spans, so the others cost nothing.

#define KEY_LANES 8
#define KEYS_AT_ONCE (group_lanes / KEY_LANES)
#define KEY_PASSES (page_slots / KEYS_AT_ONCE)
#define TEAMS (group_lanes / page_slots)
#define CREWS (group_lanes / VALUE_QUADS)
// A split's sums, then its largest score and its total.
#define PARTIAL_QUADS (VALUE_QUADS + 1)

// What a row sees of a page. The other slots may hold anything, and are never read.
typedef struct {
  int first;
  int last;
  int base;                // The head_number of slot 0.
  local const int* heads;  // With spans, that of each slot instead, inverted if it is hidden.
} Slots;

// The positions that a row sees, from `begin` up to `end`, without the rest of its block.
typedef struct {
  int begin;
  int end;
} Extent;

INLINE bool is_seen(Slots seen, int slot) {
  return slot >= seen.first && slot <= seen.last && (SPAN_TOKENS == 0 || seen.heads[slot] >= 0);
}

// In place of a slot that is not seen, it gives one that is safe to read.
INLINE global const uchar* find_head(int bits, global const uchar* cache, Slots seen, int slot) {
  slot = clamp(slot, seen.first, seen.last);
  return SPAN_TOKENS ? cache + (size_t)max(seen.heads[slot], ~seen.heads[slot]) * HEAD_BYTES(bits)
                     : cache + (size_t)seen.base * HEAD_BYTES(bits) + slot * HEAD_BYTES(bits);
}

#if SPAN_TOKENS

// Every row has spans of its own, so each counts as a segment, even in a prompt.
INLINE struct PackedSegment lone_segment(global const int* batch, int first_segment, int row) {
  struct PackedSegment segment = batch_segment(batch, 0);
  for (int index = 1; row < segment.first_row || row >= segment.first_row + segment.rows; ++index) {
    segment = batch_segment(batch, index);
  }
  segment.position += row - segment.first_row;
  segment.first_row = row;
  segment.rows = 1;
  return segment;
}

// Its positions are those of the chosen spans put end to end, with the unfilled one last.
INLINE Extent extent_of(struct AttentionShape shape, int position) {
  const int spans = min(shape.budget, (position + 1) / SPAN_TOKENS);
  const Extent extent = {0, spans * SPAN_TOKENS + (position + 1) % SPAN_TOKENS};
  return extent;
}

// Lists the heads that make up page `index` of that extent.
INLINE void gather_page(local int* heads, global const float* spans, global const int* batch,
                        struct PackedSegment segment, struct AttentionShape shape, int kv_head,
                        int index) {
  barrier(CLK_LOCAL_MEM_FENCE);
  const int slot = get_local_id(0);
  if (slot < page_slots) {
    const int full = (segment.position + 1) / SPAN_TOKENS;
    const int entry = (index * page_slots + slot) / SPAN_TOKENS;
    const bool listed = entry < min(shape.budget, full);
    const int span =
        listed ? convert_int_sat(spans[(size_t)segment.first_row * shape.budget + entry]) : full;
    const bool hidden = listed && (span < 0 || span >= full);
    const int position =
        hidden ? segment.position : min(span * SPAN_TOKENS + slot % SPAN_TOKENS, segment.position);
    const int head =
        head_number(shape.kv_heads, page_of(batch, segment, shape, position / page_slots), kv_head,
                    position % page_slots);
    heads[slot] = hidden ? ~head : head;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

#else

INLINE struct PackedSegment lone_segment(global const int* batch, int first_segment, int index) {
  return batch_segment(batch, first_segment + index);
}

INLINE Extent extent_of(struct AttentionShape shape, int position) {
  const Extent extent = {shape.window > 0 ? max(0, position + 1 - shape.window) : 0, position + 1};
  return extent;
}

#endif

INLINE int splits_for(Extent extent, int most_splits) {
  return min(most_splits, DIVIDE_UP(extent.end - extent.begin, split_slots));
}

// Leaves each lane's share of each score in shares[query][slot][KEY_LANES].
INLINE void score_keys(local float* shares, local const float4* queries, global const uchar* keys,
                       Slots seen) {
  const int lane = get_local_id(0);
  float dots[KEY_PASSES][QUERIES] = {{0}};
  UNROLLED for (int start = 0; start < HEAD_QUADS; start += KEY_LANES) {
    const int quad = start + lane % KEY_LANES;
    if (HEAD_QUADS % KEY_LANES == 0 || quad < HEAD_QUADS) {
      UNROLLED for (int pass = 0; pass < KEY_PASSES; ++pass) {
        const int slot = pass * KEYS_AT_ONCE + lane / KEY_LANES;
        const float4 part = load_cached(KEY_BITS, find_head(KEY_BITS, keys, seen, slot), quad);
        UNROLLED for (int query = 0; query < QUERIES; ++query) {
          dots[pass][query] =
              add_products(dots[pass][query], part, queries[query * HEAD_QUADS + quad]);
        }
      }
    }
  }
  UNROLLED for (int query = 0; query < QUERIES; ++query) {
    UNROLLED for (int pass = 0; pass < KEY_PASSES; ++pass) {
      shares[(query * KEY_PASSES + pass) * group_lanes + lane] = dots[pass][query];
    }
  }
}

// `weights` is [slot][query].
INLINE void sum_values(float4* sums, local const float* weights, global const uchar* values,
                       Slots seen) {
  const int lane = get_local_id(0);
  UNROLLED_BY(16) for (int start = 0; start < page_slots; start += CREWS) {
    const int slot = start + lane / VALUE_QUADS;
    const int read_slot = clamp(slot, seen.first, seen.last);
    const float4 part =
        load_cached(VALUE_BITS, find_head(VALUE_BITS, values, seen, slot), lane % VALUE_QUADS);
    UNROLLED for (int query = 0; query < QUERIES; ++query) {
      const float4 weight = slot == read_slot ? weights[read_slot * QUERIES + query] : 0;
      sums[query] = MULTIPLY_ADD(weight, part, sums[query]);
    }
  }
}

// With `fused`, it does the work of `prepare_heads` too, which saves a launch. That needs the only
// reader of a new key to be the work-group that writes it. Only an IndexedMask has `spans`.
KERNEL(attend_lone, group_lanes, 1)
(ATTENTION_ARGUMENTS, HEAD_ARGUMENTS, global const float* spans, global float4* partials,
 int most_splits, int fused) {
  local Heads held;
  local float4 shares[QUERIES][group_lanes];
  local float4 scores[QUERIES][page_slots / 4];
  local float4 weights[page_slots * QUERIES / 4];
  local float2 softmax[QUERIES];  // The largest score, and what the last page scaled the sums by.
  local int gathered[SPAN_TOKENS ? page_slots : 1];

  const struct PackedSegment segment = lone_segment(batch, first_segment, get_group_id(2));
  const int lane = get_local_id(0);
  const int kv_head = get_group_id(1) / most_splits;
  const int split = get_group_id(1) % most_splits;
  const Extent extent = extent_of(shape, segment.position);
  const int splits = splits_for(extent, most_splits);
  const HeadTile tile = find_tile(shape, segment.first_row, kv_head);
  const RowPlace row = place_of(batch, shape, tile.row);
  const int heads = segment.rows == 1 && split < splits ? tile.count : 0;
  const int begin = extent.begin;
  const int ahead = shape.bidirectional ? segment.later : 0;  // The rest of a block.
  const int end = heads > 0 ? extent.end + (CROSS ? -1 : ahead) : 0;

  struct AttentionShape changes = shape;
  changes.rope_pairs *= fused;
  changes.scale = fused ? shape.scale : 1;
  changes.growth_rate = fused ? shape.growth_rate : 0;
  load_heads(&held, input, shape, tile);
  transform_heads(&held, changes, row, fused ? query_norm : 0, key_norm, frequencies);
  if (fused && STORES && (row.position / page_slots - begin / page_slots) % splits == split) {
    cache_heads(&held, keys, values, shape, row, kv_head);
  }
  if (lane < QUERIES) {
    softmax[lane] = -FLT_MAX;
  }
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);

  // For the softmax, a lane takes one slot of a few queries.
  const int own_slot = lane % page_slots;
  const int first_own = lane / page_slots * (QUERIES / TEAMS);
  float largest[QUERIES / TEAMS];
  float totals[QUERIES / TEAMS] = {0};
  UNROLLED for (int own = 0; own < QUERIES / TEAMS; ++own) {
    largest[own] = -FLT_MAX;
  }
  float4 sums[QUERIES] = {0};

  for (int index = begin / page_slots + split; index * page_slots < end; index += splits) {
#if SPAN_TOKENS
    gather_page(gathered, spans, batch, segment, shape, kv_head, index);
    const int base = 0;
#else
    const int base = head_number(shape.kv_heads, page_of(batch, segment, shape, index), kv_head, 0);
#endif
    const Slots seen = {max(0, begin - index * page_slots),
                        min((int)page_slots, end - index * page_slots) - 1, base, gathered};
    score_keys((local float*)shares, held.quads, keys, seen);
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLLED for (int own = 0; own < QUERIES / TEAMS; ++own) {
      local const float4* parts = shares[first_own + own] + 2 * own_slot;
      ((local float*)scores[first_own + own])[own_slot] =
          is_seen(seen, own_slot) ? sum_of(parts[0] + parts[1]) : -INFINITY;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLLED for (int own = 0; own < QUERIES / TEAMS; ++own) {
      const int query = first_own + own;
      float4 tops = largest[own];
      UNROLLED for (int quad = 0; quad < page_slots / 4; ++quad) {
        tops = fmax(tops, scores[query][quad]);
      }
      const float top = largest_of(tops);
      const float rescale = exp(largest[own] - top);
      const float weight = exp(((local float*)scores[query])[own_slot] - top);
      ((local float*)weights)[own_slot * QUERIES + query] = weight;
      totals[own] = MULTIPLY_ADD(totals[own], rescale, weight);
      largest[own] = top;
      if (own_slot == 0) {
        softmax[query] = (float2)(top, rescale);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLLED for (int query = 0; query < QUERIES; ++query) {
      sums[query] *= softmax[query].y;
    }
    sum_values(sums, (local float*)weights, values, seen);
  }

  UNROLLED for (int query = 0; query < QUERIES; ++query) {
    shares[query][lane] = sums[query];
  }
  UNROLLED for (int own = 0; own < QUERIES / TEAMS; ++own) {
    ((local float*)scores[first_own + own])[own_slot] = totals[own];
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  for (int item = lane; item < heads * VALUE_QUADS; item += group_lanes) {
    const int query = item / VALUE_QUADS;
    const int quad = item % VALUE_QUADS;
    float4 sum = 0;
    float4 total = 0;
    UNROLLED for (int crew = 0; crew < CREWS; ++crew) {
      sum += shares[query][crew * VALUE_QUADS + quad];
    }
    UNROLLED for (int slots = 0; slots < page_slots / 4; ++slots) {
      total += scores[query][slots];
    }
    if (splits == 1) {
      store_output(
          shape, input, output, segment.first_row, tile.first + query, quad,
          sum / (sum_of(total) + sink_weight(sinks, tile.first + query, softmax[query].x)));
    } else {
      global float4* partial =
          partials + ((get_group_id(2) * shape.heads + tile.first + query) * most_splits + split) *
                         PARTIAL_QUADS;
      partial[quad] = sum;
      if (quad == 0) {
        partial[VALUE_QUADS] = (float4)(softmax[query].x, sum_of(total), 0, 0);
      }
    }
  }
}

// A lane for each quad of each head of a segment.
KERNEL(merge_splits, group_lanes, 1)
(global const float* input, global float4* output, global const float4* partials,
 global const int* batch, const struct AttentionShape shape, int first_segment,
 global const float* sinks, int most_splits) {
  const struct PackedSegment segment = lone_segment(batch, first_segment, get_group_id(1));
  const int head = get_global_id(0) / VALUE_QUADS;
  const int quad = get_global_id(0) % VALUE_QUADS;
  const int splits = splits_for(extent_of(shape, segment.position), most_splits);
  if (segment.rows != 1 || splits == 1 || head >= shape.heads) {
    return;
  }
  partials += (get_group_id(1) * shape.heads + head) * most_splits * PARTIAL_QUADS;
  float top = -FLT_MAX;
  UNROLLED_BY(8) for (int split = 0; split < splits; ++split) {
    top = fmax(top, partials[split * PARTIAL_QUADS + VALUE_QUADS].x);
  }
  float4 sum = 0;
  float total = 0;
  UNROLLED_BY(8) for (int split = 0; split < splits; ++split) {
    const float4 summary = partials[split * PARTIAL_QUADS + VALUE_QUADS];
    const float weight = exp(summary.x - top);
    sum += weight * partials[split * PARTIAL_QUADS + quad];
    total += weight * summary.y;
  }
  store_output(shape, input, output, segment.first_row, head, quad,
               sum / (total + sink_weight(sinks, head, top)));
}
