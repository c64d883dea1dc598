// attention.cl on cooperative matrices, in halves with float sums.
//
// A subgroup keeps MATRIX_M queries and their sums in registers. Its work-group takes TILE_SLOTS
// positions at a time through local memory, and fetches the next ones meanwhile. Values are staged
// while keys are multiplied, and keys while values are. A head too wide for registers is summed in
// slices of SLICE_WIDTH, each by a work-group of its own. A prompt too short to fill the device has
// its positions divided among splits.
//
// A matrix's layout is opaque, so whatever goes by rows passes through the subgroup's *desk* in
// local memory, which has a line for each query. Sums are rescaled only when a score exceeds its
// query's reference by HEADROOM, which after the first tile is rare. Scores are in powers of two.
// All lines are an odd number of chunks long, which spreads them over the banks.

#extension GL_KHR_shader_subgroup_vote : require

#define LANES (PROMPT_SUBGROUPS * SUBGROUP)
#define KEY_CHUNKS (2 * DIVIDE_UP(HEAD_WIDTH, 16))
#define SLICE_CHUNKS (SLICE_WIDTH / 8)
#define SLICES DIVIDE_UP(VALUE_WIDTH, SLICE_WIDTH)
#define KEY_PITCH (KEY_CHUNKS + 1)
#define SLICE_PITCH (SLICE_CHUNKS + 1)
#define DESK_CHUNKS (TILE_SLOTS > 32 ? TILE_SLOTS / 4 : 8)
#define DESK_PITCH (DESK_CHUNKS + 1)
// Matrices, along each side.
#define DEPTH_BLOCKS (8 * KEY_CHUNKS / MATRIX_K)
#define SCORE_BLOCKS (TILE_SLOTS / MATRIX_N)
#define SUM_BLOCKS (SLICE_WIDTH / MATRIX_N)
#define DESK_BLOCKS (4 * DESK_CHUNKS / MATRIX_N)
// A lane's share of a tile's keys, of its values, of a desk, and of one query's scores.
#define OWN_KEYS DIVIDE_UP(TILE_SLOTS* KEY_CHUNKS, LANES)
#define OWN_VALUES DIVIDE_UP(TILE_SLOTS* SLICE_CHUNKS, LANES)
#define OWN_CELLS (MATRIX_M * DESK_CHUNKS / SUBGROUP)
#define OWN_SCORES (TILE_SLOTS * MATRIX_M / SUBGROUP)
#define HEADROOM 8.0
#define LOG2_E 1.4426950409

// A CPU would only compile longer.
#if ON_CPU
#define OVER_WIDTH ROLLED
#else
#define OVER_WIDTH UNROLLED
#endif

#define Left coopmat<float16_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

shared uvec4 key_lines[TILE_SLOTS * KEY_PITCH];
shared uvec4 value_lines[TILE_SLOTS * SLICE_PITCH];
shared uvec4 desks[PROMPT_SUBGROUPS * MATRIX_M * DESK_PITCH];

// The queries of a subgroup, among a segment's rows, each with the heads of its group.
struct Block {
  int first;
  int last;  // The work-group's.
  int group;
  int first_row;
  int first_head;
};

// The row and the head of a line's query. Past the last query, it gives that one's.
ivec2 query_of(Block block, uint line) {
  const uint query = min(block.first + line, block.last);
  return ivec2(block.first_row + query / block.group, block.first_head + query % block.group);
}

uint desk_at(uint line, uint chunk) {
  return (gl_SubgroupID * MATRIX_M + line) * DESK_PITCH + chunk;
}

// The line and the chunk of a lane's share of the desk.
uvec2 cell_of(int own) {
  const uint cell = own * SUBGROUP + gl_SubgroupInvocationID;
  return uvec2(cell / DESK_CHUNKS, cell % DESK_CHUNKS);
}

void wait_for_subgroup() {
  controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared,
                 gl_SemanticsAcquireRelease);
}

Left queries[DEPTH_BLOCKS];
Sums sums[SUM_BLOCKS];

