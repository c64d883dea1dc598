// What the products of a few vectors share. A work-group takes one panel: a lane for each row, in
// SLICES slices that divide its length. Scales apply to a group's sum, not to its weights.
//
// A token's sums are added in an order that depends on SLICES and PANEL, and never on TOKENS.

#define LANES (SLICES * PANEL)

// Until the slices are joined, a kernel may keep STAGED_QUADS of its own here.
#ifndef STAGED_QUADS
#define STAGED_QUADS 0
#endif
LOCAL_ARRAY(float4, staged, [STAGED_QUADS > LANES ? STAGED_QUADS : LANES]);
LOCAL_ARRAY(float2, totals, [TOKENS][PANEL]);

// `partials` has, for each token, this lane's sum and its share of the squares of the input. Token
// t is totalled and finished by slice t % SLICES, of which there are at least two.
INLINE void join_slices(LOCAL(staged), LOCAL(totals), float2 partials[TOKENS], Tile tile,
                        IN(float) bias, IN(float) norm, OUT(float) output, IN(int) order,
                        ProductShape shape) {
  const int lane = get_local_id(0);
  const int slice = get_local_id(1);
  UNROLLED for (int first = 0; first < TOKENS; first += 2) {
    const float2 even = partials[first];
    const float2 odd = partials[min(first + 1, TOKENS - 1)];
    staged[slice * PANEL + lane] = float4(even.x, even.y, odd.x, odd.y);
    barrier(CLK_LOCAL_MEM_FENCE);

    const int token = first / SLICES * SLICES + slice;
    if (token >= first && token < min(first + 2, tile.count)) {
      float4 total = splat4(0);
      UNROLLED for (int other = 0; other < SLICES; ++other) {
        total += staged[other * PANEL + lane];
      }
      totals[token][lane] = TOKENS == 1 || token == first ? total.xy : total.zw;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  UNROLLED for (int first = 0; first < TOKENS; first += SLICES) {
    const int token = first + slice;
    if (token < tile.count) {
      float squares = 0;
      if (GIVEN(norm)) {
        UNROLLED for (int other = 0; other < PANEL; ++other) {
          squares += totals[token][other].y;
        }
      }
      const float factor = norm_factor(norm, shape, squares);
      finish(shape, bias, output, tile.expert, token_of(order, tile, token), get_global_id(0),
             totals[token][lane].x * factor, totals[token][lane | 1].x * factor);
    }
  }
}
