// The dialect of dialect.cl, for Vulkan. A pointer is a buffer's device address, and a kernel is a
// plain function, for which vulkan/shader.cpp writes `main`. Every subgroup is full and has
// SUBGROUP lanes, whose local ids are consecutive.

#extension GL_EXT_buffer_reference2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_scalar_block_layout : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_EXT_shader_subgroup_extended_types_int64 : require
#extension GL_EXT_spirv_intrinsics : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_clustered : require
#extension GL_KHR_shader_subgroup_shuffle : require
#ifdef MATRIX_K
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#endif

// Otherwise a driver may assume that all numbers are finite, and round to halves as it likes.
#if KEEPS_INFINITIES
spirv_execution_mode(capabilities = [4466], 4461, 32);  // SignedZeroInfNanPreserve
#endif
#if KEEPS_SMALL_HALVES
spirv_execution_mode(capabilities = [4464], 4459, 16);  // DenormPreserve
#endif
#if ROUNDS_HALVES_TO_EVEN
spirv_execution_mode(capabilities = [4467], 4462, 16);  // RoundingModeRTE
#endif

#define KERNEL(name, x, y)                     \
  const ivec2 name##_group_size = ivec2(x, y); \
  void name
#define INLINE
#define INOUT inout

#define UNROLLED [[unroll]]
#define UNROLLED_BY(count) [[partial_count(count)]]
#define ROLLED [[dont_unroll]]

#define STRUCT(Name) struct Name
#define BEGIN_ENUM(Name) const int
#define END_ENUM

// GLSL reserves these words, and uses none of them.
#define input input_
#define output output_
#define half uint16_t

#define uchar uint8_t
#define ushort uint16_t
#define ulong uint64_t
#define size_t uint64_t
#define int2 ivec2
#define int3 ivec3
#define int4 ivec4
#define uint2 uvec2
#define uint4 uvec4
#define float2 vec2
#define float4 vec4
#define splat2 vec2
#define splat4 vec4

// The second macro gets its argument with the names above replaced.
#define IN(Type) IN_NAME(Type)
#define IN_NAME(Type) in_##Type
#define OUT(Type) OUT_NAME(Type)
#define OUT_NAME(Type) out_##Type
#define COHERENT(Type) COHERENT_NAME(Type)
#define COHERENT_NAME(Type) coherent_##Type
#define POINTER(alignment) layout(buffer_reference, scalar, buffer_reference_align = alignment)
#define POINTERS_TO(Type, alignment)                  \
  POINTER(alignment) readonly buffer IN(Type) {       \
    Type value;                                       \
  };                                                  \
  POINTER(alignment) buffer OUT(Type) {               \
    Type value;                                       \
  };                                                  \
  POINTER(alignment) coherent buffer COHERENT(Type) { \
    Type value;                                       \
  };
#define AS_IN(Type, pointer) IN(Type)(pointer)
#define AS_OUT(Type, pointer) OUT(Type)(pointer)
#define AT(pointer, index) ((pointer) + (index)).value
// An absent buffer has an odd address in real memory, since lavapipe loads ahead of its branches.
#define GIVEN(pointer) ((uint(uint64_t(pointer)) & 1) == 0)

POINTERS_TO(uchar, 1)
POINTERS_TO(ushort, 2)
POINTERS_TO(int, 4)
POINTERS_TO(uint, 4)
POINTERS_TO(float, 4)
POINTERS_TO(ulong, 8)
POINTERS_TO(uint2, 8)
POINTERS_TO(float2, 8)
POINTERS_TO(uint4, 16)
POINTERS_TO(float4, 16)

// The array is global, so what functions pass along is only a token.
#define LOCAL_ARRAY(Type, name, extents) shared Type name extents
#define LOCAL(name) int name##_token
#define PASS(name) 0
#define LOCAL_FLOAT(quads, index) quads[uint(index) / 4][uint(index) % 4]

// That of the kernel which is being compiled.
ivec2 group_size();

vec2 unpack_halves(uint word) {
  return unpackHalf2x16(word);
}
