#include "backends/cuda/stage.h"

#include <algorithm>
#include <compare>
#include <list>
#include <map>
#include <optional>

#include "backends/cuda/host/expert_server.h"
#include "backends/cuda/pinned_region.h"
#include "backends/cuda/plan.h"
#include "backends/cuda/results.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton::cuda {
namespace {

constexpr int lane_count = 2;
/// Prompts come in many sizes, but most of a long one's chunks in the same.
constexpr std::size_t kept_schedules = 8;
/// The log gives the hit rate of experts after this many batches, then after twice as many, and so
/// on.
constexpr std::uint64_t first_reported_batch = 256;

/// What a batch in flight has to itself.
struct Lane {
  Lane(const StageLimits& limits, const Plan& plan)
      : buffer(limits, plan.vocabulary, plan.batch), results(limits.outputs, plan.vocabulary) {}

  BatchBuffer buffer;
  Results results;
  Event finished = create_event();  ///< Recorded only if another batch follows.
};

/// What decides a list of passes.
struct ScheduleKey {
  int first_op = 0;
  int end_op = 0;
  BatchShape shape;

  auto operator<=>(const ScheduleKey&) const = default;
};

struct Schedule {
  ScheduleKey key;
  std::vector<Pass> passes;
};

class CudaStage final : public Stage {
 public:
  CudaStage(int device, const Program& program, OpRange ops, const StageOptions& options,
            const Settings& settings, DeviceBuffer memory, PinnedRegion pinned, Arena& arena)
      : Stage(ops),
        device_(device),
        program_(program),
        limits_(options.limits),
        settings_(settings),
        memory_(std::move(memory)),
        pinned_(std::move(pinned)),
        plan_(program, ops, options, settings, arena),
        stream_(settings.overlap, settings.hardware.instructions),
        courier_(settings.hardware.instructions) {
    // Two batches are never of the same sequence.
    while (std::ssize(lanes_) < std::min(lane_count, limits_.segments)) {
      lanes_.emplace_back(limits_, plan_);
    }
    if (plan_.workspace.blas != nullptr) {
      blas_.emplace(stream_, plan_.workspace.blas, settings.gemm == Gemm::pedantic);
    }
    if (!plan_.streamed.empty()) {
      streamer_.emplace(device, plan_.streamed);
    }
    if (!options.cached.empty()) {
      prefetcher_.emplace(options.cached.size());
    }
    upload(device, arena);
    plan_.load_experts(device);
    if (const HostedExperts* experts = plan_.hosted_experts()) {
      start_server(*experts, options.threads);
    }
  }
  CudaStage(const CudaStage&) = delete;
  CudaStage& operator=(const CudaStage&) = delete;

  ~CudaStage() override {
    try {
      report_experts();
    } catch (const std::exception& error) {
      log::debug("the hit rate of experts is lost: {}", error.what());
    }
  }

  void write(ActivationId activation, std::span<const float> rows) override {
    transfer(find_activation(activation, rows.size()), rows.data(), rows.size_bytes());
  }

  void read(ActivationId activation, std::span<float> rows) override {
    transfer(rows.data(), find_activation(activation, rows.size()), rows.size_bytes());
  }

  [[nodiscard]] int queue_depth() const override { return static_cast<int>(lanes_.size()); }

  void submit(const Batch& batch, OpRange part) override {
    const int number = next_lane();
    Lane& lane = lanes_[number];
    const DeviceBatch packed = pack(lane, batch);
    const ScheduleKey key{part.begin, part.end, shape_of(packed)};
    const auto enqueue_batch = [&] { enqueue(passes_for(key), lane, packed); };
    const bool decodes = packed.prompts.count == 0 && batch.snapshots.empty() &&
                         (packed.outputs == packed.rows || packed.outputs == 0);
    // A size is captured when it comes a second time, so sizes that a busy server only passes
    // through cost nothing.
    const bool replayable =
        settings_.graphs && decodes && !Plan::needs_host(entries(part), key.shape);
    if (const auto [cached, is_new] =
            replayable ? graphs_.try_emplace({key, number}) : std::pair(graphs_.end(), true);
        is_new) {
      enqueue_batch();
    } else {
      if (!cached->second) {
        cached->second = stream_.capture(enqueue_batch);
      }
      stream_.replay(cached->second);
    }
    request_results(lane, batch, part);
  }

