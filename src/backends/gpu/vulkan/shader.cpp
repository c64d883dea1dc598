#include "backends/gpu/vulkan/shader.h"

#include <fmt/format.h>

#include <algorithm>
#include <shaderc/shaderc.hpp>
#include <span>
#include <sstream>

namespace kamerton::gpu::vulkan {
namespace {

struct Entry {
  std::string main;
  Signature signature;
};

/// Reads the kernel's parameters from its preprocessed program, where each is a type and a name.
Entry write_entry(std::string_view program, std::string_view kernel) {
  const std::size_t heading = program.find(fmt::format("{}_group_size", kernel));
  KAMERTON_ASSERT(heading != std::string_view::npos);
  const std::size_t begin = program.find('(', program.find("void", heading)) + 1;
  std::string list(program.substr(begin, program.find(')', begin) - begin));
  std::ranges::replace(list, ',', ' ');

  Signature signature;
  std::string members;
  std::string arguments;
  std::istringstream words(list);
  std::size_t index = 0;
  for (std::string type, name; words >> type >> name; ++index) {
    signature.written.set(index, type.starts_with("out_") || type.starts_with("coherent_"));
    signature.pointers.set(index, signature.written[index] || type.starts_with("in_"));
    members += fmt::format("{} {};\n", type, name);
    arguments += fmt::format("{}arguments.{}", index > 0 ? ", " : "", name);
  }
  return {fmt::format("layout(push_constant, scalar) uniform Arguments {{\n{1}}} arguments;\n"
                      "layout(local_size_x = {0}_group_size.x * {0}_group_size.y) in;\n"
                      "ivec2 group_size() {{ return {0}_group_size; }}\n"
                      "void main() {{ {0}({2}); }}\n",
                      kernel, members, arguments),
          signature};
}

/// Marks all arithmetic as NoContraction, which GLSL can only ask for one variable at a time.
void forbid_contraction(std::vector<std::uint32_t>& spirv) {
  // From the SPIR-V specification. An instruction's first word is its length, above its opcode.
  constexpr std::size_t header_words = 5;
  constexpr std::uint32_t decorate = 71;
  constexpr std::uint32_t no_contraction = 42;
  constexpr std::uint32_t extended = 12;
  constexpr std::uint32_t extended_fma = 50;
  // OpFAdd, OpFSub, OpFMul, OpFDiv, OpVectorTimesScalar and OpDot.
  constexpr auto arithmetic = std::to_array<std::uint32_t>({129, 131, 133, 136, 142, 148});

  std::vector<std::uint32_t> decorations;
  std::size_t place = 0;
  for (std::size_t at = header_words; at < spirv.size(); at += spirv[at] >> 16U) {
    const std::uint32_t opcode = spirv[at] & 0xFFFFU;
    if (opcode == decorate) {
      place = at;
    } else if (std::ranges::count(arithmetic, opcode) > 0 ||
               (opcode == extended && spirv[at + 4] == extended_fma)) {
      decorations.insert(decorations.end(), {3U << 16U | decorate, spirv[at + 2], no_contraction});
    }
  }
  spirv.insert(spirv.begin() + static_cast<std::ptrdiff_t>(place), decorations.begin(),
               decorations.end());
}

}  // namespace

Shader compile_shader(const Traits& device, const std::string& device_macros,
                      const Source& source) {
  const shaderc::Compiler compiler;
  shaderc::CompileOptions options;
  options.SetTargetEnvironment(shaderc_target_env_vulkan, shaderc_env_version_vulkan_1_3);
  const std::string name(source.name);
  const auto check = [&](const auto& result) {
    if (result.GetCompilationStatus() != shaderc_compilation_status_success) {
      fail_to_compile(device, source, result.GetErrorMessage());
    }
  };

  const std::string text = fmt::format("#version 460\n{}{}", device_macros, source.text);
  const auto program = compiler.PreprocessGlsl(text, shaderc_compute_shader, name.c_str(), options);
  check(program);
  const Entry entry = write_entry({program.begin(), program.end()}, source.entry);
  const auto binary =
      compiler.CompileGlslToSpv(text + entry.main, shaderc_compute_shader, name.c_str(), options);
  check(binary);
  Shader shader{{binary.begin(), binary.end()}, entry.signature};
  if (source.strict) {
    forbid_contraction(shader.spirv);
  }
  return shader;
}

}  // namespace kamerton::gpu::vulkan
