#include "backends/cpu/linear.h"

#include <algorithm>

#include "backends/cpu/low_rank.h"
#include "backends/cpu/products.h"
#include "base/error.h"

namespace kamerton::cpu {
namespace {

/// Reads the repacked table, so that one tied to the output matrix is in memory once.
class EmbedOperation final : public Operation {
 public:
  EmbedOperation(const EmbedOp& op, const Settings& settings, PackedWeights& weights)
      : op_(op),
        scale_(settings.kernels.scale),
        table_(weights.add(op.table)),
        kernels_(settings.kernels.for_format(op.table.format)),
        terms_(op, settings, weights, per_thread()) {
    if (op.accumulates) {
      earlier_row_ = per_thread().add<float>(op.table.columns());
    }
    if (op.positions) {
      positions_ = &weights.add(*op.positions);
      position_kernels_ = settings.kernels.for_format(op.positions->format);
      position_row_ = per_thread().add<float>(op.positions->columns());
    }
  }

  void run(const Context& context) override {
    KAMERTON_ASSERT(std::ssize(context.batch.tokens) == context.rows);
    const Rows output = context.activations[op_.output];
    context.for_each(context.rows, [&](int row, std::byte* scratch) {
      const Token token = context.batch.tokens[row];
      KAMERTON_ASSERT(token >= 0 && token < table_.rows());
      const std::span earlier(earlier_row_.in(scratch), op_.accumulates ? output.width : 0);
      std::copy_n(output[row], earlier.size(), earlier.begin());
      kernels_.read_row(table_.band(token / band_rows), token % band_rows, output[row]);
      terms_.add(context, row, std::span(output[row], output.width), scratch);
      scale_(output[row], op_.scale, output.width, output[row], /*adds=*/false);
      if (positions_ != nullptr) {
        add(read_position(context.batch, row, position_row_.in(scratch)), output[row]);
      }
      add(op_.bias, output[row]);
      add(earlier, output[row]);
    });
  }

 private:
  void add(std::span<const float> values, float* sums) const {
    scale_(values.data(), 1, static_cast<int>(values.size()), sums, /*adds=*/true);
  }

  std::span<const float> read_position(const Batch& batch, int row, float* values) const {
    const Segment& segment = batch.segment_of(row);
    const int position = segment.position + row - segment.first_row;
    KAMERTON_ASSERT(position < positions_->rows());
    const Band band = positions_->band(position / band_rows);
    position_kernels_.read_row(band, position % band_rows, values);
    return {values, values + band.columns};
  }

  const EmbedOp& op_;
  decltype(Kernels::scale) scale_;
  const PackedMatrix& table_;
  FormatKernels kernels_;
  EmbedTerms terms_;
  const PackedMatrix* positions_ = nullptr;
  FormatKernels position_kernels_;
  ScratchArray<float> position_row_;
  ScratchArray<float> earlier_row_;
};

/// Runs in two rounds. The first normalises each input row and converts it for each format. In the
/// second a task is a few bands by a range of tokens, from the product through to the output.
class LinearOperation final : public Operation {
 public:
  LinearOperation(const LinearOp& op, int max_rows, const Settings& settings,
                  PackedWeights& weights, bool pooled)
      : op_(op),
        settings_(settings),
        refines_(pooled && format_info(op.projections.front().weights.format).quantized),
        columns_(static_cast<int>(op.projections.front().weights.columns())),
        terms_(op, max_rows, settings, weights, shared(), per_thread()) {
    const std::size_t padded_rows = round_up(max_rows, token_padding);
    int first_output = 0;
    for (const Projection& projection : op.projections) {
      const PackedMatrix& matrix = weights.add(projection.weights);
      parts_.push_back({.matrix = &matrix,
                        .bias = projection.bias,
                        .input = add_input(projection.weights.format, padded_rows),
                        .first_output = first_output});
      first_output += matrix.rows();
      weight_bytes_ += matrix.bytes();
    }
    normalized_ = per_thread().add<float>(columns_);
    split_ = per_thread().add<float>(refines_ ? 2 * columns_ : 0);
    kernel_scratch_ = per_thread().add<std::byte>(product_scratch_bytes);
    band_sums_ = std::min<std::size_t>(padded_rows, settings.task_tokens) * band_rows;
    for (ScratchArray<float>& sums : sums_) {
      sums = per_thread().add<float>(band_sums_ * settings.task_bands);
    }
    if (refines_) {
      refined_rows_.reserve(max_rows);
      refined_sums_ = per_thread().add<float>(std::size_t{token_padding} * band_rows);
    }
  }

