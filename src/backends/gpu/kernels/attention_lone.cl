// Attention for segments of one row, a page at a time with a running softmax. Waiting for memory
// sets the pace, so a lane asks for all of its part of a page at once.
//
// A work-group takes QUERIES heads that share a KV head. For scores, 8 neighbouring lanes share a
// key. For sums, a lane takes one quad of the head, and crews of lanes divide the slots. A row's
// pages are dealt among splits, which `merge_splits` joins. A launch has `most_splits` of those for
// each row, and the spare ones idle.
//
// Under an IndexedMask, a page is gathered from the row's spans, so the others cost nothing.

#define KEY_LANES 8
#define KEYS_AT_ONCE (group_lanes / KEY_LANES)
#define KEY_PASSES (page_slots / KEYS_AT_ONCE)
#define TEAMS (group_lanes / page_slots)
#define CREWS (group_lanes / VALUE_QUADS)
#define VALUES_AT_ONCE (CREWS > 4 ? DIVIDE_UP(page_slots, CREWS) : 16)

LOCAL_ARRAY(float4, shares, [QUERIES * group_lanes]);
LOCAL_ARRAY(float4, scores, [QUERIES * page_slots / 4]);
LOCAL_ARRAY(float4, weights, [page_slots * QUERIES / 4]);  // By slot, then query.
// The largest score, and what the last page scaled the sums by.
LOCAL_ARRAY(float2, softmax, [QUERIES]);
// With spans, the head_number of each slot, inverted if it is hidden.
LOCAL_ARRAY(int, gathered, [SPAN_TOKENS != 0 ? page_slots : 1]);

// What a row sees of a page. The other slots may hold anything, and are never read.
STRUCT(Slots) {
  int first;
  int last;
  int base;  // The head_number of slot 0, unless the page is gathered.
};

INLINE bool is_seen(LOCAL(gathered), Slots seen, int slot) {
  return slot >= seen.first && slot <= seen.last && (SPAN_TOKENS == 0 || gathered[slot] >= 0);
}

// In place of a slot that is not seen, it gives one that is safe to read.
INLINE IN(uchar) find_head(int bits, IN(uchar) cache, LOCAL(gathered), Slots seen, int slot) {
  slot = clamp(slot, seen.first, seen.last);
  return SPAN_TOKENS != 0 ? cache + size_t(max(gathered[slot], ~gathered[slot])) * HEAD_BYTES(bits)
                          : cache + size_t(seen.base) * HEAD_BYTES(bits) + slot * HEAD_BYTES(bits);
}

#if SPAN_TOKENS

// Every row has spans of its own, so each counts as a segment, even in a prompt.
INLINE PackedSegment lone_segment(IN(int) batch, int first_segment, int row) {
  PackedSegment segment = batch_segment(batch, 0);
  for (int index = 1; row < segment.first_row || row >= segment.first_row + segment.rows; ++index) {
    segment = batch_segment(batch, index);
  }
  segment.position += row - segment.first_row;
  segment.first_row = row;
  segment.rows = 1;
  return segment;
}

// Its positions are those of the chosen spans put end to end, with the unfilled one last.
INLINE Extent extent_of(AttentionShape shape, int position) {
  const int spans = min(shape.budget, (position + 1) / SPAN_TOKENS);
  const Extent extent = {0, spans * SPAN_TOKENS + (position + 1) % SPAN_TOKENS};
  return extent;
}

