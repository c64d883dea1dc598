#include "backends/cuda/linear.h"

#include <algorithm>
#include <vector>

#include "backends/cuda/kernels/bridge.h"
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

/// How many rows cuBLAS takes at once. Any format but f16 is expanded first, a slab at a time.
int slab_rows(const Matrix& matrix) {
  const auto rows = static_cast<int>(expanded_slab_bytes / 2 / padded_width(matrix.columns));
  return matrix.format == WeightFormat::f16 ? matrix.rows
                                            : std::min(matrix.rows, round_up(rows + 1, 256));
}

/// Converts the input, and in the same pass does as much of the deferred work as leads to it.
void prepare_halves(const Context& context, const Input& input, bool spent,
                    const Operand& operand) {
  auto& [sums, norm] = context.deferred;
  if (input.norm_weight != nullptr || !suits_bridge(input.width) ||
      (norm && norm->layer.output != input.rows)) {
    context.finish_deferred();
  }
  const float* source = norm ? norm->layer.input : input.rows;
  if (sums && (sums->token_scales == nullptr || sums->product.output != source ||
               sums->product.gated() || sums->product.epilogue == Epilogue::store)) {
    context.finish_sums();
  }
  if (!sums && !norm) {
    prepare_operand(context.stream, input, {}, OperandLayout::plain, operand);
    return;
  }
  Bridge bridge{.width = input.width, .operand = operand};
  if (sums) {
    bridge.raw = sums->raw;
    bridge.product = sums->product;
    bridge.stores_product = norm || !spent;
  }
  if (norm) {
    bridge.norm = norm->layer;
    bridge.stores_norm = !spent;
  }
  context.deferred = {};
  cross_bridge(context.stream, bridge);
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

void multiply_with_blas(const Context& context, const Input& input, bool spent,
                        const Product& product, int tokens) {
  const Workspace& workspace = context.workspace;
  Operand operand{workspace.operand, workspace.token_scales, tokens};
  if (context.settings.gemm != Gemm::cublas) {
    operand.scale_per_largest = 1 / largest_summed_half;
  }
  prepare_halves(context, input, spent, operand);

  // Products that are only stored or activated are finished in place.
  const RawProducts raw =
      product.epilogue == Epilogue::store || product.epilogue == Epilogue::activate
          ? RawProducts{product.output + product.parts[0].first_output, product.output_width}
          : RawProducts{workspace.raw, product.rows()};
  const int width = padded_width(input.width);
  float* output = raw.values;
  for (const Matrix& matrix : join_matrices(product)) {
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
  context.deferred.sums = {raw, product, tokens, operand.token_scales};
}

/// The deferred sums, if adding them to this input is all that they need. Otherwise finishes them.
RawProducts take_addends(const Context& context, const Input& input) {
  if (context.deferred.sums && !context.deferred.norm) {
    const auto [raw, product, tokens, token_scales] = *context.deferred.sums;
    if (token_scales == nullptr && product.epilogue == Epilogue::add &&
        product.output == input.rows && product.parts[0].bias == nullptr) {
      context.deferred.sums.reset();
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
    context.deferred.sums = {raw, product, tokens};
  }
}

void multiply(const Context& context, const Input& input, const Product& product, int tokens) {
  const Settings& settings = context.settings;
  const Matrix& matrix = product.parts[0].matrix;
  if (uses_blas(settings, matrix, tokens)) {
    multiply_with_blas(context, input, false, product, tokens);
    return;
  }
  if (matrix.quantized() &&
      (tokens > 1 || !matvec_holds(input.width, settings.hardware.block_shared_bytes))) {
    multiply_batch(context, input, product, tokens);
    return;
  }
  context.finish_deferred();
  if (matrix.quantized()) {
    multiply_vector(context.stream, settings.hardware, settings.matvec, input, product,
                    context.lookahead);
  } else {
    multiply_floats(context.stream, input, tokens, product);
  }
}

}  // namespace

Linear::Linear(const LinearOp& op, std::span<float* const> activations, bool spent_input,
               Arena& arena)
    : spent_input_(spent_input) {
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
    product_.parts[product_.part_count++] = {matrix, nullptr, first_output};
    product_.output_width = first_output + matrix.rows;
  }
  // Biases come after all the matrices, so that those can be joined.
  for (int index = 0; index < product_.part_count; ++index) {
    product_.parts[index].bias = arena.constant(op.projections[index].bias);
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
  if (std::ranges::all_of(parts_of(product_), [&](const Part& part) {
        return uses_blas(context.settings, part.matrix, tokens);
      })) {
    multiply_with_blas(context, input_, spent_input_, product_, tokens);
    return;
  }
  for_each_launch(context, product_, tokens,
                  [&](const Product& product) { multiply(context, input_, product, tokens); });
}

}  // namespace kamerton::cuda
