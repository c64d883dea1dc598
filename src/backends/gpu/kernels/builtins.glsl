// The built-in functions of OpenCL C that shared kernels use, where GLSL has none or a looser one.

#define FLT_MAX 3.402823466e38
#define INT_MAX 0x7FFFFFFF
#define ULONG_MAX 0xFFFFFFFFFFFFFFFFul
#define INFINITY uintBitsToFloat(0x7F800000u)
#define M_SQRT1_2_F 0.70710678119
#define M_2_SQRTPI_F 1.1283791671

int get_local_id(int axis) {
  const uint lane = gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID;
  const uvec2 size = uvec2(group_size());
  return int(size.y == 1 ? (axis == 0 ? lane : 0) : axis == 0 ? lane % size.x : lane / size.x);
}

int get_group_id(int axis) {
  return int(gl_WorkGroupID[axis]);
}

int get_num_groups(int axis) {
  return int(gl_NumWorkGroups[axis]);
}

int get_global_id(int axis) {
  return get_group_id(axis) * group_size()[axis] + get_local_id(axis);
}

void wait_for_group(bool fences_global) {
  if (fences_global) {
    groupMemoryBarrier();
  }
  barrier();
}

#define CLK_LOCAL_MEM_FENCE 1
#define CLK_GLOBAL_MEM_FENCE 2
#define barrier(fences) wait_for_group(((fences)&CLK_GLOBAL_MEM_FENCE) != 0)

// For an int in local memory. It gives the old value.
#define atomic_increment(counter) atomicAdd(counter, 1)

#define as_float uintBitsToFloat
#define as_float4 uintBitsToFloat
#define as_uint floatBitsToUint
#define as_int floatBitsToInt
#define convert_float4 vec4
#define convert_uint4 uvec4
#define fabs abs
#define rsqrt inversesqrt

// NMax, which passes over a NaN.
spirv_instruction(set = "GLSL.std.450", id = 80) float fmax(float left, float right);
spirv_instruction(set = "GLSL.std.450", id = 80) vec4 fmax(vec4 left, vec4 right);

uint64_t upsample(uint high, uint low) {
  return pack64(uvec2(low, high));
}

int convert_int_sat(float x) {
  return isnan(x) ? 0 : x >= 2147483648.0 ? INT_MAX : int(max(x, -2147483648.0));
}

float round_half_away(float x) {
  const float whole = trunc(x);
  return abs(x - whole) >= 0.5 ? whole + sign(x) : whole;
}
#define round round_half_away

// GLSL's `log` is only absolutely accurate near 1.
float log1p(float x) {
  const float ratio = x / (2 + x);
  const float square = ratio * ratio;
  const float series =
      1 + square * (1.0 / 3 + square * (1.0 / 5 + square * (1.0 / 7 + square / 9)));
  return abs(x) < 0.5 ? 2 * ratio * series : log(1 + x);
}

// GLSL's is a quotient of exponentials, which overflow.
float bounded_tanh(float x) {
  return abs(x) > 10 ? sign(x) : tanh(x);
}
#define tanh bounded_tanh

// Abramowitz and Stegun, 7.1.26: within 1.5e-7.
float erf(float x) {
  const float t = 1 / (1 + 0.3275911 * abs(x));
  const float series =
      0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
  return sign(x) * (1 - t * series * exp(-x * x));
}

// An angle below 2^32 radians, in 2^-32 of a turn. GLSL's `sin` promises 11 bits, and those only
// within one turn, where RoPE's angles reach millions.
uint phase_of(float angle) {
  const uint bits = floatBitsToUint(angle);
  const uint64_t turn_by_2_42 = 699970842190ul;
  const uint64_t scaled = uint64_t(bits & 0x7FFFFFu | 0x800000u) * turn_by_2_42;
  const int shift = 160 - int(bits >> 23 & 255u);
  const uint phase = shift > 63 ? 0 : uint(scaled >> max(shift, 0));
  return angle < 0 ? -phase : phase;
}

float sine_of(uint phase) {
  // Mirrored into the half turn around 0.
  const int near = int((phase + 0x40000000u) < 0x80000000u ? phase : 0x80000000u - phase);
  const float x = float(near) * 1.4629180793e-9;
  const float square = x * x;
  float series = 1;
  UNROLLED for (int power = 13; power > 1; power -= 2) {
    series = 1 - series * square * (1.0 / (power * (power - 1)));
  }
  return x * series;
}
#define sin(angle) sine_of(phase_of(angle))
#define cos(angle) sine_of(phase_of(angle) + 0x40000000u)

// These need only their elements to be aligned.
POINTER(4) buffer LooseQuads {
  vec4 value;
};
#define vload4(index, floats) AT(LooseQuads(floats), index)
#define vstore4(quad, index, floats) (AT(LooseQuads(floats), index) = (quad))

#define vload_half(index, halves) unpackHalf2x16(uint(AT(halves, index))).x
#define vstore_half(number, index, halves) \
  (AT(halves, index) = uint16_t(packHalf2x16(vec2(number, 0))))

vec4 unpack_halves(uvec2 words) {
  return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));
}
#define vloada_half4(index, halves) unpack_halves(AT(AS_IN(uint2, halves), index))
