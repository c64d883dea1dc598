// Reads a buffer once. The store never happens on zeros, but keeps the loads alive.

kernel WORK_GROUP(group_lanes, 1) void probe_reading(global uint4* words) {
  words += get_group_id(0) * group_lanes * probe_loads + get_local_id(0);
  uint4 seen = 0;
  UNROLLED for (int load = 0; load < probe_loads; ++load) {
    seen |= words[load * group_lanes];
  }
  if (any(seen != 0)) {
    *words = seen;
  }
}
