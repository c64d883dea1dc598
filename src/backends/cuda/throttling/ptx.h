#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/throttling/instructions.h"

/// There are 24 instruction sets, too many to compile every kernel for. So the module carries its
/// kernels once more as PTX for Turing, and an instruction that a card should avoid is replaced in
/// that text before the driver compiles it. That also reaches what the compiler and its maths
/// library put there, which no flag does.
namespace kamerton::cuda {

/// Every kernel's PTX: the compiler's files, one after another.
std::string_view embedded_ptx();

/// Finds kernels in PTX, so that only those that run need be compiled.
class PtxIndex {
 public:
  struct Kernel {
    std::string symbol;
    std::string module;  ///< The kernel, with the declarations of its file.
  };

  explicit PtxIndex(std::string_view ptx);

  /// `symbol` may come from another compilation of the same source.
  [[nodiscard]] Kernel extract(const std::string& symbol) const;
  [[nodiscard]] std::vector<std::string> symbols() const;

 private:
  struct Entry {
    std::string symbol;
    std::size_t file;
    std::string_view text;
  };

  std::vector<std::string> declarations_;              ///< By file.
  std::map<std::string, Entry, std::less<>> entries_;  ///< By demangled name.
};

/// The same computation in the given instructions alone, but for rounding.
std::string restrict_instructions(std::string_view ptx, const InstructionSet& allowed);

}  // namespace kamerton::cuda
