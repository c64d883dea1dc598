#pragma once

#include <string_view>
#include <vector>

namespace kamerton::cpu {

struct Kernels;

struct InstructionSet {
  std::string_view name;
  Kernels (*kernels)();
};

/// Those that this CPU and its operating system can run, fastest first. The last is "portable".
std::vector<InstructionSet> usable_instruction_sets();

}  // namespace kamerton::cpu