  std::span<const Prediction> wait() override {
    KAMERTON_ASSERT(in_flight_ > 0);
    Lane& lane = lanes_[oldest_lane_];
    const bool followed = --in_flight_ > 0;
    oldest_lane_ = followed ? (oldest_lane_ + 1) % lane_count : 0;
    if (followed) {
      await(lane.finished);
    } else {
      stream_.synchronize();
      if (server_) {
        server_->close();
      }
    }
    if (++batches_ >= next_report_ && !followed) {
      next_report_ *= 2;
      report_experts();
    }
    return lane.results.collect();
  }

  void accept(const Segment& kept) override {
    activate();
    if (plan_.acceptor.enqueue(stream_, kept)) {
      stream_.record(accepted_);
    }
  }

  std::span<const Prediction> profile(const Batch& batch, OpRange part,
                                      std::span<double> seconds) override {
    KAMERTON_ASSERT(in_flight_ == 0 && seconds.size() == entries(part).size());
    Lane& lane = lanes_[next_lane()];
    const DeviceBatch packed = pack(lane, batch);
    const std::vector<Pass> passes =
        plan_.lower(entries(part), shape_of(packed), settings_, Plan::Fusion::apart);
    std::vector<Event> marks;
    const auto enqueue_batch = [&](void (Stream::*record)(const Event&)) {
      enqueue(passes, lane, packed, [&] { (stream_.*record)(marks.emplace_back(create_event())); });
    };
    // As a graph, short ops are not timed waiting for the host to launch them.
    Graph graph;
    if (Plan::needs_host(entries(part), shape_of(packed))) {
      enqueue_batch(&Stream::record);
    } else {
      graph = stream_.capture([&] { enqueue_batch(&Stream::record_in_graph); });
      stream_.replay(graph);
    }
    request_results(lane, batch, part);
    const std::span<const Prediction> predictions = wait();
    for (std::size_t index = 0; index < seconds.size(); ++index) {
      seconds[index] += seconds_between(marks[index], marks[index + 1]);
    }
    return predictions;
  }

  void copy_slots(CacheGroup group, std::span<const SlotCopy> copies) override {
    activate();
    plan_.cache.enqueue_copies(stream_, group, copies);
    stream_.synchronize();
  }

  void export_slot(CacheSlot slot, std::span<std::byte> bytes) override {
    prepare_to_move(slot);
    plan_.cache.export_slot(courier_, slot, bytes);
  }

  void import_slot(CacheSlot slot, std::span<const std::byte> bytes) override {
    prepare_to_move(slot);
    plan_.cache.import_slot(courier_, slot, bytes);
  }

 private:
  static BatchShape shape_of(const DeviceBatch& batch) {
    return {batch.rows,    batch.outputs,      batch.single_rows.count > 0,
            batch.decodes, batch.adapters > 0, batch.media_rows != nullptr};
  }

  [[nodiscard]] std::span<const Plan::Entry> entries(OpRange part) const {
    KAMERTON_ASSERT(ops().begin <= part.begin && part.begin <= part.end && part.end <= ops().end);
    return std::span(plan_.entries).subspan(part.begin - ops().begin, part.end - part.begin);
  }

  /// The CPU and the bus share the misses so that they finish together.
  void start_server(const HostedExperts& experts, const ThreadOptions& threads) {
    server_.emplace(*find_tile_kernels(), plan_.workspace.postbox.mailbox,
                    plan_beside_engine(threads));
    if (!settings_.cpu_share) {
      const double rate = server_->measure_rate(experts);
      log::debug("the CPU runs CUDA{}'s experts at {:.1f} GB/s", device_, rate / 1e9);
      settings_.cpu_share = static_cast<int>(100 * rate / (rate + settings_.bus_bytes_per_second));
    }
  }

  void activate() const { check(cudaSetDevice(device_), "select a device"); }

  /// The courier has a stream of its own, and a sequence's state may still be accepting rows.
  void prepare_to_move(CacheSlot slot) const {
    activate();
    if (slot.group == CacheGroup::recurrent) {
      await(accepted_);
    }
  }

  [[nodiscard]] float* find_activation(ActivationId id, std::size_t floats) const {
    const Activation& activation = program_.activations.at(id);
    const std::size_t rows = activation_rows(activation, limits_);
    KAMERTON_ASSERT(plan_.activations[id] != nullptr && floats <= rows * activation.width);
    return plan_.activations[id];
  }

