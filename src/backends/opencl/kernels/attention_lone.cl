// Attention for segments of one row, a page at a time with a running softmax. Waiting for memory
// sets the pace, so a lane asks for all of its part of a page at once.
//
// A work-group takes QUERIES heads that share a KV head. For scores, 8 neighbouring lanes share a
// key. For sums, a lane takes one quad of the head, and crews of lanes divide the slots. One row is
// too little to fill a device, so its pages are dealt among several work-groups, which
// `merge_splits` joins. A launch has `most_splits` of those for each row, and the spare ones idle.

#define KEY_LANES 8
#define KEYS_AT_ONCE (group_lanes / KEY_LANES)
#define KEY_PASSES (page_slots / KEYS_AT_ONCE)
#define TEAMS (group_lanes / page_slots)
#define CREWS (group_lanes / HEAD_QUADS)
// A split's sums, then its largest score and its total.
#define PARTIAL_QUADS (HEAD_QUADS + 1)

// The slots of a page that a row sees. The others may hold anything, and are never read.
typedef struct {
  int first;
  int last;
} Slots;

INLINE int first_seen(struct AttentionShape shape, int position) {
  return shape.window > 0 ? max(0, position + 1 - shape.window) : 0;
}

INLINE int splits_for(struct AttentionShape shape, int position, int most_splits) {
  return min(most_splits, DIVIDE_UP(position + 1 - first_seen(shape, position), split_slots));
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
        const int slot = clamp(pass * KEYS_AT_ONCE + lane / KEY_LANES, seen.first, seen.last);
        const float4 part = load_cached(KEY_BITS, keys + slot * HEAD_BYTES(KEY_BITS), quad);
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
  _Pragma("unroll 16") for (int start = 0; start < page_slots; start += CREWS) {
    const int slot = start + lane / HEAD_QUADS;
    const int read_slot = clamp(slot, seen.first, seen.last);
    const float4 part =
        load_cached(VALUE_BITS, values + read_slot * HEAD_BYTES(VALUE_BITS), lane % HEAD_QUADS);
    UNROLLED for (int query = 0; query < QUERIES; ++query) {
      const float4 weight = slot == read_slot ? weights[read_slot * QUERIES + query] : 0;
      sums[query] = MULTIPLY_ADD(weight, part, sums[query]);
    }
  }
}

// With `fused`, it does the work of `prepare_heads` too, which saves a launch. That needs the only
// reader of a new key to be the work-group that writes it.
kernel WORK_GROUP(group_lanes, 1) void attend_lone(ATTENTION_ARGUMENTS, HEAD_ARGUMENTS,
                                                   global float4* partials, int most_splits,
                                                   int fused) {
  local Heads held;
  local float4 shares[QUERIES][group_lanes];
  local float4 scores[QUERIES][page_slots / 4];
  local float4 weights[page_slots * QUERIES / 4];
  local float2 softmax[QUERIES];  // The largest score, and what the last page scaled the sums by.

  const struct PackedSegment segment = batch_segment(batch, first_segment + get_group_id(2));
  const int lane = get_local_id(0);
  const int kv_head = get_group_id(1) / most_splits;
  const int split = get_group_id(1) % most_splits;
  const int splits = splits_for(shape, segment.position, most_splits);
  const HeadTile tile = find_tile(shape, segment.first_row, kv_head);
  const RowPlace row = place_of(batch, shape, tile.row);
  const int heads = segment.rows == 1 && split < splits ? tile.count : 0;
  const int begin = first_seen(shape, segment.position);
  const int ahead = shape.bidirectional ? segment.later : 0;  // The rest of a block.
  const int end = heads > 0 ? segment.position + (CROSS ? 0 : 1 + ahead) : 0;

  struct AttentionShape changes = shape;
  changes.rope_pairs *= fused;
  changes.scale = fused ? shape.scale : 1;
  changes.growth_rate = fused ? shape.growth_rate : 0;
  load_heads(&held, input, shape, tile);
  transform_heads(&held, changes, row.position, fused ? query_norm : 0, key_norm, frequencies);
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
    const int page = page_of(batch, segment, shape, index);
    const Slots seen = {max(0, begin - index * page_slots),
                        min((int)page_slots, end - index * page_slots) - 1};
    score_keys((local float*)shares, held.quads,
               keys + head_offset(KEY_BITS, shape.kv_heads, page, kv_head, 0), seen);
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLLED for (int own = 0; own < QUERIES / TEAMS; ++own) {
      local const float4* parts = shares[first_own + own] + 2 * own_slot;
      ((local float*)scores[first_own + own])[own_slot] =
          own_slot >= seen.first && own_slot <= seen.last ? sum_of(parts[0] + parts[1]) : -INFINITY;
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
    sum_values(sums, (local float*)weights,
               values + head_offset(VALUE_BITS, shape.kv_heads, page, kv_head, 0), seen);
  }

  UNROLLED for (int query = 0; query < QUERIES; ++query) {
    shares[query][lane] = sums[query];
  }
  UNROLLED for (int own = 0; own < QUERIES / TEAMS; ++own) {
    ((local float*)scores[first_own + own])[own_slot] = totals[own];
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  for (int item = lane; item < heads * HEAD_QUADS; item += group_lanes) {
    const int query = item / HEAD_QUADS;
    const int quad = item % HEAD_QUADS;
    float4 sum = 0;
    float4 total = 0;
    UNROLLED for (int crew = 0; crew < CREWS; ++crew) {
      sum += shares[query][crew * HEAD_QUADS + quad];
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
        partial[HEAD_QUADS] = (float4)(softmax[query].x, sum_of(total), 0, 0);
      }
    }
  }
}

// A lane for each quad of each head of a segment.
kernel WORK_GROUP(group_lanes,
                  1) void merge_splits(global const float* input, global float4* output,
                                       global const float4* partials, global const int* batch,
                                       const struct AttentionShape shape, int first_segment,
                                       global const float* sinks, int most_splits) {
  const struct PackedSegment segment = batch_segment(batch, first_segment + get_group_id(1));
  const int head = get_global_id(0) / HEAD_QUADS;
  const int quad = get_global_id(0) % HEAD_QUADS;
  const int splits = splits_for(shape, segment.position, most_splits);
  if (segment.rows != 1 || splits == 1 || head >= shape.heads) {
    return;
  }
  partials += (get_group_id(1) * shape.heads + head) * most_splits * PARTIAL_QUADS;
  float top = -FLT_MAX;
  _Pragma("unroll 8") for (int split = 0; split < splits; ++split) {
    top = fmax(top, partials[split * PARTIAL_QUADS + HEAD_QUADS].x);
  }
  float4 sum = 0;
  float total = 0;
  _Pragma("unroll 8") for (int split = 0; split < splits; ++split) {
    const float4 summary = partials[split * PARTIAL_QUADS + HEAD_QUADS];
    const float weight = exp(summary.x - top);
    sum += weight * partials[split * PARTIAL_QUADS + quad];
    total += weight * summary.y;
  }
  store_output(shape, input, output, segment.first_row, head, quad,
               sum / (total + sink_weight(sinks, head, top)));
}
