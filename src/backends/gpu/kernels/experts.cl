// The steps around the experts' products.

INLINE float score_of(RouteShape shape, float logit, float largest, float total) {
  return shape.softmax != 0 ? exp(logit - largest) / total : sigmoid(logit);
}

// Even NaN scores must give distinct choices, so they rank last.
INLINE ulong rank_score(float score, int index) {
  return rank_of(fmax(score, -INFINITY), index);
}

LOCAL_ARRAY(ulong, experts, [EXPERTS]);
LOCAL_ARRAY(ulong, groups, [GROUPS]);

// Leaves a rank of 0 to the experts of all but the best groups.
INLINE void keep_best_groups(LOCAL(experts), RouteShape shape, LOCAL(groups)) {
  const int size = EXPERTS / GROUPS;
  for (int group = get_local_id(0); group < GROUPS; group += group_lanes) {
    ulong best = 0;
    ulong second = 0;
    for (int expert = group * size; expert < (group + 1) * size; ++expert) {
      second = max(second, min(best, experts[expert]));
      best = max(best, experts[expert]);
    }
    groups[group] = rank_score(value_of(best) + (shape.summed == 2 ? value_of(second) : 0), group);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int expert = get_local_id(0); expert < EXPERTS; expert += group_lanes) {
    int better = 0;
    for (int group = 0; group < GROUPS; ++group) {
      better += groups[group] > groups[expert / size] ? 1 : 0;
    }
    experts[expert] = better < shape.used_groups ? experts[expert] : 0;
  }
}

#define OWN_EXPERTS DIVIDE_UP(EXPERTS, group_lanes)

// A work-group for each row. `choice_bias` and `expert_scales` may be null.
KERNEL(choose_experts, group_lanes, 1)
(IN(float) logits, IN(float) choice_bias, IN(float) expert_scales, OUT(float) route,
 RouteShape shape) {
  LOCAL(room);
  LOCAL(ranks);
  LOCAL(experts);
  LOCAL(groups);
  const int lane = get_local_id(0);
  logits += get_group_id(0) * (shape.experts + shape.has_shared);
  route += get_group_id(0) * (2 * shape.used + 1);

  float own_logits[OWN_EXPERTS];
  float biases[OWN_EXPERTS];
  float largest = -FLT_MAX;
  UNROLLED for (int own = 0; own < OWN_EXPERTS; ++own) {
    const int expert = min(own * group_lanes + lane, EXPERTS - 1);
    own_logits[own] = AT(logits, expert);
    biases[own] = GIVEN(choice_bias) ? AT(choice_bias, expert) : 0;
    largest = fmax(largest, own_logits[own]);
  }
  const float shared_logit = AT(logits, EXPERTS - 1 + shape.has_shared);
  largest = group_largest(PASS(room), largest);
  float total = 0;
  UNROLLED for (int own = 0; own < OWN_EXPERTS; ++own) {
    total += own * group_lanes + lane < EXPERTS ? exp(own_logits[own] - largest) : 0;
  }
  total = group_sum(PASS(room), total);

  float scores[OWN_EXPERTS];
  UNROLLED for (int own = 0; own < OWN_EXPERTS; ++own) {
    const int expert = own * group_lanes + lane;
    scores[own] = score_of(shape, own_logits[own], largest, total);
    if (expert < EXPERTS) {
      experts[expert] = rank_score(scores[own] + biases[own], expert);
    }
  }
  if (GROUPS > 1) {
    barrier(CLK_LOCAL_MEM_FENCE);
    keep_best_groups(PASS(experts), shape, PASS(groups));
  }

  ulong own_ranks[OWN_EXPERTS];
  int slots[OWN_EXPERTS];
  UNROLLED for (int own = 0; own < OWN_EXPERTS; ++own) {
    const int expert = own * group_lanes + lane;
    own_ranks[own] = expert < EXPERTS ? experts[expert] : 0;
    slots[own] = shape.used;
  }
  float chosen_sum = 0;
  ROLLED for (int slot = 0; slot < shape.used; ++slot) {
    ulong best = 0;
    UNROLLED for (int own = 0; own < OWN_EXPERTS; ++own) {
      best = slots[own] == shape.used ? max(best, own_ranks[own]) : best;
    }
    best = group_best(PASS(ranks), best);
    UNROLLED for (int own = 0; own < OWN_EXPERTS; ++own) {
      slots[own] = own_ranks[own] == best ? slot : slots[own];
      chosen_sum += own_ranks[own] == best ? scores[own] : 0;
    }
  }
  chosen_sum = group_sum(PASS(room), chosen_sum);
  const float factor = shape.scale / (shape.normalizes != 0 ? chosen_sum + shape.sum_epsilon : 1);
  UNROLLED for (int own = 0; own < OWN_EXPERTS; ++own) {
    const int expert = own * group_lanes + lane;
    if (slots[own] < shape.used) {
      AT(route, slots[own]) = expert;
      AT(route, shape.used + slots[own]) =
          scores[own] * (GIVEN(expert_scales) ? AT(expert_scales, expert) : 1) * factor;
    }
  }
  if (lane == 0) {
    AT(route, 2 * shape.used) = shape.has_shared != 0 ? sigmoid(shared_logit) : 1;
  }
}