  void run(const Context& context) override {
    list_refined_rows(context);
    const int rows_per_task = std::clamp(context.rows / context.threads / 4, 1, 8);
    const int row_tasks = divide_up(context.rows, rows_per_task);
    context.for_each(row_tasks + terms_.begin(context), [&](int task, std::byte* scratch) {
      if (task >= row_tasks) {
        terms_.reduce(context, task - row_tasks, scratch);
        return;
      }
      const int end = std::min((task + 1) * rows_per_task, context.rows);
      for (int row = task * rows_per_task; row < end; ++row) {
        prepare(context, row, scratch);
      }
    });
    const int tokens = task_tokens(context);
    const int ranges = divide_up(context.rows, tokens);
    const int bands = task_bands(context, ranges);
    const int tasks_per_range = count_tasks(bands);
    context.for_each(ranges * tasks_per_range, [&](int number, std::byte* scratch) {
      Task task{.part = parts_.data(),
                .first_band = number % tasks_per_range * bands,
                .first_token = number / tasks_per_range * tokens};
      while (task.first_band >= task.part->matrix->bands()) {
        task.first_band -= round_up(task.part->matrix->bands(), bands);
        ++task.part;
      }
      task.bands = std::min(bands, task.part->matrix->bands() - task.first_band);
      task.tokens = std::min(tokens, context.rows - task.first_token);
      run_task(context, task, scratch);
    });
  }

 private:
  /// Fewer would leave threads idle at the end.
  static constexpr int tasks_per_thread = 2;

  /// The second has only the refined rows, side by side.
  enum class Pass { main, refining };

  /// The input as one format's kernels read it.
  struct Input {
    WeightFormat format;
    Products products;
    std::array<ScratchArray<std::byte>, 2> passes;
  };

  struct Part {
    const PackedMatrix* matrix;
    std::span<const float> bias;
    std::size_t input;
    int first_output;
  };

  struct Task {
    const Part* part;  ///< A gate's task covers the next part too.
    int first_band = 0;
    int bands = 0;
    int first_token = 0;
    int tokens = 0;
  };

  std::size_t add_input(WeightFormat format, std::size_t padded_rows) {
    const auto found = std::ranges::find(inputs_, format, &Input::format);
    if (found != inputs_.end()) {
      return found - inputs_.begin();
    }
    const Products products(settings_, format);
    const std::size_t bytes = products.row_bytes(columns_) * padded_rows;
    inputs_.push_back(
        {format,
         products,
         {shared().add<std::byte>(bytes), shared().add<std::byte>(refines_ ? bytes : 0)}});
    return inputs_.size() - 1;
  }

  [[nodiscard]] int rows_in(const Context& context, Pass pass) const {
    return pass == Pass::main ? context.rows : static_cast<int>(refined_rows_.size());
  }

  [[nodiscard]] PreparedInput prepared(const Input& input, const Context& context, int row,
                                       Pass pass) const {
    return input.products.input(input.passes[static_cast<int>(pass)].in(context.shared_scratch),
                                rows_in(context, pass), row);
  }

  /// Pooling averages the inputs' rounding away, except in a text of a few tokens. So the rows of
  /// one take a second pass, over what the first rounded off.
  void list_refined_rows(const Context& context) {
    constexpr int short_text = 11;
    refined_rows_.clear();
    for (const Segment& segment : context.batch.segments) {
      const int end = std::min(segment.first_row + segment.rows, context.rows);
      for (int row = segment.first_row; refines_ && segment.rows <= short_text && row < end;
           ++row) {
        refined_rows_.push_back(row);
      }
    }
  }

