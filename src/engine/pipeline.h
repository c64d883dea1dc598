#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "engine/placement.h"

namespace kamerton {

/// The compiled stages of a placement. It takes each batch along the route for its size, and hands
/// a stage only the activations that it reads and that another has changed.
///
/// Batches are queued on a device that runs the whole program, or all of it but the host's lookups
/// at its start. Those run at `submit`, beside any earlier batch.
class Pipeline {
 public:
  /// Loads the weights. The program and the devices must outlive the pipeline.
  Pipeline(const Program& program, const Placement& placement);

  /// Whether a device works between `submit` and `wait`. Otherwise `wait` does the work.
  [[nodiscard]] bool asynchronous() const { return queue_depth_ > 0; }
  /// Queues a batch for a part of the program that reads nothing that other parts have left. What
  /// the batch views must last until its `wait`. Unless `op_seconds` is empty, it has an element
  /// for each op of the program, and the op's time is added to it. `media_rows` are those of
  /// Batch::media.
  void submit(const Batch& batch, OpRange part, std::span<double> op_seconds = {},
              std::span<const float> media_rows = {});
  /// Finishes the oldest batch. Its predictions are valid until the next `submit` or `wait`.
  std::span<const Prediction> wait();
  /// Both, with no other batch in flight. On one stage, a part may read what others have left.
  std::span<const Prediction> run(const Batch& batch, OpRange part) {
    return run({batch, part}, /*waits=*/true);
  }
  /// After a failure, forgets the batches that have not been waited for.
  void abandon() noexcept;

  /// Sets the first rows of the first op's input.
  void write(ActivationId activation, std::span<const float> rows);
  /// Fetches the first rows of an activation as the last batch left it.
  void read(ActivationId activation, std::span<float> rows);

  /// As a Stage's, on all stages. Any thread may export and import, as Stage allows.
  void accept(const Segment& kept);
  void copy_slots(CacheGroup group, std::span<const SlotCopy> copies);
  void export_slot(CacheSlot slot, std::span<std::byte> bytes);
  void import_slot(CacheSlot slot, std::span<const std::byte> bytes);

 private:
  struct Handover {
    ActivationId activation = 0;
    Stage* from = nullptr;
  };

  /// Consecutive ops that one stage runs, after it has been handed what they need.
  struct Section {
    Stage* stage = nullptr;
    OpRange ops;
    bool on_outputs = false;  ///< It starts after KeepOutputs.
    std::vector<Handover> handovers;
    /// Set if it is its stage's first to read the rows of media, which lie there.
    std::optional<ActivationId> media;
  };

  struct Route {
    int min_rows = 0;
    std::vector<Section> sections;
    std::vector<Stage*> last_writers;  ///< Of each activation.
  };

  struct QueuedBatch {
    Batch batch;
    OpRange part;
    std::span<double> op_seconds;
    std::span<const float> media_rows;
  };

  [[nodiscard]] Route build_route(const StageRoute& plan) const;
  void hand_over(const Section& section, std::size_t rows);
  /// Takes a batch along its route. With `waits` cleared, it leaves the last stage at work.
  std::span<const Prediction> run(const QueuedBatch& queued, bool waits);

  const Program& program_;
  std::vector<std::unique_ptr<Stage>> stages_;
  ByGroup<std::vector<Stage*>> holders_;  ///< The stages that have parts of each group.
  std::vector<Route> routes_;
  std::size_t last_route_ = 0;
  std::vector<float> transfer_;

  int queue_depth_ = 0;  ///< The last stage's own depth if it does all the work, else 0.
  std::vector<QueuedBatch> queue_;
  int started_ = 0;          ///< How many queued batches have been submitted to that stage.
  std::mutex transferring_;  ///< Stages take one export or import at a time.
};

}  // namespace kamerton
