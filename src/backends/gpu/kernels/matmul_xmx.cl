// matmul.cl on Arc's matrix engine. One call multiplies 8 tokens by a subgroup's rows, over 16
// halves: a lane gives its row's 16, and an equal share of each token's. SUBGROUP is 8 on
// Alchemist, and 16 later.
//
// A lane decodes its own row, a run at a time, and never shares it. The tokens' run lies in local
// memory in the engine's order, so an operand is one block read. Each token has one scale for its
// whole row, so sums pass straight from one call to the next. There are two places for a run, which
// leaves one barrier for each, and the next is fetched meanwhile.

#define OCTETS (tile_tokens / 8)
// Two runs of F16 weights do not fit in the registers beside the sums.
#define LOOKS_AHEAD (RUN_WORDS <= 8)

#if SUBGROUP == 8
typedef uint Share;
typedef int8 Shares;
#define read_tokens(block) as_int8(intel_sub_group_block_read8(block))
#else
typedef ushort Share;
typedef short8 Shares;
#define read_tokens(block) as_short8(intel_sub_group_block_read_us8(block))
#endif

#if ON_CPU
// The engine's instruction as its specification defines it, for runtimes on the CPU.
static float8 multiply_tiles(Shares inputs, int8 weights, float8 sums) {
  const union {
    Shares all;
    Share each[8];
  } own = {inputs};
  ROLLED for (int token = 0; token < 8; ++token) {
    union {
      half16 all;
      Share each[SUBGROUP];
    } gathered;
    ROLLED for (int lane = 0; lane < SUBGROUP; ++lane) {
      gathered.each[lane] = sub_group_broadcast(uint(own.each[token]), lane);
    }
    const float16 terms = convert_float16(gathered.all) * convert_float16(as_half16(weights));
    sums.s0 += sum_of(terms.lo.lo + terms.lo.hi + terms.hi.lo + terms.hi.hi);
    sums = rotate_down(sums);
  }
  return sums;
}
#else
#define multiply_tiles intel_sub_group_f16_f16_matrix_mad_k16
#endif

// The front or the back 16 weights of a run.
INLINE int8 side_of(Row row, Run run, int side) {
  const int first = side * HALF_QUADS;
  return as_int8(
      convert_half16((float16)(weights_of(row, run, first), weights_of(row, run, first + 1),
                               weights_of(row, run, first + 2), weights_of(row, run, first + 3))));
}

SUBGROUP_SIZE KERNEL(matmul_xmx, group_lanes, 1)(PRODUCT_ARGUMENTS) {
  local uint8 staged[2][2][tile_tokens];  // By the run's parity, side and token.

  const Tile tile = find_tile(tiles, shape, tile_tokens);
  const int runs = runs_for(shape, tile);
  const Row row = row_of(matrix, shape, tile, get_global_id(0));
  // A lane also brings in one side of one token's run.
  const int own_token = get_local_id(0) / 2;
  const int own_side = get_local_id(0) % 2;
  const int first_eight = first_eight_of(shape, token_of(order, tile, own_token));
  IN(uint8) source = AS_IN(uint8, input) + first_eight / 2 + own_side;

  float8 sums[OCTETS] = {0};
  uint8 next_side = source[0];
  Run next = request_run(row, 0);
  for (int index = 0; index < runs; ++index) {
    staged[index % 2][own_side][own_token] = next_side;
    const Run run = LOOKS_AHEAD ? unwrap_run(next, index) : fetch_run(row, index);
    const int following = min(index + 1, runs - 1);
    next_side = source[2 * following];
    next = request_run(row, following);
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLLED for (int side = 0; side < 2; ++side) {
      const int8 weights = side_of(row, run, side);
      UNROLLED_ON_GPU for (int octet = 0; octet < OCTETS; ++octet) {
        local const Share* block = (local const Share*)&staged[index % 2][side][8 * octet];
        sums[octet] = multiply_tiles(read_tokens(block), weights, sums[octet]);
      }
    }
  }

  ROLLED for (int first = 0; first < tile.count; first += 8) {
    float8 results = 0;
    UNROLLED_ON_GPU for (int octet = 0; octet < OCTETS; ++octet) {
      results = 8 * octet == first ? sums[octet] : results;
    }
    ROLLED for (int index = first; index < min(tile.count, first + 8); ++index) {
      const int token = token_of(order, tile, index);
      const float result = results.s0 * factor_of(input, shape, token);
      finish(shape, bias, output, tile.expert, token, get_global_id(0), result,
             intel_sub_group_shuffle_xor(result, 1));
      results = rotate_down(results);
    }
  }
}
