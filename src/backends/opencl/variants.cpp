#include "backends/opencl/variants.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <optional>

#include "backends/opencl/known_answer.h"
#include "backends/opencl/layout.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton::opencl {
namespace {

/// A product's kernel, before it is compiled.
struct Design {
  Recipe recipe;
  const char* function;
  bool reads_image = false;
};

class Designer {
 public:
  Designer(const Resources& resources, const Matrix& matrix, int tile_size)
      : traits_(resources.context().traits()),
        settings_(resources.settings()),
        matrix_(matrix),
        layout_(layout_of(matrix.format)),
        tile_size_(tile_size) {}

  [[nodiscard]] Design portable() const {
    if (tile_size_ == tile_tokens) {
      return {recipe({"matmul.cl"}), "matmul"};
    }
    const auto runs_ahead =
        std::bit_floor<unsigned>(divide_up(settings_.words_ahead, layout_.run_words()));
    Design design{vector_recipe({"matvec.cl"}), "matvec"};
    design.recipe.macros.insert({{"RUNS_AHEAD", runs_ahead}, {"STAGED_QUADS", staged_quads()}});
    return design;
  }

  [[nodiscard]] std::optional<Design> variant() const {
    std::optional<Design> design = tile_size_ == tile_tokens ? rounded() : with_subgroups();
    if (design) {
      design->recipe.language_version = traits_.language_version;
    }
    return design;
  }

  /// It tells apart the programs of one stage.
  [[nodiscard]] std::string name() const {
    const std::string_view format = format_info(matrix_.format).name;
    return tile_size_ == tile_tokens
               ? fmt::format("the {} kernel for {}", name_of(settings_.prompt_kernel), format)
               : fmt::format("the {} kernel for {} ({} tokens in {} slices)",
                             name_of(settings_.vector_kernel), format, tile_size_, slices());
  }

  [[nodiscard]] int group_rows() const {
    return tile_size_ == tile_tokens ? tile_rows : settings_.panel_rows;
  }

 private:
  /// As many as fill the device, so a matrix of few rows gets more. Each token needs one to finish
  /// it, and the sums of all must fit in local memory.
  [[nodiscard]] int slices() const {
    constexpr int fewest = 4;
    constexpr int most_sums = 2048;
    const Matrix::Piece& piece = matrix_.pieces.front();
    const int lanes =
        std::min(static_cast<int>(traits_.largest_work_group), most_sums / tile_size_);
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

  [[nodiscard]] Recipe recipe(std::initializer_list<std::string_view> files) const {
    Recipe result = weights_recipe(matrix_.format, settings_);
    result.files.emplace_back("product.cl");
    result.files.insert(result.files.end(), files);
    return result;
  }

  [[nodiscard]] Recipe vector_recipe(std::initializer_list<std::string_view> files) const {
    Recipe result = recipe({"slices.cl"});
    result.files.insert(result.files.end(), files);
    result.macros.insert({{"TOKENS", tile_size_}, {"SLICES", slices()}});
    return result;
  }

  [[nodiscard]] std::optional<Design> with_subgroups() const {
    const VectorKernel kind = settings_.vector_kernel;
    if (kind == VectorKernel::portable) {
      return std::nullopt;
    }
    const bool images = kind == VectorKernel::images && layout_.load_words(settings_) == 4;
    Design design{vector_recipe({"subgroups.cl", "matvec_subgroups.cl"}), "matvec_subgroups",
                  images};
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
    Design design{recipe({"subgroups.cl", "rounding.cl", arithmetic, "matmul_rounded.cl"}),
                  "matmul_rounded"};
    design.recipe.macros.insert({{"SUBGROUP", subgroup}, {"ON_CPU", !traits_.is_gpu}});
    return design;
  }

  const Traits& traits_;
  const Settings& settings_;
  const Matrix& matrix_;
  Layout layout_;
  int tile_size_;
};

}  // namespace

ProductKernel choose_kernel(Resources& resources, const MatrixParts& parts, const Matrix& matrix,
                            int tile_size) {
  if (resources.queue() == nullptr) {
    return {};
  }
  const Designer designer(resources, matrix, tile_size);
  const auto build = [&](const Design& design) {
    return ProductKernel{resources.kernel(design.recipe, design.function), designer.group_rows(),
                         design.reads_image};
  };
  if (const std::optional<Design> variant = designer.variant()) {
    std::optional<bool>& right = resources.verdict(designer.name());
    const auto reject = [&](std::string_view reason) {
      log::warning("{} falls back to the portable one: {}", designer.name(), reason);
      right = false;
    };
    try {
      if (right.value_or(true)) {
        ProductKernel kernel = build(*variant);
        if (!right) {
          check_known_answer(resources, kernel, parts, matrix, tile_size);
        }
        right = true;
        return kernel;
      }
    } catch (const CompileError& error) {
      reject(error.cause());
    } catch (const DeviceError& error) {
      reject(error.what());
    }
  }
  return build(designer.portable());
}

}  // namespace kamerton::opencl