LOCAL_ARRAY(int, counts, [EXPERTS]);
LOCAL_ARRAY(int, cursors, [EXPERTS + 1]);
LOCAL_ARRAY(int, first_tiles, [EXPERTS + 1]);

// One work-group sorts the pairs by expert into `order`, and cuts that into tiles of at most
// 2^size_bits. The rest of the `tile_count` tiles are empty. No result depends on a pair's place in
// its tile.
KERNEL(group_pairs, group_lanes, 1)
(IN(float) route, OUT(int) order, OUT(Tile) tiles, int used, int pairs, int size_bits,
 int tile_count) {
  LOCAL(counts);
  LOCAL(cursors);
  LOCAL(first_tiles);
  const int size = 1 << size_bits;
  const int lane = get_local_id(0);

  for (int expert = lane; expert < EXPERTS; expert += group_lanes) {
    counts[expert] = 0;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLLED_BY(8) for (int pair = lane; pair < pairs; pair += group_lanes) {
    atomic_increment(counts[expert_of(route, EXPERTS, used, pair)]);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int expert = lane; expert <= EXPERTS; expert += group_lanes) {
    int entry = 0;
    int tile = 0;
    UNROLLED_BY(8) for (int other = 0; other < expert; ++other) {
      entry += counts[other];
      tile += (counts[other] + size - 1) >> size_bits;
    }
    cursors[expert] = entry;
    first_tiles[expert] = tile;
    for (int done = 0; expert < EXPERTS && done < counts[expert]; done += size) {
      const Tile own = {expert, entry + done, min(size, counts[expert] - done), 1, expert};
      AT(tiles, tile + (done >> size_bits)) = own;
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int index = first_tiles[EXPERTS] + lane; index < tile_count; index += group_lanes) {
    const Tile empty = {0, 0, 0, 1, 0};
    AT(tiles, index) = empty;
  }
  UNROLLED_BY(8) for (int pair = lane; pair < pairs; pair += group_lanes) {
    const int entry = atomic_increment(cursors[expert_of(route, EXPERTS, used, pair)]);
    AT(order, entry) = pair;
  }
}

// A lane for each column of each row. `shared_results` may be null.
KERNEL(mix_experts, group_lanes, 1)
(OUT(float) output, IN(float) route, IN(float) results, IN(float) shared_results, int width,
 int used, int accumulates) {
  const int column = get_global_id(0);
  const size_t row = get_group_id(1);
  if (column >= width) {
    return;
  }
  IN(float) weights = route + row * (2 * used + 1) + used;
  float sum =
      GIVEN(shared_results) ? AT(weights, used) * AT(shared_results, row * width + column) : 0;
  UNROLLED_BY(8) for (int slot = 0; slot < used; ++slot) {
    sum += AT(weights, slot) * AT(results, (row * used + slot) * width + column);
  }
  AT(output, row * width + column) =
      sum + (accumulates != 0 ? AT(output, row * width + column) : 0);
}
