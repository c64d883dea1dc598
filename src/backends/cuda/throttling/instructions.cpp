#include "backends/cuda/throttling/instructions.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "base/error.h"

namespace kamerton::cuda {
namespace {

/// Halfway, by ratio, between twice the healthy time and the mildest throttling reported.
constexpr double throttled_from = 4;

}  // namespace

bool Slowdowns::throttled(Instruction instruction) const {
  return (*this)[instruction] >= throttled_from;
}

std::string Slowdowns::list_throttled() const {
  std::vector<std::string> items;
  for (std::size_t index = 0; index < factors.size(); ++index) {
    if (throttled(static_cast<Instruction>(index))) {
      items.push_back(fmt::format("{} {:.0f}x", instruction_names.at(index), factors.at(index)));
    }
  }
  return fmt::to_string(fmt::join(items, ", "));
}

std::string InstructionSet::list_replacements() const {
  std::vector<std::string_view> items;
  if (!fma) {
    items.emplace_back("no FMA");
  }
  if (dot != Dot::dp4a) {
    items.emplace_back(dot == Dot::dp2a ? "dp2a for dp4a" : "multiply-add for dp4a");
  }
  if (!int8_mma) {
    items.emplace_back("no int8 mma");
  }
  if (!f16_mma) {
    items.emplace_back("half2 for f16 mma");
  }
  return fmt::to_string(fmt::join(items, ", "));
}

int CudaVersions::needed_to_replace() const {
  constexpr int names_kernels = 12030;  // Driver 545, which added cuFuncGetName.
  return std::max(names_kernels, toolkit);
}

InstructionSet choose_instructions(const Slowdowns& slowdowns, std::string_view mode,
                                   bool can_replace) {
  if (mode == "0" || (mode.empty() && !can_replace)) {
    return {};
  }
  if (mode == "1") {
    return {.fma = false, .dot = Dot::multiply_add, .f16_mma = false};
  }
  if (!mode.empty()) {
    throw ArgumentError("GGML_CUDA_CMP_MODE must be 0 or 1; unset it to have the card measured");
  }
  using enum Instruction;
  const auto keeps = [&](Instruction usual, Instruction replacement) {
    return !slowdowns.throttled(usual) || slowdowns.throttled(replacement);
  };
  return {.fma = keeps(fma, multiply_then_add),
          .dot = !slowdowns.throttled(dp4a)   ? Dot::dp4a
                 : !slowdowns.throttled(dp2a) ? Dot::dp2a
                                              : Dot::multiply_add,
          .int8_mma = !slowdowns.throttled(int8_mma),
          .f16_mma = keeps(f16_mma, half2)};
}

}  // namespace kamerton::cuda
