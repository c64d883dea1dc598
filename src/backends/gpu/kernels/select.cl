// The best logits and the softmax's denominator, in two passes. Each of up to `group_lanes`
// work-groups lists the best of one part of the vocabulary, and one more merges their lists. A
// round is one reduction, after which only the winner's lane looks for its next best.

struct Part {
  ulong ranks[most_candidates];  // Best first, then zeros.
  float largest;
  float total;
};

struct Result {
  int count;
  float log_denominator;
  int2 candidates[most_candidates];  // A token, and its logit's bits.
};

INLINE ulong best_below(ulong ceiling, global const float* logits, int begin, int end) {
  ulong best = 0;
  for (int token = begin + get_local_id(0); token < end; token += group_lanes) {
    const ulong rank = logits[token] > -INFINITY ? rank_of(logits[token], token) : 0;
    best = rank < ceiling ? max(best, rank) : best;
  }
  return best;
}

KERNEL(select_parts, group_lanes, 1)
(global float* logits, global struct Part* parts, global const int* batch, int vocabulary,
 float soft_cap) {
  local float room[REDUCTION_ROOM];
  local ulong ranks[REDUCTION_ROOM];
  const struct PackedOutput request = batch_output(batch, get_group_id(1));
  const int lane = get_local_id(0);
  const int length = DIVIDE_UP(vocabulary, (int)get_num_groups(0));
  const int begin = get_group_id(0) * length;
  const int end = min(vocabulary, begin + length);
  global struct Part* part = parts + get_group_id(1) * get_num_groups(0) + get_group_id(0);
  logits += get_group_id(1) * vocabulary;

  for (int token = begin + lane; soft_cap != 0 && token < end; token += group_lanes) {
    logits[token] = soft_cap * tanh(logits[token] / soft_cap);
  }
  barrier(CLK_GLOBAL_MEM_FENCE);

  for (int index = lane; index < request.adjustment_count; index += group_lanes) {
    const struct PackedAdjustment change =
        ((global const struct PackedAdjustment*)(batch + request.adjustments))[index];
    if (change.token >= begin && change.token < end) {
      const float logit = logits[change.token] + change.bias;
      logits[change.token] =
          (logit > 0 ? logit / change.repeat_penalty : logit * change.repeat_penalty) -
          change.penalty;
    }
  }
  barrier(CLK_GLOBAL_MEM_FENCE);

  float largest = -FLT_MAX;
  for (int token = begin + lane; token < end; token += group_lanes) {
    if (request.mask != 0 && (batch[request.mask + token / 32] >> token % 32 & 1) == 0) {
      logits[token] = -INFINITY;
    }
    largest = fmax(largest, logits[token]);
  }
  largest = group_largest(room, largest);
  float total = 0;
  for (int token = begin + lane; token < end; token += group_lanes) {
    total += exp(logits[token] - largest);
  }
  total = group_sum(room, total);
  if (lane == 0) {
    part->largest = largest;
    part->total = total;
  }

  ulong own = best_below(ULONG_MAX, logits, begin, end);
  for (int place = 0; place < request.candidates; ++place) {
    const ulong best = group_best(ranks, own);
    if (lane == 0) {
      part->ranks[place] = best;
    }
    if (own == best && best != 0) {
      own = best_below(best, logits, begin, end);
    }
  }
}

KERNEL(select_best, group_lanes, 1)
(global const struct Part* parts, global struct Result* results, global const int* batch,
 int part_count) {
  local float room[REDUCTION_ROOM];
  local ulong ranks[REDUCTION_ROOM];
  const int wanted = batch_output(batch, get_group_id(0)).candidates;
  const int lane = get_local_id(0);
  const bool has_part = lane < part_count;
  global const struct Part* part = parts + get_group_id(0) * part_count + (has_part ? lane : 0);
  global struct Result* result = results + get_group_id(0);

  const float largest = group_largest(room, part->largest);
  const float total = group_sum(room, has_part ? part->total * exp(part->largest - largest) : 0);
  int taken = 0;
  int count = 0;
  for (int place = 0; place < wanted; ++place) {
    const ulong own = has_part ? part->ranks[taken] : 0;
    const ulong best = group_best(ranks, own);
    count += best != 0;
    if (own == best && best != 0) {
      result->candidates[place] = (int2)(index_of(best), as_int(value_of(best)));
      ++taken;
    }
  }
  if (lane == 0) {
    result->count = count;
    result->log_denominator = largest + log(total);
  }
}