// They are padded with zeros, so a key's padding may be any of its chunks.
void load_queries(IN(float) input, AttentionShape shape, Block block) {
  OVER_WIDTH for (int first = 0; first < KEY_CHUNKS; first += DESK_CHUNKS) {
    OVER_WIDTH for (int own = 0; own < OWN_CELLS; ++own) {
      const uvec2 cell = cell_of(own);
      const ivec2 query = query_of(block, cell.x);
      const int quad = 2 * min(first + int(cell.y), HEAD_CHUNKS - 1);
      const uvec4 halves =
          pack_halves(load_input(input, shape, query.x, query.y, quad) * LOG2_E,
                      load_input(input, shape, query.x, query.y, quad + 1) * LOG2_E);
      desks[desk_at(cell.x, cell.y)] = first + cell.y < HEAD_CHUNKS ? halves : uvec4(0);
    }
    wait_for_subgroup();
    UNROLLED for (int chunk = 0; chunk < DESK_CHUNKS; chunk += MATRIX_K / 8) {
      if (first + chunk < KEY_CHUNKS) {
        Left loaded;
        coopMatLoad(loaded, desks, desk_at(0, chunk), DESK_PITCH, BY_ROWS);
        queries[min((first + chunk) / (MATRIX_K / 8), DEPTH_BLOCKS - 1)] = loaded;
      }
    }
    wait_for_subgroup();
  }
}

// The slot and the chunk of a lane's share of a tile whose lines have `chunks`.
uvec2 share_of(int own, int chunks) {
  const uint item = own * LANES + get_local_id(0);
  return uvec2(item / chunks, item % chunks);
}

// That of the tile at `start`, or of the last one.
int page_at(IN(int) batch, PackedSegment segment, AttentionShape shape, Extent seen, int start) {
  return page_of(batch, segment, shape, min(start, seen.end - 1) / page_slots);
}

// A position that no query sees may hold anything, so another is read in its place.
Chunk request_share(int bits, IN(uchar) page, Extent seen, int start, uint slot, uint chunk) {
  const uint position = clamp(start + int(min(slot, TILE_SLOTS - 1)), seen.begin, seen.end - 1);
  return request_chunk(bits, page + position % page_slots * HEAD_BYTES(bits),
                       int(min(chunk, HEAD_CHUNKS - 1)));
}

void request_keys(out Chunk chunks[OWN_KEYS], IN(uchar) page, Extent seen, int start) {
  UNROLLED for (int own = 0; own < OWN_KEYS; ++own) {
    const uvec2 share = share_of(own, KEY_CHUNKS);
    chunks[own] = request_share(KEY_BITS, page, seen, start, share.x, share.y);
  }
}

void stage_keys(Chunk chunks[OWN_KEYS]) {
  UNROLLED for (int own = 0; own < OWN_KEYS; ++own) {
    const uvec2 share = share_of(own, KEY_CHUNKS);
    if (TILE_SLOTS * KEY_CHUNKS % LANES == 0 || share.x < TILE_SLOTS) {
      key_lines[share.x * KEY_PITCH + share.y] = halves_of(KEY_BITS, chunks[own], int(share.y));
    }
  }
}

void request_values(out Chunk chunks[OWN_VALUES], IN(uchar) page, Extent seen, int start,
                    int slice) {
  UNROLLED for (int own = 0; own < OWN_VALUES; ++own) {
    const uvec2 share = share_of(own, SLICE_CHUNKS);
    chunks[own] =
        request_share(VALUE_BITS, page, seen, start, share.x, slice * SLICE_CHUNKS + share.y);
  }
}

void stage_values(Chunk chunks[OWN_VALUES], int slice) {
  UNROLLED for (int own = 0; own < OWN_VALUES; ++own) {
    const uvec2 share = share_of(own, SLICE_CHUNKS);
    if (TILE_SLOTS * SLICE_CHUNKS % LANES == 0 || share.x < TILE_SLOTS) {
      value_lines[share.x * SLICE_PITCH + share.y] =
          halves_of(VALUE_BITS, chunks[own], slice * SLICE_CHUNKS + int(share.y));
    }
  }
}

