#include "backends/gpu/variants.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <optional>

#include "backends/gpu/glsl_designs.h"
#include "backends/gpu/known_answer.h"
#include "backends/gpu/layout.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton::gpu {
namespace {

class Designer {
 public:
  Designer(const Resources& resources, const Matrix& matrix, int tile_size)
      : traits_(resources.context().traits()),
        settings_(resources.settings()),
        matrix_(matrix),
        layout_(layout_of(matrix.format)),
        tile_size_(tile_size) {}

  [[nodiscard]] Design portable() const {
    if (tile_size_ > few_tokens) {
      return tiled({"matmul.cl"}, "matmul");
    }
    const auto runs_ahead =
        std::bit_floor<unsigned>(divide_up(settings_.words_ahead, layout_.run_words()));
    Design design = sliced({"matvec.cl"}, "matvec");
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
  /// As many as fill the device, so a matrix of few rows gets more. Each token needs one to finish
  /// it. They decide the order of the sums, so they are the same for every tile size.
  [[nodiscard]] int slices() const {
    constexpr int fewest = 4;
    const Matrix::Piece& piece = matrix_.pieces.front();
    const auto lanes =
        static_cast<int>(std::min<std::size_t>(traits_.largest_work_group, most_vector_lanes));
    const int wanted = std::min({settings_.device_lanes / piece.rows, lanes / settings_.panel_rows,
                                 matrix_.width / run_weights, 32});
    return static_cast<int>(std::bit_floor<unsigned>(std::max(wanted, fewest)));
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
    Design design = sliced({"subgroups.cl", "matvec_subgroups.cl"}, "matvec_subgroups");
    design.reads_image = images;
    design.recipe.macros.insert({{"SUBGROUP", settings_.subgroup_size},
                                 {"IMAGES", images},
                                 {"BLOCK_READS", kind == VectorKernel::block_reads}});
    return design;
  }

  /// Wider floats keep their precision: a router's, for one, decides which experts run.
  [[nodiscard]] std::optional<Design> rounded() const {
    const PromptKernel kind = settings_.prompt_kernel;
    const bool narrow = format_info(matrix_.format).quantized ||
                        (matrix_.format == WeightFormat::f16 && kind != PromptKernel::bytes);
    if (kind == PromptKernel::floats || !narrow) {
      return std::nullopt;
    }
    const std::string_view arithmetic = kind == PromptKernel::bytes    ? "matmul_bytes.cl"
                                        : kind == PromptKernel::halves ? "matmul_halves.cl"
                                                                       : "matmul_xmx.cl";
    const int subgroup = kind == PromptKernel::xmx8 ? 8 : kind == PromptKernel::xmx16 ? 16 : 0;
    Design design =
        tiled({"subgroups.cl", "rounding.cl", arithmetic, "matmul_rounded.cl"}, "matmul_rounded");
    design.recipe.macros.insert({{"SUBGROUP", subgroup}, {"ON_CPU", !traits_.is_gpu}});
    return design;
  }

  const Traits& traits_;
  const Settings& settings_;
  const Matrix& matrix_;
  Layout layout_;
  int tile_size_;
};

/// Builds the kernels of one matrix.
class Builder {
 public:
  Builder(Resources& resources, const MatrixParts& parts, const Matrix& matrix)
      : resources_(resources), parts_(parts), matrix_(matrix) {}

  [[nodiscard]] ProductKernel portable(int tile_size) const {
    return build(Designer(resources_, matrix_, tile_size).portable());
  }

  /// Empty if the settings ask for none, or if it does not compile or is wrong.
  [[nodiscard]] std::optional<ProductKernel> variant(int tile_size) const {
    const std::optional<Design> design = Designer(resources_, matrix_, tile_size).variant();
    if (!design) {
      return std::nullopt;
    }
    std::optional<bool>& right = resources_.verdict(design->name);
    const auto reject = [&](std::string_view reason) {
      log::warning("{} falls back to the portable one: {}", design->name, reason);
      right = false;
    };
    try {
      if (right.value_or(true)) {
        ProductKernel kernel = build(*design);
        if (!right) {
          check_known_answer(resources_, kernel, parts_, matrix_, tile_size);
        }
        right = true;
        return kernel;
      }
    } catch (const CompileError& error) {
      reject(error.cause());
    } catch (const DeviceError& error) {
      reject(error.what());
    }
    return std::nullopt;
  }

 private:
  [[nodiscard]] ProductKernel build(const Design& design) const {
    ProductKernel built{resources_.kernel(design.recipe, design.function), design.group_rows,
                        design.group_tokens, design.reads_image};
    if (design.rounder) {
      built.rounder = resources_.kernel(*design.rounder, "round_rows");
    }
    return built;
  }

  Resources& resources_;
  const MatrixParts& parts_;
  const Matrix& matrix_;
};

}  // namespace

ProductKernels choose_kernels(Resources& resources, const MatrixParts& parts, const Matrix& matrix,
                              std::span<const int> tile_sizes) {
  ProductKernels kernels;
  if (resources.queue() == nullptr) {
    return kernels;
  }
  const Builder builder(resources, parts, matrix);
  for (const int size : tile_sizes) {
    if (std::optional<ProductKernel> kernel = builder.variant(size)) {
      kernels.emplace(size, std::move(*kernel));
    }
  }
  if (kernels.size() < tile_sizes.size()) {
    for (const int size : tile_sizes) {
      kernels.insert_or_assign(size, builder.portable(size));
    }
  }
  return kernels;
}

}  // namespace kamerton::gpu
