#include "backends/gpu/low_rank.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "backends/gpu/operation.h"

namespace kamerton::gpu {
namespace {

/// A float matrix that is put together from terms' tensors. It starts as zeros.
class JoinedWeights {
 public:
  JoinedWeights(Resources& resources, WeightFormat format, std::size_t rows, std::size_t columns)
      : resources_(resources),
        format_(format),
        element_bytes_(packed_bytes(format, 1)),
        buffer_(resources.allocate(rows * columns * element_bytes_, &MemoryUse::weights)),
        bytes_(resources.queue() != nullptr ? rows * columns * element_bytes_ : 0) {}

  /// The tensor's element (row, column) goes to `first + row * row_step + column * column_step`. It
  /// has this format, unless that is F32.
  void place(const Tensor& tensor, std::size_t first, std::size_t row_step,
             std::size_t column_step) {
    if (bytes_.empty()) {
      return;
    }
    const std::vector<float> widened =
        tensor.format != format_ ? tensor.to_floats() : std::vector<float>();
    const std::byte* next =
        (widened.empty() ? tensor.bytes : std::as_bytes(std::span(widened))).data();
    for (std::int64_t row = 0; row < tensor.rows(); ++row) {
      for (std::int64_t column = 0; column < tensor.columns(); ++column, next += element_bytes_) {
        std::memcpy(&bytes_[(first + row * row_step + column * column_step) * element_bytes_], next,
                    element_bytes_);
      }
    }
  }

  [[nodiscard]] const Buffer& upload() const {
    if (Queue* queue = resources_.queue()) {
      queue->write(buffer_, 0, bytes_);
      queue->finish();
    }
    return buffer_;
  }

