// Reads matrices in the layout of layout.h, whose fields arrive as macros. A work-item follows one
// row, and its neighbours follow the next rows, so every load is one contiguous line.

#define RUN_QUADS (run_weights / 4)

#if LOAD_WORDS == 4
typedef uint4 Load;
#elif LOAD_WORDS == 2
typedef uint2 Load;
#else
typedef uint Load;
#endif

typedef struct {
  global const uint* codebook;
  global const uint* words;
  global const uint* details;
  global const uint* scales;
  // The bits of 0x1p23f. Where the compiler cannot know them, it masks a code and sets its exponent
  // in one instruction, which has room for only one constant.
  uint exponent;
} Row;

// A run as it is stored, so that it can be fetched well before it is decoded.
typedef struct {
  uint words[RUN_WORDS];
  uint details;
  uint scales;
} Run;

// `row` counts the padding of earlier experts' last panels.
INLINE Row find_row(global const uint* matrix, int width, int row) {
  const int runs = width / run_weights;
  const int details = runs * RUN_WORDS;
  const int scales = details + DIVIDE_UP(runs * DETAIL_BITS, 32);
  const int row_words = scales + DIVIDE_UP(runs / BLOCK_RUNS * SCALE_BITS, 32) + FLOATING_STEPS;
  global const uint* panel = matrix + CODEBOOK_WORDS + (size_t)(row / PANEL) * row_words * PANEL;
  const int lane = row % PANEL;
  const Row result = {matrix, panel + lane * LOAD_WORDS, panel + details * PANEL + lane,
                      panel + scales * PANEL + lane, as_uint(0x1p23f)};
  return result;
}

INLINE uint fetch_field(global const uint* words, uint index, uint bits) {
  return bits == 0 ? 0 : words[index * bits / 32 * PANEL];
}

// It only loads, so that nothing waits until `unwrap_run`.
INLINE Run request_run(Row row, uint index) {
  Run run;
  UNROLLED for (int word = 0; word < RUN_WORDS; word += LOAD_WORDS) {
    const Load loaded = *(global const Load*)(row.words + (index * RUN_WORDS + word) * PANEL);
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
  run.scales =
      FLOATING_STEPS ? *row.scales : fetch_field(row.scales, index / BLOCK_RUNS, SCALE_BITS);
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

INLINE float2 unpack_halves(uint word) {
  return vload_half2(0, (const half*)&word);
}

INLINE uint bits_of(uint word, int first, int count) {
  return word >> first & ((1u << count) - 1);
}

// The weights of quad `quad` are `step_of` times their levels, plus `offset_of`.
INLINE float step_of(const Run* run, int quad) {
  const int code = bits_of(run->details, quad * GROUPS / RUN_QUADS * STEP_BITS, STEP_BITS);
  if (FLOATING_STEPS) {
    const float e4m3 = code < 8 ? code * 0x1p-9f : as_float((code << 20) + (120 << 23));
    return e4m3 * (as_float(run->scales) * (1.0f / STEP_DIVISOR));
  }
  if (SCALE_BITS == 0) {
    return 1;
  }
  const uint exponent = run->scales & 255;
  const float power = as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
  return (SCALE_BITS == 8 ? power : unpack_halves(run->scales).x) *
         ((float)(STEP_FIRST + code * STEP_STRIDE) / STEP_DIVISOR);
}

INLINE float offset_of(const Run* run, int quad) {
  if (SCALE_BITS != 32) {
    return 0;
  }
  const int first = MINIMA_AT + quad * GROUPS / RUN_QUADS * MINIMUM_BITS;
  const float factor = MINIMUM_BITS == 0 ? 1 : -(float)bits_of(run->details, first, MINIMUM_BITS);
  return unpack_halves(run->scales).y * factor;
}

#if LOW_BITS >= 16

INLINE float4 levels_of(Row row, const Run* run, int quad) {
  const uint* words = run->words + quad * LOW_BITS / 8;
#if LOW_BITS == 32
  return as_float4((uint4)(words[0], words[1], words[2], words[3]));
#elif BRAIN_FLOATS
  const uint top = 0xFFFF0000u;
  return as_float4((uint4)(words[0] << 16, words[0] & top, words[1] << 16, words[1] & top));
#else
  return (float4)(unpack_halves(words[0]), unpack_halves(words[1]));
#endif
}

#else

#define EACH_BYTE 0x01010101u

INLINE uint plane_of(const uint* words, int bits, int quad) {
  return bits == 0 ? 0
                   : words[quad * bits / 8] >> (quad * bits % 8) & ((1u << bits) - 1) * EACH_BYTE;
}

// Four codes, one to a byte.
INLINE uint codes_of(Row row, const Run* run, int quad) {
#if ENTRY_QUADS == 0
  return plane_of(run->words, LOW_BITS, quad) | plane_of(run->words + LOW_BITS, HIGH_BITS, quad)
                                                    << LOW_BITS;
#else
  const int entry = quad / ENTRY_QUADS;
  const uint index = bits_of(run->words[entry / 4], entry % 4 * 8, 8) |
                     bits_of(run->details, INDICES_AT + entry * INDEX_BITS, INDEX_BITS) << 8;
  // The multiplication moves each of four bits to a byte of its own.
  const uint signs =
      SIGN_BITS == 32
          ? bits_of(run->words[RUN_WORDS - 1], quad * 4, 4) * 0x00204081u & EACH_BYTE
          : bits_of(run->details, SIGNS_AT + quad * SIGN_BITS / RUN_QUADS, 1) * EACH_BYTE;
  return row.codebook[index * ENTRY_QUADS + quad % ENTRY_QUADS] | signs << LOW_BITS;
#endif
}

INLINE float look_up(uint code) {
  return (char)((code & 8 ? HIGH_LEVELS : LOW_LEVELS) >> (code & 7) * 8);
}

// The `bits` from bit `first` of each byte. GPUs convert integers slowly, but under the right
// exponent a field is a float where it lies.
INLINE float4 convert_fields(Row row, uint word, int first, int bits) {
  const uint4 places = (uint4)(0, 8, 4, 12) + first;
  const uint4 fields = (uint4)(word, word, word >> 12, word >> 12) & (uint4)((1u << bits) - 1)
                                                                         << places;
  const float4 ones = as_float4(as_uint(0x1p23f) - (places << 23));
  return as_float4(fields | (row.exponent - (places << 23))) - (ones + ZERO);
}

INLINE float4 levels_of(Row row, const Run* run, int quad) {
  if (LOW_BITS == 1) {
    const uint4 raised = (uint4)(run->words[0]) << ((uint4)(31, 23, 15, 7) - quad);
    return as_float4((raised & 0x80000000u) ^ as_uint(-1.0f));
  }
  if (LOW_LEVELS == 0 && ENTRY_QUADS == 0 && HIGH_BITS == 0) {
    return convert_fields(row, run->words[quad * LOW_BITS / 8], quad * LOW_BITS % 8, LOW_BITS);
  }
  const uint codes = codes_of(row, run, quad);
  if (LOW_LEVELS != 0) {
    return (float4)(look_up(codes), look_up(codes >> 8), look_up(codes >> 16),
                    look_up(codes >> 24));
  }
  return convert_fields(row, codes, 0, 8);
}

#endif

INLINE float4 weights_of(Row row, const Run* run, int quad) {
  const float4 scaled = levels_of(row, run, quad) * step_of(run, quad);
  return SCALE_BITS == 32 ? scaled + offset_of(run, quad) : scaled;
}
