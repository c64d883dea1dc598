#include "engine/placement/overrides.h"

#include <algorithm>
#include <regex>

#include "base/error.h"

namespace kamerton {
namespace {

std::vector<std::regex> compile_patterns(std::span<const TensorOverride> overrides) {
  std::vector<std::regex> patterns;
  for (const TensorOverride& item : overrides) {
    try {
      patterns.emplace_back(item.pattern);
    } catch (const std::regex_error& error) {
      throw ArgumentError("'{}' is not a regular expression: {}", item.pattern, error.what());
    }
  }
  return patterns;
}

}  // namespace

ExpertOverrides resolve_overrides(const Program& program,
                                  std::span<const TensorOverride> overrides) {
  const std::vector<std::regex> patterns = compile_patterns(overrides);
  const auto first_match = [&](const Tensor& tensor) -> const TensorOverride* {
    const auto found = std::ranges::find_if(patterns, [&](const std::regex& pattern) {
      return std::regex_search(tensor.name, pattern);
    });
    return found == patterns.end() ? nullptr : &overrides[found - patterns.begin()];
  };
  ExpertOverrides resolved;
  int matched = 0;
  int unmoved = 0;
  for (int index = 0; index < std::ssize(program.ops) && !patterns.empty(); ++index) {
    const OpTraits traits = traits_of(program.ops[index]);
    bool kept = false;
    for (const Tensor* tensor : traits.tensors) {
      if (const TensorOverride* match = first_match(*tensor)) {
        const bool keeps = traits.tensor_use == TensorUse::experts && match->on_cpu();
        const bool is_there = traits.tensor_use == TensorUse::unloaded && match->on_cpu();
        kept = kept || keeps;
        unmoved += keeps || is_there ? 0 : 1;
        ++matched;
      }
    }
    if (kept) {
      const auto layer = std::ranges::upper_bound(program.layers, index, {}, &OpRange::end);
      resolved.cpu_layers.push_back(static_cast<int>(layer - program.layers.begin()));
    }
  }
  if (unmoved > 0) {
    resolved.warnings.push_back(fmt::format(
        "-ot moves only experts, and only to the CPU, so {} tensors that it names stay with their "
        "layers; -ngl and -ts place those",
        unmoved));
  } else if (matched == 0 && !patterns.empty()) {
    resolved.warnings.emplace_back("-ot has no effect: it matches no matrix of this model");
  }
  return resolved;
}

}  // namespace kamerton