 private:
  Resources& resources_;
  WeightFormat format_;
  std::size_t element_bytes_;
  const Buffer& buffer_;
  std::vector<std::byte> bytes_;  ///< Empty in an estimate.
};

Recipe low_rank_recipe(WeightFormat format) {
  const int kind = format == WeightFormat::f32 ? 0 : format == WeightFormat::f16 ? 1 : 2;
  return {.files = {"low_rank.cl"}, .macros = {{"WEIGHT_KIND", kind}}, .strict = true};
}

}  // namespace

int LowRank::for_each_term(int adapter, int matrix, const auto& function) const {
  int component = 0;
  for (const LowRankTerm& term : matrices_[matrix].terms) {
    if (term.adapter == adapter) {
      function(term, static_cast<std::size_t>(component));
      component += term.rank();
    }
  }
  return component;
}

LowRank::LowRank(Resources& resources, const LinearOp& op, int most_tokens, bool on_outputs)
    : table_(false) {
  for (const Projection& projection : op.projections) {
    matrices_.push_back({projection.terms, static_cast<int>(projection.weights.shape[1])});
  }
  add_adapters(resources,
               {.inputs = static_cast<int>(op.projections.front().weights.columns()),
                .on_outputs = flag(on_outputs),
                .epsilon = op.norm ? op.norm->epsilon : 0},
               1, most_tokens);
}

LowRank::LowRank(Resources& resources, const EmbedOp& op, int most_tokens)
    : table_(true), matrices_{{op.terms, static_cast<int>(op.table.columns())}} {
  add_adapters(resources, {.inputs = static_cast<int>(op.table.rows())}, op.scale, most_tokens);
  add_result(resources, 0, 1, false);
}

void LowRank::add_adapters(Resources& resources, LowRankShape shape, float scale, int most_tokens) {
  const auto matrices = static_cast<int>(matrices_.size());
  const std::size_t inputs = shape.inputs;
  for (; shape.adapter < resources.limits().adapters; ++shape.adapter) {
    std::optional<WeightFormat> format;
    const auto note_format = [&](const LowRankTerm& term, std::size_t /*component*/) {
      format = !format || format == term.up.format ? term.up.format : WeightFormat::f32;
    };
    shape.rank = 0;
    for (int matrix = 0; matrix < matrices; ++matrix) {
      shape.rank =
          std::max(shape.rank, round_up(for_each_term(shape.adapter, matrix, note_format), 4));
    }
    if (!format) {
      continue;
    }
    std::vector<float> factors(static_cast<std::size_t>(matrices) * shape.rank);
    JoinedWeights down(resources, *format, factors.size(), inputs);
    for (int matrix = 0; matrix < matrices; ++matrix) {
      for_each_term(shape.adapter, matrix, [&](const LowRankTerm& term, std::size_t component) {
        component += static_cast<std::size_t>(matrix) * shape.rank;
        down.place(term.down, component * inputs, table_ ? 1 : inputs, table_ ? inputs : 1);
        std::ranges::fill(std::span(factors).subspan(component, term.rank()), term.factor * scale);
      });
    }
    const Recipe recipe = low_rank_recipe(*format);
    Adapter adapter{shape, *format, &down.upload(), &resources.upload(factors)};
    adapter.reduce = resources.kernel(recipe, table_ ? "look_up_rank" : "reduce_to_rank");
    adapter.expand = resources.kernel(recipe, "expand_from_rank");
    adapters_.push_back(std::move(adapter));
    shape.first_component += matrices * shape.rank;
  }
  for (Adapter& adapter : adapters_) {
    adapter.shape.stride = shape.first_component;
  }
  reduced_ =
      &resources.scratch(Scratch::reduced, sizeof(float) * shape.first_component * most_tokens);
}

void LowRank::add_result(Resources& resources, int first_matrix, int count, bool paired) {
  if (adapters_.empty()) {
    return;
  }
  std::size_t outputs = 0;
  std::vector<std::size_t> first_outputs;
  for (const Terms& matrix : std::span(matrices_).subspan(first_matrix, count)) {
    first_outputs.push_back(paired ? first_outputs.size() : outputs);
    outputs += matrix.outputs;
  }
  const std::size_t step = paired ? 2 : 1;
  std::vector<float> matrices(outputs);
  for (int index = 0; index < count; ++index) {
    for (int row = 0; row < matrices_[first_matrix + index].outputs; ++row) {
      matrices[first_outputs[index] + row * step] = static_cast<float>(first_matrix + index);
    }
  }
  results_.push_back({static_cast<int>(outputs), &resources.upload(matrices)});
  for (Adapter& adapter : adapters_) {
    JoinedWeights up(resources, adapter.format, adapter.shape.rank, outputs);
    for (int index = 0; index < count; ++index) {
      for_each_term(adapter.shape.adapter, first_matrix + index,
                    [&](const LowRankTerm& term, std::size_t component) {
                      up.place(term.up, component * outputs + first_outputs[index], step, outputs);
                    });
    }
    adapter.ups.push_back(&up.upload());
  }
}

bool LowRank::is_used_by(const Batch& batch) const {
  return std::ranges::any_of(
      adapters_, [&](const Adapter& adapter) { return batch.uses_adapter(adapter.shape.adapter); });
}

void LowRank::reduce(Queue& queue, const DeviceBatch& batch, int tokens, const Buffer& norm,
                     const Buffer& input) const {
  for (const Adapter& adapter : adapters_) {
    if (!batch.host.uses_adapter(adapter.shape.adapter)) {
      continue;
    }
    LowRankShape shape = adapter.shape;
    shape.tokens = tokens;
    if (table_) {
      queue.launch(adapter.reduce, {groups_for(shape.rank), tokens}, *adapter.down,
                   *adapter.factors, *reduced_, batch.buffer, shape);
    } else {
      queue.launch(
          adapter.reduce,
          {static_cast<int>(matrices_.size()) * shape.rank / 4, divide_up(tokens, low_rank_tokens)},
          *adapter.down, *adapter.factors, norm, input, *reduced_, batch.buffer, shape);
    }
  }
}

void LowRank::expand(Queue& queue, const DeviceBatch& batch, int tokens, int result,
                     const Buffer* bias, const Buffer& sums) const {
  const auto& [outputs, matrices] = results_[result];
  const Buffer none;
  for (const Adapter& adapter : adapters_) {
    if (!batch.host.uses_adapter(adapter.shape.adapter)) {
      continue;
    }
    LowRankShape shape = adapter.shape;
    shape.tokens = tokens;
    queue.launch(adapter.expand, {groups_for(outputs), divide_up(tokens, low_rank_tokens)},
                 *adapter.ups[result], *matrices, *reduced_, bias != nullptr ? *bias : none, sums,
                 batch.buffer, shape, outputs, flag(bias != nullptr));
    bias = nullptr;
  }
}

}  // namespace kamerton::gpu
