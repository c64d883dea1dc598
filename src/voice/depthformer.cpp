#include "voice/depthformer.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace kamerton::voice {

Capacity Depthformer::capacity_for(int sequences) {
  const int rows = std::min(sequences, max_decode_rows);
  return {.context = codebooks, .sequences = rows, .adjustments = 1, .least_rows = rows};
}

Depthformer::Depthformer(const DepthformerProgram& program, Placement placement)
    : program_(program), placement_(std::move(placement)), pipeline_(program.program, placement_) {
  KAMERTON_ASSERT(placement_.stages.size() == 1);  // Parts leave activations for each other.
}

void Depthformer::make_frames(std::span<const float> states, std::span<Task> tasks) {
  const std::size_t width = program_.program.activations[DepthformerProgram::state].width;
  const std::size_t most = placement_.options.limits.segments;
  for (std::size_t first = 0; first < tasks.size(); first += most) {
    const std::size_t count = std::min(most, tasks.size() - first);
    pipeline_.write(DepthformerProgram::state, states.subspan(first * width, count * width));
    for (int book = 0; book < codebooks; ++book) {
      choose_codes(book, tasks.subspan(first, count));
    }
  }
}

void Depthformer::choose_codes(int book, std::span<Task> tasks) {
  std::array<Token, max_decode_rows> tokens{};
  std::array<PageId, max_decode_rows> pages{};
  std::array<Segment, max_decode_rows> segments;
  std::array<OutputRequest, max_decode_rows> outputs;
  for (int row = 0; row < std::ssize(tasks); ++row) {
    tokens.at(row) = book > 0 ? tasks[row].frame.at(book - 1) : 0;
    pages.at(row) = row;
    segments.at(row) = {row, 1, book, {&pages.at(row), 1}, row};
    outputs.at(row) = {row, tasks[row].sampler->selection({})};
  }
  const Batch batch{.tokens = std::span(tokens).first(tasks.size()),
                    .segments = std::span(segments).first(tasks.size()),
                    .outputs = std::span(outputs).first(tasks.size()),
                    .phase = Phase::decode};
  pipeline_.run(batch, program_.inputs.at(book));
  pipeline_.run(batch, program_.layers);
  for (int row = 0; const Prediction& prediction : pipeline_.run(batch, program_.heads.at(book))) {
    Task& task = tasks[row++];
    try {
      task.frame.at(book) = task.sampler->sample(prediction);
    } catch (const Error&) {
      task.error = std::current_exception();
    }
  }
}

}  // namespace kamerton::voice
