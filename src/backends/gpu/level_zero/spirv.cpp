#include "backends/gpu/level_zero/spirv.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <span>
#include <spirv-tools/libspirv.hpp>

#include "backends/gpu/intel.h"
#include "backends/library.h"
#include "base/descriptor.h"
#include "base/error.h"

namespace kamerton::gpu::level_zero {
namespace {

/// The library behind the `ocloc` command. It takes that command's arguments, and files in memory.
struct Ocloc {
  int (*invoke)(unsigned argument_count, const char** arguments, std::uint32_t source_count,
                const char** sources, const std::uint64_t* source_sizes, const char** source_names,
                std::uint32_t header_count, const char** headers, const std::uint64_t* header_sizes,
                const char** header_names, std::uint32_t* output_count, char*** outputs,
                std::uint64_t** output_sizes, char*** output_names) = nullptr;
  int (*free_outputs)(std::uint32_t* count, char*** outputs, std::uint64_t** sizes,
                      char*** names) = nullptr;
  std::string path;
};

const Ocloc& ocloc() {
  static const Ocloc opened = [] {
    const Library library("libocloc.so");
    Ocloc found{.path = library.path_of("oclocInvoke")};
    if (!library.find(found.invoke, "oclocInvoke") ||
        !library.find(found.free_outputs, "oclocFreeOutput")) {
      throw DeviceError(
          "Level Zero needs Intel's compiler, libocloc.so; install intel-ocloc (in Debian 12, "
          "intel-opencl-icd), or use OpenCL");
    }
    return found;
  }();
  return opened;
}

/// The files that one run of the compiler wrote.
struct Outputs {
  Outputs() = default;
  Outputs(const Outputs&) = delete;
  Outputs& operator=(const Outputs&) = delete;
  ~Outputs() { compiler.free_outputs(&count, &contents, &sizes, &names); }

  [[nodiscard]] std::string_view ending_in(std::string_view suffix) const {
    for (std::uint32_t index = 0; index < count; ++index) {
      if (std::string_view(names[index]).ends_with(suffix)) {
        return {contents[index], sizes[index]};
      }
    }
    return {};
  }

  const Ocloc& compiler = ocloc();
  std::uint32_t count = 0;
  char** contents = nullptr;
  std::uint64_t* sizes = nullptr;
  char** names = nullptr;
};

/// Sends stdout to stderr while it lives. The compiler prints to it after a failure, which the back
/// end may well survive, and stdout is for results.
class DivertedOutput {
 public:
  DivertedOutput() : original_(dup(STDOUT_FILENO)) { point_at(STDERR_FILENO); }
  DivertedOutput(const DivertedOutput&) = delete;
  DivertedOutput& operator=(const DivertedOutput&) = delete;
  ~DivertedOutput() { point_at(original_.get()); }

 private:
  void point_at(int target) const {
    if (original_.get() >= 0) {
      std::fflush(stdout);
      dup2(target, STDOUT_FILENO);
    }
  }

  Descriptor original_;
};

/// From SPIR-V 1.4 on, an entry point must list every global variable that it uses. The translator
/// of LLVM 14 misses some, so this lists them all, which is allowed.
std::vector<std::uint32_t> complete_interfaces(std::span<const std::uint32_t> words) {
  constexpr std::size_t header_words = 5;
  constexpr std::uint32_t version_1_4 = 0x10400;
  constexpr std::uint16_t op_entry_point = 15;
  constexpr std::uint16_t op_variable = 59;
  constexpr std::uint32_t function_storage = 7;
  if (words.size() < header_words || words[1] < version_1_4) {
    return {words.begin(), words.end()};
  }
  // An instruction's first word holds its length above its opcode.
  const auto is = [](std::span<const std::uint32_t> instruction, std::uint16_t opcode) {
    return instruction.size() > 3 && static_cast<std::uint16_t>(instruction[0]) == opcode;
  };
  std::vector<std::span<const std::uint32_t>> instructions;
  std::vector<std::uint32_t> globals;
  for (auto rest = words.subspan(header_words); !rest.empty();) {
    const auto instruction = rest.first(std::clamp<std::size_t>(rest[0] >> 16U, 1, rest.size()));
    if (is(instruction, op_variable) && instruction[3] != function_storage) {
      globals.push_back(instruction[2]);
    }
    instructions.push_back(instruction);
    rest = rest.subspan(instruction.size());
  }
  std::vector<std::uint32_t> completed(words.begin(), words.begin() + header_words);
  for (const auto instruction : instructions) {
    const std::size_t start = completed.size();
    completed.insert(completed.end(), instruction.begin(), instruction.end());
    if (is(instruction, op_entry_point)) {
      // The list follows the name, whose last word ends in a zero byte.
      const auto name_end =
          std::ranges::find_if(instruction.begin() + 3, instruction.end(),
                               [](std::uint32_t word) { return word >> 24U == 0; });
      completed.resize(start + (name_end - instruction.begin()) + 1);
      completed.insert(completed.end(), globals.begin(), globals.end());
      completed[start] = (completed.size() - start) << 16U | op_entry_point;
    }
  }
  return completed;
}

void validate(const std::vector<std::uint32_t>& words, const Source& source, const Traits& device) {
  std::string faults = "error: its SPIR-V is not valid: ";
  spvtools::SpirvTools tools(SPV_ENV_UNIVERSAL_1_6);
  tools.SetMessageConsumer([&](auto /*level*/, auto /*file*/, const auto& /*position*/,
                               const char* message) { faults += message; });
  if (!tools.Validate(words)) {
    fail_to_compile(device, source, faults);
  }
}

}  // namespace

const std::string& compiler_path() {
  return ocloc().path;
}

std::vector<std::uint32_t> compile_to_spirv(const Source& source, const Traits& device,
                                            std::uint32_t device_id) {
  const std::string target = fmt::format("{:#06x}", device_id);
  const std::string options = source.options + " " + intel::declaring_options(device);
  const char* name = "program.cl";
  std::array arguments{"ocloc",   "compile",      "-spv_only", "-file",        name,
                       "-device", target.c_str(), "-options",  options.c_str()};
  const char* text = source.text.c_str();
  const std::uint64_t size = source.text.size() + 1;

  // It swaps the process's signal handlers while it runs.
  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  const DivertedOutput diverted;
  Outputs outputs;
  const int status = ocloc().invoke(arguments.size(), arguments.data(), 1, &text, &size, &name, 0,
                                    nullptr, nullptr, nullptr, &outputs.count, &outputs.contents,
                                    &outputs.sizes, &outputs.names);
  const std::string_view bytes = outputs.ending_in(".spv");
  if (status != 0 || bytes.empty()) {
    fail_to_compile(device, source, outputs.ending_in("stdout.log"));
  }
  std::vector<std::uint32_t> words(bytes.size() / sizeof(std::uint32_t));
  std::memcpy(words.data(), bytes.data(), words.size() * sizeof(std::uint32_t));
  words = complete_interfaces(words);
  validate(words, source, device);
  return words;
}

}  // namespace kamerton::gpu::level_zero
