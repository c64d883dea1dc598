#include "backends/cuda/stage.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "backends/cuda/courier.h"
#include "backends/cuda/plan.h"
#include "backends/cuda/step_buffer.h"
#include "backends/cuda/upload.h"
#include "base/error.h"

namespace kamerton::cuda {
namespace {

class CudaStage final : public Stage {
 public:
  CudaStage(int device, const Program& program, OpRange ops, const StageOptions& options,
            const Settings& settings, DeviceBuffer memory, Arena& arena)
      : Stage(ops),
        device_(device),
        program_(program),
        limits_(options.limits),
        settings_(settings),
        portable_page_bytes_(portable_page_bytes(program, ops, options)),
        portable_state_bytes_(portable_state_bytes(program, ops, options)),
        memory_(std::move(memory)),
        results_(allocate_pinned(std::max(1, limits_.outputs) * sizeof(SelectResult))),
        plan_(program, ops, options, settings, arena, results()),
        steps_(limits_, plan_.vocabulary(), plan_.step),
        stream_(settings.overlap, settings.hardware.instructions),
        courier_(settings.hardware.instructions),
        predictions_(limits_.outputs),
        // Left untouched, this takes no memory until a caller asks for all the logits.
        logits_(std::make_unique_for_overwrite<float[]>(  // NOLINT(modernize-avoid-c-arrays)
            static_cast<std::size_t>(limits_.outputs) * plan_.vocabulary())) {
    if (plan_.workspace.blas != nullptr) {
      blas_.emplace(stream_, plan_.workspace.blas, settings.gemm == Gemm::pedantic);
    }
    std::vector<Placement> streamed;
    for (const Plan::Entry& entry : plan_.entries) {
      streamed.insert(streamed.end(), entry.streamed.begin(), entry.streamed.end());
    }
    if (!streamed.empty()) {
      uploader_.emplace(device, streamed);
    }
  }

  void write(ActivationId activation, std::span<const float> rows) override {
    transfer(find_activation(activation, rows.size()), rows.data(), rows.size_bytes());
  }

  void read(ActivationId activation, std::span<float> rows) override {
    transfer(rows.data(), find_activation(activation, rows.size()), rows.size_bytes());
  }

  std::span<const Prediction> run(const Batch& batch, OpRange part) override {
    const Step step = begin(batch);
    const auto enqueue_step = [&] {
      enqueue_ops(
          step, part, [] {}, false);
    };
    const bool decodes = step.prompts.count == 0 && batch.snapshots.empty() &&
                         (step.outputs == step.rows || step.outputs == 0);
    if (!settings_.graphs || !decodes || streams(part)) {
      enqueue_step();
      return finish(batch, part);
    }
    // A size is captured when it comes a second time, so sizes that a busy server only passes
    // through cost nothing.
    const auto [cached, is_new] =
        graphs_.try_emplace({part.begin, part.end, step.rows, step.outputs});
    if (is_new) {
      enqueue_step();
    } else {
      if (!cached->second) {
        cached->second = stream_.capture(enqueue_step);
      }
      stream_.replay(cached->second);
    }
    return finish(batch, part);
  }

  std::span<const Prediction> profile(const Batch& batch, OpRange part,
                                      std::span<double> seconds) override {
    KAMERTON_ASSERT(seconds.size() == entries(part).size());
    const Step step = begin(batch);
    std::vector<Event> marks;
    const auto enqueue_step = [&](void (Stream::*record)(const Event&)) {
      enqueue_ops(
          step, part, [&] { (stream_.*record)(marks.emplace_back(create_event())); }, true);
    };
    // As a graph, short ops are not timed waiting for the host to launch them.
    Graph graph;
    if (streams(part)) {
      enqueue_step(&Stream::record);
    } else {
      graph = stream_.capture([&] { enqueue_step(&Stream::record_in_graph); });
      stream_.replay(graph);
    }
    const std::span<const Prediction> predictions = finish(batch, part);
    for (std::size_t index = 0; index < seconds.size(); ++index) {
      seconds[index] += seconds_between(marks[index], marks[index + 1]);
    }
    return predictions;
  }

