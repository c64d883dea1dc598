#include "backends/gpu/vulkan/shader.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <random>

#include "backends/gpu/vulkan/spirv.h"

namespace kamerton::gpu::vulkan {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

/// `text` is what the dialect's macros would have made of a kernel named `run`.
Shader compile(std::string_view text, bool strict = false) {
  const std::string program = fmt::format(
      "#extension GL_EXT_buffer_reference : require\n"
      "#extension GL_EXT_scalar_block_layout : require\n"
      "layout(buffer_reference) readonly buffer in_float {{ float value; }};\n"
      "layout(buffer_reference) buffer out_float {{ float value; }};\n"
      "const ivec2 run_group_size = ivec2(8, 1);\n{}",
      text);
  return compile_shader({.name = "card", .local_bytes = 32768}, "",
                        {.name = "test.glsl", .text = program, .entry = "run", .strict = strict});
}

std::string using_local_memory(int floats, int pairs) {
  return fmt::format(
      "struct Pair {{ uvec4 words[2]; vec2 units; }};\n"
      "shared float floats[{}]; shared Pair pairs[3][{}]; shared float unused[9000];\n"
      "void run(out_float target, int at) {{ target.value = floats[at] + pairs[at][0].units.x; }}",
      floats, pairs);
}

TEST(Shader, ReadsWhichParametersAreReadAndWritten) {
  const Signature signature =
      compile("void run(int count, in_float source,\n float scale, out_float target) {}").signature;
  EXPECT_EQ(signature.pointers.to_ulong(), 0b1010);
  EXPECT_EQ(signature.written.to_ulong(), 0b1000);
}

TEST(Shader, CountsTheLocalMemoryThatIsUsed) {
  // NOLINTNEXTLINE(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed): it must repeat.
  std::minstd_rand random(1);
  for (int turn = 0; turn < 4; ++turn) {
    const int floats = std::uniform_int_distribution(1, 2000)(random);
    const int pairs = std::uniform_int_distribution(1, 100)(random);
    EXPECT_EQ(count_local_bytes(compile(using_local_memory(floats, pairs)).spirv),
              4 * floats + 3 * 40 * pairs);
  }
}

TEST(Shader, RefusesMoreLocalMemoryThanTheDeviceHas) {
  EXPECT_THAT([] { compile(using_local_memory(8163, 1)); },
              ThrowsMessage<CompileError>(HasSubstr("needs 32772 bytes of local memory")));
}

TEST(Shader, MarksEachSumAndProductOfAStrictKernel) {
  const std::string text = "void run(out_float x, float y) { x.value = fma(y, y, y) * y + y; }";
  constexpr std::size_t decoration_words = 3;
  EXPECT_EQ(compile(text, true).spirv.size(), compile(text).spirv.size() + 3 * decoration_words);
}

}  // namespace
}  // namespace kamerton::gpu::vulkan
