// Reads matrices in the layout of layout.h, whose fields arrive as macros. A work-item follows one
// row, and its neighbours follow the next rows, so every load is one contiguous line.

#define RUN_QUADS (run_weights / 4)
#define GROUP_QUADS (RUN_QUADS / GROUPS)
#define HAS_OFFSETS (SCALE_BITS == 32)
#define HAS_LEVELS (LEVELS_0 != 0)
#define BITS_OF_2_23 0x4B000000u

#if LOAD_WORDS == 4
#define Load uint4
#elif LOAD_WORDS == 2
#define Load uint2
#else
#define Load uint
#endif

STRUCT(Row) {
  IN(uint) codebook;
  IN(uint) words;
  IN(uint) details;
  IN(uint) scales;
  // BITS_OF_2_23. Where the compiler cannot know them, it masks a code and sets its exponent in one
  // instruction, which has room for only one constant.
  uint exponent;
};

// A run as it is stored, so that it can be fetched well before it is decoded.
STRUCT(Run) {
  uint words[RUN_WORDS];
  uint details;
  uint scales;
};

// `row` counts the padding of earlier experts' last panels.
INLINE Row find_row(IN(uint) matrix, int width, int row) {
  const uint runs = uint(width) / run_weights;
  const uint details = runs * RUN_WORDS;
  const uint scales = details + DIVIDE_UP(runs * DETAIL_BITS, 32);
  const uint row_words = scales + DIVIDE_UP(runs / BLOCK_RUNS * SCALE_BITS, 32) + FLOATING_STEPS;
  const uint lane = uint(row) % PANEL;
  IN(uint) panel = matrix + (size_t(row - lane) * row_words + CODEBOOK_WORDS);
  Row result = {matrix, panel + lane * LOAD_WORDS, panel + (details * PANEL + lane),
                panel + (scales * PANEL + lane), BITS_OF_2_23};
  return result;
}

// For a kernel that takes a power of two of runs at a time, from a multiple of it. Their loads are
// then at constant offsets, and those of one word are made once.
INLINE Row skip_runs(Row row, uint runs) {
  row.words = row.words + runs * (RUN_WORDS * PANEL);
  row.details = row.details + runs * DETAIL_BITS / 32 * PANEL;
  row.scales = row.scales + runs / BLOCK_RUNS * SCALE_BITS / 32 * PANEL;
  return row;
}

INLINE uint fetch_field(IN(uint) words, uint index, uint bits) {
  return bits == 0 ? 0 : AT(words, index / (32 / max(bits, 1u)) * PANEL);
}

// It only loads, so that nothing waits until `unwrap_run`.
INLINE Run request_run(Row row, uint index) {
  Run run;
  IN(Load) loads = AS_IN(Load, row.words + index * (RUN_WORDS * PANEL));
  UNROLLED for (int word = 0; word < RUN_WORDS; word += LOAD_WORDS) {
    const Load loaded = AT(loads, word / LOAD_WORDS * PANEL);
#if LOAD_WORDS == 1
    run.words[word] = loaded;
#else
    run.words[word] = loaded.x;
    run.words[word + 1] = loaded.y;
#endif
#if LOAD_WORDS == 4
    run.words[word + 2] = loaded.z;
    run.words[word + 3] = loaded.w;
#endif
  }
  run.details = fetch_field(row.details, index, DETAIL_BITS);
  run.scales = FLOATING_STEPS != 0 ? AT(row.scales, 0)
                                   : fetch_field(row.scales, index / BLOCK_RUNS, SCALE_BITS);
  return run;
}

// Brings the run's own details and scales to the low bits.
INLINE Run unwrap_run(Run run, uint index) {
  run.details >>= index * DETAIL_BITS % 32;
  run.scales >>= index / BLOCK_RUNS * SCALE_BITS % 32;
  return run;
}

INLINE Run fetch_run(Row row, uint index) {
  return unwrap_run(request_run(row, index), index);
}

INLINE uint bits_of(uint word, int first, int count) {
  return count == 0 ? 0 : word >> first & ((1u << count) - 1);
}

// The weights of quad `quad` are `step_of` times their levels, plus `offset_of`.
INLINE float step_of(Run run, int quad) {
  const uint code = bits_of(run.details, quad / GROUP_QUADS * STEP_BITS, STEP_BITS);
  if (FLOATING_STEPS != 0) {
    const float e4m3 = code < 8 ? code * (1.0f / 512) : as_float((code << 20) + (120 << 23));
    return e4m3 * (as_float(run.scales) * (1.0f / STEP_DIVISOR));
  }
  if (SCALE_BITS == 0) {
    return 1;
  }
  const uint exponent = run.scales & 255;
  const float power = as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
  return (SCALE_BITS == 8 ? power : unpack_halves(run.scales).x) *
         (float(STEP_FIRST + int(code) * STEP_STRIDE) * (1.0f / STEP_DIVISOR));
}

