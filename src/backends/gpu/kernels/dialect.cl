// The dialect in which one source is both OpenCL C 1.2 and GLSL. This file defines it for OpenCL,
// and dialect.glsl for Vulkan. It is OpenCL C, less what GLSL lacks:
//
//   - A pointer is an IN, OUT or COHERENT type. It can be moved with + and -, and AT follows it.
//     Vulkan orders launches by what their arguments' types say that they read and write.
//     Neither a pointer nor a struct that holds one can be `const`.
//     `+=` on a pointer inside a struct crashes glslang.
//   - Conversions and vectors are written as calls: float(i), float4(x, y, z, w), splat4(x).
//   - A condition is a comparison, never a number. A signed integer may stand for an unsigned one
//     or a float, and a narrow one for a wide one, but not the other way round.
//   - Ids are ints, so an offset that can pass 2^31 starts with size_t(row). % takes no negatives.
//   - Nothing private has an address. A function returns what it changes, or takes an INOUT array.
//   - Only the built-in functions of builtins.glsl exist.

#define KERNEL(name, x, y) kernel __attribute__((reqd_work_group_size(x, y, 1))) void name
#define INLINE static inline __attribute__((always_inline))
#define INOUT

#define PRAGMA(text) _Pragma(#text)
#define UNROLLED PRAGMA(unroll)
#define UNROLLED_BY(count) PRAGMA(unroll count)
#define ROLLED PRAGMA(unroll 1)  // For cold loops, to compile quickly.

#define STRUCT(Name)        \
  typedef struct Name Name; \
  struct Name
#define BEGIN_ENUM(Name) enum Name {
#define END_ENUM }

#define IN(Type) global const Type*
#define OUT(Type) global Type*
// An OUT through which lanes see each other's stores, after barrier(CLK_GLOBAL_MEM_FENCE).
#define COHERENT(Type) global Type*
// Follows a struct, to give it the three types above.
#define POINTERS_TO(Type, alignment)
#define AS_IN(Type, pointer) ((IN(Type))(pointer))
#define AS_OUT(Type, pointer) ((OUT(Type))(pointer))
#define AT(pointer, index) (pointer)[index]
#define GIVEN(pointer) ((pointer) != 0)

// An array in local memory is described outside any function, and has one name everywhere. A kernel
// that uses it declares LOCAL(name). A function has that as a parameter, and is given PASS(name).
#define LOCAL_ARRAY(Type, name, extents) typedef Type name##_array extents
#define LOCAL(name) local name##_array name
#define PASS(name) name
// One float of a local array of float4.
#define LOCAL_FLOAT(quads, index) ((local float*)(quads))[index]

// For an int in local memory. It gives the old value.
#define atomic_increment(counter) atomic_inc(&(counter))

#define int(x) ((int)(x))
#define uint(x) ((uint)(x))
#define ulong(x) ((ulong)(x))
#define size_t(x) ((size_t)(x))
#define uchar(x) ((uchar)(x))
#define float(x) ((float)(x))
#define int3(x, y, z) ((int3)(x, y, z))
#define uint4(x, y, z, w) ((uint4)(x, y, z, w))
#define float2(x, y) ((float2)(x, y))
#define float4(x, y, z, w) ((float4)(x, y, z, w))
#define splat2(x) ((float2)(x))
#define splat4(x) ((float4)(x))

typedef struct PackedHeader PackedHeader;
typedef struct PackedSegment PackedSegment;
typedef struct PackedOutput PackedOutput;
typedef struct PackedAdjustment PackedAdjustment;

INLINE float2 unpack_halves(uint word) {
  return vload_half2(0, (const half*)&word);
}
