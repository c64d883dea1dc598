// The best logits and the softmax's denominator, in two launches. Each of up to `group_lanes`
// work-groups lists the best of one part of the vocabulary, and one more lists the best of their
// lists. Neither takes a round for each candidate: if n are wanted, the n-th best of the lanes' own
// best is a floor that few more than n values reach, and those few are sorted by counting.
// Fetching the code takes longer than running it, so all rounds are turns of one short loop.

#define AT_ONCE 16  // The loads that a lane has in flight.
#define CAPPED_AT_ONCE 4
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

INLINE void sort_list(LOCAL(list), int count, LOCAL(best)) {
  ROLLED for (int index = get_local_id(0); index < count; index += group_lanes) {
    const ulong rank = list[index];
    int place = 0;
    UNROLLED_BY(4) for (int other = 0; other < count; ++other) {
      place += list[other] > rank ? 1 : 0;
    }
    if (rank != 0 && place < group_lanes) {
      best[place] = rank;
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

// Lists the values of this lane's whose ranks reach `least`, while there is room. Returns its
// largest value, and the sum of its exponentials, each less `largest`.
INLINE float2 sift(COHERENT(float) values, int count, ulong least, float largest, LOCAL(list),
                   LOCAL(listed)) {
  const float least_value = value_of(least);
  float2 seen = float2(-INFINITY, 0);
  ROLLED for (int first = get_local_id(0); first < count; first += AT_ONCE * group_lanes) {
    uint reaching = 0;
    UNROLLED for (int turn = 0; turn < AT_ONCE; ++turn) {
      const int index = first + turn * group_lanes;
      const float loaded = AT(values, min(index, count - 1));
      const float value = index < count ? loaded : -INFINITY;
      seen = float2(fmax(seen.x, value), seen.y + exp(value - largest));
      reaching |= value >= least_value ? 1u << turn : 0u;
    }
    ROLLED for (int index = first; reaching != 0; index += group_lanes, reaching >>= 1) {
      const ulong rank = (reaching & 1u) != 0 ? rank_of(AT(values, index), index) : 0;
      const int place = rank >= least ? atomic_increment(listed[0]) : LIST_ROOM;
      if (place < LIST_ROOM) {
        list[place] = rank;
      }
    }
  }
  return seen;
}

INLINE float largest_found(LOCAL(best)) {
  return best[0] != 0 ? value_of(best[0]) : -FLT_MAX;
}

// Leaves the ranks of the `wanted` best values at the start of `best`, then zeros if they are
// fewer. Returns this lane's part of the sum of exponentials, each less the best.
//
// The first round lists each lane's largest value, with an index past any real one. If too many
// reach the floor in a later round, those that had room give a higher floor.
INLINE float find_best(COHERENT(float) values, int count, int wanted, LOCAL(list), LOCAL(listed),
                       LOCAL(best)) {
  const int lane = get_local_id(0);
  best[lane] = 0;
  ulong least = ULONG_MAX;
  float largest = 0;
  float total = 0;
  int reached = 0;
  ROLLED for (int pass = 0; pass < 2 || reached > LIST_ROOM; ++pass) {
    if (lane == 0) {
      listed[0] = 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const float2 seen = sift(values, count, least, largest, PASS(list), PASS(listed));
    total = seen.y;
    if (pass == 0) {
      list[lane] = seen.x > -INFINITY ? rank_of(seen.x, count + lane) : 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    reached = pass == 0 ? group_lanes : listed[0];
    sort_list(PASS(list), min(reached, int(LIST_ROOM)), PASS(best));
    least = max(best[wanted - 1], rank_of(-FLT_MAX, INT_MAX));
    largest = pass == 0 ? largest_found(PASS(best)) : largest;
  }
  return total;
}

// Applies the cap, the adjustments and the mask to the tokens from `begin` to `end`.
INLINE void adjust_logits(COHERENT(float) logits, int begin, int end, float soft_cap, IN(int) batch,
                          PackedOutput request) {
  const int lane = get_local_id(0);
  ROLLED for (int first = begin + lane; soft_cap != 0 && first < end;
              first += CAPPED_AT_ONCE * group_lanes) {
    float own[CAPPED_AT_ONCE];
    UNROLLED for (int turn = 0; turn < CAPPED_AT_ONCE; ++turn) {
      own[turn] = AT(logits, first + turn * group_lanes < end ? first + turn * group_lanes : first);
    }
    UNROLLED for (int turn = 0; turn < CAPPED_AT_ONCE; ++turn) {
      if (first + turn * group_lanes < end) {
        AT(logits, first + turn * group_lanes) = soft_cap * tanh(own[turn] / soft_cap);
      }
    }
  }
  barrier(CLK_GLOBAL_MEM_FENCE);

  ROLLED for (int index = lane; index < request.adjustment_count; index += group_lanes) {
    const PackedAdjustment change = AT(AS_IN(PackedAdjustment, batch + request.adjustments), index);
    if (change.token >= begin && change.token < end) {
      const float logit = AT(logits, change.token) + change.bias;
      AT(logits, change.token) =
          (logit > 0 ? logit / change.repeat_penalty : logit * change.repeat_penalty) -
          change.penalty;
    }
  }
  barrier(CLK_GLOBAL_MEM_FENCE);

  ROLLED for (int token = begin + lane; request.mask != 0 && token < end; token += group_lanes) {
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
  const float own_total =
      find_best(logits + begin, end - begin, wanted, PASS(list), PASS(listed), PASS(best));
  if (lane < wanted) {
    const ulong rank = best[lane];
    AT(found, FOUND_LOGITS + part * wanted + lane) = rank != 0 ? value_of(rank) : -INFINITY;
    AT(AS_OUT(int, found), FOUND_TOKENS + part * wanted + lane) = begin + index_of(rank);
  }
  const float total = group_sum(PASS(room), own_total);
  if (lane == 0) {
    AT(found, FOUND_LARGEST + part) = largest_found(PASS(best));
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

  const float largest = largest_found(PASS(best));
  const float total =
      group_sum(PASS(room), lane < parts ? part_total * exp(part_largest - largest) : 0);
  const bool is_last = rank != 0 && (lane + 1 == candidates || best[(lane + 1) % group_lanes] == 0);
  if (is_last || (lane == 0 && rank == 0)) {
    AT(results, 0).count = is_last ? lane + 1 : 0;
    AT(results, 0).log_denominator = largest + log(total);
  }
}
