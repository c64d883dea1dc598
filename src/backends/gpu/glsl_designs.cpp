#include "backends/gpu/glsl_designs.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "backends/gpu/kernels/shared.h"
#include "backends/gpu/layout.h"
#include "base/arithmetic.h"

namespace kamerton::gpu {
namespace {

/// All of a product's work-groups should be on the device at once, with equal shares of a row.
int count_slices(const Traits& device, const Settings& settings, int rows, int bursts) {
  const int panel = settings.panel_rows;
  const int groups_per_unit = divide_up(divide_up(rows, panel), device.compute_units);
  const int lanes = std::min({settings.device_lanes / device.compute_units / groups_per_unit,
                              static_cast<int>(device.largest_work_group), int{most_vector_lanes}});
  const int turns = divide_up(bursts, std::clamp(lanes / panel, int{few_tokens}, 32));
  return round_up(std::max(divide_up(bursts, turns), int{few_tokens}),
                  std::max(device.subgroup_sizes[0] / panel, 1));
}

std::optional<Design> design_dots(const Traits& device, const Settings& settings,
                                  const Matrix& matrix, int tokens) {
  if (settings.vector_kernel != VectorKernel::dots || !format_info(matrix.format).quantized) {
    return std::nullopt;
  }
  const int runs = matrix.width / run_weights;
  int burst = std::gcd(runs, 4);
  const int slices = count_slices(device, settings, matrix.pieces.front().rows, runs / burst);
  Design design =
      vector_design(matrix.format, settings, tokens, slices, {"matvec_dots.glsl"}, "matvec_dots");
  design.recipe.macros.emplace("BURST", burst);
  design.name += fmt::format(" with bursts of {}", burst);
  return design;
}

/// The macros of matmul_matrices.glsl.
struct Tiling {
  int rows = 0;
  int tokens = 0;
  int row_teams = 1;
  int token_teams = 1;
  int depth_teams = 1;
  int step_runs = 1;
  int stages = 2;
  int ahead = 2;

  [[nodiscard]] std::size_t line_bytes() const {
    return std::size_t{16} * (rows + tokens) * (4 * stages * step_runs + 1);
  }
};

Tiling choose_tiling(const Traits& device, [[maybe_unused]] const Matrix& matrix, int tokens) {
  // A subgroup's side of the tile, which leaves a lane at most 128 sums.
  // A CPU takes minutes to compile that many.
  const int side = !device.is_gpu ? 16 : device.subgroup_sizes[0] >= 32 ? 64 : 32;
  Tiling tiling{.rows = device.is_gpu ? 128 : 32, .tokens = tokens};
  tiling.token_teams = divide_up(tokens, side);
  tiling.row_teams = tokens > side ? tiling.rows / side : 4;
  if (tiling.line_bytes() + 8 * std::size_t{128} > device.local_bytes) {
    tiling.stages = 1;
  }
  return tiling;
}

Recipe rounder_for(const Traits& device, int width) {
  const int lanes = std::min<int>(width > 2048 ? 256 : 128, device.largest_work_group);
  return {{"round_rows.glsl"},
          {{"LANES", lanes}, {"OWN_QUADS", std::bit_ceil<unsigned>(divide_up(width / 4, lanes))}}};
}

/// Wider floats keep their precision: a router's, for one, decides which experts run.
std::optional<Design> design_matrices(const Traits& device, const Settings& settings,
                                      const Matrix& matrix, int tokens) {
  const FormatInfo& format = format_info(matrix.format);
  if (settings.prompt_kernel != PromptKernel::matrices ||
      !(format.quantized || matrix.format == WeightFormat::f16)) {
    return std::nullopt;
  }
  const Tiling tiling = choose_tiling(device, matrix, tokens);
  Design design{.recipe = product_recipe(matrix.format, settings, {"matmul_matrices.glsl"}),
                .function = "matmul_matrices",
                .group_rows = tiling.rows,
                .group_tokens = tiling.tokens,
                .rounder = rounder_for(device, matrix.width),
                .name = fmt::format("the matrices kernel for {} ({} rows by {} tokens by {} runs)",
                                    format.name, tiling.rows, tokens, tiling.step_runs)};
  use_matrices(design.recipe, device);
  design.recipe.macros.insert({{"ROWS", tiling.rows},
                               {"TOKENS", tiling.tokens},
                               {"ROW_TEAMS", tiling.row_teams},
                               {"TOKEN_TEAMS", tiling.token_teams},
                               {"DEPTH_TEAMS", tiling.depth_teams},
                               {"STEP_RUNS", tiling.step_runs},
                               {"STAGES", tiling.stages},
                               {"AHEAD", tiling.ahead},
                               {"ON_CPU", !device.is_gpu},
                               {"SKIPS_EMPTY", tokens <= tile_tokens}});
  return design;
}

}  // namespace

std::optional<Design> design_in_glsl(const Traits& device, const Settings& settings,
                                     const Matrix& matrix, int tile_size) {
  return tile_size <= few_tokens ? design_dots(device, settings, matrix, tile_size)
                                 : design_matrices(device, settings, matrix, tile_size);
}

}  // namespace kamerton::gpu
