#include "backends/cuda/linear.h"

#include <algorithm>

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

/// How many rows cuBLAS takes at once. Any format but f16 is expanded first, a slab at a time.
int slab_rows(const Matrix& matrix) {
  const auto rows = static_cast<int>(expanded_slab_bytes / 2 / padded_width(matrix.columns));
  return matrix.format == WeightFormat::f16 ? matrix.rows
                                            : std::min(matrix.rows, round_up(rows + 1, 256));
}

void multiply_with_blas(const Context& context, const Input& input, const Product& product,
                        int tokens) {
  const Workspace& workspace = context.workspace;
  Operand operand{workspace.operand, workspace.token_scales, tokens};
  if (context.settings.gemm != Gemm::cublas) {
    operand.scale_per_largest = 1 / largest_summed_half;
  }
  prepare_operand(context.stream, input, {}, OperandLayout::plain, operand);

  // Products that are only stored are finished in place.
  const RawProducts raw =
      product.epilogue == Epilogue::store
          ? RawProducts{product.output + product.parts[0].first_output, product.output_width}
          : RawProducts{workspace.raw, product.rows()};
  const int width = padded_width(input.width);
  float* output = raw.values;
  for (const Part& part : parts_of(product)) {
    const Matrix& matrix = part.matrix;
    for (int first = 0; first < matrix.rows; first += slab_rows(matrix)) {
      Halves weights{matrix.data, std::min(slab_rows(matrix), matrix.rows - first), width};
      if (matrix.format != WeightFormat::f16) {
        expand_to_halves(context.stream, matrix, {first, weights.rows}, workspace.expanded);
        weights.data = workspace.expanded;
      }
      const Halves inputs{operand.data, tokens, width};
      if (context.settings.gemm == Gemm::half2) {
        multiply_half2(context.stream, weights, inputs, {output, raw.stride});
      } else {
        context.blas->multiply(weights, inputs, {output, raw.stride});
      }
      output += weights.rows;
    }
  }
  finish_products(context.stream, raw, operand.token_scales, tokens, product);
}

/// The deferred sums, if adding them to this input is all that they need. Otherwise finishes them.
RawProducts take_addends(const Context& context, const Input& input) {
  if (context.deferred) {
    const auto [raw, product, tokens] = *context.deferred;
    if (product.epilogue == Epilogue::add && product.output == input.rows &&
        product.parts[0].bias == nullptr) {
      context.deferred.reset();
      return raw;
    }
  }
  context.finish_deferred();
  return {};
}

void multiply_batch(const Context& context, const Input& input, const Product& product,
                    int tokens) {
  const Hardware& hardware = context.settings.hardware;
  const Operand operand{context.workspace.operand, context.workspace.token_scales, tokens};
  const auto [layout, shape, splits] = choose_tiling(context.settings, product, tokens);
  prepare_operand(context.stream, input, take_addends(context, input), layout, operand);
  if (layout == OperandLayout::int8) {
    multiply_int8(context.stream, hardware, shape, operand, product);
  } else if (splits == 1) {
    multiply_wgmma(context.stream, hardware, shape, splits, operand, product);
  } else {
    const RawProducts raw{context.workspace.splits, product.rows(), splits};
    multiply_wgmma(context.stream, hardware, shape, splits, operand, unfinished(product, raw));
    context.deferred = {raw, product, tokens};
  }
}

void multiply(const Context& context, const Input& input, const Product& product, int tokens) {
  const Settings& settings = context.settings;
  const Matrix& matrix = product.parts[0].matrix;
  const bool blas = uses_blas(settings, matrix, tokens);
  if (!blas && matrix.quantized() && tokens > 1) {
    multiply_batch(context, input, product, tokens);
    return;
  }
  context.finish_deferred();
  if (blas) {
    multiply_with_blas(context, input, product, tokens);
  } else if (matrix.quantized()) {
    multiply_vector(context.stream, settings.hardware, settings.matvec, input, product,
                    context.lookahead);
  } else {
    multiply_floats(context.stream, input, tokens, product);
  }
}

}  // namespace

Linear::Linear(const LinearOp& op, std::span<float* const> activations, Arena& arena) {
  input_.rows = activations[op.input];
  input_.width = static_cast<int>(op.projections.front().weights.columns());
  if (op.norm) {
    input_.norm_weight = arena.constant(op.norm->weight);
    input_.epsilon = op.norm->epsilon;
  }
  product_.epilogue = op.epilogue;
  product_.nonlinearity = op.nonlinearity;
  product_.output = activations[op.output];
  for (const Projection& projection : op.projections) {
    const int first_output = product_.gated() ? 0 : product_.rows();
    const Matrix matrix = arena.matrix(projection.weights);
    product_.parts[product_.part_count++] = {matrix, arena.constant(projection.bias), first_output};
    product_.output_width = first_output + matrix.rows;
  }
}

void Linear::reserve(WorkspaceSize& size, const Settings& settings, int most_tokens) const {
  size.operand_bytes = std::max(size.operand_bytes, Operand::bytes(most_tokens, input_.width));
  if (settings.prefill == PrefillKernel::wgmma && most_tokens > 1) {
    size.split_floats = split_floats(settings.hardware);
  }
  bool needs_raw = product_.gated() && !fusable(product_);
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

void Linear::enqueue(const Context& context, int tokens) const {
  for_each_launch(context, product_, tokens,
                  [&](const Product& product) { multiply(context, input_, product, tokens); });
}

}  // namespace kamerton::cuda