// Leaves the scores on the desk.
void score_keys() {
  Sums scores[SCORE_BLOCKS];
  UNROLLED for (int block = 0; block < SCORE_BLOCKS; ++block) {
    scores[block] = Sums(0);
  }
  OVER_WIDTH for (int depth = 0; depth < DEPTH_BLOCKS; ++depth) {
    UNROLLED for (int block = 0; block < SCORE_BLOCKS; ++block) {
      Right keys;
      coopMatLoad(keys, key_lines, block * MATRIX_N * KEY_PITCH + depth * (MATRIX_K / 8), KEY_PITCH,
                  BY_COLUMNS);
      scores[block] = coopMatMulAdd(queries[depth], keys, scores[block]);
    }
  }
  UNROLLED for (int block = 0; block < SCORE_BLOCKS; ++block) {
    coopMatStore(scores[block], desks, desk_at(0, block * (MATRIX_N / 4)), DESK_PITCH, BY_ROWS);
  }
  wait_for_subgroup();
}

// A lane's view of one query: the reference of its softmax, and the lane's share of the total.
struct Softmax {
  Extent seen;
  float top;
  float total;
};

// Replaces the scores with their weights, as halves. If it says that the sums must be rescaled, a
// matrix of factors follows those.
bool weigh_scores(inout Softmax softmax, int start) {
  const uint line = gl_SubgroupInvocationID % MATRIX_M;
  const int skipped = int(gl_SubgroupInvocationID / MATRIX_M) * OWN_SCORES;
  start += skipped;
  vec4 scores[OWN_SCORES / 4];
  UNROLLED for (int quad = 0; quad < OWN_SCORES / 4; ++quad) {
    scores[quad] = uintBitsToFloat(desks[desk_at(line, skipped / 4 + quad)]);
  }
  if (start < softmax.seen.begin || start + OWN_SCORES > softmax.seen.end) {
    UNROLLED for (int own = 0; own < OWN_SCORES; ++own) {
      if (start + own < softmax.seen.begin || start + own >= softmax.seen.end) {
        scores[own / 4][own % 4] = -INFINITY;
      }
    }
  }
  vec4 tops = scores[0];
  UNROLLED for (int quad = 1; quad < OWN_SCORES / 4; ++quad) {
    tops = fmax(tops, scores[quad]);
  }
  float top = fmax(softmax.top, largest_of(tops));
  const bool rescales = subgroupAny(top > softmax.top + HEADROOM);
  wait_for_subgroup();

  if (rescales) {
    UNROLLED for (uint apart = MATRIX_M; apart < SUBGROUP; apart *= 2) {
      top = fmax(top, subgroupShuffleXor(top, apart));
    }
    const float factor = exp2(softmax.top - top);
    softmax.top = top;
    softmax.total *= factor;
    UNROLLED for (int chunk = 0; skipped == 0 && chunk < MATRIX_N / 4; ++chunk) {
      desks[desk_at(line, TILE_SLOTS / 8 + chunk)] = uvec4(floatBitsToUint(factor));
    }
  }
  UNROLLED for (int chunk = 0; chunk < OWN_SCORES / 8; ++chunk) {
    const vec4 front = exp2(scores[2 * chunk] - softmax.top);
    const vec4 back = exp2(scores[2 * chunk + 1] - softmax.top);
    softmax.total += sum_of(front + back);
    desks[desk_at(line, skipped / 8 + chunk)] = pack_halves(front, back);
  }
  return rescales;
}

