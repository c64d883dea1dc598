#pragma once

#include <bitset>
#include <cstdint>
#include <string>
#include <vector>

#include "backends/gpu/launcher.h"

namespace kamerton::gpu::vulkan {

/// What a kernel's parameters are, by their index.
struct Signature {
  static constexpr std::size_t most = 32;

  std::bitset<most> pointers;
  std::bitset<most> written;
};

struct Shader {
  std::vector<std::uint32_t> spirv;
  Signature signature;
};

/// Compiles `source.entry`, a kernel in the dialect of kernels/dialect.glsl. Its parameters become
/// push constants, in the scalar layout. Throws CompileError.
Shader compile_shader(const Traits& device, const std::string& device_macros, const Source& source);

}  // namespace kamerton::gpu::vulkan
