// Attention for segments of one row, in one launch that waits for memory as few times as it can.
//
// A *team* of TEAM lanes holds a head, a chunk to a lane. It takes TEAM_SLOTS positions at a time,
// for all of its work-group's QUERIES, and keeps a running softmax of its own, so the loop has no
// barrier. Its first keys and values are on their way while the heads are normalised and rotated.
// The row's own key never comes from the cache, so no work-group waits for another's store.
//
// There are two programs, and a row's position alone decides which takes it. Without SPLITS, a
// large work-group takes all that one query sees. With SPLITS, the positions are dealt among
// several work-groups, and the last of those to finish merges their results.

#define SUBGROUPS (HEAD_LANES / SUBGROUP)
#define OWN_CHUNKS DIVIDE_UP(HEAD_CHUNKS, TEAM)
#define OWN_QUADS (2 * OWN_CHUNKS)
#define SUBGROUP_SLOTS (SUBGROUP / TEAM * TEAM_SLOTS)  // It divides a page.
#define STEP_SLOTS (SUBGROUPS * SUBGROUP_SLOTS)
#define OWN_RESULTS DIVIDE_UP(QUERIES* HEAD_QUADS, HEAD_LANES)
#define SEGMENT_WORDS 8

shared float tops[QUERIES][SUBGROUPS];
shared float totals[QUERIES][SUBGROUPS];
shared vec4 shares[SUBGROUPS][QUERIES * HEAD_QUADS];
shared int arrived;

// A lane's part of a head.
struct Quads {
  vec4 at[OWN_QUADS];
};

struct Softmax {
  float top;
  float total;
  Quads sums;
};

// A lane's part of its team's next keys, or values.
struct Request {
  Chunk at[TEAM_SLOTS][OWN_CHUNKS];
};

int team_number() {
  return int(gl_SubgroupInvocationID / TEAM);
}

bool has_chunk(int own) {
  return HEAD_CHUNKS % TEAM == 0 || own * TEAM + gl_SubgroupInvocationID % TEAM < HEAD_CHUNKS;
}

// A lane that has none repeats the last.
int own_chunk(int own) {
  return has_chunk(own) ? own * TEAM + int(gl_SubgroupInvocationID % TEAM) : HEAD_CHUNKS - 1;
}

// `start` is the subgroup's first position. One that the row does not see may hold anything, so
// another is read in its place.
Request request_slots(int bits, OUT(uchar) cache, AttentionShape shape, int kv_head, int page,
                      Extent seen, int start) {
  IN(uchar) heads = AS_IN(uchar, cache) + head_offset(bits, shape.kv_heads, page, kv_head, 0);
  Request request;
  UNROLLED for (int slot = 0; slot < TEAM_SLOTS; ++slot) {
    const uint position =
        min(max(start + team_number() * TEAM_SLOTS + slot, seen.begin), seen.end - 1);
    UNROLLED for (int own = 0; own < OWN_CHUNKS; ++own) {
      request.at[slot][own] =
          request_chunk(bits, heads + position % page_slots * HEAD_BYTES(bits), own_chunk(own));
    }
  }
  return request;
}

Quads receive(int bits, Request request, int slot) {
  Quads head;
  UNROLLED for (int quad = 0; quad < OWN_QUADS; ++quad) {
    head.at[quad] = floats_of(bits, request.at[slot][quad / 2], own_chunk(quad / 2), quad % 2);
  }
  return head;
}

// As a cache of that many bits would give it back, where 32 leaves it as it is.
Quads held_head(int bits, int index) {
  Quads head;
  UNROLLED for (int quad = 0; quad < OWN_QUADS; ++quad) {
    const int source = index * HEAD_QUADS + 2 * own_chunk(quad / 2) + quad % 2;
    vec4 values = has_chunk(quad / 2) ? held[source] : vec4(0);
    if (bits == 16) {
      values = unpack_halves(pack_halves(values, values).xy);
    } else if (bits < 16) {
      const float scale = block_scale(bits, PASS(held), source - quad % 2);
      values = levels_of(bits, encode_levels(bits, scale, values), false) *
               unpackHalf2x16(packHalf2x16(vec2(scale))).x;
    }
    head.at[quad] = values;
  }
  return head;
}

float score_of(Quads query, Quads key) {
  float sum = 0;
  UNROLLED for (int quad = 0; quad < OWN_QUADS; ++quad) {
    sum = add_products(sum, query.at[quad], key.at[quad]);
  }
  UNROLLED for (uint apart = 1; apart < TEAM; apart *= 2) {
    sum += subgroupShuffleXor(sum, apart);
  }
  return sum;
}

void raise_top(inout Softmax softmax, float top) {
  const float rescale = exp(softmax.top - top);
  softmax.top = top;
  softmax.total *= rescale;
  UNROLLED for (int quad = 0; quad < OWN_QUADS; ++quad) {
    softmax.sums.at[quad] *= rescale;
  }
}

