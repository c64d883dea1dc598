// Weights that lie in the host's memory. The device decides what to fetch, so the host launches the
// same kernels whatever the cache holds. An expert's *place* is its slot in the cache, or the
// number of slots plus its index in the landing.

POINTERS_TO(Fetch, 8)

// The list starts with its length.
int fetch_count(IN(Fetch) fetches) {
  return AT(fetches, 0).expert;
}

#define CHUNK_LOADS 4
#define CHUNK_QUADS (CHUNK_LOADS * group_lanes)

void copy_chunk(IN(uint4) from, OUT(uint4) to, int chunk, int quads) {
  const int first = chunk * CHUNK_QUADS + get_local_id(0);
  uint4 held[CHUNK_LOADS];
  UNROLLED for (int load = 0; load < CHUNK_LOADS; ++load) {
    held[load] = AT(from, min(first + load * group_lanes, quads - 1));
  }
  UNROLLED for (int load = 0; load < CHUNK_LOADS; ++load) {
    if (first + load * group_lanes < quads) {
      AT(to, first + load * group_lanes) = held[load];
    }
  }
}

// Copies the listed experts of one piece of a matrix, or with no list all of it. The work-groups
// take chunks in turns, and have enough loads in flight to fill the bus. `landing` may be null if
// every expert has a slot.
KERNEL(fetch_weights, group_lanes, 1)
(IN(uint4) home, OUT(uint4) kept, OUT(uint4) landing, IN(Fetch) fetches, FetchShape shape) {
  const int groups = get_num_groups(0);
  const int codebook_chunks = GIVEN(landing) ? DIVIDE_UP(shape.codebook_quads, CHUNK_QUADS) : 0;
  for (int chunk = groups - 1 - get_group_id(0); chunk < codebook_chunks; chunk += groups) {
    copy_chunk(home, landing, chunk, shape.codebook_quads);
  }

  const int chunks = DIVIDE_UP(shape.expert_quads, CHUNK_QUADS);
  const int count = GIVEN(fetches) ? fetch_count(fetches) : shape.experts;
  for (int turn = get_group_id(0); turn < count * chunks; turn += groups) {
    const int index = turn / chunks;
    const Fetch fetch = GIVEN(fetches) ? AT(fetches, 1 + index) : Fetch(index, index);
    const bool lands = fetch.place >= shape.slots;
    const size_t place = lands ? fetch.place - shape.slots : fetch.place;
    OUT(uint4) target = lands ? landing : kept;
    copy_chunk(home + (shape.codebook_quads + size_t(fetch.expert) * shape.expert_quads),
               target + (shape.codebook_quads + place * shape.expert_quads), turn % chunks,
               shape.expert_quads);
  }
}

#ifdef EXPERTS

#define UNUSED (-2)
#define MISSED (-1)
#define OWN_SLOTS DIVIDE_UP(EXPERTS, group_lanes)

LOCAL_ARRAY(int, places, [EXPERTS]);
LOCAL_ARRAY(int, missed, [EXPERTS]);
LOCAL_ARRAY(int, missed_count, [1]);
LOCAL_ARRAY(int, subgroup_sums, [GROUP_SUBGROUPS]);

// The sum over the lanes before this one, and that over all.
int2 sum_lanes(int value) {
  int2 sums = int2(subgroupExclusiveAdd(value), 0);
  const int own = subgroupAdd(value);
  if (subgroupElect()) {
    subgroup_sums[gl_SubgroupID] = own;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int other = 0; other < GROUP_SUBGROUPS; ++other) {
    sums += int2(other < gl_SubgroupID ? subgroup_sums[other] : 0, subgroup_sums[other]);
  }
  return sums;
}

// `tiles` is a route if `used` is not 0, and then each pair is a tile.
Tile listed_tile(IN(Tile) tiles, int used, int index) {
  if (used == 0) {
    return AT(tiles, index);
  }
  return Tile(expert_of(AS_IN(float, tiles), EXPERTS, used, index), index, 1, 1, 0);
}

// One work-group gives each expert of a batch a place, and deals the tiles out to those whose
// experts are in the cache and the rest. `queue` has each slot and its expert, or -1, from the
// least recently used on. Idle slots keep their order, and move ahead of those that the batch uses,
// so one prefix sum finds the slots to fill and the new order. `tally` counts needs and misses.
KERNEL(place_experts, group_lanes, 1)
(IN(Tile) tiles, COHERENT(Fetch) queue, OUT(Fetch) fetches, OUT(Tile) kept_tiles,
 OUT(Tile) landed_tiles, OUT(ulong) tally, int tile_count, int used, int slots, int phase) {
  const int lane = get_local_id(0);
  Fetch own[OWN_SLOTS];
  UNROLLED for (int index = 0; index < OWN_SLOTS; ++index) {
    own[index] =
        lane * OWN_SLOTS + index < slots ? AT(queue, lane * OWN_SLOTS + index) : Fetch(-1, -1);
  }
  for (int expert = lane; expert < EXPERTS; expert += group_lanes) {
    places[expert] = UNUSED;
  }
  if (lane == 0) {
    missed_count[0] = 0;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int index = lane; index < tile_count; index += group_lanes) {
    const Tile tile = listed_tile(tiles, used, index);
    if (tile.count > 0) {
      atomicMax(places[tile.expert], MISSED);
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);

  bool hit[OWN_SLOTS];
  int own_hits = 0;
  UNROLLED for (int index = 0; index < OWN_SLOTS; ++index) {
    hit[index] = own[index].expert >= 0 && places[max(own[index].expert, 0)] == MISSED;
    if (hit[index]) {
      places[own[index].expert] = own[index].place;
      ++own_hits;
    }
  }
  const int2 hits = sum_lanes(own_hits);
  for (int expert = lane; expert < EXPERTS; expert += group_lanes) {
    if (places[expert] == MISSED) {
      missed[atomic_increment(missed_count[0])] = expert;
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  const int misses = missed_count[0];
  const int idle = slots - hits.y;
  const int filled = min(misses, idle);
  int hits_before = hits.x;
  UNROLLED for (int index = 0; index < OWN_SLOTS; ++index) {
    const int idle_before = lane * OWN_SLOTS + index - hits_before;
    if (hit[index]) {
      AT(queue, idle - filled + hits_before++) = own[index];
    } else if (idle_before < filled) {
      const Fetch fetch = Fetch(missed[idle_before], own[index].place);
      places[fetch.expert] = fetch.place;
      AT(fetches, 1 + idle_before) = fetch;
      AT(queue, slots - filled + idle_before) = fetch;
    } else if (idle_before < idle) {
      AT(queue, idle_before - filled) = own[index];
    }
  }
  for (int index = filled + lane; index < misses; index += group_lanes) {
    const Fetch fetch = Fetch(missed[index], slots + index - filled);
    places[fetch.expert] = fetch.place;
    AT(fetches, 1 + index) = fetch;
  }
  if (lane == 0) {
    AT(fetches, 0).expert = misses;
    AT(tally, 2 * phase) += hits.y + misses;
    AT(tally, 2 * phase + 1) += misses;
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  const Tile empty = {0, 0, 0, 1, 0};
  for (int index = lane; index < tile_count; index += group_lanes) {
    Tile tile = listed_tile(tiles, used, index);
    const int place = tile.count > 0 ? places[tile.expert] : UNUSED;
    tile.slot = place < slots ? place : place - slots;
    AT(kept_tiles, index) = place >= 0 && place < slots ? tile : empty;
    AT(landed_tiles, index) = place >= slots ? tile : empty;
  }
}

#endif
