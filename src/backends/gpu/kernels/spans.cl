// Chooses each row's best spans, as a tournament, so that a long context is split among
// work-groups. Each takes one part of a row's ranks, and passes its `budget` best on to the next
// level, in the order that they had. The last level has one part.
//
// A part stays in registers, with consecutive ranks in each lane. The least rank that passes is
// found a bit at a time, by counting, and the search stops once exactly the budget is left.

INLINE int add_counts(int left, int right) {
  return left + right;
}

DEFINE_REDUCTION(group_count, int, add_counts)

INLINE int count_from(const ulong* ranks, ulong least) {
  int count = 0;
  UNROLLED for (int own = 0; own < ranks_per_lane; ++own) {
    count += ranks[own] >= least;
  }
  return count;
}

// A rank of 0 has the index -1.
INLINE void pass_on(global ulong* winners, global float* output, size_t place, ulong rank) {
  if (winners) {
    winners[place] = rank;
  } else {
    output[place] = index_of(rank);
  }
}

// The last level writes to `output`, and is given no `winners`. Ranks of 0 fill what is spare.
KERNEL(select_spans, group_lanes, 1)
(global const ulong* entrants, global ulong* winners, global float* output, global const int* batch,
 const struct IndexRound current, int winner_stride, int span_tokens, int budget, int level) {
  local int room[REDUCTION_ROOM];
  const int lane = get_local_id(0);
  const int part = get_group_id(0);
  const size_t row = current.first_row + get_group_id(1);
  const int spans = (row_position(batch, row) + 1) / span_tokens;
  int length = spans;
  for (int earlier = 0; earlier < level; ++earlier) {
    length = DIVIDE_UP(length, part_ranks) * budget;
  }
  entrants += get_group_id(1) * current.stride;

  // Spans within the budget have not been scored.
  const bool unscored = level == 0 && spans <= budget;
  ulong ranks[ranks_per_lane];
  UNROLLED for (int own = 0; own < ranks_per_lane; ++own) {
    const int index = part * part_ranks + lane * ranks_per_lane + own;
    ranks[own] = index >= length ? 0 : unscored ? rank_of(0, index) : entrants[index];
  }

  ulong prefix = 0;
  int passing = group_count(room, count_from(ranks, 1));
  for (ulong bit = 1ul << 63; passing > budget && bit != 0; bit >>= 1) {
    const int count = group_count(room, count_from(ranks, prefix | bit));
    prefix |= count >= budget ? bit : 0;
    passing = count >= budget ? count : passing;
  }
  const ulong least = max(prefix, 1ul);

  room[lane] = count_from(ranks, least);
  barrier(CLK_LOCAL_MEM_FENCE);
  int place = 0;
  for (int other = 0; other < lane; ++other) {
    place += room[other];
  }
  const size_t start = winners ? get_group_id(1) * winner_stride + part * budget : row * budget;
  UNROLLED for (int own = 0; own < ranks_per_lane; ++own) {
    if (ranks[own] >= least) {
      pass_on(winners, output, start + place++, ranks[own]);
    }
  }
  for (int spare = passing + lane; spare < budget; spare += group_lanes) {
    pass_on(winners, output, start + spare, 0);
  }
}
