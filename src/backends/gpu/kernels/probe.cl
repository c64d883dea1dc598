// Reads a buffer once. The store never happens on zeros, but keeps the loads alive.

KERNEL(probe_reading, group_lanes, 1)(OUT(uint4) words) {
  words += get_group_id(0) * group_lanes * probe_loads + get_local_id(0);
  uint4 seen = uint4(0, 0, 0, 0);
  UNROLLED for (int load = 0; load < probe_loads; ++load) {
    seen |= AT(words, load * group_lanes);
  }
  if ((seen.x | seen.y | seen.z | seen.w) != 0) {
    AT(words, 0) = seen;
  }
}
