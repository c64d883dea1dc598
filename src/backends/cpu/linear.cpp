#include "backends/cpu/linear.h"

#include <algorithm>

#include "base/error.h"

namespace kamerton::cpu {
namespace {

/// Reads the repacked table, so that one tied to the output matrix is in memory once.
class EmbedStep final : public Step {
 public:
  EmbedStep(const EmbedOp& op, const Settings& settings, PackedWeights& weights)
      : op_(op),
        table_(weights.add(op.table)),
        kernels_(settings.kernels.for_format(op.table.format)) {}

  void run(const Context& context) override {
    KAMERTON_ASSERT(std::ssize(context.batch.tokens) == context.rows);
    const Rows output = context.activations[op_.output];
    context.for_each(context.rows, [&](int row, std::byte* /*scratch*/) {
      const Token token = context.batch.tokens[row];
      KAMERTON_ASSERT(token >= 0 && token < table_.rows());
      kernels_.read_row(table_.band(token / band_rows), token % band_rows, output[row]);
      for (float& value : std::span(output[row], output.width)) {
        value *= op_.scale;
      }
    });
  }

 private:
  const EmbedOp& op_;
  const PackedMatrix& table_;
  FormatKernels kernels_;
};

/// Runs in two rounds. The first normalises each input row and converts it for each format. In the
/// second a task is one band by a range of tokens, from the product through to the output.
class LinearStep final : public Step {
 public:
  LinearStep(const LinearOp& op, int max_rows, const Settings& settings, PackedWeights& weights)
      : op_(op),
        settings_(settings),
        columns_(static_cast<int>(op.projections.front().weights.columns())) {
    const std::size_t padded_rows = round_up(max_rows, token_padding);
    int first_output = 0;
    for (const Projection& projection : op.projections) {
      const PackedMatrix& matrix = weights.add(projection.weights);
      parts_.push_back({.matrix = &matrix,
                        .bias = projection.bias,
                        .input = add_input(projection.weights.format, padded_rows),
                        .first_output = first_output});
      first_output += matrix.rows();
      bands_ += matrix.bands();
    }
    if (op.epilogue == Epilogue::gate) {
      bands_ /= 2;
    }
    normalized_ = per_thread().add<float>(columns_);
    kernel_scratch_ = per_thread().add<std::byte>(product_scratch_bytes);
    for (ScratchArray<float>& sums : sums_) {
      sums = per_thread().add<float>(std::min<std::size_t>(padded_rows, settings.task_tokens) *
                                     band_rows);
    }
  }

  void run(const Context& context) override {
    const int rows_per_task = std::clamp(context.rows / context.threads / 4, 1, 8);
    context.for_each(divide_up(context.rows, rows_per_task), [&](int task, std::byte* scratch) {
      const int end = std::min((task + 1) * rows_per_task, context.rows);
      for (int row = task * rows_per_task; row < end; ++row) {
        prepare(context, row, scratch);
      }
    });
    const int tokens = task_tokens(context);
    context.for_each(divide_up(context.rows, tokens) * bands_, [&](int task, std::byte* scratch) {
      const int first_token = task / bands_ * tokens;
      run_band(context, task % bands_, first_token, std::min(tokens, context.rows - first_token),
               scratch);
    });
  }

 private:
  /// The input as one format's kernels read it.
  struct Input {
    WeightFormat format;
    ProductKernel usual;
    ProductKernel large;
    ScratchArray<std::byte> memory;
  };

  struct Part {
    const PackedMatrix* matrix;
    std::span<const float> bias;
    std::size_t input;
    int first_output;
  };

  std::size_t add_input(WeightFormat format, std::size_t padded_rows) {
    const auto found = std::ranges::find(inputs_, format, &Input::format);
    if (found != inputs_.end()) {
      return found - inputs_.begin();
    }
    const Kernels& kernels = settings_.kernels;
    const ProductKernel usual = kernels.for_format(format).product;
    ProductKernel large = kernels.large_product != nullptr ? kernels.large_product(format) : usual;
    if (large.multiply == nullptr) {
      large = usual;
    }
    const std::size_t row_bytes =
        std::max(usual.span_bytes, large.span_bytes) * divide_up(columns_, span_columns);
    inputs_.push_back({format, usual, large, shared().add<std::byte>(row_bytes * padded_rows)});
    return inputs_.size() - 1;
  }