  [[nodiscard]] int refined_before(int row) const {
    return static_cast<int>(std::ranges::lower_bound(refined_rows_, row) - refined_rows_.begin());
  }

  /// For one range of tokens.
  [[nodiscard]] int count_tasks(int bands_per_task) const {
    int tasks = 0;
    for (const Part& part : parts_) {
      tasks += divide_up(part.matrix->bands(), bands_per_task);
    }
    return op_.epilogue == Epilogue::gate ? tasks / 2 : tasks;
  }

  /// Bands are taken together only if the input would not stay in the cache from one to the next,
  /// and while that leaves each thread its tasks.
  [[nodiscard]] int task_bands(const Context& context, int ranges) const {
    constexpr std::int64_t cached_values = 256 << 10;
    int bands = std::int64_t{context.rows} * columns_ > cached_values ? settings_.task_bands : 1;
    while (bands > 1 && count_tasks(bands) * ranges < tasks_per_thread * context.threads) {
      bands /= 2;
    }
    return bands;
  }

  /// Tokens are split evenly, and further if that is needed to give each thread a few tasks.
  /// Small weights cost less to read twice than rows do to move, so each thread then keeps its own.
  [[nodiscard]] int task_tokens(const Context& context) const {
    const bool small_weights = weight_bytes_ <= (1 << 20);
    const int fewest_tokens = small_weights ? 64 : 96;
    const int wanted = small_weights
                           ? context.threads
                           : divide_up(tasks_per_thread * context.threads, count_tasks(1));
    const int for_balance = std::min(wanted, context.rows / fewest_tokens);
    const int ranges = std::max({1, for_balance, divide_up(context.rows, settings_.task_tokens)});
    return round_up(divide_up(context.rows, ranges), settings_.kernels.token_multiple);
  }

  void prepare(const Context& context, int row, std::byte* scratch) const {
    const float* values = normalized(settings_.kernels, op_.norm,
                                     context.activations[op_.input][row], normalized_.in(scratch));
    const auto convert = [&](const float* part, int place, Pass pass) {
      for (const Input& input : inputs_) {
        input.products.kernel(rows_in(context, pass))
            .prepare(part, columns_, prepared(input, context, place, pass));
      }
    };
    if (std::ranges::binary_search(refined_rows_, row)) {
      float* rounded = split_.in(scratch);
      settings_.kernels.split_at_rounding(values, columns_, rounded, rounded + columns_);
      convert(rounded + columns_, refined_before(row), Pass::refining);
      values = rounded;
    }
    convert(values, row, Pass::main);
  }

  /// Several bands advance together, a span at a time, so that they share one fetch of the input.
  void multiply(const Context& context, const Task& task, const Part& part, Pass pass, float* sums,
                std::byte* scratch) const {
    const ProductKernel& kernel = inputs_[part.input].products.kernel(rows_in(context, pass));
    const PreparedInput input = prepared(inputs_[part.input], context, task.first_token, pass);
    const int spans = divide_up(columns_, span_columns);
    const int stride = task.tokens < token_padding && task.bands == 1 ? spans : 1;
    const auto share = static_cast<int>(kernel.span_bytes * task.tokens / task.bands);
    for (int span = 0; span < spans; span += stride) {
      const std::byte* upcoming = input.bytes + (span + 1) % spans * input.span_stride;
      for (int band = 0; band < task.bands; ++band) {
        kernel.multiply({.band = part.matrix->spans(task.first_band + band, span, stride),
                         .input = {input.bytes + span * input.span_stride, input.span_stride},
                         .tokens = task.tokens,
                         .sums = sums + band * band_sums_,
                         .accumulate = span > 0,
                         .scratch = kernel_scratch_.in(scratch),
                         .prefetch_bytes = settings_.prefetch_bytes,
                         .upcoming = upcoming + band * share,
                         .upcoming_bytes = share});
      }
    }
  }

