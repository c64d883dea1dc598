// The Index op's cache and scores. A span's key lies in the slot of its last token.

INLINE bool closes_span(int position) {
  return (position + 1) % SPAN_TOKENS == 0;
}

// A work-group for each tile of each row's queries. The first also caches the row's key as it is,
// unless that closes a span.
KERNEL(prepare_index, group_lanes, 1)
(OUT(float) input, OUT(uchar) keys, IN(int) batch, AttentionShape shape, HEAD_ARGUMENTS) {
  LOCAL(held);
  LOCAL(squares);
  const HeadTile tile = find_tile(shape, get_group_id(1), 0);
  const RowPlace row = place_of(batch, shape, tile.row);
  prepare_tile(PASS(held), PASS(squares), input, shape, tile, row, query_norm, key_norm,
               frequencies);
  for (int quad = get_local_id(0); quad < HEAD_QUADS; quad += group_lanes) {
    held[HELD_KEY * HEAD_QUADS + quad] =
        load_input(AS_IN(float, input), shape, tile.row, shape.heads, quad);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (get_group_id(0) == 0 && !closes_span(row.position)) {
    cache_head(KEY_BITS, keys, shape, row, 0, PASS(held), HELD_KEY);
  }
}

// A work-group for each row. It follows `prepare_index`, so a span's other keys are in the cache.
KERNEL(close_spans, group_lanes, 1)
(IN(float) input, OUT(uchar) keys, IN(int) batch, AttentionShape shape, IN(float) key_norm,
 IN(float) frequencies) {
  LOCAL(held);
  LOCAL(squares);
  const HeadTile no_queries = {get_group_id(0), 0, 0, 0};
  const RowPlace row = place_of(batch, shape, no_queries.row);
  const bool closes = closes_span(row.position);
  const int first = row.position / SPAN_TOKENS * SPAN_TOKENS;
  RawHeads raw = request_heads(input, shape, no_queries, true, key_norm, key_norm, frequencies);
  UNROLLED for (int own = 0; own < OWN_HELD; ++own) {
    const int quad = own_item(own) % HEAD_QUADS;
    if (closes && own_item(own) / HEAD_QUADS == HELD_KEY) {
      float4 sum = load_input(input, shape, no_queries.row, shape.heads, quad);
      for (int token = 0; token < SPAN_TOKENS - 1; ++token) {
        const size_t head = head_offset(KEY_BITS, 1, row.page, 0, first % page_slots + token);
        sum += load_cached(KEY_BITS, AS_IN(uchar, keys) + head, quad);
      }
      raw.quads[own] = sum / float(SPAN_TOKENS);
    }
  }
  RowPlace start = row;
  start.position = first;
  if (ROPE_AXES != 0) {
    start.axes = first + axes_of(batch, batch_header(batch), batch_header(batch).span_shifts,
                                 no_queries.row);
  }
  transform_heads(PASS(held), PASS(squares), raw, shape, start, key_norm, key_norm, frequencies);
  if (closes) {
    cache_head(KEY_BITS, keys, shape, row, 0, PASS(held), HELD_KEY);
  }
}

// A work-group scores `group_lanes` spans for ROWS rows of a segment, so that even one row fills
// the device, and a prompt reads a key once for several. Keys pass through local memory a slab of
// SLAB_QUADS at a time: neighbouring lanes load one, and then each lane takes its own span's, for
// QUERIES heads of every row. A score's sums have the same order whatever ROWS is.
#define SLAB_QUADS 8
#define SLAB_SPANS (group_lanes / SLAB_QUADS)

LOCAL_ARRAY(float4, slabs, [group_lanes][SLAB_QUADS + 1]);
LOCAL_ARRAY(float4, queries, [ROWS * QUERIES][SLAB_QUADS]);

// A row within the budget needs no ranks, and may get none.
KERNEL(score_spans, group_lanes, 1)
(IN(float) input, IN(uchar) keys, OUT(ulong) ranks, IN(int) batch, AttentionShape shape,
 int first_segment, IndexRound current) {
  LOCAL(slabs);
  LOCAL(queries);

  const PackedSegment segment = batch_segment(batch, first_segment + get_group_id(2));
  const int lane = get_local_id(0);
  const int first_row = max(segment.first_row, current.first_row) + get_group_id(1) * ROWS;
  const int rows = min(ROWS, min(segment.first_row + segment.rows, current.end_row) - first_row);
  const int spans = (segment.position + first_row - segment.first_row + rows) / SPAN_TOKENS;
  const int first_span = get_group_id(0) * group_lanes;
  const bool idle = rows <= 0 || spans <= max(shape.budget, first_span);

  int loaded[SLAB_QUADS];  // The head_number of each key that this lane brings in.
  UNROLLED for (int turn = 0; turn < SLAB_QUADS; ++turn) {
    const int span = min(first_span + turn * SLAB_SPANS + lane / SLAB_QUADS, spans - 1);
    const int position = (span + 1) * SPAN_TOKENS - 1;
    loaded[turn] = idle ? 0
                        : head_number(1, page_of(batch, segment, shape, position / page_slots), 0,
                                      position % page_slots);
  }

  float scores[ROWS];
  UNROLLED for (int row = 0; row < ROWS; ++row) {
    scores[row] = 0;
  }
  for (int first_head = 0; first_head < (idle ? 0 : shape.heads); first_head += QUERIES) {
    float dots[ROWS * QUERIES];
    UNROLLED for (int query = 0; query < ROWS * QUERIES; ++query) {
      dots[query] = 0;
    }
    ROLLED for (int start = 0; start < HEAD_QUADS; start += SLAB_QUADS) {
      const int quad = min(start + lane % SLAB_QUADS, HEAD_QUADS - 1);
      UNROLLED for (int turn = 0; turn < SLAB_QUADS; ++turn) {
        slabs[turn * SLAB_SPANS + lane / SLAB_QUADS][lane % SLAB_QUADS] =
            load_cached(KEY_BITS, keys + size_t(loaded[turn]) * HEAD_BYTES(KEY_BITS), quad);
      }
      for (int query = lane / SLAB_QUADS; query < ROWS * QUERIES; query += SLAB_SPANS) {
        const int row = query / QUERIES;
        const int head = first_head + query % QUERIES;
        const bool present = row < rows && head < shape.heads && quad == start + lane % SLAB_QUADS;
        queries[query][lane % SLAB_QUADS] =
            present ? load_input(input, shape, first_row + row, head, quad) : splat4(0);
      }
      barrier(CLK_LOCAL_MEM_FENCE);

      UNROLLED for (int within = 0; within < SLAB_QUADS; ++within) {
        const float4 part = slabs[lane][within];
        UNROLLED for (int query = 0; query < ROWS * QUERIES; ++query) {
          dots[query] = add_products(dots[query], part, queries[query][within]);
        }
      }
      barrier(CLK_LOCAL_MEM_FENCE);
    }
    UNROLLED for (int query = 0; query < ROWS * QUERIES; ++query) {
      scores[query / QUERIES] += fmax(dots[query], 0);
    }
  }

  const int span = first_span + lane;
  UNROLLED for (int row = 0; row < ROWS; ++row) {
    if (!idle && row < rows && span < spans) {
      AT(ranks, size_t(first_row + row - current.first_row) * current.stride + span) =
          rank_of(scores[row], span);
    }
  }
}