void add_value(inout Softmax softmax, float score, Quads value) {
  const float weight = exp(score - softmax.top);
  softmax.total += weight;
  UNROLLED for (int quad = 0; quad < OWN_QUADS; ++quad) {
    softmax.sums.at[quad] = fma(vec4(weight), value.at[quad], softmax.sums.at[quad]);
  }
}

float group_top(int query) {
  float top = tops[query][0];
  UNROLLED for (int other = 1; other < SUBGROUPS; ++other) {
    top = fmax(top, tops[query][other]);
  }
  return top;
}

// Leaves each subgroup's sums in `shares` and `totals`, all relative to `group_top`.
void publish(Softmax softmax[QUERIES]) {
  UNROLLED for (int query = 0; query < QUERIES; ++query) {
    float top = softmax[query].top;
    UNROLLED for (uint apart = TEAM; apart < SUBGROUP; apart *= 2) {
      top = fmax(top, subgroupShuffleXor(top, apart));
    }
    if (gl_SubgroupInvocationID == 0) {
      tops[query][gl_SubgroupID] = top;
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  UNROLLED for (int query = 0; query < QUERIES; ++query) {
    Softmax own = softmax[query];
    raise_top(own, group_top(query));
    UNROLLED for (uint apart = TEAM; apart < SUBGROUP; apart *= 2) {
      own.total += subgroupShuffleXor(own.total, apart);
      UNROLLED for (int quad = 0; quad < OWN_QUADS; ++quad) {
        own.sums.at[quad] += subgroupShuffleXor(own.sums.at[quad], apart);
      }
    }
    UNROLLED for (int quad = 0; quad < OWN_QUADS; ++quad) {
      if (team_number() == 0 && has_chunk(quad / 2)) {
        shares[gl_SubgroupID][query * HEAD_QUADS + 2 * own_chunk(quad / 2) + quad % 2] =
            own.sums.at[quad];
      }
    }
    if (gl_SubgroupInvocationID == 0) {
      totals[query][gl_SubgroupID] = own.total;
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

Result group_result(int item) {
  Result result = Result(group_top(item / HEAD_QUADS), 0, vec4(0));
  UNROLLED for (int other = 0; other < SUBGROUPS; ++other) {
    result.total += totals[item / HEAD_QUADS][other];
    result.sum += shares[other][item];
  }
  return result;
}

// Whether all the other splits have left their partials. The counter then returns to 0.
bool is_last_to_arrive(COHERENT(int) counter, int splits) {
  memoryBarrierBuffer();
  barrier(CLK_LOCAL_MEM_FENCE);
  if (get_local_id(0) == 0) {
    arrived = atomicAdd(AT(counter, 0), 1) + 1;
    if (arrived == splits) {
      AT(counter, 0) = 0;
      memoryBarrierBuffer();
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return arrived == splits;
}

// `segments` is the offset of the launch's first PackedSegment. A row that sees more than
// `short_slots` positions belongs to the program with SPLITS. With `fused`, it does the work of
// `prepare_heads` too.
KERNEL(attend_in_teams, HEAD_LANES, 1)
(IN(float) input, OUT(uchar) keys, OUT(uchar) values, OUT(float4) output, IN(int) batch,
 AttentionShape shape, int segments, IN(float) sinks, HEAD_ARGUMENTS, COHERENT(float4) partials,
 COHERENT(int) arrivals, int most_splits, int short_slots, int fused) {
  const int kv_head = SPLITS != 0 ? get_group_id(1) / most_splits : get_group_id(1);
  const int split = SPLITS != 0 ? get_group_id(1) % most_splits : 0;
  int start = split * STEP_SLOTS + int(gl_SubgroupID) * SUBGROUP_SLOTS;
  // The first page table usually follows the segments, and a right guess saves a wait.
  const int guess = segments + get_num_groups(2) * SEGMENT_WORDS + start / page_slots;
  int page = AT(batch, guess);
  const PackedSegment segment = AT(AS_IN(PackedSegment, batch + segments), get_group_id(2));
  const PackedHeader header = batch_header(batch);

  Extent seen = causal_extent(shape, segment.position);
  const int extent = seen.end - seen.begin;
  const int splits =
      SPLITS != 0 ? min(most_splits, DIVIDE_UP(extent, max(STEP_SLOTS, page_slots))) : 1;
  if (segment.rows != 1 || (extent > short_slots) != (SPLITS != 0) || split >= splits) {
    return;
  }
  const int ahead = shape.bidirectional != 0 ? segment.later : 0;  // The rest of a block.
  const bool holds_own = STORES != 0 && ahead == 0;
  seen.end += CROSS != 0 || holds_own ? -1 : ahead;
  start += seen.begin / STEP_SLOTS * STEP_SLOTS;
  if (seen.end <= seen.begin) {
    start = seen.end;
  }

  const HeadTile tile = find_tile(shape, segment.first_row, kv_head);
  const RawHeads raw =
      request_heads(input, shape, tile, fused == 0, query_norm, key_norm, frequencies);
  const RowPlace row = place_in(batch, header, shape, tile.row, segment.position);
  const int table = shape.window > 0 ? segment.window_pages : segment.pages;
  const int stride = splits * STEP_SLOTS;
  Request next_keys;
  Request next_values;
  if (start < seen.end) {
    if (table + max(start, seen.begin) / page_slots != guess) {
      page = AT(batch, table + max(start, seen.begin) / page_slots);
    }
    next_keys = request_slots(KEY_BITS, keys, shape, kv_head, page, seen, start);
    next_values = request_slots(VALUE_BITS, values, shape, kv_head, page, seen, start);
    page = AT(batch, table + min(start + stride, seen.end - 1) / page_slots);
  }
  vec4 gates[OWN_RESULTS];
  UNROLLED for (int own = 0; own < OWN_RESULTS; ++own) {
    const int head = tile.first + min(own_item(own) / HEAD_QUADS, tile.count - 1);
    gates[own] = load_gates(shape, input, tile.row, head, own_item(own) % HEAD_QUADS);
  }

  transform_heads(PASS(held), PASS(squares), raw, shape, row, query_norm, key_norm, frequencies);
  if (fused != 0 && STORES != 0 && split == 0 && get_group_id(0) == 0) {
    cache_heads(PASS(held), keys, values, shape, row, kv_head);
  }
  Quads queries[QUERIES];
  Softmax softmax[QUERIES];
  UNROLLED for (int query = 0; query < QUERIES; ++query) {
    queries[query] = held_head(32, query);
    softmax[query].top = -FLT_MAX;
    softmax[query].total = 0;
    UNROLLED for (int quad = 0; quad < OWN_QUADS; ++quad) {
      softmax[query].sums.at[quad] = vec4(0);
    }
  }
  if (holds_own && split == splits - 1 && gl_SubgroupID == SUBGROUPS - 1) {
    const Quads key = held_head(KEY_BITS, HELD_KEY);
    const Quads value = held_head(VALUE_BITS, HELD_VALUE);
    UNROLLED for (int query = 0; query < QUERIES; ++query) {
      const float score = score_of(queries[query], key);
      if (team_number() == 0) {
        softmax[query] = Softmax(score, 1, value);
      }
    }
  }

  ROLLED for (; start < seen.end; start += stride) {
    float scores[QUERIES][TEAM_SLOTS];
    UNROLLED for (int slot = 0; slot < TEAM_SLOTS; ++slot) {
      const int position = start + team_number() * TEAM_SLOTS + slot;
      const Quads key = receive(KEY_BITS, next_keys, slot);
      UNROLLED for (int query = 0; query < QUERIES; ++query) {
        const float score = score_of(queries[query], key);
        scores[query][slot] = position >= seen.begin && position < seen.end ? score : -INFINITY;
      }
    }
    const bool goes_on = start + stride < seen.end;
    if (goes_on) {
      next_keys = request_slots(KEY_BITS, keys, shape, kv_head, page, seen, start + stride);
    }
    UNROLLED for (int query = 0; query < QUERIES; ++query) {
      float top = softmax[query].top;
      UNROLLED for (int slot = 0; slot < TEAM_SLOTS; ++slot) {
        top = fmax(top, scores[query][slot]);
      }
      raise_top(softmax[query], top);
    }
    UNROLLED for (int slot = 0; slot < TEAM_SLOTS; ++slot) {
      const Quads value = receive(VALUE_BITS, next_values, slot);
      UNROLLED for (int query = 0; query < QUERIES; ++query) {
        add_value(softmax[query], scores[query][slot], value);
      }
    }
    if (goes_on) {
      next_values = request_slots(VALUE_BITS, values, shape, kv_head, page, seen, start + stride);
      page = AT(batch, table + min(start + 2 * stride, seen.end - 1) / page_slots);
    }
  }
  publish(softmax);

  const int first_query = get_group_id(2) * shape.heads + tile.first;
  if (splits > 1) {
    partials += first_query * most_splits * PARTIAL_QUADS;
    for (int item = get_local_id(0); item < tile.count * HEAD_QUADS; item += HEAD_LANES) {
      store_partial(partials + item / HEAD_QUADS * most_splits * PARTIAL_QUADS, split,
                    item % HEAD_QUADS, group_result(item));
    }
    if (!is_last_to_arrive(arrivals + first_query, splits)) {
      return;
    }
  }
  UNROLLED for (int own = 0; own < OWN_RESULTS; ++own) {
    const int query = own_item(own) / HEAD_QUADS;
    const int quad = own_item(own) % HEAD_QUADS;
    if (query < tile.count) {
      const Result result =
          splits > 1 ? merge_partials(partials + query * most_splits * PARTIAL_QUADS, splits, quad)
                     : group_result(own_item(own));

      store_gated(shape, output, tile.row, tile.first + query, quad,
                  mean_of(result, sinks, tile.first + query), gates[own]);
    }
  }
}
