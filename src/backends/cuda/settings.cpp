#include "backends/cuda/settings.h"

#include <fmt/core.h>

#include <algorithm>
#include <string>

#include "base/error.h"

namespace kamerton::cuda {
namespace {

using Candidates = std::vector<std::string>;

std::string shape_name(BlockShape shape) {
  return fmt::format("{}x{}", shape.rows, shape.tokens);
}

Candidates shape_candidates(std::span<const BlockShape> shapes) {
  Candidates names{"auto"};
  std::ranges::transform(shapes, std::back_inserter(names), shape_name);
  return names;
}

std::optional<BlockShape> find_shape(std::span<const BlockShape> shapes, const std::string& name) {
  const auto shape = std::ranges::find(shapes, name, shape_name);
  return shape != shapes.end() ? std::optional(*shape) : std::nullopt;
}

Candidates on_if(bool available) {
  return available ? Candidates{"on", "off"} : Candidates{"off"};
}

Candidates matvec_candidates(const Hardware& hardware) {
  return hardware.architecture >= 90   ? Candidates{"bulk", "staged", "direct"}
         : hardware.architecture >= 80 ? Candidates{"staged", "direct"}
                                       : Candidates{"direct", "staged"};
}

/// The device's own limit, and those of smaller cards.
Candidates shared_candidates(const Hardware& hardware) {
  Candidates sizes{"all"};
  for (const int kibibytes : {99, 64}) {
    if (kibibytes * 1024 < hardware.block_shared_bytes) {
      sizes.push_back(std::to_string(kibibytes));
    }
  }
  return sizes;
}

}  // namespace

std::vector<Choice> list_choices(const Hardware& hardware) {
  const bool hopper = hardware.architecture >= 90;
  const bool wgmma = hardware.capability == 90 && !wgmma_shapes().empty();
  return {
      {"cuda.graphs", "Replay decode steps as captured graphs", on_if(true)},
      {"cuda.overlap", "Start each kernel before the last has ended", on_if(hopper)},
      {"cuda.shared_kib", "Shared memory that a block may use", shared_candidates(hardware)},
      {"cuda.matvec", "How one-token products load weights", matvec_candidates(hardware)},
      {"cuda.matvec_warps", "Warps in a block of a one-token product",
       hopper ? Candidates{"auto", "8", "12", "16"} : Candidates{"16", "8", "12", "auto"}},
      {"cuda.lookahead_mib", "Later weights that a decode kernel requests into L2 as it ends",
       hopper ? Candidates{"4", "0", "2", "6"} : Candidates{"0", "1", "2", "4"}},
      {"cuda.split_blocks", "Decode attention blocks for each multiprocessor", {"1", "2"}},
      {"cuda.split_keys", "The fewest keys for a decode attention block", {"512", "128", "256"}},
      {"cuda.prefill", "The kernel for large batches",
       wgmma ? Candidates{"wgmma", "int8", "blas"} : Candidates{"int8", "blas"}},
      {"cuda.prefill_from", "The fewest tokens in a large batch", {"2", "17", "65", "129"}},
      {"cuda.attention", "The tensor-core instructions for attention over prompts",
       wgmma ? Candidates{"wgmma", "mma"} : Candidates{"mma"}},
      {"cuda.int8_tile", "Rows by tokens in a block of the int8 kernel",
       shape_candidates(int8_shapes())},
      {"cuda.wgmma_tile", "Rows by tokens in a block of the wgmma kernel",
       shape_candidates(wgmma ? wgmma_shapes() : std::span<const BlockShape>())},
  };
}

Settings resolve_settings(const Hardware& hardware, const Picks& picks) {
  const std::vector<Choice> choices = list_choices(hardware);
  const auto text = [&](std::string_view name) {
    const auto choice = std::ranges::find(choices, "cuda." + std::string(name), &Choice::name);
    KAMERTON_ASSERT(choice != choices.end());
    return picks.get(*choice);
  };
  const auto number = [&](std::string_view name) { return std::stoi(text(name)); };

  Settings settings{hardware};
  const bool all_shared = text("shared_kib") == "all";
  if (!all_shared) {
    settings.hardware.block_shared_bytes = number("shared_kib") * 1024;
    settings.hardware.multiprocessor_shared_bytes = settings.hardware.block_shared_bytes + 1024;
  }
  settings.graphs = text("graphs") == "on";
  settings.overlap = text("overlap") == "on";
  settings.matvec = {.warps = text("matvec_warps") == "auto" ? 0 : number("matvec_warps"),
                     .loads = text("matvec") == "bulk"     ? MatvecLoads::bulk
                              : text("matvec") == "staged" ? MatvecLoads::staged
                                                           : MatvecLoads::direct,
                     .share_multiprocessor = settings.overlap};
  settings.lookahead_bytes = number("lookahead_mib") << 20;
  settings.split = {.blocks = number("split_blocks") * hardware.multiprocessors,
                    .least_keys = number("split_keys"),
                    .share_multiprocessor = settings.overlap};
  // The wgmma kernels are built around all of Hopper's shared memory.
  settings.prefill = text("prefill") == "blas"                  ? PrefillKernel::blas
                     : text("prefill") == "wgmma" && all_shared ? PrefillKernel::wgmma
                                                                : PrefillKernel::int8;
  settings.prefill_from = number("prefill_from");
  settings.wgmma_attention = text("attention") == "wgmma" && all_shared;
  settings.int8_shape = find_shape(int8_shapes(), text("int8_tile"));
  settings.wgmma_shape = find_shape(wgmma_shapes(), text("wgmma_tile"));
  return settings;
}

}  // namespace kamerton::cuda
