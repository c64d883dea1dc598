#include "engine/placement/remedies.h"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <string_view>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/units.h"
#include "engine/cache_contents.h"

namespace kamerton {
namespace {

struct FileType {
  std::string_view name;
  double bits;  ///< Per weight in a typical file, rounded up.
};

constexpr std::array<FileType, 9> file_types{{{"Q8_0", 8.6},
                                              {"Q6_K", 6.6},
                                              {"Q5_K_M", 5.8},
                                              {"Q4_K_M", 5.0},
                                              {"IQ4_XS", 4.5},
                                              {"Q3_K_M", 4.1},
                                              {"Q2_K", 3.2},
                                              {"IQ2_XS", 2.6},
                                              {"IQ1_M", 2.2}}};

/// The flags that an automatic fit would choose, where the user chose others.
std::string other_flags(const Program& program, const Machine& machine, EngineOptions options,
                        const Capacity& capacity) {
  options.gpu_layers.reset();
  options.cpu_expert_layers.reset();
  const Fit fit = find_fit(program, machine, options, capacity);
  if (fit.overfull) {
    return {};
  }
  const int experts = fit.split.cpu_expert_layers;
  const int offloaded = count_units(program) - fit.split.units.front();
  if (experts == 0 && offloaded == count_units(program)) {
    return "-ngl auto";
  }
  return fmt::format("-ngl {}{}", offloaded, experts > 0 ? fmt::format(" -ncmoe {}", experts) : "");
}

/// The largest context that fits, in whole pages.
std::string smaller_context(const Program& program, const Machine& machine,
                            const EngineOptions& options, const Capacity& capacity) {
  if (capacity.context_flags.empty()) {
    return {};
  }
  const int wanted = divide_up(capacity.context, page_tokens);
  const auto counts = std::views::iota(1, wanted);
  const auto too_many = std::ranges::partition_point(counts, [&](int pages) {
    return !find_fit(program, machine, options, capacity.shortened(pages * page_tokens)).overfull;
  });
  const auto pages = static_cast<int>(too_many - counts.begin());
  return pages > 0
             ? fmt::format("a context of {} ({})", pages * page_tokens, capacity.context_flags)
             : "";
}

/// The largest file type whose weights would make up the stage's shortfall.
std::string smaller_file(const Program& program, const StagePlan& stage) {
  std::map<const std::byte*, const Tensor*> distinct;
  for (const Op& op : program.ops) {
    if (const OpTraits traits = traits_of(op); traits.tensor_use != TensorUse::unloaded) {
      for (const Tensor* tensor : traits.tensors) {
        distinct[tensor->bytes.data()] = tensor;
      }
    }
  }
  double bits = 0;
  double weights = 0;
  for (const auto& [address, tensor] : distinct) {
    bits += 8 * static_cast<double>(tensor->size_bytes());
    weights += static_cast<double>(tensor->elements());
  }
  const double room = static_cast<double>(stage.free_bytes) -
                      static_cast<double>(stage.memory.cache + stage.memory.scratch);
  const double allowed = bits / weights * room / static_cast<double>(stage.memory.weights);
  const auto* type = std::ranges::find_if(
      file_types, [&](const FileType& candidate) { return candidate.bits <= allowed; });
  return type != file_types.end() ? fmt::format("a file of type {} or smaller", type->name) : "";
}

}  // namespace

std::string explain_misfit(const Program& program, const Machine& machine,
                           const EngineOptions& options, const Capacity& capacity, const Fit& fit) {
  const StagePlan& stage = fit.placement.stages[fit.overfull.value_or(0)];
  std::string remedies;
  for (const std::string& remedy :
       {other_flags(program, machine, options, capacity),
        smaller_context(program, machine, options, capacity), smaller_file(program, stage)}) {
    if (!remedy.empty()) {
      remedies += (remedies.empty() ? "it would fit with " : ", or with ") + remedy;
    }
  }
  if (remedies.empty()) {
    remedies = capacity.context_flags.empty() || !has_keys(CacheLayout(program, {}))
                   ? "choose a smaller model"
                   : fmt::format("lower {} and use a smaller file, or choose a smaller model",
                                 capacity.context_flags);
  }
  const MemoryUse& memory = stage.memory;
  return fmt::format(
      "the model needs {} on {} ({} of weights, {} of cache for a context of {}, {} of scratch), "
      "but {} is free; {}",
      format_bytes(memory.total()), stage.device->info().name, format_bytes(memory.weights),
      format_bytes(memory.cache), capacity.context, format_bytes(memory.scratch),
      format_bytes(stage.free_bytes), remedies);
}

}  // namespace kamerton
