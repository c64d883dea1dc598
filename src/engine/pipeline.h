#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "engine/placement.h"
#include "engine/sequences.h"

namespace kamerton {

/// The compiled stages of a placement. It takes each batch along the route for its size, and hands
/// a stage only the activations that it reads and that another has changed.
class Pipeline {
 public:
  /// Loads the weights. The program and the devices must outlive the pipeline.
  Pipeline(const Program& program, const Placement& placement);

  /// The predictions are valid until the next call. Unless `op_seconds` is empty, it has an element
  /// for each op of the program, and the op's time is added to it.
  std::span<const Prediction> run(const Batch& batch, std::span<double> op_seconds);
  /// The same, for a part of the program that reads nothing that other parts have left.
  std::span<const Prediction> run(const Batch& batch, OpRange part,
                                  std::span<double> op_seconds = {});
  /// Sets the first rows of the first op's input.
  void write(ActivationId activation, std::span<const float> rows);
  /// Fetches the first rows of an activation as the last `run` left it.
  void read(ActivationId activation, std::span<float> rows);

  /// Pages and states are exported in the device-neutral layout of the whole program, so they do
  /// not depend on the placement. Any thread may export and import, as Stage allows.
  void copy_page(PageCopy copy);
  void export_page(PageId page, std::span<std::byte> bytes);
  void import_page(PageId page, std::span<const std::byte> bytes);
  void copy_state(StateId from, StateId to);
  void export_state(StateId state, std::span<std::byte> bytes);
  void import_state(StateId state, std::span<const std::byte> bytes);

 private:
  struct Part {
    std::unique_ptr<Stage> stage;
    std::size_t page_bytes = 0;
    std::size_t state_bytes = 0;
  };

  struct Handover {
    ActivationId activation = 0;
    Stage* from = nullptr;
  };

  struct Hop {
    Stage* stage = nullptr;
    OpRange ops;
    bool on_outputs = false;  ///< It starts after KeepOutputs.
    std::vector<Handover> handovers;
  };

  struct Course {
    int min_rows = 0;
    std::vector<Hop> hops;
    std::vector<Stage*> last_writers;  ///< Of each activation.
  };

  [[nodiscard]] Course chart(const StageRoute& route) const;
  /// Calls `function(stage, its share of bytes)` for each stage that has a share.
  template <typename Byte, typename Function>
  void deal(std::span<Byte> bytes, std::size_t Part::*share, const Function& function);

  const Program& program_;
  std::vector<Part> parts_;
  std::vector<Course> courses_;
  std::size_t last_course_ = 0;
  std::vector<float> transfer_;
  std::mutex dealing_;  ///< Stages take one export or import at a time.
};

}  // namespace kamerton
