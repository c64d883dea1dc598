#include "engine/tower.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kamerton {
namespace {

/// A GPU needs about this many rows to be busy, so it takes short sequences several at a time.
constexpr int gpu_tower_rows = 8192;

}  // namespace

Placement Tower::place(const Model& model, int most_rows, int most_outputs, const Device& host,
                       std::span<const Device* const> targets, const EngineOptions& options) {
  return place_beside(model.program, "the projector", host, targets, options, [&](bool on_gpu) {
    const int sequences = on_gpu ? std::max(gpu_tower_rows / most_rows, 1) : 1;
    return Capacity{.context = most_rows,
                    .sequences = sequences,
                    .outputs = sequences * most_outputs,
                    .least_rows = sequences * most_rows};
  });
}

Tower::Tower(const Model& model, Placement placement)
    : model_(model),
      placement_(std::move(placement)),
      pipeline_(model.program, placement_),
      pages_(limits().pages),
      inputs_(entry().inputs.size()) {
  std::iota(pages_.begin(), pages_.end(), 0);
}

bool Tower::has_room() const {
  return std::ssize(segments_) < limits().segments;
}

void Tower::add(TowerInput& sequence, int outputs) {
  KAMERTON_ASSERT(has_room() && next_op_ == 0 && sequence.rows <= limits().context &&
                  outputs <= sequence.rows && sequence.inputs.size() == inputs_.size());
  const auto first_row = static_cast<int>(tokens_.size());
  const int pages = divide_up(sequence.rows, page_tokens);
  segments_.push_back({.first_row = first_row,
                       .rows = sequence.rows,
                       .pages = std::span(pages_).subspan(used_pages_, pages),
                       .state = static_cast<StateId>(segments_.size())});
  used_pages_ += pages;
  output_counts_.push_back(outputs);
  tokens_.resize(first_row + sequence.rows);
  std::iota(tokens_.begin() + first_row, tokens_.end(), 0);
  for (int output = 0; output < outputs; ++output) {
    outputs_.push_back({.row = first_row + output * (sequence.rows / outputs)});
  }
  places_.insert(places_.end(), sequence.places.begin(), sequence.places.end());
  if (first_row == 0) {
    inputs_.swap(sequence.inputs);
    return;
  }
  for (std::size_t index = 0; const std::vector<float>& rows : sequence.inputs) {
    std::vector<float>& all = inputs_[index++];
    all.insert(all.end(), rows.begin(), rows.end());
  }
}

Batch Tower::batch() const {
  return {.tokens = tokens_, .segments = segments_, .outputs = outputs_, .places = places_};
}

bool Tower::advance() {
  const std::vector<OpRange>& layers = model_.program.layers;
  const auto layer = std::ranges::upper_bound(layers, next_op_, {}, &OpRange::end);
  const int end = layer == layers.end() || placement_.uses_gpu() ? entry().ops.end : layer->end;
  try {
    for (std::size_t index = 0; next_op_ == 0 && index < inputs_.size(); ++index) {
      pipeline_.write(entry().inputs[index], inputs_[index]);
    }
    pipeline_.submit(batch(), {next_op_, end});
    pipeline_.wait();
  } catch (...) {
    pipeline_.abandon();
    clear();
    throw;
  }
  next_op_ = end;
  return end == entry().ops.end;
}

std::vector<std::vector<float>> Tower::take() {
  KAMERTON_ASSERT(next_op_ == entry().ops.end);
  const std::ptrdiff_t width = model_.program.activations[entry().output].width;
  std::vector<std::vector<float>> results(segments_.size());
  std::vector<float>& all = results.front();
  all.resize(outputs_.size() * width);
  pipeline_.read(entry().output, all);
  for (std::size_t index = results.size() - 1; index > 0; --index) {
    const auto own = all.end() - output_counts_[index] * width;
    results[index].assign(own, all.end());
    all.erase(own, all.end());
  }
  all.shrink_to_fit();
  clear();
  return results;
}

void Tower::clear() {
  segments_.clear();
  output_counts_.clear();
  tokens_.clear();
  outputs_.clear();
  places_.clear();
  used_pages_ = 0;
  next_op_ = 0;
}

}  // namespace kamerton
