// The Walsh-Hadamard transform of blocks of BLOCK elements. A work-group takes one block, or
// several if they are shorter than it is. A lane holds every `group_lanes`-th element, so loads and
// stores are contiguous, and the butterflies over longer distances stay in its registers.

#define HELD DIVIDE_UP(BLOCK, group_lanes)
#define EXCHANGED (HELD < 32 ? HELD : 32)  // At a time, which takes 16 KiB.

// Lanes of one subgroup exchange their elements without local memory.
#ifdef VULKAN
#define SHUFFLED SUBGROUP
#else
#define SHUFFLED 1
#define subgroupShuffleXor(value, distance) (value)
#endif

LOCAL_ARRAY(float, exchanged, [EXCHANGED][group_lanes]);

INLINE float butterfly(float own, float other, int distance) {
  return other + ((get_local_id(0) & distance) != 0 ? -own : own);
}

// `norm`, `sources`, `before` and `after` may be null.
KERNEL(hadamard, group_lanes, 1)
(IN(float) input, OUT(float) output, IN(float) norm, IN(int) sources, IN(float) before,
 IN(float) after, int width, float epsilon) {
  LOCAL(room);
  LOCAL(exchanged);
  const int lane = get_local_id(0);
  const int first = get_group_id(0) * HELD * group_lanes + lane;
  input += size_t(get_group_id(1)) * width;
  output += size_t(get_group_id(1)) * width;

  float values[HELD];
  UNROLLED for (int own = 0; own < HELD; ++own) {
    const int column = min(first + own * group_lanes, width - 1);
    const int source = GIVEN(sources) ? AT(sources, column) : column;
    values[own] = AT(input, source) * (GIVEN(norm) ? AT(norm, source) : 1) *
                  (GIVEN(before) ? AT(before, column) : 1);
  }
  const float squares = group_dot(PASS(room), input, input, GIVEN(norm) ? width : 0);
  const float factor = rsqrt(BLOCK * (GIVEN(norm) ? squares / width + epsilon : 1));

  UNROLLED for (int distance = 1; distance < min(BLOCK, SHUFFLED); distance *= 2) {
    UNROLLED for (int own = 0; own < HELD; ++own) {
      values[own] = butterfly(values[own], subgroupShuffleXor(values[own], distance), distance);
    }
  }
  for (int distance = SHUFFLED; distance < min(BLOCK, int(group_lanes)); distance *= 2) {
    UNROLLED for (int done = 0; done < HELD; done += EXCHANGED) {
      UNROLLED for (int own = 0; own < EXCHANGED; ++own) {
        exchanged[own][lane] = values[done + own];
      }
      barrier(CLK_LOCAL_MEM_FENCE);
      UNROLLED for (int own = 0; own < EXCHANGED; ++own) {
        values[done + own] =
            butterfly(values[done + own], exchanged[own][lane ^ distance], distance);
      }
      barrier(CLK_LOCAL_MEM_FENCE);
    }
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
      AT(output, column) = values[own] * factor * (GIVEN(after) ? AT(after, column) : 1);
    }
  }
}
