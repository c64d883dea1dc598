#include "backends/gpu/glsl_designs.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>
#include <vector>

#include "backends/gpu/kernels/shared.h"
#include "backends/gpu/layout.h"
#include "base/arithmetic.h"

namespace kamerton::gpu {
namespace {

/// All of a product's work-groups should be on the device at once, with equal shares of a row.
int count_slices(const Traits& device, const Settings& settings, int rows, int bursts, int burst) {
  const int panel = settings.panel_rows;
  const int groups_per_unit = divide_up(divide_up(rows, panel), device.compute_units);
  // Larger groups leave a lane too few registers to ask for its whole burst at once.
  constexpr int most_lanes = 512;
  const int lanes =
      std::min({settings.device_lanes / device.compute_units * 7 / 8 / groups_per_unit,
                static_cast<int>(device.largest_work_group), most_lanes});
  // For the most tokens, since the slices decide the order of the sums. Rounding adds up to three.
  const int slice_bytes = few_tokens * (64 * burst + 4 * panel + 4);
  const int room = static_cast<int>(device.local_bytes) / slice_bytes - 3;
  const int turns =
      divide_up(bursts, std::clamp(lanes / panel, int{few_tokens}, std::min(room, 32)));
  return round_up(std::max(divide_up(bursts, turns), int{few_tokens}),
                  std::max(device.subgroup_sizes[0] / panel, 1));
}

std::optional<Design> design_dots(const Traits& device, const Settings& settings,
                                  const Matrix& matrix, int tokens) {
  if (settings.vector_kernel != VectorKernel::dots || !format_info(matrix.format).quantized) {
    return std::nullopt;
  }
  const int runs = matrix.width / run_weights;
  const int burst = std::gcd(runs, 4);
  const int slices =
      count_slices(device, settings, matrix.pieces.front().rows, runs / burst, burst);
  Design design = vector_design(matrix.format, settings, tokens, slices,
                                {"dots.glsl", "matvec_dots.glsl"}, "matvec_dots");
  design.recipe.macros.emplace("BURST", burst);
  return design;
}

std::optional<Design> design_bytes(const Traits& device, const Settings& settings,
                                   const Matrix& matrix) {
  const FormatInfo& format = format_info(matrix.format);
  if (!format.quantized) {
    return std::nullopt;
  }
  const int rows = device.largest_work_group >= 256 ? 256 : 128;
  Design design{.recipe = product_recipe(matrix.format, settings,
                                         {"unrolling.cl", "dots.glsl", "matmul_dots.glsl"}),
                .function = "matmul_dots",
                .group_rows = rows,
                .group_tokens = tile_tokens,
                .name = fmt::format("the bytes kernel for {}", format.name)};
  design.recipe.macros.insert({{"ROWS", rows}, {"ON_CPU", !device.is_gpu}});
  return design;
}

/// The macros of matmul_matrices.glsl.
struct Tiling {
  int rows = 0;
  int tokens = 0;
  int step_runs = 1;

  [[nodiscard]] int token_teams() const { return divide_up(tokens, int{tile_tokens}); }

