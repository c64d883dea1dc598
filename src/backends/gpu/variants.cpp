#include "backends/gpu/variants.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <optional>

#include "backends/gpu/fallback.h"
#include "backends/gpu/glsl_designs.h"
#include "backends/gpu/group_size.h"
#include "backends/gpu/known_answer.h"
#include "backends/gpu/layout.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton::gpu {
namespace {

class Designer {
 public:
  Designer(const Resources& resources, const Matrix& matrix, int tile_size, int most_lanes)
      : traits_(resources.context().traits()),
        settings_(resources.settings()),
        matrix_(matrix),
        layout_(layout_of(matrix.format)),
        tile_size_(tile_size),
        most_lanes_(most_lanes) {}

  [[nodiscard]] Design portable() const {
    if (tile_size_ > few_tokens) {
      return tiled({"matmul.cl"}, "matmul");
    }
    const auto runs_ahead =
        std::bit_floor<unsigned>(divide_up(settings_.words_ahead, layout_.run_words()));
    Design design = sliced({"slices.cl", "matvec.cl"}, "matvec");
    design.recipe.macros.insert({{"RUNS_AHEAD", runs_ahead}, {"STAGED_QUADS", staged_quads()}});
    return design;
  }

  [[nodiscard]] std::optional<Design> variant() const {
    if (traits_.language == Language::glsl) {
      return design_in_glsl(traits_, settings_, matrix_, tile_size_);
    }
    std::optional<Design> design = tile_size_ > few_tokens ? rounded() : with_subgroups();
    if (design) {
      design->recipe.language_version = traits_.language_version;
    }
    return design;
  }

 private:
  /// As many as fill the device, so a matrix of few rows gets more. They decide the order of the
  /// sums, so they are the same for every tile size.
  [[nodiscard]] int slices() const {
    const Matrix::Piece& piece = matrix_.pieces.front();
    const int wanted =
        std::min({settings_.device_lanes / piece.rows, matrix_.width / run_weights, 32});
    return static_cast<int>(std::bit_floor<unsigned>(
        std::min(std::max(wanted, int{few_tokens}), most_lanes_ / settings_.panel_rows)));
  }

  /// A work-group that has a compute unit to itself idles between chunks of the input, so it takes
  /// longer ones.
  [[nodiscard]] int staged_quads() const {
    constexpr int usual = 1024;
    constexpr std::size_t room_for_twice = std::size_t{44} << 10U;
    const bool alone =
        slices() * settings_.panel_rows * traits_.compute_units >= settings_.device_lanes;
    const bool longer = traits_.is_gpu && alone && matrix_.width * tile_size_ > 4 * usual &&
                        traits_.local_bytes >= room_for_twice;
    return longer ? 2 * usual : usual;
  }

  [[nodiscard]] Design tiled(std::initializer_list<std::string_view> files,
                             const char* function) const {
    return {.recipe = product_recipe(matrix_.format, settings_, files),
            .function = function,
            .group_rows = tile_rows,
            .group_tokens = tile_tokens,
            .name = fmt::format("the {} kernel for {}", name_of(settings_.prompt_kernel),
                                format_info(matrix_.format).name)};
  }

  [[nodiscard]] Design sliced(std::initializer_list<std::string_view> files,
                              const char* function) const {
    return vector_design(matrix_.format, settings_, tile_size_, slices(), files, function);
  }

  [[nodiscard]] std::optional<Design> with_subgroups() const {
    const VectorKernel kind = settings_.vector_kernel;
    if (kind == VectorKernel::portable) {
      return std::nullopt;
    }
    const bool images = kind == VectorKernel::images && layout_.load_words(settings_) == 4;
    Design design =
        sliced({"slices.cl", "subgroups.cl", "matvec_subgroups.cl"}, "matvec_subgroups");
    design.reads_image = images;
    design.recipe.macros.insert({{"SUBGROUP", settings_.subgroup_size},
                                 {"IMAGES", images},
                                 {"BLOCK_READS", kind == VectorKernel::block_reads}});
    return design;
  }

  /// Wider floats keep their precision: a router's, for one, decides which experts run.
  [[nodiscard]] std::optional<Design> rounded() const {
    const bool quantized = format_info(matrix_.format).quantized;
    if (!quantized && matrix_.format != WeightFormat::f16) {
      return std::nullopt;
    }
    switch (settings_.prompt_kernel) {
      case PromptKernel::bytes:
        return quantized ? std::optional(by_runs("matmul_bytes.cl")) : std::nullopt;
      case PromptKernel::halves:
        return by_runs("matmul_halves.cl");
      case PromptKernel::xmx8:
        return by_rows("matmul_xmx.cl", "matmul_xmx", 8);
      case PromptKernel::xmx16:
        return by_rows("matmul_xmx.cl", "matmul_xmx", 16);
      case PromptKernel::images:
        // Only quantised weights have the bound that its sums need.
        return quantized ? through_images() : by_runs("matmul_halves.cl");
      default:
        return std::nullopt;
    }
  }

