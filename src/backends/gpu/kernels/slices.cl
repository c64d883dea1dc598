// What the products of a few vectors share. A work-group takes one panel: a lane for each row, in
// SLICES slices that divide its length. Scales apply to a group's sum, not to its weights.
//
// A token's sums are added in an order that depends on SLICES and PANEL, and never on TOKENS.

#define GROUP_QUADS (RUN_QUADS / GROUPS)
#define LANES (SLICES * PANEL)
// The tokens whose sums local memory holds at once.
#define JOINED (TOKENS * LANES <= most_sums ? TOKENS : most_sums / LANES)
// A float2 for each of those in each lane, and for each token in each row.
#define JOINING_QUADS ((JOINED * LANES + TOKENS * PANEL) / 2)

// `partials` has, for each token, this lane's sum and its share of the squares of the input.
INLINE void join_slices(local float2* room, const float2* partials, struct Tile tile,
                        global const float* bias, global const float* norm, global float* output,
                        global const int* order, struct ProductShape shape) {
  const int lane = get_local_id(0);
  const int slice = get_local_id(1);
  // A slice totals and finishes the token of its own number.
  local float2* totals = room + JOINED * LANES + min(slice, TOKENS - 1) * PANEL;
  UNROLLED for (int first = 0; first < TOKENS; first += JOINED) {
    UNROLLED for (int token = 0; token < JOINED; ++token) {
      room[token * LANES + slice * PANEL + lane] = partials[first + token];
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    if (slice >= first && slice < min(first + JOINED, tile.count)) {
      float2 total = 0;
      UNROLLED for (int other = 0; other < SLICES; ++other) {
        total += room[(slice - first) * LANES + other * PANEL + lane];
      }
      totals[lane] = total;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  if (slice < tile.count) {
    float squares = 0;
    if (norm) {
      UNROLLED for (int other = 0; other < PANEL; ++other) {
        squares += totals[other].y;
      }
    }
    const float factor = norm_factor(norm, shape, squares);
    finish(shape, bias, output, tile.expert, token_of(order, tile, slice), get_global_id(0),
           totals[lane].x * factor, totals[lane | 1].x * factor);
  }
}
