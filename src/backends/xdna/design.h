#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

/// AMD's XDNA2 NPU. It runs one compiled design, which multiplies matrices of one fixed shape.
namespace kamerton::xdna {

/// What the design multiplies. Its sums are 32 bits wide, integers or floats.
enum class Element { int8, bfloat16 };

/// A design, as its manifest describes it. One run computes
///
///     sums[tokens][rows] = inputs[tokens][columns] * weights[rows][columns]'
///
/// which AMD's example calls C, A and a column-major B, of sizes M, K and N.
struct Design {
  std::filesystem::path manifest;
  std::filesystem::path xclbin;
  std::vector<std::uint32_t> instructions;
  Element element = Element::bfloat16;
  int tokens = 0;                       ///< M
  int columns = 0;                      ///< K
  int rows = 0;                         ///< N
  std::uint64_t budget = 0;             ///< For weights, in bytes.
  std::chrono::milliseconds timeout{};  ///< For one run.

  /// Of one token's inputs, or one row of weights.
  [[nodiscard]] std::size_t line_bytes() const {
    return static_cast<std::size_t>(columns) * (element == Element::int8 ? 1 : 2);
  }
  /// Of one token's sums.
  [[nodiscard]] std::size_t sums_bytes() const { return rows * sizeof(std::int32_t); }
  /// "bf16, 512x512x512".
  [[nodiscard]] std::string describe() const;
};

/// $KAMERTON_XDNA_DESIGN, or else kamerton/xdna.json in the user's configuration folder.
std::filesystem::path manifest_path();

/// Throws FileError.
Design read_design(const std::filesystem::path& manifest);

}  // namespace kamerton::xdna
