#include "backends/cpu/route.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace kamerton::cpu {
namespace {

constexpr int task_tokens = 64;
constexpr double least_merit = std::numeric_limits<float>::lowest();
constexpr double excluded = -std::numeric_limits<double>::infinity();

double sigmoid(double x) {
  return 1 / (1 + std::exp(-x));
}

/// Runs in three rounds: rows are normalised, multiplied by the router, and given their experts. A
/// router has too few bands to occupy the threads, so a task takes one span of a band, and the last
/// round adds the spans up.
class RouteOperation final : public Operation {
 public:
  RouteOperation(const RouteOp& op, int max_rows, const Settings& settings, PackedWeights& weights)
      : op_(op),
        settings_(settings),
        router_(weights.add(op.router)),
        kernel_(settings.kernels.for_format(op.router.format).product),
        columns_(static_cast<int>(op.router.columns())),
        spans_(divide_up(columns_, span_columns)) {
    const std::size_t rows = max_rows;
    input_ = shared().add<std::byte>(rows * spans_ * kernel_.span_bytes);
    sums_ = shared().add<float>(rows * spans_ * router_.bands() * band_rows);
    normalized_ = per_thread().add<float>(columns_);
    kernel_scratch_ = per_thread().add<std::byte>(product_scratch_bytes);
    scores_ = per_thread().add<double>(router_.rows());
    merits_ = per_thread().add<double>(router_.rows());
    group_merits_ = per_thread().add<double>(op.groups.count);
  }

  void run(const Context& context) override {
    context.for_each(context.rows,
                     [&](int row, std::byte* scratch) { prepare(context, row, scratch); });
    const int pieces = router_.bands() * spans_;
    context.for_each(divide_up(context.rows, task_tokens) * pieces,
                     [&](int task, std::byte* scratch) {
                       multiply(context, task % pieces / spans_, task % spans_,
                                task / pieces * task_tokens, scratch);
                     });
    context.for_each(context.rows, [&](int row, std::byte* scratch) {
      const std::span<double> scores(scores_.in(scratch), router_.rows());
      score(context, row, scores);
      const std::span<double> merits(merits_.in(scratch), scores.size());
      weigh(scores, merits);
      if (op_.groups.used < op_.groups.count) {
        drop_groups(merits, std::span(group_merits_.in(scratch), op_.groups.count));
      }
      choose(scores, merits, context.activations[op_.output][row]);
    });
  }

 private:
  [[nodiscard]] PreparedInput input_at(const Context& context, int span, int row) const {
    const std::size_t stride = context.rows * kernel_.span_bytes;
    return {input_.in(context.shared_scratch) + span * stride + row * kernel_.span_bytes, stride};
  }

  [[nodiscard]] float* sums_at(const Context& context, int band, int span, int row) const {
    return Rows{sums_.in(context.shared_scratch),
                band_rows}[(band * spans_ + span) * context.rows + row];
  }

  void prepare(const Context& context, int row, std::byte* scratch) const {
    const float* values = normalized(settings_.kernels, op_.norm,
                                     context.activations[op_.input][row], normalized_.in(scratch));
    kernel_.prepare(values, columns_, input_at(context, 0, row));
    const std::vector<float>& gate = op_.shared_gate;
    const double shared_weight =
        gate.empty() ? 1 : sigmoid(settings_.kernels.rows.dot(gate.data(), values, columns_));
    const Rows output = context.activations[op_.output];
    output[row][output.width - 1] = static_cast<float>(shared_weight);
  }

  void multiply(const Context& context, int band, int span, int first_row,
                std::byte* scratch) const {
    kernel_.multiply({.band = router_.spans(band, span, 1),
                      .input = input_at(context, span, first_row),
                      .tokens = std::min(task_tokens, context.rows - first_row),
                      .sums = sums_at(context, band, span, first_row),
                      .scratch = kernel_scratch_.in(scratch),
                      .prefetch_bytes = settings_.prefetch_bytes});
  }

  void score(const Context& context, int row, std::span<double> scores) const {
    std::ranges::fill(scores, 0);
    std::ranges::copy(op_.bias, scores.begin());
    for (int band = 0; band < router_.bands(); ++band) {
      const int first = band * band_rows;
      for (int span = 0; span < spans_; ++span) {
        const float* sums = sums_at(context, band, span, row);
        for (int index = 0; index < std::min(band_rows, router_.rows() - first); ++index) {
          scores[first + index] += sums[index];
        }
      }
    }
    if (op_.scores == RouteScores::sigmoid) {
      std::ranges::transform(scores, scores.begin(), sigmoid);
      return;
    }
    const double peak = std::ranges::max(scores);
    double total = 0;
    for (double& value : scores) {
      value = std::exp(value - peak);
      total += value;
    }
    std::ranges::transform(scores, scores.begin(), [&](double value) { return value / total; });
  }

  /// Merits are finite, so the choices are distinct experts even if the scores are NaN.
  void weigh(std::span<const double> scores, std::span<double> merits) const {
    for (std::size_t expert = 0; expert < scores.size(); ++expert) {
      const double merit = scores[expert] + (op_.choice_bias.empty() ? 0 : op_.choice_bias[expert]);
      merits[expert] = merit > least_merit ? merit : least_merit;
    }
  }

  void drop_groups(std::span<double> merits, std::span<double> group_merits) const {
    const std::size_t size = merits.size() / group_merits.size();
    for (std::size_t group = 0; group < group_merits.size(); ++group) {
      double best = excluded;
      double second = excluded;
      for (const double merit : merits.subspan(group * size, size)) {
        second = std::max(second, std::min(best, merit));
        best = std::max(best, merit);
      }
      group_merits[group] = op_.groups.summed == 2 ? best + second : best;
    }
    for (int rank = 0; rank < op_.groups.used; ++rank) {
      *std::ranges::max_element(group_merits) = excluded;
    }
    for (std::size_t group = 0; group < group_merits.size(); ++group) {
      if (group_merits[group] != excluded) {
        std::ranges::fill(merits.subspan(group * size, size), excluded);
      }
    }
  }

  void choose(std::span<const double> scores, std::span<double> merits, float* output) const {
    double total = 0;
    for (int rank = 0; rank < op_.used; ++rank) {
      const auto best = std::ranges::max_element(merits) - merits.begin();
      merits[best] = excluded;
      output[rank] = static_cast<float>(best);
      total += scores[best];
    }
    const double factor = op_.sum_epsilon ? op_.scale / (total + *op_.sum_epsilon) : op_.scale;
    for (int rank = 0; rank < op_.used; ++rank) {
      const auto expert = static_cast<int>(output[rank]);
      const double own_scale = op_.expert_scales.empty() ? 1 : op_.expert_scales[expert];
      output[op_.used + rank] = static_cast<float>(factor * scores[expert] * own_scale);
    }
  }

  const RouteOp& op_;
  const Settings& settings_;
  const PackedMatrix& router_;
  ProductKernel kernel_;
  int columns_;
  int spans_;
  ScratchArray<std::byte> input_;
  ScratchArray<float> sums_;  ///< [band][span][row][band_rows]
  ScratchArray<float> normalized_;
  ScratchArray<std::byte> kernel_scratch_;
  ScratchArray<double> scores_;
  ScratchArray<double> merits_;
  ScratchArray<double> group_merits_;
};

}  // namespace

std::unique_ptr<Operation> make_route(const RouteOp& op, int max_rows, const Settings& settings,
                                      PackedWeights& weights) {
  return std::make_unique<RouteOperation>(op, max_rows, settings, weights);
}

}  // namespace kamerton::cpu
