// Chooses each row's best spans, as a tournament, so that a long context is split among
// work-groups. Each takes a part of PART_RANKS of a row's ranks, and passes its `budget` best on to
// the next level, in the order that they had. The last level has one part.
//
// A part stays in registers, with consecutive ranks in each lane. The least rank that passes is
// found a bit at a time, by counting, and the search stops once exactly the budget is left.

#define OWN_RANKS (PART_RANKS / group_lanes)

LOCAL_ARRAY(int, counts, [group_lanes]);

INLINE int count_from(INOUT ulong ranks[OWN_RANKS], ulong least) {
  int count = 0;
  UNROLLED for (int own = 0; own < OWN_RANKS; ++own) {
    count += ranks[own] >= least ? 1 : 0;
  }
  return count;
}

// Floats hold these counts exactly.
INLINE int group_count(LOCAL(room), int count) {
  return int(group_sum(PASS(room), count));
}

// A rank of 0 has the index -1.
INLINE void pass_on(OUT(ulong) winners, OUT(float) output, size_t place, ulong rank) {
  if (GIVEN(winners)) {
    AT(winners, place) = rank;
  } else {
    AT(output, place) = index_of(rank);
  }
}

// The last level writes to `output`, and is given no `winners`. Ranks of 0 fill what is spare.
KERNEL(select_spans, group_lanes, 1)
(IN(ulong) entrants, OUT(ulong) winners, OUT(float) output, IN(int) batch, IndexRound current,
 int winner_stride, int span_tokens, int budget, int level) {
  LOCAL(room);
  LOCAL(counts);
  const int lane = get_local_id(0);
  const int part = get_group_id(0);
  const int row = current.first_row + get_group_id(1);
  const int spans = (row_position(batch, row) + 1) / span_tokens;
  int length = spans;
  for (int earlier = 0; earlier < level; ++earlier) {
    length = DIVIDE_UP(length, PART_RANKS) * budget;
  }
  entrants += get_group_id(1) * current.stride;

  // Spans within the budget have not been scored.
  const bool unscored = level == 0 && spans <= budget;
  ulong ranks[OWN_RANKS];
  UNROLLED for (int own = 0; own < OWN_RANKS; ++own) {
    const int index = part * PART_RANKS + lane * OWN_RANKS + own;
    ranks[own] = index >= length ? 0 : unscored ? rank_of(0, index) : AT(entrants, index);
  }

  ulong prefix = 0;
  int passing = group_count(PASS(room), count_from(ranks, 1));
  for (ulong bit = 1ul << 63; passing > budget && bit != 0; bit >>= 1) {
    const int count = group_count(PASS(room), count_from(ranks, prefix | bit));
    prefix |= count >= budget ? bit : 0;
    passing = count >= budget ? count : passing;
  }
  const ulong least = max(prefix, 1ul);

  counts[lane] = count_from(ranks, least);
  barrier(CLK_LOCAL_MEM_FENCE);
  int place = 0;
  for (int other = 0; other < lane; ++other) {
    place += counts[other];
  }
  const size_t start =
      GIVEN(winners) ? get_group_id(1) * winner_stride + part * budget : size_t(row) * budget;
  UNROLLED for (int own = 0; own < OWN_RANKS; ++own) {
    if (ranks[own] >= least) {
      pass_on(winners, output, start + place++, ranks[own]);
    }
  }
  for (int spare = passing + lane; spare < budget; spare += group_lanes) {
    pass_on(winners, output, start + spare, 0);
  }
}