  /// A kernel that rounds each run of its input itself.
  [[nodiscard]] Design by_runs(std::string_view arithmetic) const {
    Design design =
        tiled({"unrolling.cl", "rounding.cl", arithmetic, "matmul_rounded.cl"}, "matmul_rounded");
    design.recipe.macros.emplace("ON_CPU", !traits_.is_gpu);
    return design;
  }

  /// A kernel whose input is rounded beforehand.
  [[nodiscard]] Design by_rows(std::string_view file, const char* function, int subgroup) const {
    Design design = tiled({"subgroups.cl", "unrolling.cl", "rounded_rows.cl", file}, function);
    design.recipe.macros.insert({{"SUBGROUP", subgroup}, {"ON_CPU", !traits_.is_gpu}});
    design.rounder = Recipe{{"round_rows.cl"}};
    return design;
  }

  [[nodiscard]] Design through_images() const {
    constexpr int full_wave = 128;
    const bool adreno = traits_.has("cl_qcom_reqd_sub_group_size");
    Design design = by_rows("matmul_images.cl", "matmul_images", adreno ? full_wave : 0);
    design.group_rows = 64;
    design.recipe.macros.emplace("GROUP_ROWS", design.group_rows);
    design.reads_rounded_image = true;
    return design;
  }

  const Traits& traits_;
  const Settings& settings_;
  const Matrix& matrix_;
  Layout layout_;
  int tile_size_;
  int most_lanes_;
};

/// Tells apart the programs that a design can stand for.
std::string key_of(const Design& design) {
  return fmt::format("{} {} {}", design.function, design.recipe.macros,
                     design.rounder.value_or(Recipe()).macros);
}

/// Builds the kernels of one matrix, with work-groups of at most so many lanes.
class Builder {
 public:
  Builder(Resources& resources, const MatrixParts& parts, const Matrix& matrix, int most_lanes)
      : resources_(resources), parts_(parts), matrix_(matrix), most_lanes_(most_lanes) {}

  /// Throws GroupSizeError.
  [[nodiscard]] ProductKernels build_all(std::span<const int> tile_sizes) const {
    ProductKernels kernels;
    for (const int size : tile_sizes) {
      if (std::optional<ProductKernel> kernel = variant(size)) {
        kernels.emplace(size, std::move(*kernel));
      }
    }
    if (kernels.size() < tile_sizes.size()) {
      for (const int size : tile_sizes) {
        kernels.insert_or_assign(size, portable(size));
      }
    }
    return kernels;
  }

 private:
  [[nodiscard]] ProductKernel portable(int tile_size) const {
    return build(Designer(resources_, matrix_, tile_size, most_lanes_).portable());
  }

  /// Empty if the settings ask for none, or if it does not compile or is wrong.
  [[nodiscard]] std::optional<ProductKernel> variant(int tile_size) const {
    const std::optional<Design> design =
        Designer(resources_, matrix_, tile_size, most_lanes_).variant();
    if (!design) {
      return std::nullopt;
    }
    std::optional<ProductKernel> kernel;
    const bool usable = try_variant(
        resources_, design->name, key_of(*design), [&] { kernel.emplace(build(*design)); },
        [&] { check_known_answer(resources_, kernel.value(), parts_, matrix_, tile_size); });
    return usable ? std::move(kernel) : std::nullopt;
  }

  [[nodiscard]] ProductKernel build(const Design& design) const {
    ProductKernel built{resources_.kernel(design.recipe, design.function), design.group_rows,
                        design.group_tokens, design.reads_image};
    if (design.rounder) {
      built.rounder = resources_.kernel(*design.rounder, "round_rows");
    }
    if (design.reads_rounded_image) {
      built.rounded_image.emplace(resources_.context());
    }
    return built;
  }

  Resources& resources_;
  const MatrixParts& parts_;
  const Matrix& matrix_;
  int most_lanes_;
};

}  // namespace

ProductKernels choose_kernels(Resources& resources, const MatrixParts& parts, const Matrix& matrix,
                              std::span<const int> tile_sizes) {
  auto lanes = static_cast<int>(
      std::min<std::size_t>(resources.context().traits().largest_work_group, most_vector_lanes));
  while (true) {
    try {
      return Builder(resources, parts, matrix, lanes).build_all(tile_sizes);
    } catch (const GroupSizeError& error) {
      log::debug("{}", error.cause());
      KAMERTON_ASSERT(error.most_lanes() < lanes);
      lanes = error.most_lanes();
    }
  }
}

}  // namespace kamerton::gpu