void sum_values(bool rescales) {
  if (rescales) {
    Sums factors;
    coopMatLoad(factors, desks, desk_at(0, TILE_SLOTS / 8), DESK_PITCH, BY_ROWS);
    OVER_WIDTH for (int block = 0; block < SUM_BLOCKS; ++block) {
      sums[block] = sums[block] * factors;
    }
  }
  OVER_WIDTH for (int slot = 0; slot < TILE_SLOTS; slot += MATRIX_K) {
    Left weights;
    coopMatLoad(weights, desks, desk_at(0, slot / 8), DESK_PITCH, BY_ROWS);
    OVER_WIDTH for (int block = 0; block < SUM_BLOCKS; ++block) {
      Right values;
      coopMatLoad(values, value_lines, slot * SLICE_PITCH + block * (MATRIX_N / 8), SLICE_PITCH,
                  BY_ROWS);
      sums[block] = coopMatMulAdd(weights, values, sums[block]);
    }
  }
}

// Moves the first sums to the desk, and the others up. NVIDIA's compiler would keep them all in
// memory if an index depended on the caller's loop.
void unload_sums() {
  UNROLLED for (int block = 0; block < min(DESK_BLOCKS, SUM_BLOCKS); ++block) {
    coopMatStore(sums[block], desks, desk_at(0, block * (MATRIX_N / 4)), DESK_PITCH, BY_ROWS);
  }
  OVER_WIDTH for (int block = DESK_BLOCKS; block < SUM_BLOCKS; ++block) {
    sums[block - DESK_BLOCKS] = sums[block];
  }
}

// A query's, for a row and a head.
COHERENT(float4)
partials_of(COHERENT(float4) partials, AttentionShape shape, ivec2 query, int splits) {
  return partials + (query.x * shape.heads + query.y) * splits * PARTIAL_QUADS;
}

// Each query's largest score and total are in the spare chunk of its line.
void store_sums(IN(float) input, OUT(float4) output, COHERENT(float4) partials,
                AttentionShape shape, Block block, int slice, int split, int splits) {
  ROLLED for (int first = 0; first < SLICE_WIDTH / 4; first += DESK_CHUNKS) {
    unload_sums();
    const int own_quad = first + int(cell_of(0).y);
    const int quad = slice * (SLICE_WIDTH / 4) + own_quad;
    vec4 gates[OWN_CELLS];
    UNROLLED for (int own = 0; own < OWN_CELLS; ++own) {
      const ivec2 query = query_of(block, cell_of(own).x);
      gates[own] = load_gates(shape, input, query.x, query.y, min(quad, VALUE_QUADS - 1));
    }
    wait_for_subgroup();
    UNROLLED for (int own = 0; own < OWN_CELLS; ++own) {
      const uvec2 cell = cell_of(own);
      const ivec2 query = query_of(block, cell.x);
      const vec2 summary = uintBitsToFloat(desks[desk_at(cell.x, DESK_CHUNKS)].xy);
      const vec4 sum = uintBitsToFloat(desks[desk_at(cell.x, cell.y)]);
      if (block.first + cell.x <= block.last && own_quad < SLICE_WIDTH / 4 && quad < VALUE_QUADS) {
        if (splits > 1) {
          store_partial(partials_of(partials, shape, query, splits), split, quad,
                        Result(summary.x, summary.y, sum));
        } else {
          store_gated(shape, output, query.x, query.y, quad, sum / summary.y, gates[own]);
        }
      }
    }
    wait_for_subgroup();
  }
}

