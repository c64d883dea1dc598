// matmul.cl for Adreno, where local memory is slow, and a kernel that takes much of it runs almost
// alone. This one takes none, and has no barrier. The tokens' halves come through the texture
// cache, eight to a texel, and arithmetic is in halves, which a full wave does at twice the rate.
//
// A lane sums 4 neighbouring rows by 8 tokens, so a texel serves 32 multiply-adds, and a gate's two
// rows need no exchange. A work-group, which is one wave, takes 64 rows and 64 tokens. A run's
// weights are scaled so that its sums fit halves, and those then join totals in floats.

#define OWN_ROWS 4
#define ROW_LANES (GROUP_ROWS / OWN_ROWS)
#define LARGEST_LEVEL (HAS_LEVELS || ENTRY_QUADS != 0 ? 128 : 1 << (LOW_BITS + HIGH_BITS))

// A row further on in the same panel.
INLINE Row row_after(Row row, int rows) {
  row.words += rows * LOAD_WORDS;
  row.details += rows;
  row.scales += rows;
  return row;
}

// At least 16 times any of the run's weights. Divided by it, 32 of them, times inputs that are
// under 2^14, sum to less than 2^15.
INLINE float unit_of(Run run) {
  float bound = 0x1p-100f;
  UNROLLED for (int quad = 0; quad < RUN_QUADS; quad += GROUP_QUADS) {
    bound = fmax(bound, fabs(step_of(run, quad)) * LARGEST_LEVEL + fabs(offset_of(run, quad)));
  }
  return 16 * bound;
}

INLINE half4 scaled_weights(Row row, Run run, int quad, float scale) {
  const float4 weights = levels_of(row, run, quad) * (step_of(run, quad) * scale);
  return convert_half4(HAS_OFFSETS ? weights + offset_of(run, quad) * scale : weights);
}

INLINE half add_eight(half sum, half8 left, half8 right) {
  return sum + left.s0 * right.s0 + left.s1 * right.s1 + left.s2 * right.s2 + left.s3 * right.s3 +
         left.s4 * right.s4 + left.s5 * right.s5 + left.s6 * right.s6 + left.s7 * right.s7;
}

// `starts` has each token's first texel.
INLINE void add_run(float8 totals[OWN_ROWS], Row row, int index, read_only image1d_buffer_t texels,
                    const int starts[8]) {
  Run runs[OWN_ROWS];
  float units[OWN_ROWS];
  UNROLLED for (int own = 0; own < OWN_ROWS; ++own) {
    runs[own] = fetch_run(row_after(row, own), index);
    units[own] = unit_of(runs[own]);
  }
  half sums[OWN_ROWS][8] = {{0}};
  UNROLLED_ON_GPU for (int eight = 0; eight < run_weights / 8; ++eight) {
    half8 weights[OWN_ROWS];
    UNROLLED for (int own = 0; own < OWN_ROWS; ++own) {
      weights[own] = (half8)(scaled_weights(row, runs[own], 2 * eight, 1 / units[own]),
                             scaled_weights(row, runs[own], 2 * eight + 1, 1 / units[own]));
    }
    UNROLLED_ON_GPU for (int token = 0; token < 8; ++token) {
      const int texel = starts[token] + index * (run_weights / 8) + eight;
      const half8 inputs = as_half8(read_imageui(texels, texel));
      UNROLLED for (int own = 0; own < OWN_ROWS; ++own) {
        sums[own][token] = add_eight(sums[own][token], weights[own], inputs);
      }
    }
  }
  UNROLLED for (int own = 0; own < OWN_ROWS; ++own) {
    totals[own] += convert_float8(vload8(0, sums[own])) * units[own];
  }
}

// `texels` is an image of `input`.
SUBGROUP_SIZE KERNEL(matmul_images, group_lanes, 1)(PRODUCT_ARGUMENTS,
                                                    read_only image1d_buffer_t texels) {
  const Tile tile = find_tile(tiles, shape, tile_tokens);
  const int first_row = get_group_id(0) * GROUP_ROWS + get_local_id(0) % ROW_LANES * OWN_ROWS;
  const int first = get_local_id(0) / ROW_LANES * 8;
  if (first_row >= shape.rows || first >= tile.count) {
    return;
  }
  const Row row = row_of(matrix, shape, tile, first_row);
  int starts[8];
  UNROLLED for (int token = 0; token < 8; ++token) {
    starts[token] = first_eight_of(shape, token_of(order, tile, first + token));
  }

  float8 totals[OWN_ROWS] = {0};
  ROLLED for (int index = 0; index < shape.width / run_weights; ++index) {
    add_run(totals, row, index, texels, starts);
  }

  ROLLED for (int index = first; index < min(tile.count, first + 8); ++index) {
    const int token = token_of(order, tile, index);
    const float factor = factor_of(input, shape, token);
    UNROLLED for (int own = 0; own < OWN_ROWS; ++own) {
      finish(shape, bias, output, tile.expert, token, first_row + own, totals[own].s0 * factor,
             totals[own | 1].s0 * factor);
      totals[own] = rotate_down(totals[own]);
    }
  }
}
