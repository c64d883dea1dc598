// The best logits and the softmax's denominator, in two launches. Each of up to `group_lanes`
// work-groups lists the best of one part of the vocabulary, and one more lists the best of their
// lists. Neither takes a round for each candidate: if n are wanted, the n-th best of the lanes' own
// best is a floor that few more than n values reach, and those few are sorted by counting.

#define AT_ONCE 16  // The loads that a lane has in flight.
#define LIST_ROOM (4 * group_lanes)

STRUCT(Result) {
  int count;
  float log_denominator;
  int candidates[most_candidates][2];  // A token, and its logit's bits.
};
POINTERS_TO(Result, 4)
POINTERS_TO(PackedAdjustment, 4)

// What an output's `parts` have found, in FOUND_WORDS. Their lists lie end to end, so of
// two equal logits the lower token comes first.
#define FOUND_LOGITS 0
#define FOUND_TOKENS (parts * most_candidates)
#define FOUND_LARGEST (2 * FOUND_TOKENS)
#define FOUND_TOTALS (FOUND_LARGEST + parts)
#define FOUND_WORDS (FOUND_TOTALS + parts)

LOCAL_ARRAY(ulong, list, [LIST_ROOM]);
LOCAL_ARRAY(int, listed, [1]);
LOCAL_ARRAY(ulong, best, [group_lanes]);

// The ranks of every `group_lanes`-th value from `first`, with 0 for what cannot be a candidate.
INLINE void load_ranks(COHERENT(float) values, int first, int count, INOUT ulong own[AT_ONCE]) {
  UNROLLED for (int turn = 0; turn < AT_ONCE; ++turn) {
    const int index = first + turn * group_lanes;
    const float value = AT(values, min(index, count - 1));
    own[turn] = index < count && value > -INFINITY ? rank_of(value, index) : 0;
  }
}

