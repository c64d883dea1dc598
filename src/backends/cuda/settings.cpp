#include "backends/cuda/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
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
Choice shared_choice(const Hardware& hardware) {
  Candidates sizes{"all"};
  for (const int kibibytes : {99, 64}) {
    if (kibibytes * 1024 < hardware.block_shared_bytes) {
      sizes.push_back(std::to_string(kibibytes));
    }
  }
  return {"cuda.shared_kib", "Shared memory that a block may use", sizes};
}

/// The same candidates, with number `usual` first.
Candidates prefer(Candidates candidates, int usual) {
  std::rotate(candidates.begin(), candidates.begin() + usual, candidates.begin() + usual + 1);
  return candidates;
}

const Candidates dot_names{"dp4a", "dp2a", "multiply_add"};
const Candidates gemm_names{"cublas", "pedantic", "half2"};

template <typename Enum>
Enum named(const Candidates& names, const std::string& name) {
  return static_cast<Enum>(std::ranges::find(names, name) - names.begin());
}

/// The probes decide these. Only where they have found throttling is it worth racing the others.
std::array<Choice, 4> instruction_choices(const InstructionSet& usual) {
  const auto on = [&](Course course) { return usual.complete() ? Course::none : course; };
  const auto on_first_if = [](bool allowed) { return prefer({"on", "off"}, allowed ? 0 : 1); };
  return {{
      {"cuda.fma", "Fused multiply-add", on_first_if(usual.fma), on(Course::decode), true},
      {"cuda.dot", "What multiplies bytes", prefer(dot_names, static_cast<int>(usual.dot)),
       on(Course::decode), true},
      {"cuda.int8_mma", "Tensor cores for bytes, or else cuda.dot", on_first_if(usual.int8_mma),
       on(Course::small_batches), true},
      {"cuda.f16_mma", "Tensor cores for attention and the delta rule, or else half2",
       on_first_if(usual.f16_mma), on(Course::long_decode), true},
  }};
}

/// Kernels that avoid any instruction are made from Turing's.
Hardware restrict_hardware(Hardware hardware, const Picks& picks) {
  const auto [fma, dot, int8_mma, f16_mma] = instruction_choices(hardware.instructions);
  hardware.instructions = {picks.get(fma) == "on", named<Dot>(dot_names, picks.get(dot)),
                           picks.get(int8_mma) == "on", picks.get(f16_mma) == "on"};
  if (!hardware.instructions.complete()) {
    hardware.architecture = hardware.capability = 75;
  }
  return hardware;
}

