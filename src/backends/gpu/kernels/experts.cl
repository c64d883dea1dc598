// The steps around the experts' products. A *pair* is one row's use of one expert, numbered
// row * used + slot.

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

  float largest = -FLT_MAX;
  for (int expert = lane; expert < shape.experts; expert += group_lanes) {
    largest = fmax(largest, AT(logits, expert));
  }
  largest = group_largest(PASS(room), largest);
  float total = 0;
  for (int expert = lane; expert < shape.experts; expert += group_lanes) {
    total += exp(AT(logits, expert) - largest);
  }
  total = group_sum(PASS(room), total);

  for (int expert = lane; expert < shape.experts; expert += group_lanes) {
    const float score = score_of(shape, AT(logits, expert), largest, total);
    experts[expert] =
        rank_score(score + (GIVEN(choice_bias) ? AT(choice_bias, expert) : 0), expert);
  }
  if (GROUPS > 1) {
    barrier(CLK_LOCAL_MEM_FENCE);
    keep_best_groups(PASS(experts), shape, PASS(groups));
  }

  ulong chosen = ULONG_MAX;
  float chosen_sum = 0;
  for (int slot = 0; slot < shape.used; ++slot) {
    ulong best = 0;
    for (int expert = lane; expert < shape.experts; expert += group_lanes) {
      best = experts[expert] < chosen ? max(best, experts[expert]) : best;
    }
    chosen = group_best(PASS(ranks), best);
    if (lane == 0) {
      const float score = score_of(shape, AT(logits, index_of(chosen)), largest, total);
      AT(route, slot) = index_of(chosen);
      AT(route, shape.used + slot) =
          score * (GIVEN(expert_scales) ? AT(expert_scales, index_of(chosen)) : 1);
      chosen_sum += score;
    }
  }
  if (lane == 0) {
    for (int slot = 0; slot < shape.used; ++slot) {
      AT(route, shape.used + slot) *=
          shape.scale / (shape.normalizes != 0 ? chosen_sum + shape.sum_epsilon : 1);
    }
    AT(route, 2 * shape.used) = shape.has_shared != 0 ? sigmoid(AT(logits, shape.experts)) : 1;
  }
}

INLINE int expert_of(IN(float) route, int used, int pair) {
  return clamp(int(AT(route, pair / used * (2 * used + 1) + pair % used)), 0, EXPERTS - 1);
}

LOCAL_ARRAY(int, counts, [EXPERTS]);
LOCAL_ARRAY(int, cursors, [EXPERTS]);
LOCAL_ARRAY(int, first_tiles, [EXPERTS + 1]);

// One work-group sorts the pairs by expert into `order`, and cuts that into tiles of at most
// `size`. The rest of the `tile_count` tiles are empty. No result depends on a pair's place in its
// tile.
KERNEL(group_pairs, group_lanes, 1)
(IN(float) route, OUT(int) order, OUT(Tile) tiles, int used, int pairs, int size, int tile_count) {
  LOCAL(counts);
  LOCAL(cursors);
  LOCAL(first_tiles);
  const int lane = get_local_id(0);

  for (int expert = lane; expert < EXPERTS; expert += group_lanes) {
    counts[expert] = 0;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int pair = lane; pair < pairs; pair += group_lanes) {
    atomic_increment(counts[expert_of(route, used, pair)]);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (lane == 0) {
    int entry = 0;
    int tile = 0;
    for (int expert = 0; expert < EXPERTS; ++expert) {
      cursors[expert] = entry;
      first_tiles[expert] = tile;
      entry += counts[expert];
      tile += DIVIDE_UP(counts[expert], size);
    }
    first_tiles[EXPERTS] = tile;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int expert = lane; expert < EXPERTS; expert += group_lanes) {
    for (int done = 0; done < counts[expert]; done += size) {
      const Tile tile = {expert, cursors[expert] + done, min(size, counts[expert] - done), 1};
      AT(tiles, first_tiles[expert] + done / size) = tile;
    }
  }
  for (int index = first_tiles[EXPERTS] + lane; index < tile_count; index += group_lanes) {
    const Tile empty = {0, 0, 0, 1};
    AT(tiles, index) = empty;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int pair = lane; pair < pairs; pair += group_lanes) {
    const int entry = atomic_increment(cursors[expert_of(route, used, pair)]);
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
  for (int slot = 0; slot < used; ++slot) {
    sum += AT(weights, slot) * AT(results, (row * used + slot) * width + column);
  }
  AT(output, row * width + column) =
      sum + (accumulates != 0 ? AT(output, row * width + column) : 0);
}
