// The steps around the experts' products. A *pair* is one row's use of one expert, numbered
// row * used + slot.

INLINE float score_of(struct RouteShape shape, float logit, float largest, float total) {
  return shape.softmax ? exp(logit - largest) / total : sigmoid(logit);
}

// Even NaN scores must give distinct choices, so they rank last.
INLINE ulong rank_score(float score, int index) {
  return rank_of(fmax(score, -INFINITY), index);
}

// Leaves a rank of 0 to the experts of all but the best groups.
INLINE void keep_best_groups(local ulong* experts, struct RouteShape shape, local ulong* groups) {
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
      better += groups[group] > groups[expert / size];
    }
    experts[expert] = better < shape.used_groups ? experts[expert] : 0;
  }
}

// A work-group for each row. `choice_bias` and `expert_scales` may be null.
kernel WORK_GROUP(group_lanes, 1) void choose_experts(global const float* logits,
                                                      global const float* choice_bias,
                                                      global const float* expert_scales,
                                                      global float* route,
                                                      const struct RouteShape shape) {
  local float room[REDUCTION_ROOM];
  local ulong ranks[REDUCTION_ROOM];
  local ulong experts[EXPERTS];
  local ulong groups[GROUPS];
  const int lane = get_local_id(0);
  logits += get_group_id(0) * (shape.experts + shape.shared);
  route += get_group_id(0) * (2 * shape.used + 1);

  float largest = -FLT_MAX;
  for (int expert = lane; expert < shape.experts; expert += group_lanes) {
    largest = fmax(largest, logits[expert]);
  }
  largest = group_largest(room, largest);
  float total = 0;
  for (int expert = lane; expert < shape.experts; expert += group_lanes) {
    total += exp(logits[expert] - largest);
  }
  total = group_sum(room, total);

  for (int expert = lane; expert < shape.experts; expert += group_lanes) {
    const float score = score_of(shape, logits[expert], largest, total);
    experts[expert] = rank_score(score + (choice_bias ? choice_bias[expert] : 0), expert);
  }
  if (GROUPS > 1) {
    barrier(CLK_LOCAL_MEM_FENCE);
    keep_best_groups(experts, shape, groups);
  }

  ulong chosen = ULONG_MAX;
  float chosen_sum = 0;
  for (int slot = 0; slot < shape.used; ++slot) {
    ulong best = 0;
    for (int expert = lane; expert < shape.experts; expert += group_lanes) {
      best = experts[expert] < chosen ? max(best, experts[expert]) : best;
    }
    chosen = group_best(ranks, best);
    if (lane == 0) {
      const float score = score_of(shape, logits[index_of(chosen)], largest, total);
      route[slot] = index_of(chosen);
      route[shape.used + slot] = score * (expert_scales ? expert_scales[index_of(chosen)] : 1);
      chosen_sum += score;
    }
  }
  if (lane == 0) {
    for (int slot = 0; slot < shape.used; ++slot) {
      route[shape.used + slot] *=
          shape.scale / (shape.normalizes ? chosen_sum + shape.sum_epsilon : 1);
    }
    route[2 * shape.used] = shape.shared ? sigmoid(logits[shape.experts]) : 1;
  }
}

INLINE int expert_of(global const float* route, int used, int pair) {
  return clamp((int)route[pair / used * (2 * used + 1) + pair % used], 0, EXPERTS - 1);
}

// One work-group sorts the pairs by expert into `order`, and cuts that into tiles of at most
// `size`. The rest of the `tile_count` tiles are empty. No result depends on a pair's place in its
// tile.
kernel WORK_GROUP(group_lanes, 1) void group_pairs(global const float* route, global int* order,
                                                   global struct Tile* tiles, int used, int pairs,
                                                   int size, int tile_count) {
  local int counts[EXPERTS];
  local int cursors[EXPERTS];
  local int first_tiles[EXPERTS + 1];
  const int lane = get_local_id(0);

  for (int expert = lane; expert < EXPERTS; expert += group_lanes) {
    counts[expert] = 0;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int pair = lane; pair < pairs; pair += group_lanes) {
    atomic_inc(&counts[expert_of(route, used, pair)]);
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
      const struct Tile tile = {expert, cursors[expert] + done, min(size, counts[expert] - done),
                                1};
      tiles[first_tiles[expert] + done / size] = tile;
    }
  }
  for (int index = first_tiles[EXPERTS] + lane; index < tile_count; index += group_lanes) {
    const struct Tile empty = {0, 0, 0, 1};
    tiles[index] = empty;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int pair = lane; pair < pairs; pair += group_lanes) {
    order[atomic_inc(&cursors[expert_of(route, used, pair)])] = pair;
  }
}

// A lane for each column of each row. `shared` may be null.
kernel WORK_GROUP(group_lanes, 1) void mix_experts(global float* output, global const float* route,
                                                   global const float* results,
                                                   global const float* shared, int width, int used,
                                                   int accumulates) {
  const size_t column = get_global_id(0);
  const size_t row = get_group_id(1);
  if (column >= width) {
    return;
  }
  global const float* weights = route + row * (2 * used + 1) + used;
  float sum = shared ? weights[used] * shared[row * width + column] : 0;
  for (int slot = 0; slot < used; ++slot) {
    sum += weights[slot] * results[(row * used + slot) * width + column];
  }
  output[row * width + column] = sum + (accumulates ? output[row * width + column] : 0);
}
