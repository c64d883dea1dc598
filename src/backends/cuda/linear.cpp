#include "backends/cuda/linear.h"

#include <algorithm>
#include <vector>

#include "backends/cuda/kernels/matvec_plan.h"
#include "backends/cuda/launches.h"
#include "backends/cuda/tiling.h"

namespace kamerton::cuda {
namespace {

/// Up to here, float weights are cheaper to read again from L2 than to hand to cuBLAS.
constexpr int few_float_tokens = 4;
constexpr std::size_t expanded_slab_bytes = std::size_t{64} << 20;

bool uses_blas(const Settings& settings, const Matrix& matrix, int tokens) {
  return matrix.quantized()
             ? settings.prefill == PrefillKernel::blas && tokens >= settings.prefill_from
             : tokens > few_float_tokens && (settings.gemm == Gemm::half2 || Blas::installed());
}

bool uses_blas(const Lowering& lowering, const Matrix& matrix) {
  return !lowering.shape.decodes && uses_blas(lowering.settings, matrix, lowering.rows);
}

/// The most that any of the launches which a product may be cut into needs for few rows.
std::size_t most_partial_floats(const Settings& settings, const Input& input,
                                const Product& whole) {
  std::size_t most = 0;
  for (int first = 0; first < whole.part_count; ++first) {
    Product some;
    for (const Part& part : parts_of(whole).subspan(first)) {
      if (!part.matrix.quantized()) {
        break;
      }
      some.parts[some.part_count++] = part;
      some.epilogue =
          some.part_count == whole.part_count && fusable(whole) ? whole.epilogue : Epilogue::store;
      most =
          std::max(most, few_rows_partial_floats(settings.hardware, settings.matvec, input, some));
    }
  }
  return most;
}

/// How many rows cuBLAS takes at once. Any format but f16 is expanded first, a slab at a time.
int slab_rows(const Matrix& matrix) {
  const auto rows = static_cast<int>(expanded_slab_bytes / 2 / padded_width(matrix.columns));
  return matrix.format == WeightFormat::f16 ? matrix.rows
                                            : std::min(matrix.rows, round_up(rows + 1, 256));
}

/// Makes one matrix of parts whose halves follow each other in memory, which is quicker to
/// multiply.
std::vector<Matrix> join_matrices(const Product& product) {
  std::vector<Matrix> matrices;
  for (const Part& part : parts_of(product)) {
    if (!matrices.empty() && part.matrix.format == WeightFormat::f16 &&
        matrices.back().format == WeightFormat::f16 &&
        matrices.back().data + stored_bytes(matrices.back()) == part.matrix.data) {
      matrices.back().rows += part.matrix.rows;
    } else {
      matrices.push_back(part.matrix);
    }
  }
  return matrices;
}

void enqueue_blas_products(const Context& context, std::span<const Matrix> matrices,
                           const Halves& inputs, RawProducts raw) {
  for (const Matrix& matrix : matrices) {
    for (int first = 0; first < matrix.rows; first += slab_rows(matrix)) {
      Halves weights{matrix.data, std::min(slab_rows(matrix), matrix.rows - first),
                     padded_width(matrix.columns)};
      if (matrix.format != WeightFormat::f16) {
        expand_to_halves(context.stream, matrix, {first, weights.rows}, context.workspace.expanded);
        weights.data = context.workspace.expanded;
      }
      if (context.settings.gemm == Gemm::half2) {
        multiply_half2(context.stream, weights, inputs, {raw.values, raw.stride});
      } else {
        context.blas->multiply(weights, inputs, {raw.values, raw.stride});
      }
      raw.values += weights.rows;
    }
  }
}

void multiply_with_blas(const Lowering& lowering, const Input& input, bool spent,
                        const Product& product) {
  const Workspace& workspace = lowering.workspace;
  Operand operand{workspace.operand, workspace.token_scales, lowering.rows};
  if (lowering.settings.gemm != Gemm::cublas) {
    operand.scale_per_largest = 1 / largest_summed_half;
  }
  // Products that are only stored or activated are finished in place.
  const RawProducts raw =
      product.epilogue == Epilogue::store || product.epilogue == Epilogue::activate
          ? RawProducts{product.output + product.parts[0].first_output, product.output_width}
          : RawProducts{workspace.raw, product.rows()};
  const Halves inputs{operand.data, operand.tokens, padded_width(input.width)};
  lowering.add(PrepareOperand{input, OperandLayout::plain, operand, spent});
  lowering.add([=, matrices = join_matrices(product)](const Context& context) {
    enqueue_blas_products(context, matrices, inputs, raw);
  });
  lowering.add(FinishSums{raw, product, operand.tokens, operand.token_scales});
}

void multiply_batch(const Lowering& lowering, const Input& input, const Product& product) {
  const Workspace& workspace = lowering.workspace;
  const Operand operand{workspace.operand, workspace.token_scales, lowering.rows};
  const Tiling tiling = choose_tiling(lowering.settings, product, lowering.rows_to_tile());
  const RawProducts raw{workspace.splits, product.rows(), tiling.splits};
  lowering.add(PrepareOperand{input, tiling.layout, operand});
  lowering.add(
      [=, own = raw.splits > 1 ? unfinished(product, raw) : product](const Context& context) {
        multiply_tiled(context.stream, context.settings.hardware, tiling, operand, own);
      });
  if (raw.splits > 1) {
    lowering.add(FinishSums{raw, product, operand.tokens});
  }
}

/// Whether the kernels of decode take the matrix.
bool multiplies_rows(const Lowering& lowering, const Matrix& matrix) {
  return matrix.quantized() && (lowering.rows == 1 || lowering.shape.decodes) &&
         matvec_holds(matrix.columns, lowering.settings.hardware.block_shared_bytes);
}

void multiply(const Lowering& lowering, const Input& input, const Product& product) {
  const int tokens = lowering.rows;
  const Matrix& matrix = product.parts[0].matrix;
  if (uses_blas(lowering, matrix)) {
    multiply_with_blas(lowering, input, false, product);
  } else if (!matrix.quantized()) {
    lowering.add(
        [=](const Context& context) { multiply_floats(context.stream, input, tokens, product); });
  } else if (multiplies_rows(lowering, matrix)) {
    lowering.add(MultiplyRows{input, product, tokens, lowering.lookahead});
  } else {
    multiply_batch(lowering, input, product);
  }
}

}  // namespace

Linear::Linear(const LinearOp& op, const Program& program, std::span<float* const> activations,
               bool spent_input, Arena& arena)
    : terms_(op.projections, arena), spent_input_(spent_input) {
  input_.rows = activations[op.input];
  input_.width = static_cast<int>(op.projections.front().weights.columns());
  if (op.norm) {
    input_.norm_weight = arena.constant(op.norm->weight);
    input_.epsilon = op.norm->epsilon;
  }
  product_.epilogue = op.epilogue;
  product_.set_nonlinearity(op.nonlinearity);
  product_.output = activations[op.output];
  if (op.factors && activations[op.factors->activation] != nullptr) {
    product_.factors = activations[op.factors->activation] + op.factors->first;
    product_.factor_pitch = program.activations[op.factors->activation].width;
  }
  for (const Projection& projection : op.projections) {
    const int first_output = product_.gated() ? 0 : product_.rows();
    const Matrix matrix = arena.matrix(projection.weights);
    product_.parts[product_.part_count++] = {matrix, nullptr, first_output};
    product_.output_width = first_output + matrix.rows;
  }
  // Biases come after all the matrices, so that those can be joined.
  for (int index = 0; index < product_.part_count; ++index) {
    product_.parts[index].bias = arena.constant(op.projections[index].bias);
  }
}

void Linear::reserve(WorkspaceSize& size, const Settings& settings, int most_tokens) {
  size.operand_bytes = std::max(size.operand_bytes, Operand::bytes(most_tokens, input_.width));
  if (settings.prefill == PrefillKernel::wgmma) {
    size.split_floats = std::max(size.split_floats, split_floats(settings.hardware));
  }
  if (most_tokens > 1) {
    size.split_floats =
        std::max(size.split_floats, most_partial_floats(settings, input_, product_));
  }
  if (!terms_.empty()) {
    terms_.reserve(size, product_, most_tokens);
  }
  bool needs_raw = product_.gated() && (!fusable(product_) || !terms_.empty());
  for (const Part& part : parts_of(product_)) {
    if (uses_blas(settings, part.matrix, most_tokens)) {
      size.blas = settings.gemm != Gemm::half2;
      needs_raw |= product_.gated() || product_.epilogue == Epilogue::add;
      if (part.matrix.format != WeightFormat::f16) {
        const std::size_t row_bytes = padded_width(input_.width) * std::size_t{2};
        size.expanded_bytes = std::max(size.expanded_bytes, slab_rows(part.matrix) * row_bytes);
      }
    }
  }
  if (needs_raw) {
    size.raw_floats =
        std::max(size.raw_floats, static_cast<std::size_t>(most_tokens) * product_.rows());
  }
}

void Linear::lower(const Lowering& lowering) const {
  if (terms_.empty() || !lowering.shape.adapted) {
    lower_weights(lowering, product_);
  } else if (fusable(product_) && multiplies_rows(lowering, product_.parts[0].matrix)) {
    lower_adapted_rows(lowering);
  } else {
    lower_adapted_batch(lowering);
  }
}

void Linear::lower_weights(const Lowering& lowering, const Product& whole) const {
  if (std::ranges::all_of(parts_of(whole),
                          [&](const Part& part) { return uses_blas(lowering, part.matrix); })) {
    multiply_with_blas(lowering, input_, spent_input_, whole);
    return;
  }
  for_each_launch(lowering, whole, lowering.rows,
                  [&](const Product& product) { multiply(lowering, input_, product); });
}

/// The product takes the terms into its own epilogue, so a row without any keeps its bits.
void Linear::lower_adapted_rows(const Lowering& lowering) const {
  if (lowering.rows == 1 && !product_.coded() && terms_.can_fuse()) {
    terms_.lower_fused(lowering, input_, product_);
    return;
  }
  Product product = product_;
  product.addends = lowering.workspace.addends;
  terms_.lower_down(lowering, input_, Addends::stored);
  terms_.lower_up(lowering, Addends::stored,
                  unfinished(product, {lowering.workspace.addends, product.rows()}));
  lowering.add(MultiplyRows{input_, product, lowering.rows, lowering.lookahead});
}

/// The terms are added to the product, and any nonlinearity waits for that.
void Linear::lower_adapted_batch(const Lowering& lowering) const {
  const bool waits = product_.nonlinear();
  const RawProducts raw{product_.gated() ? lowering.workspace.raw : product_.output,
                        product_.rows()};
  Product first = waits ? unfinished(product_, raw) : product_;
  Product last = product_;
  // Biases join the sums at the same point as they do without terms.
  for (int part = 0; waits && fusable(product_) && part < first.part_count; ++part) {
    std::swap(first.parts[part].bias, last.parts[part].bias);
  }
  terms_.lower_down(lowering, input_, Addends::added);
  lower_weights(lowering, first);
  terms_.lower_up(lowering, Addends::added, first);
  if (waits) {
    lowering.add(FinishSums{raw, last, lowering.rows});
  }
}

}  // namespace kamerton::cuda
