// Reductions over a work-group of `group_lanes`, for OpenCL. Each takes two barriers, and every
// lane gets the result. Its room can be used for the next one at once.

#define LEADERS 8
#define REDUCTION_ROOM (group_lanes + LEADERS)
#define DEFINE_REDUCTION(name, Type, combine)                            \
  INLINE Type name(local Type* room, Type value) {                       \
    const int lane = get_local_id(0);                                    \
    room[lane] = value;                                                  \
    barrier(CLK_LOCAL_MEM_FENCE);                                        \
    if (lane < LEADERS) {                                                \
      for (int other = LEADERS; other < group_lanes; other += LEADERS) { \
        value = combine(value, room[lane + other]);                      \
      }                                                                  \
      room[group_lanes + lane] = value;                                  \
    }                                                                    \
    barrier(CLK_LOCAL_MEM_FENCE);                                        \
    value = room[group_lanes];                                           \
    for (int leader = 1; leader < LEADERS; ++leader) {                   \
      value = combine(value, room[group_lanes + leader]);                \
    }                                                                    \
    return value;                                                        \
  }

INLINE float add(float left, float right) {
  return left + right;
}

LOCAL_ARRAY(float, room, [REDUCTION_ROOM]);
LOCAL_ARRAY(ulong, ranks, [REDUCTION_ROOM]);

DEFINE_REDUCTION(group_sum, float, add)
DEFINE_REDUCTION(group_largest, float, fmax)
DEFINE_REDUCTION(group_best, ulong, max)
