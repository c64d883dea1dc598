#pragma once

#include <cstddef>

namespace xrt_double {

/// The arithmetic of AMD's whole_array example: C[m][n] = A[m][k] * B, where B is [n][k] if it is
/// column-major and [k][n] if not. It takes int8 to int32, or bfloat16 to float.
struct Array {
  std::size_t m = 0;
  std::size_t k = 0;
  std::size_t n = 0;
  bool integers = false;
  bool b_column_major = false;

  /// The example's rules for 32-cubed tiles on four rows of cores.
  [[nodiscard]] bool can_be_built() const { return m % 128 == 0 && k % 32 == 0 && n % 32 == 0; }
  [[nodiscard]] std::size_t element_bytes() const { return integers ? 1 : 2; }

  void multiply(const std::byte* a, const std::byte* b, std::byte* c) const;
};

}  // namespace xrt_double
