// The reductions of reductions.cl, for Vulkan. Subgroups do most of the work.

#define GROUP_SUBGROUPS (group_lanes / SUBGROUP)
#define DEFINE_REDUCTION(name, Type, parts, combine, over_subgroup)  \
  Type name(LOCAL(parts), Type value) {                              \
    value = over_subgroup(value);                                    \
    if (subgroupElect()) {                                           \
      parts[gl_SubgroupID] = value;                                  \
    }                                                                \
    barrier(CLK_LOCAL_MEM_FENCE);                                    \
    value = parts[0];                                                \
    UNROLLED for (int other = 1; other < GROUP_SUBGROUPS; ++other) { \
      value = combine(value, parts[other]);                          \
    }                                                                \
    barrier(CLK_LOCAL_MEM_FENCE);                                    \
    return value;                                                    \
  }

float add(float left, float right) {
  return left + right;
}

LOCAL_ARRAY(float, room, [GROUP_SUBGROUPS]);
LOCAL_ARRAY(ulong, ranks, [GROUP_SUBGROUPS]);

// Hardware finds the largest of 32-bit integers in one instruction.
ulong subgroup_best(ulong rank) {
  const uvec2 words = unpack32(rank);
  const uint high = subgroupMax(words.y);
  return upsample(high, subgroupMax(words.y == high ? words.x : 0));
}

DEFINE_REDUCTION(group_sum, float, room, add, subgroupAdd)
DEFINE_REDUCTION(group_largest, float, room, fmax, subgroupMax)
DEFINE_REDUCTION(group_best, ulong, ranks, max, subgroup_best)