  void copy_page(PageId from, PageId to) override {
    KAMERTON_ASSERT(std::min(from, to) >= 0 && std::max(from, to) < limits_.pages);
    for_each_cache([&](const AttentionLayer&, const Cache& cache, std::byte*) {
      stream_.copy(cache.sheet(to), cache.sheet(from), cache.page_bytes);
    });
    stream_.synchronize();
  }

  void export_page(PageId page, std::span<std::byte> bytes) override {
    check_page(page, bytes.size());
    for_each_cache([&](const AttentionLayer& layer, const Cache& cache, std::byte* portable) {
      export_cache_page(courier_.stream(), layer, cache, page, portable);
    });
    courier_.fetch(std::array{std::span(plan_.portable_page, bytes.size())}, bytes);
  }

  void import_page(PageId page, std::span<const std::byte> bytes) override {
    check_page(page, bytes.size());
    activate();
    courier_.send(bytes, std::array{std::span(plan_.portable_page, bytes.size())});
    for_each_cache([&](const AttentionLayer& layer, const Cache& cache, std::byte* portable) {
      import_cache_page(courier_.stream(), layer, cache, page, portable);
    });
    courier_.stream().synchronize();
  }

  void copy_state(StateId from, StateId to) override {
    check_state(from);
    check_state(to);
    if (from != to) {
      activate();
      for (const StateSlots& slots : plan_.states) {
        stream_.copy(slots[to], slots[from], slots.bytes());
      }
      stream_.synchronize();
    }
  }

  void export_state(StateId state, std::span<std::byte> bytes) override {
    KAMERTON_ASSERT(bytes.size() == portable_state_bytes_);
    activate();
    courier_.fetch(parts_of(state), bytes);
  }

  void import_state(StateId state, std::span<const std::byte> bytes) override {
    KAMERTON_ASSERT(bytes.size() == portable_state_bytes_);
    activate();
    courier_.send(bytes, parts_of(state));
  }

 private:
  [[nodiscard]] std::span<const Plan::Entry> entries(OpRange part) const {
    KAMERTON_ASSERT(ops().begin <= part.begin && part.begin <= part.end && part.end <= ops().end);
    return std::span(plan_.entries).subspan(part.begin - ops().begin, part.end - part.begin);
  }

  /// A graph cannot hold the host's part in streaming.
  [[nodiscard]] bool streams(OpRange part) const {
    return uploader_ && std::ranges::any_of(entries(part), [](const Plan::Entry& entry) {
             return !entry.streamed.empty();
           });
  }

  [[nodiscard]] SelectResult* results() const {
    return reinterpret_cast<SelectResult*>(results_.get());
  }

  void activate() const { check(cudaSetDevice(device_), "select a device"); }

  [[nodiscard]] float* find_activation(ActivationId id, std::size_t floats) const {
    const Activation& activation = program_.activations.at(id);
    const std::size_t rows = activation_rows(activation, limits_);
    KAMERTON_ASSERT(plan_.activations[id] != nullptr && floats <= rows * activation.width);
    return plan_.activations[id];
  }

  void check_page(PageId page, std::size_t bytes) const {
    KAMERTON_ASSERT(page >= 0 && page < limits_.pages && bytes == portable_page_bytes_);
  }

  void check_state(StateId state) const {
    KAMERTON_ASSERT(plan_.states.empty() || (state >= 0 && state < limits_.states));
  }

  void transfer(void* to, const void* from, std::size_t bytes) {
    activate();
    stream_.copy(to, from, bytes);
    stream_.synchronize();
  }

  /// Calls `function(layer, cache, portable)` in the order of a portable page.
  template <typename Function>
  void for_each_cache(const Function& function) {
    activate();
    std::byte* portable = plan_.portable_page;
    for (const Plan::Entry& entry : plan_.entries) {
      const auto* attention = std::get_if<Attention>(&entry.op);
      if (attention != nullptr && attention->owns_cache()) {
        const AttentionLayer& layer = attention->layer();
        for (const Cache& cache : {layer.keys, layer.values}) {
          function(layer, cache, portable);
          portable += packed_bytes(cache.format, layer.head_width) * layer.kv_heads * page_tokens;
        }
      }
    }
  }

  /// A slot's memory for each recurrent op, in the order of a portable state.
  [[nodiscard]] std::vector<std::span<std::byte>> parts_of(StateId state) const {
    check_state(state);
    std::vector<std::span<std::byte>> parts;
    parts.reserve(plan_.states.size());
    for (const StateSlots& slots : plan_.states) {
      parts.push_back(std::as_writable_bytes(std::span(slots[state], slots.floats)));
    }
    return parts;
  }