  void transfer(void* to, const void* from, std::size_t bytes) {
    activate();
    stream_.copy(to, from, bytes);
    stream_.synchronize();
  }

  void report_experts() {
    if (plan_.workspace.expert_tally != nullptr) {
      ExpertTally tally;
      transfer(&tally, plan_.workspace.expert_tally, sizeof(tally));
      if (const std::string line = describe_tally(tally); !line.empty()) {
        log::info("CUDA{}: {}", device_, line);
      }
    }
  }

  int next_lane() {
    KAMERTON_ASSERT(in_flight_ < queue_depth());
    activate();
    if (server_) {
      server_->open();
    }
    if (in_flight_ > 0) {
      stream_.record(lanes_[oldest_lane_].finished);
    }
    return (oldest_lane_ + in_flight_) % lane_count;
  }

  DeviceBatch pack(Lane& lane, const Batch& batch) const {
    for (const Segment& segment : batch.segments) {
      plan_.cache.check({CacheGroup::recurrent, segment.state});
    }
    for (const Snapshot& snapshot : batch.snapshots) {
      plan_.cache.check({CacheGroup::recurrent, snapshot.state});
    }
    return lane.buffer.pack(batch);
  }

  std::span<const Pass> passes_for(const ScheduleKey& key) {
    if (const auto known = std::ranges::find(schedules_, key, &Schedule::key);
        known != schedules_.end()) {
      schedules_.splice(schedules_.begin(), schedules_, known);
    } else {
      schedules_.push_front({key, plan_.lower(entries({key.first_op, key.end_op}), key.shape,
                                              settings_, Plan::Fusion::fused)});
      schedules_.resize(std::min(schedules_.size(), kept_schedules));
    }
    return schedules_.front().passes;
  }

  void enqueue(std::span<const Pass> passes, const Lane& lane, const DeviceBatch& batch,
               std::function<void()> mark = {}) {
    lane.buffer.enqueue_fetch(stream_);
    launch(passes, {.stream = stream_,
                    .settings = settings_,
                    .workspace = plan_.workspace,
                    .blas = blas_ ? &*blas_ : nullptr,
                    .streamer = streamer_ ? &*streamer_ : nullptr,
                    .prefetcher = prefetcher_ ? &*prefetcher_ : nullptr,
                    .batch = batch,
                    .buffer = lane.buffer,
                    .results = lane.results.selected(),
                    .mark = std::move(mark)});
  }

  /// From here on, the batch is in flight.
  void request_results(Lane& lane, const Batch& batch, OpRange part) {
    if (const Selector* selector = Plan::selector(entries(part))) {
      lane.results.request(stream_, selector->logits, batch.outputs);
    } else {
      lane.results.request(stream_, nullptr, {});
    }
    ++in_flight_;
  }

  int device_;
  const Program& program_;
  StageLimits limits_;
  Settings settings_;
  DeviceBuffer memory_;
  PinnedRegion pinned_;
  Plan plan_;
  std::vector<Lane> lanes_;
  int oldest_lane_ = 0;
  int in_flight_ = 0;
  std::uint64_t batches_ = 0;
  std::uint64_t next_report_ = first_reported_batch;
  Stream stream_;
  Event accepted_ = create_event();
  Courier courier_;
  std::optional<Blas> blas_;
  std::optional<Streamer> streamer_;
  std::optional<Prefetcher> prefetcher_;
  std::optional<ExpertServer> server_;
  std::list<Schedule> schedules_;  ///< The latest first.
  /// For batches that only decode. A graph holds the addresses of its lane.
  std::map<std::pair<ScheduleKey, int>, Graph> graphs_;
};

}  // namespace

MemoryUse estimate_stage(const Program& program, OpRange ops, const StageOptions& options,
                         const Settings& settings) {
  Arena arena;
  const Plan plan(program, ops, options, settings, arena);
  return arena.use();
}

std::unique_ptr<Stage> make_stage(int device, const Program& program, OpRange ops,
                                  const StageOptions& options, const Settings& settings) {
  Arena sized;
  const Plan plan(program, ops, options, settings, sized);
  DeviceBuffer memory = allocate_device(sized.use().total());
  PinnedRegion pinned(sized.use().pinned);
  Arena arena(memory.get(), pinned.data(), sized);
  return std::make_unique<CudaStage>(device, program, ops, options, settings, std::move(memory),
                                     std::move(pinned), arena);
}

}  // namespace kamerton::cuda