  [[nodiscard]] bool fits(const Traits& device) const {
    const int lines = (rows + tokens) * (4 * step_runs + 1);
    const int results = step_runs * device.matrices.value().m * (rows / 4 + 1);
    return std::cmp_less_equal(16 * std::max(lines, results) + 8 * tokens, device.local_bytes) &&
           std::cmp_less_equal(rows * step_runs, device.largest_work_group) &&
           rows % device.subgroup_sizes[0] == 0;
  }
};

/// The best first, as measured on an H100. One of the last two fits any device.
std::vector<Tiling> list_tilings(const Traits& device, const Matrix& matrix, int tokens) {
  const int rows = matrix.pieces.front().rows;
  // For 512 tokens, in rows that the busiest compute unit takes.
  const auto cost = [&](int group_rows) {
    return group_rows * divide_up(4 * divide_up(rows, group_rows), device.compute_units);
  };
  std::vector<Tiling> tilings;
  if (!device.is_gpu) {
    tilings = {{32, tokens, 2}};
  } else if (tokens > tile_tokens) {
    tilings = {{cost(192) < cost(128) ? 192 : 128, tokens, 2}, {128, tokens, 2}, {64, tokens, 2}};
  } else if (matrix.experts > 1) {
    tilings = {{2 * tokens, tokens, 2}};
  } else if (tokens < tile_tokens && rows <= 32 * device.compute_units) {
    // Few tiles must each keep many weights in flight.
    tilings = {{32, tokens, 8}, {64, tokens, 4}};
  } else {
    tilings = {{64, tokens, 4}};
  }
  const int fewer = std::min<int>(tokens, tile_tokens);
  tilings.insert(tilings.end(), {{64, fewer, 2}, {device.is_gpu ? 128 : 32, fewer, 1}});
  return tilings;
}

std::optional<Tiling> choose_tiling(const Traits& device, const Matrix& matrix, int tokens) {
  for (const Tiling& tiling : list_tilings(device, matrix, tokens)) {
    if (tiling.fits(device) && matrix.width % (tiling.step_runs * run_weights) == 0) {
      return tiling;
    }
  }
  return std::nullopt;
}

Recipe rounder_for(const Traits& device, int width) {
  const int lanes = std::min<int>(width > 2048 ? 256 : 128, device.largest_work_group);
  return {{"round_rows.glsl"},
          {{"LANES", lanes}, {"OWN_QUADS", std::bit_ceil<unsigned>(divide_up(width / 4, lanes))}}};
}

/// F32 keeps its precision: a router's, for one, decides which experts run.
std::optional<Design> design_matrices(const Traits& device, const Settings& settings,
                                      const Matrix& matrix, int tokens) {
  const FormatInfo& format = format_info(matrix.format);
  if (settings.prompt_kernel != PromptKernel::matrices || matrix.format == WeightFormat::f32) {
    return std::nullopt;
  }
  const std::optional<Tiling> chosen = choose_tiling(device, matrix, tokens);
  if (!chosen) {
    return std::nullopt;
  }
  const Tiling& tiling = *chosen;
  Design design{
      .recipe = product_recipe(matrix.format, settings, {"unrolling.cl", "matmul_matrices.glsl"}),
      .function = "matmul_matrices",
      .group_rows = tiling.rows,
      .group_tokens = tiling.tokens,
      .rounder = rounder_for(device, matrix.width),
      .name = fmt::format("the matrices kernel for {} ({} rows by {} tokens by {} runs)",
                          format.name, tiling.rows, tiling.tokens, tiling.step_runs)};
  use_matrices(design.recipe, device);
  design.recipe.macros.insert({{"ROWS", tiling.rows},
                               {"TOKENS", tiling.tokens},
                               {"TOKEN_TEAMS", tiling.token_teams()},
                               {"STEP_RUNS", tiling.step_runs},
                               {"ON_CPU", !device.is_gpu},
                               {"SKIPS_EMPTY", matrix.experts > 1}});
  return design;
}

}  // namespace

std::optional<Design> design_in_glsl(const Traits& device, const Settings& settings,
                                     const Matrix& matrix, int tile_size) {
  if (tile_size <= few_tokens) {
    return design_dots(device, settings, matrix, tile_size);
  }
  std::optional<Design> design = settings.prompt_kernel == PromptKernel::bytes
                                     ? design_bytes(device, settings, matrix)
                                     : design_matrices(device, settings, matrix, tile_size);
  const bool narrow = matrix.experts == 1 && matrix.pieces.front().rows <= 5 * tile_rows;
  if (design || !narrow) {
    return design;
  }
  const int slices =
      std::min(16, static_cast<int>(device.largest_work_group) / settings.panel_rows);
  design = vector_design(matrix.format, settings, 8, slices, {"slices.cl", "matmul_narrow.cl"},
                         "matmul_narrow");
  design->name = fmt::format("the narrow kernel for {}", format_info(matrix.format).name);
  return design;
}

}  // namespace kamerton::gpu
