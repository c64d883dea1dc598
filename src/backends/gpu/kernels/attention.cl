// Attention a page at a time, with a running softmax, so that scores never leave local memory.
//
// A work-group takes QUERIES queries that share a KV head: a segment's rows, each with the heads of
// its group. So a key or value is read once for all of them. For scores, a lane takes one slot of
// the page; for sums, one quad of the head. Segments of one row are left to
// attention_lone.cl.

#define TEAMS (group_lanes / page_slots)
#define SCORED (QUERIES / TEAMS)
#define CREWS (group_lanes / VALUE_QUADS)
#define SUMMED DIVIDE_UP(QUERIES, CREWS)

LOCAL_ARRAY(float4, queries, [QUERIES][HEAD_QUADS]);
LOCAL_ARRAY(float, scores, [QUERIES][page_slots + 1]);
LOCAL_ARRAY(float, largest, [QUERIES]);
LOCAL_ARRAY(float, rescale, [QUERIES]);

KERNEL(attend, group_lanes, 1)
(IN(float) input, IN(uchar) keys, IN(uchar) values, OUT(float4) output, IN(int) batch,
 AttentionShape shape, int first_segment, IN(float) sinks) {
  LOCAL(queries);
  LOCAL(scores);
  LOCAL(largest);
  LOCAL(rescale);

  const PackedSegment segment = batch_segment(batch, first_segment + get_group_id(2));
  const int group = shape.heads / shape.kv_heads;
  const int first = get_group_id(1) * QUERIES;
  const int last = min(first + QUERIES, segment.rows * group) - 1;
  const bool idle = segment.rows == 1 || last < first;
  const int lane = get_local_id(0);
  const int kv_head = get_group_id(0);
  const int begin = prompt_extent(batch, shape, segment, min(first, last) / group).begin;
  const int end = prompt_extent(batch, shape, segment, last / group).end;

  for (int item = lane; !idle && item < QUERIES * HEAD_QUADS; item += group_lanes) {
    const int query = min(first + item / HEAD_QUADS, last);

    queries[item / HEAD_QUADS][item % HEAD_QUADS] =
        load_input(input, shape, segment.first_row + query / group, kv_head * group + query % group,
                   item % HEAD_QUADS);
  }
  if (lane < QUERIES) {
    largest[lane] = -FLT_MAX;
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  const int own_slot = lane % page_slots;
  const int first_scored = lane / page_slots * SCORED;
  const int own_quad = lane % VALUE_QUADS;
  const int first_summed = lane / VALUE_QUADS * SUMMED;
  float4 sums[SUMMED];
  float totals[SUMMED];
  UNROLLED for (int own = 0; own < SUMMED; ++own) {
    sums[own] = splat4(0);
    totals[own] = 0;
  }

  for (int index = begin / page_slots; !idle && index * page_slots < end; ++index) {
    const int page = page_of(batch, segment, shape, index);
    // The other slots may hold anything.
    const int first_slot = max(0, begin - index * page_slots);
    const int end_slot = min(int(page_slots), end - index * page_slots);

    const int read_slot = clamp(own_slot, first_slot, end_slot - 1);
    IN(uchar) key = keys + head_offset(KEY_BITS, shape.kv_heads, page, kv_head, read_slot);
    float dots[SCORED];
    UNROLLED for (int own = 0; own < SCORED; ++own) {
      dots[own] = 0;
    }
    UNROLLED_BY(4) for (int quad = 0; quad < HEAD_QUADS; ++quad) {
      const float4 part = load_cached(KEY_BITS, key, quad);
      UNROLLED for (int own = 0; own < SCORED; ++own) {
        dots[own] = add_products(dots[own], part, queries[first_scored + own][quad]);
      }
    }
    UNROLLED for (int own = 0; own < SCORED; ++own) {
      const int row = min(first + first_scored + own, last) / group;
      const Extent extent = prompt_extent(batch, shape, segment, row);
      const int position = index * page_slots + own_slot;
      const bool seen = position >= extent.begin && position < extent.end;
      scores[first_scored + own][own_slot] = seen ? dots[own] : -INFINITY;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    if (lane < QUERIES) {
      float top = largest[lane];
      for (int slot = 0; slot < page_slots; ++slot) {
        top = fmax(top, scores[lane][slot]);
      }
      rescale[lane] = exp(largest[lane] - top);
      largest[lane] = top;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int query = first_scored; query < first_scored + SCORED; ++query) {
      scores[query][own_slot] = exp(scores[query][own_slot] - largest[query]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLLED for (int own = 0; own < SUMMED; ++own) {
      const float factor = rescale[min(first_summed + own, QUERIES - 1)];
      sums[own] *= factor;
      totals[own] *= factor;
    }
    UNROLLED_BY(8) for (int slot = first_slot; slot < end_slot; ++slot) {
      const float4 part = load_cached(
          VALUE_BITS, values + head_offset(VALUE_BITS, shape.kv_heads, page, kv_head, slot),
          own_quad);
      UNROLLED for (int own = 0; own < SUMMED; ++own) {
        const float weight = scores[min(first_summed + own, QUERIES - 1)][slot];
        sums[own] += weight * part;
        totals[own] += weight;
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  UNROLLED for (int own = 0; own < SUMMED; ++own) {
    const int query = first + first_summed + own;
    const int head = kv_head * group + query % group;
    if (!idle && query <= last) {
      store_output(
          shape, input, output, segment.first_row + query / group, head, own_quad,
          sums[own] / (totals[own] + sink_weight(sinks, head, largest[first_summed + own])));
    }
  }
}
