#pragma once

#include <functional>
#include <map>
#include <vector>

#include "backends/conformance/compare.h"
#include "backends/conformance/sequences.h"
#include "backends/conformance/suite.h"

namespace kamerton::conformance {

/// Rows, by activation.
using Inputs = std::map<ActivationId, std::vector<float>>;

/// A program of one recurrent op, whose output is activation 1, and what a trial needs to know of
/// it.
struct RecurrentSubject {
  Program program;
  /// The noise of a step's output, given that and the step's inputs.
  std::function<std::vector<float>(std::span<const float>, const Inputs&)> output_noise;
  std::function<std::vector<float>(std::span<const float>)> state_noise;
  /// Null, or changes a random row of activation 0.
  std::function<void(std::span<float>)> shape_row;
  /// If not 0, the op takes tokens below this, and its state holds them.
  int vocabulary = 0;
};

struct RecurrentPlan {
  std::function<RecurrentSubject(Random&)> make_subject;
  Traffic traffic;
  std::vector<int> snapshot_rows;  ///< Each step takes a snapshot after those that it has.
};

/// One recurrent op over several steps. Checks each step's output, then every state.
Case make_recurrent_case(std::string group, std::string name, const RecurrentPlan& plan);

/// Token by token, in pieces shorter than a convolution, around chunk edges, and batched.
Traffic ragged_traffic(Size size);
Traffic lengthy_traffic(Size size);
/// With snapshots after a lone row, after neighbouring rows, within a chunk, and at a segment's
/// end.
RecurrentPlan with_snapshots(std::function<RecurrentSubject(Random&)> make_subject);

std::vector<float> exported(Stage& stage, StateId state, std::size_t floats);

}  // namespace kamerton::conformance
