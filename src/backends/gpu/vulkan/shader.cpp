#include "backends/gpu/vulkan/shader.h"

#include <fmt/format.h>

#include <algorithm>
#include <shaderc/shaderc.hpp>
#include <sstream>

#include "backends/gpu/vulkan/spirv.h"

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
  // A driver need not refuse such a kernel. NVIDIA's runs it, and never finishes.
  if (const std::size_t bytes = count_local_bytes(shader.spirv); bytes > device.local_bytes) {
    fail_to_compile(
        device, source,
        fmt::format("it needs {} bytes of local memory, of {}", bytes, device.local_bytes));
  }
  if (source.strict) {
    forbid_contraction(shader.spirv);
  }
  return shader;
}

}  // namespace kamerton::gpu::vulkan
