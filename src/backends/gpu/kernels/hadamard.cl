// The Walsh-Hadamard transform of blocks of BLOCK elements. A work-group takes one block, or
// several if they are shorter than it is. A lane holds every `group_lanes`-th element, so loads and
// stores are contiguous, and the butterflies over longer distances stay in its registers.

#define HELD DIVIDE_UP(BLOCK, group_lanes)

// `norm`, `sources`, `before` and `after` may be null.
KERNEL(hadamard, group_lanes, 1)
(global const float* input, global float* output, global const float* norm,
 global const int* sources, global const float* before, global const float* after, int width,
 float epsilon) {
  local float room[REDUCTION_ROOM];
  local float exchanged[HELD][group_lanes];
  const int lane = get_local_id(0);
  const int first = get_group_id(0) * HELD * group_lanes + lane;
  input += get_group_id(1) * width;
  output += get_group_id(1) * width;

  float values[HELD];
  UNROLLED for (int own = 0; own < HELD; ++own) {
    const int column = min(first + own * group_lanes, width - 1);
    const int source = sources ? sources[column] : column;
    values[own] = input[source] * (norm ? norm[source] : 1) * (before ? before[column] : 1);
  }
  const float squares = group_dot(room, input, input, norm ? width : 0);
  const float factor = rsqrt(BLOCK * (norm ? squares / width + epsilon : 1));

  for (int distance = 1; distance < min(BLOCK, (int)group_lanes); distance *= 2) {
    UNROLLED for (int own = 0; own < HELD; ++own) {
      exchanged[own][lane] = values[own];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLLED for (int own = 0; own < HELD; ++own) {
      values[own] =
          exchanged[own][lane ^ distance] + (lane & distance ? -values[own] : values[own]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  UNROLLED for (int distance = 1; distance < HELD; distance *= 2) {
    UNROLLED for (int own = 0; own < HELD; ++own) {
      if ((own & distance) == 0) {
        const float other = values[own + distance];
        values[own + distance] = values[own] - other;
        values[own] += other;
      }
    }
  }

  UNROLLED for (int own = 0; own < HELD; ++own) {
    const int column = first + own * group_lanes;
    if (column < width) {
      output[column] = values[own] * factor * (after ? after[column] : 1);
    }
  }
}
