// matvec.cl for devices whose local memory is slow. Each lane of a subgroup holds a quad of the
// input in registers, and broadcasts it when its turn comes, so the loop has no barrier. A subgroup
// has at least 8 lanes, and lies within a slice.
//
// With IMAGES, a run's codes come through the texture cache, which is the fast way into Adreno's
// memory. With BLOCK_READS, a subgroup is a panel, and fetches them in one message, as Arc likes.

#if IMAGES
#define TEXELS , read_only image1d_buffer_t texels
#else
#define TEXELS
#endif

INLINE Run fetch_for_subgroup(Row row, uint index TEXELS) {
  Run run = fetch_run(row, index);  // The loads that are replaced below are never made.
#if IMAGES
  const int first = (row.words - row.codebook) / 4 + index * (RUN_WORDS / 4) * PANEL;
  UNROLLED for (int texel = 0; texel < RUN_WORDS / 4; ++texel) {
    vstore4(read_imageui(texels, first + texel * PANEL), texel, run.words);
  }
#elif BLOCK_READS
  global const uint* block = row.words - get_sub_group_local_id() + index * RUN_WORDS * PANEL;
  UNROLLED for (int four = 0; four < RUN_WORDS / 4; ++four) {
    vstore4(intel_sub_group_block_read4(block + 4 * four * PANEL), four, run.words);
  }
  UNROLLED for (int word = RUN_WORDS / 4 * 4; word < RUN_WORDS; ++word) {
    run.words[word] = intel_sub_group_block_read(block + word * PANEL);
  }
#endif
  return run;
}

INLINE float4 quad_from(float4 held, uint lane) {
  return (float4)(sub_group_broadcast(held.x, lane), sub_group_broadcast(held.y, lane),
                  sub_group_broadcast(held.z, lane), sub_group_broadcast(held.w, lane));
}

// The run's input is what the lanes from `first_lane` on hold.
INLINE void add_run(float2* partials, Row row, Run run, const float4* held, uint first_lane) {
  UNROLLED for (int start = 0; start < RUN_QUADS; start += GROUP_QUADS) {
    float dots[TOKENS] = {0};
    float sums[TOKENS] = {0};
    UNROLLED for (int quad = start; quad < start + GROUP_QUADS; ++quad) {
      const float4 levels = levels_of(row, run, quad);
      UNROLLED for (int token = 0; token < TOKENS; ++token) {
        dots[token] = add_products(dots[token], levels, quad_from(held[token], first_lane + quad));
        if (HAS_OFFSETS) {
          sums[token] += sub_group_broadcast(sum_of(held[token]), first_lane + quad);
        }
      }
    }
    UNROLLED for (int token = 0; token < TOKENS; ++token) {
      partials[token].x = MULTIPLY_ADD(dots[token], step_of(run, start), partials[token].x);
      if (HAS_OFFSETS) {
        partials[token].x = MULTIPLY_ADD(sums[token], offset_of(run, start), partials[token].x);
      }
    }
  }
}

SUBGROUP_SIZE KERNEL(matvec_subgroups, PANEL, SLICES)(PRODUCT_ARGUMENTS TEXELS) {
  LOCAL(staged);
  LOCAL(totals);

  const struct Tile tile = find_tile(tiles, shape, TOKENS);
  const int size = SUBGROUP > 0 ? SUBGROUP : get_max_sub_group_size();
  const int runs = runs_for(shape, tile);
  const int share = DIVIDE_UP(runs, SLICES);
  const int start = get_local_id(1) * share;
  const int end = min(start + share, runs);
  const Row row = row_of(matrix, shape, tile, get_global_id(0));
  float2 partials[TOKENS] = {0};

  // Every slice makes as many turns, and those past its end multiply by zero: some drivers, such as
  // PoCL, make a broadcast wait for the whole work-group.
  for (int done = 0; done < share; done += size / RUN_QUADS) {
    const int quad = (start + done) * RUN_QUADS + get_sub_group_local_id();
    const int place = min(quad, end * RUN_QUADS - 1);
    // Every subgroup of the slice sees the same input. Which lane counts a quad's squares must not
    // depend on their size, which a driver may choose anew for each kernel.
    const bool counts = (quad - start * RUN_QUADS) % PANEL == get_local_id(0);
    float4 held[TOKENS];
    UNROLLED for (int token = 0; token < TOKENS; ++token) {
      const float4 stored = input_of(input, shape, token_of(order, tile, token))[place];
      const float4 raw = quad == place ? stored : 0;
      held[token] = weigh(raw, norm, place);
      partials[token].y += counts ? add_products(0, raw, raw) : 0;
    }
    for (int turn = 0; turn < min(share - done, size / RUN_QUADS); ++turn) {
      const int index = min(start + done + turn, end - 1);
#if IMAGES
      const Run run = fetch_for_subgroup(row, index, texels);
#else
      const Run run = fetch_for_subgroup(row, index);
#endif
      add_run(partials, row, run, held, turn * RUN_QUADS);
    }
  }
  join_slices(staged, totals, partials, tile, bias, norm, output, order, shape);
}