KERNEL(attend_on_matrices, LANES, 1)
(IN(float) input, IN(uchar) keys, IN(uchar) values, OUT(float4) output, IN(int) batch,
 AttentionShape shape, int first_segment, IN(float) sinks, COHERENT(float4) partials, int splits) {
  const PackedSegment segment = batch_segment(batch, first_segment + get_group_id(2));
  const int kv_head = get_group_id(0) / SLICES % shape.kv_heads;
  const int split = get_group_id(0) / SLICES / shape.kv_heads;
  const int slice = get_group_id(0) % SLICES;
  const int group = shape.heads / shape.kv_heads;
  // The last rows see the most, so they start first.
  const int first = (get_num_groups(1) - 1 - get_group_id(1)) * PROMPT_SUBGROUPS * MATRIX_M;
  const int last = min(first + PROMPT_SUBGROUPS * MATRIX_M, segment.rows * group) - 1;
  if (segment.rows == 1 || last < first) {
    return;
  }
  const Block block =
      Block(first + int(gl_SubgroupID) * MATRIX_M, last, group, segment.first_row, kv_head * group);
  const Extent seen = Extent(prompt_extent(batch, shape, segment, first / group).begin,
                             prompt_extent(batch, shape, segment, last / group).end);
  const ivec2 query = query_of(block, gl_SubgroupInvocationID % MATRIX_M);
  Softmax softmax =
      Softmax(prompt_extent(batch, shape, segment, query.x - segment.first_row), -FLT_MAX, 0);

  const int tiles = DIVIDE_UP(seen.end, TILE_SLOTS) - seen.begin / TILE_SLOTS;
  int start = (seen.begin / TILE_SLOTS + tiles * split / splits) * TILE_SLOTS;
  const int stop = (seen.begin / TILE_SLOTS + tiles * (split + 1) / splits) * TILE_SLOTS;
  int page = page_at(batch, segment, shape, seen, start);
  Chunk next_keys[OWN_KEYS];
  Chunk next_values[OWN_VALUES];
  request_keys(next_keys, keys + head_offset(KEY_BITS, shape.kv_heads, page, kv_head, 0), seen,
               start);
  request_values(next_values, values + head_offset(VALUE_BITS, shape.kv_heads, page, kv_head, 0),
                 seen, start, slice);
  page = page_at(batch, segment, shape, seen, start + TILE_SLOTS);
  load_queries(input, shape, block);
  OVER_WIDTH for (int index = 0; index < SUM_BLOCKS; ++index) {
    sums[index] = Sums(0);
  }

  ROLLED for (; start < stop; start += TILE_SLOTS) {
    stage_keys(next_keys);
    request_keys(next_keys, keys + head_offset(KEY_BITS, shape.kv_heads, page, kv_head, 0), seen,
                 start + TILE_SLOTS);
    barrier(CLK_LOCAL_MEM_FENCE);

    score_keys();
    const bool rescales = weigh_scores(softmax, start);
    stage_values(next_values, slice);
    request_values(next_values, values + head_offset(VALUE_BITS, shape.kv_heads, page, kv_head, 0),
                   seen, start + TILE_SLOTS, slice);
    page = page_at(batch, segment, shape, seen, start + 2 * TILE_SLOTS);
    barrier(CLK_LOCAL_MEM_FENCE);

    sum_values(rescales);
  }

  UNROLLED for (uint apart = MATRIX_M; apart < SUBGROUP; apart *= 2) {
    softmax.total += subgroupShuffleXor(softmax.total, apart);
  }
  const float top = softmax.top / LOG2_E;
  const float total = softmax.total + (splits > 1 ? 0 : sink_weight(sinks, query.y, top));
  wait_for_subgroup();
  if (gl_SubgroupInvocationID < MATRIX_M) {
    desks[desk_at(gl_SubgroupInvocationID, DESK_CHUNKS)] = floatBitsToUint(vec4(top, total, 0, 0));
  }
  store_sums(input, output, partials, shape, block, slice, split, splits);
}

// A lane for each quad of each head of a segment's row.
KERNEL(merge_prompt_splits, group_lanes, 1)
(IN(float) input, OUT(float4) output, IN(int) batch, AttentionShape shape, int first_segment,
 IN(float) sinks, COHERENT(float4) partials, int splits) {
  const PackedSegment segment = batch_segment(batch, first_segment + get_group_id(2));
  const ivec2 query = ivec2(segment.first_row + get_group_id(1), get_global_id(0) / VALUE_QUADS);
  const int quad = get_global_id(0) % VALUE_QUADS;
  if (segment.rows > 1 && get_group_id(1) < segment.rows && query.y < shape.heads) {
    const Result result = merge_partials(partials_of(partials, shape, query, splits), splits, quad);
    store_output(shape, input, output, query.x, query.y, quad, mean_of(result, sinks, query.y));
  }
}
