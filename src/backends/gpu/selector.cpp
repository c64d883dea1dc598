#include "backends/gpu/selector.h"

#include <algorithm>

namespace kamerton::gpu {
namespace {

static_assert(most_candidates == max_candidates && int{most_candidates} <= group_lanes);

constexpr int part_tokens = 2048;
/// A part's logits and tokens, its largest logit and its total.
constexpr std::size_t part_bytes = sizeof(float) * (2 * most_candidates + 2);

}  // namespace

Selector::Selector(Resources& resources, const SelectOp& op)
    : vocabulary_(resources.width(op.logits)),
      soft_cap_(op.soft_cap),
      part_count_(std::min<int>(group_lanes, divide_up(vocabulary_, part_tokens))),
      list_parts_(resources.kernel({{"select.cl"}}, "select_parts")),
      merge_(resources.kernel({{"select.cl"}}, "select_best")),
      logits_(resources.activation(op.logits)),
      parts_(resources.scratch(Scratch::hidden,
                               part_bytes * part_count_ * resources.limits().outputs)),
      results_(resources.scratch(Scratch::results, sizeof(Result) * resources.limits().outputs)),
      host_results_(resources.limits().outputs),
      predictions_(resources.limits().outputs),
      host_logits_(std::make_unique_for_overwrite<float[]>(predictions_.size() * vocabulary_)) {}

void Selector::enqueue(Queue& queue, const DeviceBatch& batch, int rows) const {
  queue.launch(list_parts_, {part_count_, rows}, logits_, parts_, batch.buffer, vocabulary_,
               soft_cap_);
  queue.launch(merge_, {rows}, parts_, results_, batch.buffer, part_count_);
}

void Selector::request_results(Queue& queue, const Batch& batch) {
  const std::size_t outputs = batch.outputs.size();
  queue.read(results_, 0, std::as_writable_bytes(std::span(host_results_).first(outputs)));
  for (std::size_t index = 0; index < outputs; ++index) {
    const Selection& selection = batch.outputs[index].selection;
    const Token from = selection.logits_from.value_or(vocabulary_);
    const int count =
        std::min<int>(vocabulary_ - from, selection.most_logits.value_or(vocabulary_));
    const std::span<float> logits(&host_logits_[index * vocabulary_], count);
    queue.read(logits_, (index * vocabulary_ + from) * sizeof(float),
               std::as_writable_bytes(logits));
    predictions_[index].logits = logits;
  }
}

std::span<const Prediction> Selector::predictions(std::size_t outputs) {
  for (std::size_t index = 0; index < outputs; ++index) {
    const Result& result = host_results_[index];
    predictions_[index].candidates = std::span(result.candidates).first(result.count);
    predictions_[index].log_denominator = result.log_denominator;
  }
  return std::span(predictions_).first(outputs);
}

}  // namespace kamerton::gpu