std::vector<Choice> kernel_choices(const Hardware& hardware) {
  using enum Course;
  const bool hopper = hardware.architecture >= 90;
  // Two kernels share a multiprocessor only at the cost of their rings, unless it is this large.
  const bool roomy = hopper && hardware.multiprocessor_shared_bytes >= 160 << 10;
  const bool wgmma = hardware.capability == 90 && !wgmma_shapes().empty();
  const bool int8_mma = hardware.instructions.int8_mma;
  const bool fast_bytes = int8_mma || hardware.instructions.dot == Dot::dp4a;
  const bool f16_mma = hardware.instructions.f16_mma;
  return {
      {"cuda.graphs", "Replay decode steps as captured graphs", on_if(true), decode, true},
      {"cuda.overlap", "Start each kernel before the last has ended",
       prefer(on_if(hopper), hopper && !roomy ? 1 : 0), decode, roomy},
      // Bulk copies win on whole models on Hopper, though a sample of layers can say otherwise.
      {"cuda.matvec", "How decode products load weights", matvec_candidates(hardware),
       wgmma ? none : decode},
      {"cuda.matvec_warps", "Warps in a block of a decode product",
       prefer({"auto", "8", "12", "16"}, roomy ? 0 : 3), decode},
      {"cuda.lookahead_mib", "Later weights that a decode kernel requests into L2 as it ends",
       hopper ? prefer({"0", "2", "4", "6"}, roomy ? 2 : 0) : Candidates{"0", "1", "2", "4"},
       decode},
      // A second block takes the next kernel's place. That slows the rest of a step where kernels
      // overlap, by more than a sample of layers shows.
      {"cuda.split_blocks",
       "Decode attention blocks for each multiprocessor",
       {"1", "2"},
       roomy ? none : long_decode},
      {"cuda.split_keys",
       "The fewest keys for a decode attention block",
       {"512", "128", "256"},
       long_decode},
      {"cuda.prefill", "The kernel for large batches",
       wgmma ? Candidates{"wgmma", "int8", "blas"} : prefer({"int8", "blas"}, fast_bytes ? 0 : 1),
       prompt, wgmma},
      {"cuda.gemm", "What multiplies float weights, and others for cuda.prefill=blas",
       prefer(gemm_names, f16_mma ? 0 : 2), f16_mma ? none : prompt},
      {"cuda.prefill_from", "The fewest tokens in a large batch",
       prefer({"2", "17", "65", "129"}, wgmma      ? 0
                                        : int8_mma ? 2
                                                   : 1),
       small_batches},
      {"cuda.attention", "The tensor-core instructions for attention over prompts",
       wgmma ? Candidates{"wgmma", "mma"} : Candidates{"mma"}, prompt, true},
      {"cuda.int8_tile", "Rows by tokens in a block of the int8 kernel",
       shape_candidates(int8_shapes()), small_batches, true},
      {"cuda.wgmma_tile", "Rows by tokens in a block of the wgmma kernel",
       shape_candidates(wgmma ? wgmma_shapes() : std::span<const BlockShape>()), long_prompt, true},
      {"cuda.cpu_share",
       "The percentage of the experts that miss the cache which the CPU runs",
       {"auto", "0", "25", "50", "75", "100"}},
      {"cuda.forced_misses",
       "For benchmarks, the percentage of the cache's experts that count as missing",
       {"0", "20", "50"}},
  };
}

}  // namespace

std::vector<Choice> list_choices(const Hardware& hardware) {
  std::vector<Choice> choices = kernel_choices(restrict_hardware(hardware, {}));
  choices.insert(choices.begin(), shared_choice(hardware));
  const auto instructions = instruction_choices(hardware.instructions);
  choices.insert(choices.begin(), instructions.begin(), instructions.end());
  return choices;
}

Settings resolve_settings(const Hardware& hardware, const Picks& picks) {
  Settings settings{restrict_hardware(hardware, picks)};
  const bool all_shared = picks.get(shared_choice(hardware)) == "all";
  if (!all_shared) {
    settings.hardware.block_shared_bytes = picks.get_number(shared_choice(hardware)) * 1024;
    settings.hardware.multiprocessor_shared_bytes = settings.hardware.block_shared_bytes + 1024;
  }
  const std::vector<Choice> choices = kernel_choices(settings.hardware);
  const auto text = [&](std::string_view name) {
    const auto choice = std::ranges::find(choices, "cuda." + std::string(name), &Choice::name);
    KAMERTON_ASSERT(choice != choices.end());
    return picks.get(*choice);
  };
  const auto number = [&](std::string_view name) { return std::stoi(text(name)); };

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
  settings.gemm = named<Gemm>(gemm_names, text("gemm"));
  settings.prefill_from = number("prefill_from");
  settings.wgmma_attention = text("attention") == "wgmma" && all_shared;
  settings.int8_shape = find_shape(int8_shapes(), text("int8_tile"));
  settings.wgmma_shape = find_shape(wgmma_shapes(), text("wgmma_tile"));
  if (text("cpu_share") != "auto") {
    settings.cpu_share = number("cpu_share");
  }
  settings.forced_misses = number("forced_misses");
  return settings;
}

}  // namespace kamerton::cuda
