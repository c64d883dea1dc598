// What the products in integer dot products share. Inputs are rounded to bytes a run at a time, and
// a weight's level is a byte already. Sums of bytes are exact.

#define ADDS_SUMS (HAS_OFFSETS || (ZERO != 0 && LOW_BITS < 8))

// OpSDot, on packed bytes. Compilers that are older than its GLSL extension can make it this way.
spirv_instruction(capabilities = [ 6019, 6018 ], id = 4450) int dot_bytes(uint left, uint right,
                                                                          spirv_literal int format);

// A run of the input. Each of the eight lanes that round it stores one word and one float: even
// ones the bytes' unit, and odd ones the sum of the inputs in their group of weights.
struct RoundedRun {
  uvec4 bytes[2];
  vec2 units[RUN_QUADS / 2];
};

struct RoundedQuad {
  uint bytes;
  float unit;
};

#define STORE_QUAD(run, quad, rounded)                     \
  run.bytes[(quad) / 4 % 2][(quad) % 4] = (rounded).bytes; \
  run.units[(quad) / 2 % 4][(quad) % 2] = (rounded).unit

// Eight neighbouring lanes of a subgroup round a run together. Call it only where no lanes have
// parted ways: otherwise NVIDIA's compiler puts a check around each shuffle, which triples a
// kernel's time.
RoundedQuad round_quad(vec4 values) {
  // As integers, so that a NaN is the largest, and reaches the results.
  const uvec4 sizes = floatBitsToUint(abs(values));
  uint largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
  UNROLLED for (uint step = 1; step < RUN_QUADS; step *= 2) {
    largest = max(largest, subgroupShuffleXor(largest, step));
  }
  const float top = uintBitsToFloat(largest);
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const vec4 shifted = fma(values, vec4(127 / max(top, 1e-30)), vec4(12582912));
  const uint bytes = pack32(u8vec4(floatBitsToUint(shifted)));
  int sum = dot_bytes(bytes, EACH_BYTE, 0);
  UNROLLED for (uint step = 1; ADDS_SUMS && step < GROUP_QUADS; step *= 2) {
    sum += subgroupShuffleXor(sum, step);
  }
  return RoundedQuad(bytes, top * (1.0 / 127) * (gl_SubgroupInvocationID % 2 == 0 ? 1 : sum));
}

shared uint level_bytes[16];

// A kernel starts with this.
void list_levels(int lane) {
  if (HAS_LEVELS) {
    if (lane < 16) {
      level_bytes[lane] = look_up(lane) & 255;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}

// A run of weights: signed bytes, times their group's step, plus its offset.
struct DecodedRun {
  uint levels[RUN_QUADS];
  float steps[GROUPS];
  float offsets[GROUPS];
};

// Codes of under 8 bits keep their ZERO, which goes into the offset.
DecodedRun decode_run(Row row, Run run) {
  DecodedRun decoded;
  UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
    const uint codes = codes_of(row, run, quad);
    const u8vec4 each = unpack8(codes);
    decoded.levels[quad] = HAS_LEVELS ? level_bytes[each.x] | level_bytes[each.y] << 8 |
                                            level_bytes[each.z] << 16 | level_bytes[each.w] << 24
                           : LOW_BITS == 8 ? codes ^ ZERO * EACH_BYTE
                                           : codes;
  }
  UNROLLED for (int group = 0; group < GROUPS; ++group) {
    const float offset = offset_of(run, group * GROUP_QUADS);
    decoded.steps[group] = step_of(run, group * GROUP_QUADS);
    decoded.offsets[group] = ZERO == 0 ? offset : fma(decoded.steps[group], -ZERO, offset);
  }
  return decoded;
}

float add_run(float total, DecodedRun weights, RoundedRun inputs) {
  UNROLLED for (int group = 0; group < GROUPS; ++group) {
    int sum = 0;
    UNROLLED for (int quad = group * GROUP_QUADS; quad < (group + 1) * GROUP_QUADS; ++quad) {
      sum += dot_bytes(weights.levels[quad], inputs.bytes[quad / 4][quad % 4], 0);
    }
    const vec2 units = inputs.units[group * GROUP_QUADS / 2];
    total = fma(float(sum) * units.x, weights.steps[group], total);
    total = ADDS_SUMS ? fma(units.y, weights.offsets[group], total) : total;
  }
  return total;
}
