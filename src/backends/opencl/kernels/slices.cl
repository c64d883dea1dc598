// What the products of a few vectors share. A work-group takes one panel: a lane for each row, in
// SLICES slices that divide its length. Scales apply to a group's sum, not to its weights.

#define GROUP_QUADS (RUN_QUADS / GROUPS)
// A float2 for each token of each lane.
#define JOINING_QUADS (TOKENS * (SLICES + 1) * PANEL / 2)

// `partials` has, for each token, this lane's sum and its share of the squares of the input.
INLINE void join_slices(local float2* room, const float2* partials, struct Tile tile,
                        global const float* bias, global const float* norm, global float* output,
                        global const int* order, struct ProductShape shape) {
  const int lane = get_local_id(0);
  const int slice = get_local_id(1);
  local float2* totals = room + (TOKENS * SLICES + min(slice, TOKENS - 1)) * PANEL;
  UNROLLED for (int token = 0; token < TOKENS; ++token) {
    room[(token * SLICES + slice) * PANEL + lane] = partials[token];
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  // From here on, a slice takes a token.
  if (slice < tile.count) {
    float2 total = 0;
    UNROLLED for (int other = 0; other < SLICES; ++other) {
      total += room[(slice * SLICES + other) * PANEL + lane];
    }
    totals[lane] = total;
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  if (slice < tile.count) {
    float squares = 0;
    if (norm) {
      UNROLLED for (int other = 0; other < PANEL; ++other) {
        squares += totals[other].y;
      }
    }
    const float factor = norm_factor(norm, shape, squares);
    finish(shape, bias, output, token_of(order, tile, slice), get_global_id(0),
           totals[lane].x * factor, totals[lane | 1].x * factor);
  }
}