  /// Adds the second pass of the task's refined rows to their sums.
  void refine(const Context& context, const Task& task, const Part& part, float* sums,
              std::byte* scratch) const {
    const int begin = refined_before(task.first_token);
    const int end = refined_before(task.first_token + task.tokens);
    const Rows refined{refined_sums_.in(scratch), band_rows};
    for (int first = begin - begin % token_padding; first < end && begin < end;
         first += token_padding) {
      for (int band = 0; band < task.bands; ++band) {
        const Task group{task.part, task.first_band + band, 1, first,
                         std::min(end - first, +token_padding)};
        multiply(context, group, part, Pass::refining, refined.first, scratch);
        const Rows own{sums + band * band_sums_, band_rows};
        for (int index = std::max(first, begin); index < first + group.tokens; ++index) {
          settings_.kernels.scale(refined[index - first], 1, band_rows,
                                  own[refined_rows_[index] - task.first_token], /*adds=*/true);
        }
      }
    }
  }

  void run_task(const Context& context, const Task& task, std::byte* scratch) const {
    const int products = op_.epilogue == Epilogue::gate ? 2 : 1;
    for (int index = 0; index < products; ++index) {
      multiply(context, task, task.part[index], Pass::main, sums_[index].in(scratch), scratch);
      refine(context, task, task.part[index], sums_[index].in(scratch), scratch);
    }
    const Rows output = context.activations[op_.output];
    for (int band = 0; band < task.bands; ++band) {
      const int row = (task.first_band + band) * band_rows;
      EpilogueTask epilogue{.epilogue = op_.epilogue,
                            .nonlinearity = op_.nonlinearity,
                            .tokens = task.tokens,
                            .rows = std::min(band_rows, task.part->matrix->rows() - row),
                            .output = output[task.first_token] + task.part->first_output + row,
                            .output_stride = static_cast<std::size_t>(output.width)};
      for (int index = 0; index < products; ++index) {
        const std::span<const float> bias = task.part[index].bias;
        float* sums = sums_[index].in(scratch) + band * band_sums_;
        terms_.expand(context, static_cast<int>(task.part - parts_.data()) + index,
                      task.first_band + band, task.first_token, task.tokens, sums);
        epilogue.sums[index] = sums;
        epilogue.bias[index] = bias.empty() ? nullptr : &bias[row];
      }
      settings_.kernels.finish(epilogue);
      if (op_.factors) {
        multiply_by_factors(context, *op_.factors, task, row, epilogue.rows);
      }
    }
  }

  void multiply_by_factors(const Context& context, Columns factors, const Task& task, int first,
                           int count) const {
    for (int token = task.first_token; token < task.first_token + task.tokens; ++token) {
      float* values = context.activations[op_.output][token] + first;
      const float* own = context.activations[factors.activation][token] + factors.first + first;
      std::transform(values, values + count, own, values, std::multiplies());
    }
  }

  const LinearOp& op_;
  const Settings& settings_;
  bool refines_;  ///< See `list_refined_rows`.
  std::vector<int> refined_rows_;
  std::size_t weight_bytes_ = 0;
  int columns_;
  LinearTerms terms_;
  std::size_t band_sums_ = 0;  ///< The floats that one band of a task needs.
  std::vector<Input> inputs_;
  std::vector<Part> parts_;
  ScratchArray<float> normalized_;
  ScratchArray<float> split_;
  ScratchArray<float> refined_sums_;
  ScratchArray<std::byte> kernel_scratch_;
  std::array<ScratchArray<float>, 2> sums_;
};

}  // namespace

std::unique_ptr<Operation> make_embed(const EmbedOp& op, const Settings& settings,
                                      PackedWeights& weights) {
  return std::make_unique<EmbedOperation>(op, settings, weights);
}

std::unique_ptr<Operation> make_linear(const LinearOp& op, int max_rows, const Settings& settings,
                                       PackedWeights& weights, bool pooled) {
  return std::make_unique<LinearOperation>(op, max_rows, settings, weights, pooled);
}

}  // namespace kamerton::cpu
