#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/placement.h"
#include "engine/sequences.h"

namespace kamerton {

/// The compiled stages of a placement. It runs them in turn, and hands each the activations that
/// are live where it starts.
class Pipeline {
 public:
  /// Loads the weights. The program and the devices must outlive the pipeline.
  Pipeline(const Program& program, const Placement& placement);

  /// The predictions are valid until the next call. Unless `op_seconds` is empty, it has an element
  /// for each op of the program, and the op's time is added to it.
  std::span<const Prediction> run(const Batch& batch, std::span<double> op_seconds);
  void copy_page(PageCopy copy);

 private:
  struct Part {
    std::unique_ptr<Stage> stage;
    OpRange ops;
    std::vector<ActivationId> inputs;
    bool on_outputs = false;  ///< It starts after KeepOutputs.
  };

  const Program& program_;
  std::vector<Part> parts_;
  std::vector<float> transfer_;
};

}  // namespace kamerton