  [[nodiscard]] const ProductKernel& kernel_of(const Input& input, const Context& context) const {
    return context.rows >= settings_.large_tokens ? input.large : input.usual;
  }

  [[nodiscard]] PreparedInput prepared(const Input& input, const Context& context, int row) const {
    const std::size_t span_bytes = kernel_of(input, context).span_bytes;
    const int rows = context.rows >= settings_.large_tokens ? round_up(context.rows, token_padding)
                                                            : context.rows;
    return {input.memory.in(context.shared_scratch) + row * span_bytes, rows * span_bytes};
  }

  /// Tokens are split evenly, and further if that is needed to give each thread a few tasks.
  [[nodiscard]] int task_tokens(const Context& context) const {
    constexpr int fewest_tokens = 96;
    const int for_balance =
        std::min(divide_up(4 * context.threads, bands_), context.rows / fewest_tokens);
    const int ranges = std::max({1, for_balance, divide_up(context.rows, settings_.task_tokens)});
    return round_up(divide_up(context.rows, ranges), token_padding);
  }

  void prepare(const Context& context, int row, std::byte* scratch) const {
    const float* values = context.activations[op_.input][row];
    if (op_.norm) {
      settings_.kernels.normalize(values, op_.norm->weight.data(), op_.norm->epsilon, columns_,
                                  normalized_.in(scratch));
      values = normalized_.in(scratch);
    }
    for (const Input& input : inputs_) {
      kernel_of(input, context).prepare(values, columns_, prepared(input, context, row));
    }
  }

  void run_band(const Context& context, int band, int first_token, int tokens,
                std::byte* scratch) const {
    const Part* first_part = parts_.data();
    while (band >= first_part->matrix->bands()) {
      band -= first_part->matrix->bands();
      ++first_part;
    }
    const int first_row = band * band_rows;
    const Rows output = context.activations[op_.output];
    EpilogueTask epilogue{.epilogue = op_.epilogue,
                          .nonlinearity = op_.nonlinearity,
                          .tokens = tokens,
                          .rows = std::min(band_rows, first_part->matrix->rows() - first_row),
                          .output = output[first_token] + first_part->first_output + first_row,
                          .output_stride = static_cast<std::size_t>(output.width)};
    for (int index = 0; index < (op_.epilogue == Epilogue::gate ? 2 : 1); ++index) {
      const Part& part = first_part[index];
      const Input& input = inputs_[part.input];
      kernel_of(input, context)
          .multiply({.band = part.matrix->band(band),
                     .input = prepared(input, context, first_token),
                     .tokens = tokens,
                     .prefetch_bytes = settings_.prefetch_bytes,
                     .sums = sums_[index].in(scratch),
                     .scratch = kernel_scratch_.in(scratch)});
      epilogue.sums[index] = sums_[index].in(scratch);
      epilogue.bias[index] = part.bias.empty() ? nullptr : &part.bias[first_row];
    }
    settings_.kernels.finish(epilogue);
  }

  const LinearOp& op_;
  const Settings& settings_;
  int columns_;
  int bands_ = 0;  ///< Of the output.
  std::vector<Input> inputs_;
  std::vector<Part> parts_;
  ScratchArray<float> normalized_;
  ScratchArray<std::byte> kernel_scratch_;
  std::array<ScratchArray<float>, 2> sums_;
};

}  // namespace

std::unique_ptr<Step> make_embed(const EmbedOp& op, const Settings& settings,
                                 PackedWeights& weights) {
  return std::make_unique<EmbedStep>(op, settings, weights);
}

std::unique_ptr<Step> make_linear(const LinearOp& op, int max_rows, const Settings& settings,
                                  PackedWeights& weights) {
  return std::make_unique<LinearStep>(op, max_rows, settings, weights);
}

}  // namespace kamerton::cpu