INLINE float offset_of(Run run, int quad) {
  if (!HAS_OFFSETS) {
    return 0;
  }
  const int first = MINIMA_AT + quad / GROUP_QUADS * MINIMUM_BITS;
  const float factor = MINIMUM_BITS == 0 ? 1 : -float(bits_of(run.details, first, MINIMUM_BITS));
  return unpack_halves(run.scales).y * factor;
}

#if LOW_BITS >= 16

INLINE float4 levels_of(Row row, Run run, int quad) {
  const int first = quad * LOW_BITS / 8;
  const uint low = run.words[first];
  const uint high = run.words[first + 1];
#if LOW_BITS == 32
  return as_float4(uint4(low, high, run.words[first + 2], run.words[first + 3]));
#elif BRAIN_FLOATS
  return as_float4(uint4(low << 16, low & 0xFFFF0000u, high << 16, high & 0xFFFF0000u));
#else
  const float2 front = unpack_halves(low);
  const float2 back = unpack_halves(high);
  return float4(front.x, front.y, back.x, back.y);
#endif
}

#else

#define EACH_BYTE 0x01010101u

INLINE uint plane_of(Run run, int first_word, int bits, int quad) {
  return bits == 0 ? 0
                   : run.words[first_word + quad * bits / 8] >> (quad * bits % 8) &
                         ((1u << bits) - 1) * EACH_BYTE;
}

// Four codes, one to a byte.
INLINE uint codes_of(Row row, Run run, int quad) {
#if ENTRY_QUADS == 0
  return plane_of(run, 0, LOW_BITS, quad) | plane_of(run, LOW_BITS, HIGH_BITS, quad) << LOW_BITS;
#else
  const int entry = quad / ENTRY_QUADS;
  const uint index = bits_of(run.words[entry / 4], entry % 4 * 8, 8) |
                     bits_of(run.details, INDICES_AT + entry * INDEX_BITS, INDEX_BITS) << 8;
  // The multiplication moves each of four bits to a byte of its own.
  const uint signs =
      SIGN_BITS == 32
          ? bits_of(run.words[RUN_WORDS - 1], quad * 4, 4) * 0x00204081u & EACH_BYTE
          : bits_of(run.details, SIGNS_AT + quad * SIGN_BITS / RUN_QUADS, 1) * EACH_BYTE;
  return AT(row.codebook, index * ENTRY_QUADS + quad % ENTRY_QUADS) | signs << LOW_BITS;
#endif
}

// The level of the code in the low four bits.
INLINE int look_up(uint code) {
  const int front = (code & 4) != 0 ? LEVELS_1 : LEVELS_0;
  const int back = (code & 4) != 0 ? LEVELS_3 : LEVELS_2;
  return int(uint((code & 8) != 0 ? back : front) << (~code & 3) * 8) >> 24;
}

// The `bits` from bit `first` of each byte. GPUs convert integers slowly, but under the right
// exponent a field is a float where it lies.
INLINE float4 convert_fields(Row row, uint word, int first, int bits) {
  const uint4 places = uint4(0, 8, 4, 12) + uint(first);
  const uint mask = (1u << bits) - 1;
  const uint4 fields = uint4(word, word, word >> 12, word >> 12) & uint4(mask, mask, mask, mask)
                                                                       << places;
  const float4 ones = as_float4(BITS_OF_2_23 - (places << 23));
  return as_float4(fields | (row.exponent - (places << 23))) - (ones + ZERO);
}

INLINE float4 levels_of(Row row, Run run, int quad) {
  if (LOW_BITS == 1) {
    const uint word = run.words[0];
    const uint4 raised = uint4(word, word, word, word) << (uint4(31, 23, 15, 7) - uint(quad));
    return as_float4((raised & 0x80000000u) ^ as_uint(-1.0f));
  }
  if (!HAS_LEVELS && ENTRY_QUADS == 0 && HIGH_BITS == 0) {
    return convert_fields(row, run.words[quad * LOW_BITS / 8], quad * LOW_BITS % 8, LOW_BITS);
  }
  const uint codes = codes_of(row, run, quad);
  if (HAS_LEVELS) {
    return float4(look_up(codes), look_up(codes >> 8), look_up(codes >> 16), look_up(codes >> 24));
  }
  return convert_fields(row, codes, 0, 8);
}

#endif

INLINE float4 weights_of(Row row, Run run, int quad) {
  const float4 scaled = levels_of(row, run, quad) * step_of(run, quad);
  return HAS_OFFSETS ? scaled + offset_of(run, quad) : scaled;
}