// Lists the heads that make up page `index` of that extent.
INLINE void gather_page(LOCAL(gathered), IN(float) spans, IN(int) batch, PackedSegment segment,
                        AttentionShape shape, int kv_head, int index) {
  barrier(CLK_LOCAL_MEM_FENCE);
  const int slot = get_local_id(0);
  if (slot < page_slots) {
    const int full = (segment.position + 1) / SPAN_TOKENS;
    const int entry = (index * page_slots + slot) / SPAN_TOKENS;
    const bool listed = entry < min(shape.budget, full);
    const int span =
        listed ? convert_int_sat(AT(spans, size_t(segment.first_row) * shape.budget + entry))
               : full;
    const bool hidden = listed && (span < 0 || span >= full);
    const int position =
        hidden ? segment.position : min(span * SPAN_TOKENS + slot % SPAN_TOKENS, segment.position);
    const int head =
        head_number(shape.kv_heads, page_of(batch, segment, shape, position / page_slots), kv_head,
                    position % page_slots);
    gathered[slot] = hidden ? ~head : head;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

#else

INLINE PackedSegment lone_segment(IN(int) batch, int first_segment, int index) {
  return batch_segment(batch, first_segment + index);
}

INLINE Extent extent_of(AttentionShape shape, int position) {
  return causal_extent(shape, position);
}

#endif

INLINE int splits_for(Extent extent, int most_splits) {
  return min(most_splits, DIVIDE_UP(extent.end - extent.begin, split_slots));
}

// Leaves each lane's share of each score in shares[query][slot][KEY_LANES].
INLINE void score_keys(LOCAL(shares), LOCAL(held), IN(uchar) keys, LOCAL(gathered), Slots seen) {
  const int lane = get_local_id(0);
  float dots[KEY_PASSES][QUERIES];
  UNROLLED for (int item = 0; item < KEY_PASSES * QUERIES; ++item) {
    dots[item / QUERIES][item % QUERIES] = 0;
  }
  UNROLLED for (int start = 0; start < HEAD_QUADS; start += KEY_LANES) {
    const int quad = start + lane % KEY_LANES;
    if (HEAD_QUADS % KEY_LANES == 0 || quad < HEAD_QUADS) {
      UNROLLED for (int pass = 0; pass < KEY_PASSES; ++pass) {
        const int slot = pass * KEYS_AT_ONCE + lane / KEY_LANES;
        const float4 part =
            load_cached(KEY_BITS, find_head(KEY_BITS, keys, PASS(gathered), seen, slot), quad);
        UNROLLED for (int query = 0; query < QUERIES; ++query) {
          dots[pass][query] =
              add_products(dots[pass][query], part, held[query * HEAD_QUADS + quad]);
        }
      }
    }
  }
  UNROLLED for (int query = 0; query < QUERIES; ++query) {
    UNROLLED for (int pass = 0; pass < KEY_PASSES; ++pass) {
      LOCAL_FLOAT(shares, (query * KEY_PASSES + pass) * group_lanes + lane) = dots[pass][query];
    }
  }
}

INLINE void sum_values(INOUT float4 sums[QUERIES], LOCAL(weights), IN(uchar) values,
                       LOCAL(gathered), Slots seen) {
  const int lane = get_local_id(0);
  ROLLED for (int start = 0; start < page_slots; start += CREWS * VALUES_AT_ONCE) {
    const int first = start + lane / VALUE_QUADS;
    float4 parts[VALUES_AT_ONCE];
    UNROLLED for (int own = 0; own < VALUES_AT_ONCE; ++own) {
      IN(uchar) head = find_head(VALUE_BITS, values, PASS(gathered), seen, first + own * CREWS);
      parts[own] = load_cached(VALUE_BITS, head, lane % VALUE_QUADS);
    }
    UNROLLED for (int own = 0; own < VALUES_AT_ONCE; ++own) {
      const int slot = first + own * CREWS;
      const int read_slot = clamp(slot, seen.first, seen.last);
      UNROLLED for (int query = 0; query < QUERIES; ++query) {
        const float weight =
            slot == read_slot ? LOCAL_FLOAT(weights, read_slot * QUERIES + query) : 0;
        sums[query] = MULTIPLY_ADD(splat4(weight), parts[own], sums[query]);
      }
    }
  }
}

// With `fused`, it does the work of `prepare_heads` too, which saves a launch. That needs the only
// reader of a new key to be the work-group that writes it, and OpenCL, in which an IN sees that
// store. Only an IndexedMask has `spans`.
KERNEL(attend_lone, group_lanes, 1)
(IN(float) input, OUT(uchar) keys, OUT(uchar) values, OUT(float4) output, IN(int) batch,
 AttentionShape shape, int first_segment, IN(float) sinks, HEAD_ARGUMENTS, IN(float) spans,
 COHERENT(float4) partials, int most_splits, int fused) {
  LOCAL(held);
  LOCAL(squares);
  LOCAL(shares);
  LOCAL(scores);
  LOCAL(weights);
  LOCAL(softmax);
  LOCAL(gathered);

  const PackedSegment segment = lone_segment(batch, first_segment, get_group_id(2));
  const int lane = get_local_id(0);
  const int kv_head = get_group_id(1) / most_splits;
  const int split = get_group_id(1) % most_splits;
  const Extent extent = extent_of(shape, segment.position);
  const int splits = splits_for(extent, most_splits);
  const HeadTile tile = find_tile(shape, segment.first_row, kv_head);
  const RowPlace row = place_of(batch, shape, tile.row);
  const int heads = segment.rows == 1 && split < splits ? tile.count : 0;
  const int begin = extent.begin;
  const int ahead = shape.bidirectional != 0 ? segment.later : 0;  // The rest of a block.
  const int end = heads > 0 ? extent.end + (CROSS != 0 ? -1 : ahead) : 0;

  const RawHeads raw =
      request_heads(input, shape, tile, fused == 0, query_norm, key_norm, frequencies);
  transform_heads(PASS(held), PASS(squares), raw, shape, row, query_norm, key_norm, frequencies);
  if (fused != 0 && STORES != 0 &&
      (row.position / page_slots - begin / page_slots) % splits == split) {
    cache_heads(PASS(held), keys, values, shape, row, kv_head);
  }
  if (lane < QUERIES) {
    softmax[lane] = splat2(-FLT_MAX);
  }
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);

  // For the softmax, a lane takes one slot of a few queries.
  const int own_slot = lane % page_slots;
  const int first_own = lane / page_slots * (QUERIES / TEAMS);
  float largest[QUERIES / TEAMS];
  float totals[QUERIES / TEAMS];
  UNROLLED for (int own = 0; own < QUERIES / TEAMS; ++own) {
    largest[own] = -FLT_MAX;
    totals[own] = 0;
  }
  float4 sums[QUERIES];
  UNROLLED for (int query = 0; query < QUERIES; ++query) {
    sums[query] = splat4(0);
  }

  for (int index = begin / page_slots + split; index * page_slots < end; index += splits) {
#if SPAN_TOKENS
    gather_page(PASS(gathered), spans, batch, segment, shape, kv_head, index);
    const int base = 0;
#else
    const int base = head_number(shape.kv_heads, page_of(batch, segment, shape, index), kv_head, 0);
#endif
    const Slots seen = {max(0, begin - index * page_slots),
                        min(int(page_slots), end - index * page_slots) - 1, base};
    score_keys(PASS(shares), PASS(held), AS_IN(uchar, keys), PASS(gathered), seen);
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLLED for (int own = 0; own < QUERIES / TEAMS; ++own) {
      const int part = (first_own + own) * group_lanes + 2 * own_slot;
      LOCAL_FLOAT(scores, (first_own + own) * page_slots + own_slot) =
          is_seen(PASS(gathered), seen, own_slot) ? sum_of(shares[part] + shares[part + 1])
                                                  : -INFINITY;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLLED for (int own = 0; own < QUERIES / TEAMS; ++own) {
      const int query = first_own + own;
      float4 tops = splat4(largest[own]);
      UNROLLED for (int quad = 0; quad < page_slots / 4; ++quad) {
        tops = fmax(tops, scores[query * page_slots / 4 + quad]);
      }
      const float top = largest_of(tops);
      const float rescale = exp(largest[own] - top);
      const float weight = exp(LOCAL_FLOAT(scores, query * page_slots + own_slot) - top);
      LOCAL_FLOAT(weights, own_slot * QUERIES + query) = weight;
      totals[own] = MULTIPLY_ADD(totals[own], rescale, weight);
      largest[own] = top;
      if (own_slot == 0) {
        softmax[query] = float2(top, rescale);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLLED for (int query = 0; query < QUERIES; ++query) {
      sums[query] *= softmax[query].y;
    }
    sum_values(sums, PASS(weights), AS_IN(uchar, values), PASS(gathered), seen);
  }

  UNROLLED for (int query = 0; query < QUERIES; ++query) {
    shares[query * group_lanes + lane] = sums[query];
  }
  UNROLLED for (int own = 0; own < QUERIES / TEAMS; ++own) {
    LOCAL_FLOAT(scores, (first_own + own) * page_slots + own_slot) = totals[own];
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  for (int item = lane; item < heads * VALUE_QUADS; item += group_lanes) {
    const int query = item / VALUE_QUADS;
    const int quad = item % VALUE_QUADS;
    float4 sum = splat4(0);
    float4 total = splat4(0);
    UNROLLED for (int crew = 0; crew < CREWS; ++crew) {
      sum += shares[query * group_lanes + crew * VALUE_QUADS + quad];
    }
    UNROLLED for (int slots = 0; slots < page_slots / 4; ++slots) {
      total += scores[query * page_slots / 4 + slots];
    }
    const Result result = {softmax[query].x, sum_of(total), sum};
    const int head = tile.first + query;
    if (splits == 1) {
      store_output(shape, input, output, tile.row, head, quad, mean_of(result, sinks, head));
    } else {
      store_partial(partials + (get_group_id(2) * shape.heads + head) * most_splits * PARTIAL_QUADS,
                    split, quad, result);
    }
  }
}

// A lane for each quad of each head of a segment.
KERNEL(merge_splits, group_lanes, 1)
(IN(float) input, OUT(float4) output, COHERENT(float4) partials, IN(int) batch,
 AttentionShape shape, int first_segment, IN(float) sinks, int most_splits) {
  const PackedSegment segment = lone_segment(batch, first_segment, get_group_id(1));
  const int head = get_global_id(0) / VALUE_QUADS;
  const int quad = get_global_id(0) % VALUE_QUADS;
  const int splits = splits_for(extent_of(shape, segment.position), most_splits);
  if (segment.rows != 1 || splits == 1 || head >= shape.heads) {
    return;
  }
  partials += (get_group_id(1) * shape.heads + head) * most_splits * PARTIAL_QUADS;
  store_output(shape, input, output, segment.first_row, head, quad,
               mean_of(merge_partials(partials, splits, quad), sinks, head));
}