INLINE void sort_list(LOCAL(list), int count, LOCAL(best)) {
  for (int index = get_local_id(0); index < count; index += group_lanes) {
    const ulong rank = list[index];
    int place = 0;
    UNROLLED_BY(8) for (int other = 0; other < count; ++other) {
      place += list[other] > rank ? 1 : 0;
    }
    if (rank != 0 && place < group_lanes) {
      best[place] = rank;
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

// Leaves the ranks of the `wanted` best values at the start of `best`, then zeros if they are
// fewer.
INLINE void find_best(COHERENT(float) values, int count, int wanted, LOCAL(list), LOCAL(listed),
                      LOCAL(best)) {
  const int lane = get_local_id(0);
  ulong own[AT_ONCE];
  ulong own_best = 0;
  for (int first = lane; first < count; first += AT_ONCE * group_lanes) {
    load_ranks(values, first, count, own);
    UNROLLED for (int turn = 0; turn < AT_ONCE; ++turn) {
      own_best = max(own_best, own[turn]);
    }
  }
  list[lane] = own_best;
  best[lane] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  sort_list(PASS(list), group_lanes, PASS(best));

  // If too many reach the floor, those that had room give a higher one.
  int reached = 0;
  do {
    const ulong least = max(best[wanted - 1], ulong(1));
    if (lane == 0) {
      listed[0] = 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int first = lane; first < count; first += AT_ONCE * group_lanes) {
      load_ranks(values, first, count, own);
      UNROLLED for (int turn = 0; turn < AT_ONCE; ++turn) {
        const int place = own[turn] >= least ? atomic_increment(listed[0]) : LIST_ROOM;
        if (place < LIST_ROOM) {
          list[place] = own[turn];
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    reached = listed[0];
    sort_list(PASS(list), min(reached, int(LIST_ROOM)), PASS(best));
  } while (reached > LIST_ROOM);
}

// Applies the cap, the adjustments and the mask to the tokens from `begin` to `end`.
INLINE void adjust_logits(COHERENT(float) logits, int begin, int end, float soft_cap, IN(int) batch,
                          PackedOutput request) {
  const int lane = get_local_id(0);
  for (int first = begin + lane; soft_cap != 0 && first < end; first += AT_ONCE * group_lanes) {
    float own[AT_ONCE];
    UNROLLED for (int turn = 0; turn < AT_ONCE; ++turn) {
      own[turn] = AT(logits, min(first + turn * group_lanes, end - 1));
    }
    UNROLLED for (int turn = 0; turn < AT_ONCE; ++turn) {
      if (first + turn * group_lanes < end) {
        AT(logits, first + turn * group_lanes) = soft_cap * tanh(own[turn] / soft_cap);
      }
    }
  }
  barrier(CLK_GLOBAL_MEM_FENCE);

  for (int index = lane; index < request.adjustment_count; index += group_lanes) {
    const PackedAdjustment change = AT(AS_IN(PackedAdjustment, batch + request.adjustments), index);
    if (change.token >= begin && change.token < end) {
      const float logit = AT(logits, change.token) + change.bias;
      AT(logits, change.token) =
          (logit > 0 ? logit / change.repeat_penalty : logit * change.repeat_penalty) -
          change.penalty;
    }
  }
  barrier(CLK_GLOBAL_MEM_FENCE);

  for (int token = begin + lane; request.mask != 0 && token < end; token += group_lanes) {
    if ((AT(batch, request.mask + token / 32) >> token % 32 & 1) == 0) {
      AT(logits, token) = -INFINITY;
    }
  }
  barrier(CLK_GLOBAL_MEM_FENCE);
}

KERNEL(select_parts, group_lanes, 1)
(COHERENT(float) logits, OUT(float) found, IN(int) batch, int vocabulary, float soft_cap) {
  LOCAL(room);
  LOCAL(list);
  LOCAL(listed);
  LOCAL(best);
  const PackedOutput request = batch_output(batch, get_group_id(1));
  const int wanted = max(request.candidates, 1);
  const int lane = get_local_id(0);
  const int part = get_group_id(0);
  const int parts = get_num_groups(0);
  const int part_tokens = DIVIDE_UP(vocabulary, parts);
  const int begin = part * part_tokens;
  const int end = min(vocabulary, begin + part_tokens);
  logits += size_t(get_group_id(1)) * vocabulary;
  found += size_t(get_group_id(1)) * FOUND_WORDS;

  adjust_logits(logits, begin, end, soft_cap, batch, request);
  find_best(logits + begin, end - begin, wanted, PASS(list), PASS(listed), PASS(best));
  if (lane < wanted) {
    const ulong rank = best[lane];
    AT(found, FOUND_LOGITS + part * wanted + lane) = rank != 0 ? value_of(rank) : -INFINITY;
    AT(AS_OUT(int, found), FOUND_TOKENS + part * wanted + lane) = begin + index_of(rank);
  }

  const float largest = best[0] != 0 ? value_of(best[0]) : -FLT_MAX;
  float total = 0;
  UNROLLED_BY(8) for (int token = begin + lane; token < end; token += group_lanes) {
    total += exp(AT(logits, token) - largest);
  }
  total = group_sum(PASS(room), total);
  if (lane == 0) {
    AT(found, FOUND_LARGEST + part) = largest;
    AT(found, FOUND_TOTALS + part) = total;
  }
}

KERNEL(select_best, group_lanes, 1)
(COHERENT(float) found, OUT(Result) results, IN(int) batch, int parts) {
  LOCAL(room);
  LOCAL(list);
  LOCAL(listed);
  LOCAL(best);
  const int candidates = batch_output(batch, get_group_id(0)).candidates;
  const int wanted = max(candidates, 1);
  const int lane = get_local_id(0);
  found += size_t(get_group_id(0)) * FOUND_WORDS;
  results += get_group_id(0);
  const float part_largest = AT(found, FOUND_LARGEST + min(lane, parts - 1));
  const float part_total = AT(found, FOUND_TOTALS + min(lane, parts - 1));

  find_best(found + FOUND_LOGITS, parts * wanted, wanted, PASS(list), PASS(listed), PASS(best));
  const ulong rank = lane < candidates ? best[lane] : 0;
  if (rank != 0) {
    AT(results, 0).candidates[lane][0] = AT(AS_IN(int, found), FOUND_TOKENS + index_of(rank));
    AT(results, 0).candidates[lane][1] = as_int(value_of(rank));
  }

  const float count = group_sum(PASS(room), rank != 0 ? 1.0f : 0.0f);
  const float largest = best[0] != 0 ? value_of(best[0]) : -FLT_MAX;
  const float total =
      group_sum(PASS(room), lane < parts ? part_total * exp(part_largest - largest) : 0);
  if (lane == 0) {
    AT(results, 0).count = int(count);
    AT(results, 0).log_denominator = largest + log(total);
  }
}