  Step begin(const Batch& batch) {
    for (const Segment& segment : batch.segments) {
      check_state(segment.state);
    }
    for (const Snapshot& snapshot : batch.snapshots) {
      check_state(snapshot.state);
    }
    KAMERTON_ASSERT(batch.rows() <= limits_.rows &&
                    std::ssize(batch.segments) <= limits_.segments &&
                    std::ssize(batch.outputs) <= limits_.outputs);
    activate();
    return steps_.pack(batch);
  }

  /// Calls `mark` before the first op and after each. With `apart`, no op does work of another's.
  template <typename Function>
  void enqueue_ops(const Step& step, OpRange part, const Function& mark, bool apart) {
    Deferred deferred;
    Context context{stream_, settings_, plan_.workspace, blas_ ? &*blas_ : nullptr,
                    step,    {},        deferred,        steps_.rounds()};
    steps_.enqueue_fetch(stream_);
    mark();
    for (const Plan::Entry& entry : entries(part)) {
      if (uploader_ && !entry.streamed.empty() && (!entry.runs_on_outputs || step.outputs > 0)) {
        context.finish_deferred();
        stream_.synchronize();  // The last streamed op's weights are about to be overwritten.
        uploader_->send(entry.streamed, false);
      }
      context.lookahead = step.rows == 1 && !apart ? entry.lookahead : Lookahead{};
      enqueue(entry, context);
      if (apart) {
        context.finish_deferred();
      }
      mark();
    }
    context.finish_deferred();
  }

  std::span<const Prediction> finish(const Batch& batch, OpRange part) {
    const Selector* selector = part.end == ops().end ? plan_.selector() : nullptr;
    const std::size_t outputs = selector != nullptr ? batch.outputs.size() : 0;
    const std::size_t vocabulary = plan_.vocabulary();
    for (std::size_t index = 0; index < outputs; ++index) {
      const bool wanted = batch.outputs[index].selection.all_logits;
      const std::span<float> logits(logits_.get() + index * vocabulary, wanted ? vocabulary : 0);
      if (wanted) {
        stream_.copy(logits.data(), selector->logits + index * vocabulary, logits.size_bytes());
      }
      predictions_[index].logits = logits;
    }
    stream_.synchronize();
    for (std::size_t index = 0; index < outputs; ++index) {
      const SelectResult& result = results()[index];
      predictions_[index].candidates = std::span(result.candidates).first(result.count);
      predictions_[index].log_denominator = result.log_denominator;
    }
    return std::span(predictions_).first(outputs);
  }

  int device_;
  const Program& program_;
  StageLimits limits_;
  Settings settings_;
  std::size_t portable_page_bytes_;
  std::size_t portable_state_bytes_;
  DeviceBuffer memory_;
  PinnedBuffer results_;
  Plan plan_;
  StepBuffer steps_;
  Stream stream_;
  Courier courier_;  ///< With `plan_.portable_page`, all that exports and imports change.
  std::optional<Blas> blas_;
  std::optional<Uploader> uploader_;
  /// For decode steps, by the ends of their part and their numbers of rows and outputs.
  std::map<std::array<int, 4>, Graph> graphs_;
  std::vector<Prediction> predictions_;
  std::unique_ptr<float[]> logits_;  // NOLINT(modernize-avoid-c-arrays)
};

}  // namespace

MemoryUse estimate_stage(const Program& program, OpRange ops, const StageOptions& options,
                         const Settings& settings) {
  Arena arena;
  const Plan plan(program, ops, options, settings, arena, nullptr);
  return arena.use();
}

std::unique_ptr<Stage> make_stage(int device, const Program& program, OpRange ops,
                                  const StageOptions& options, const Settings& settings) {
  Arena sized;
  const Plan plan(program, ops, options, settings, sized, nullptr);
  DeviceBuffer memory = allocate_device(sized.use().total());
  Arena arena(memory.get(), sized);
  auto stage = std::make_unique<CudaStage>(device, program, ops, options, settings,
                                           std::move(memory), arena);
  upload(device, arena);
  return stage;
}

}  // namespace kamerton::cuda
