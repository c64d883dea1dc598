#pragma once

#include <array>
#include <compare>
#include <string>
#include <string_view>

/// Mining cards run some instructions many times slower than the chip could, and differently on
/// each model. This folder decides what to use instead, and needs no CUDA to do so.
namespace kamerton::cuda {

enum class Instruction { fma, multiply_then_add, dp4a, dp2a, half2, int8_mma, f16_mma };

inline constexpr std::array<std::string_view, 7> instruction_names{
    "FMA", "FP32 multiply and add", "dp4a", "dp2a", "half2", "int8 mma", "f16 mma"};

/// How many times longer each instruction takes than on the slowest healthy card, with integer
/// multiply-add as the clock. So a healthy card has about 1 or less.
struct Slowdowns {
  std::array<double, instruction_names.size()> factors{};

  [[nodiscard]] double operator[](Instruction instruction) const {
    return factors.at(static_cast<std::size_t>(instruction));
  }
  double& operator[](Instruction instruction) {
    return factors.at(static_cast<std::size_t>(instruction));
  }

  [[nodiscard]] bool throttled(Instruction instruction) const;
  /// "FMA 32x, dp4a 25x", or empty.
  [[nodiscard]] std::string list_throttled() const;
};

/// What multiplies bytes.
enum class Dot { dp4a, dp2a, multiply_add };

/// The instructions that kernels may use. The defaults are all of them.
struct InstructionSet {
  bool fma = true;
  Dot dot = Dot::dp4a;
  bool int8_mma = true;  ///< Or else `dot`.
  bool f16_mma = true;   ///< Or else half2.

  // NOLINTNEXTLINE(modernize-use-nullptr): the defaulted comparison compares with a literal 0.
  auto operator<=>(const InstructionSet&) const = default;

  [[nodiscard]] bool complete() const { return *this == InstructionSet{}; }
  /// "no FMA, dp2a for dp4a", or empty.
  [[nodiscard]] std::string list_replacements() const;
};

/// Versions of CUDA, as it numbers them: 12030 is 12.3.
struct CudaVersions {
  int driver = 0;
  int toolkit = 0;  ///< The one that built the kernels.

  /// The oldest driver that can name a kernel and compile the toolkit's PTX, as replacing takes.
  [[nodiscard]] int needed_to_replace() const;
  [[nodiscard]] bool can_replace() const { return driver >= needed_to_replace(); }
};

/// Gives up each throttled instruction whose replacement is not as slow, or none unless the driver
/// `can_replace` them. `mode` is the value of GGML_CUDA_CMP_MODE: "0" keeps everything, and "1"
/// gives up what a CMP 50HX should. Throws ArgumentError for any other that is not empty.
InstructionSet choose_instructions(const Slowdowns& slowdowns, std::string_view mode = "",
                                   bool can_replace = true);

}  // namespace kamerton::cuda
