#include "engine/tuner/tuner.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <set>
#include <utility>

#include "backends/offload_request.h"
#include "base/build_id.h"
#include "base/cache_folder.h"
#include "base/error.h"
#include "base/log.h"
#include "engine/tuner/sample_track.h"
#include "engine/tuner/trial.h"
#include "tuning/contention.h"

namespace kamerton::tuner {
namespace {

using Clock = std::chrono::steady_clock;

/// Less than this fits in a cache, and runs faster than anyone reads.
constexpr std::size_t least_bytes = std::size_t{32} << 20U;

/// "Q4_0 1536x256, Q4_0 1536x8960": the same for a model and its fine-tunes.
std::string describe_shapes(const Program& program, std::span<const OpRange> layers) {
  std::set<std::string> shapes;
  for (const OpRange layer : layers) {
    for (const Op& op : program.slice(layer)) {
      for (const Tensor* tensor : traits_of(op).tensors) {
        shapes.insert(
            fmt::format("{} {}", format_info(tensor->format).name, fmt::join(tensor->shape, "x")));
      }
    }
  }
  return fmt::to_string(fmt::join(shapes, ", "));
}

/// The user's settings that a race must respect.
std::string describe_settings(const StageOptions& options, DeviceKind kind, bool chooses_chunk) {
  std::string text = fmt::format("{} keys, {} values", format_info(options.cache.keys).name,
                                 format_info(options.cache.values).name);
  const auto& [decode, prefill, cpus, strict] = options.threads;
  if (kind == DeviceKind::cpu && options.threads.any_given()) {
    text += fmt::format(", -t {} -tb {} on [{}]{}", decode, prefill, fmt::join(cpus, " "),
                        strict ? " strictly" : "");
  }
  if (!options.picks.all().empty()) {
    text += ", " + options.picks.describe();
  }
  return chooses_chunk ? text : text + ", a given chunk";
}

const MatrixOffload* npu_to_race(const Device& device, const Picks& forced) {
  const auto* offloading = dynamic_cast<const Offloading*>(&device);
  return offloading != nullptr && OffloadRequest::read(forced).automatic ? offloading->offload()
                                                                         : nullptr;
}

/// With a forced number of layers on the NPU, what is left to tune is the CPU by itself.
StageOptions options_to_race(StageOptions options, bool races_npu) {
  options.picks = races_npu ? for_offload_race(options.picks) : without_offload(options.picks);
  return options;
}

bool chooses_cores(const Choice& choice) {
  return choice.name.ends_with("_cores");
}

/// On a busy machine fewer threads win, and the profile would keep them after it has gone quiet.
void drop_cores_if_shared(std::vector<Choice>& choices, const DeviceInfo& device) {
  if (std::ranges::any_of(choices, chooses_cores) && cores_are_shared(device.default_threads)) {
    log::warning(
        "other programs are using the cores, so the threads stay at their default; run `kamerton "
        "tune` when the machine is idle");
    std::erase_if(choices, chooses_cores);
  }
}

std::optional<Picks> load_or_race(const Tuner& tuner, const ProfileStore& store) {
  if (std::optional<Picks> stored = store.load(tuner.key())) {
    return stored;
  }
  const Descriptor turn = store.take_turn();
  if (std::optional<Picks> stored = store.load(tuner.key())) {
    return stored;
  }
  try {
    const RaceResult result = tuner.run(RaceRules::quick());
    store.save(tuner.key(), result);
    return result.picks;
  } catch (const ResourceError& error) {
    log::warning("there is no room to tune, so the defaults stay: {}", error.what());
    return std::nullopt;
  }
}

}  // namespace

Tuner::Tuner(const Program& program, const Placement& placement, const StagePlan& stage,
             const EngineOptions& options)
    : program_(program),
      device_(*stage.device),
      layers_(sample_layers(program, stage.ops)),
      npu_(npu_to_race(device_, options.stage.picks)),
      options_(options_to_race(options.stage, npu_ != nullptr)),
      chunk_(step_rows(options, device_.info().kind == DeviceKind::gpu)),
      // A sample shows nothing of what larger steps save between devices.
      chooses_chunk_(options.step_rows == 0 && placement.stages.size() == 1),
      key_{.device = device_.info().description,
           .model = describe_shapes(program, layers_),
           .settings = describe_settings(options_, device_.info().kind, chooses_chunk_),
           .fingerprint =
               device_.fingerprint() + (npu_ != nullptr ? "; " + npu_->info().fingerprint : ""),
           .build = build_id()} {}

bool Tuner::worthwhile() const {
  std::size_t bytes = 0;
  for (const OpRange layer : layers_) {
    // A sample runs whole layers, so it cannot leave an op to the CPU.
    if (std::ranges::any_of(program_.slice(layer), [&](const Op& op) {
          return device_.why_unsupported(program_, op).has_value();
        })) {
      return false;
    }
    bytes += weight_bytes(program_, layer);
  }
  return device_.info().kind != DeviceKind::reference && bytes >= least_bytes;
}

bool Tuner::encodes() const {
  return !layers_.empty() && is_encoder_layer(program_, layers_.front());
}

std::vector<Choice> Tuner::choices() const {
  std::vector<Choice> choices = device_.choices();
  if (options_.threads.any_given()) {
    std::erase_if(choices, chooses_cores);
  }
  if (npu_ != nullptr) {
    // They go first, since a quick race may not reach its last choices.
    const std::vector<Choice> own = offload_choices(npu_->info(), options_.picks);
    choices.insert(choices.begin(), own.begin(), own.end());
  }
  if (chooses_chunk_) {
    choices.push_back(chunk_choice(device_.info().kind));
  }
  if (encodes()) {
    std::erase_if(choices, [](const Choice& choice) { return choice.course != Course::prompt; });
  }
  return choices;
}

RaceResult Tuner::run(const RaceRules& rules) const {
  const std::string& name = device_.info().name;
  log::info("tuning {} for this model; later starts reuse the result, and --no-tune skips it",
            name);
  const Clock::time_point start = Clock::now();
  const auto seconds = [&] { return std::chrono::duration<double>(Clock::now() - start).count(); };
  double last_report = 0;
  const auto report = [&](const Choice& choice, int done, int total) {
    if (seconds() >= last_report + 1) {
      last_report = seconds();
      log::info("tuning {}: {} ({} of {})", name, choice.name, done + 1, total);
    }
  };
  RaceResult result = within_memory([&] {
    SampleTrack track(device_, program_, layers_, options_, chunk_);
    std::vector<Choice> open = choices();
    drop_cores_if_shared(open, device_.info());
    return race(std::ref(track), open, options_.picks, rules, report);
  });
  for (const Heat& heat : result.heats) {
    if (!heat.fault.empty()) {
      log::warning("dropped {}={}: {}", heat.choice, heat.candidate, heat.fault);
    }
  }
  log::info("tuned {} in {:.1f} s: {}", name, seconds(),
            result.picks.all().empty() ? "the defaults are best" : result.picks.describe());
  return result;
}

double Tuner::gain(const Picks& picks, Course course) const {
  SampleTrack track(device_, program_, layers_, options_, chunk_);
  const std::unique_ptr<Benchmark> tuned = track(picks.overridden_by(options_.picks), course);
  return compare(*track(options_.picks, course), *tuned, RaceRules::thorough().laps);
}

ProfileStore default_store() {
  const std::filesystem::path caches = cache_folder();
  return ProfileStore(caches.empty() ? caches : caches / "tuning");
}

Placement retune(const Program& program, const Device& host, std::span<const Device* const> targets,
                 const EngineOptions& options, const Capacity& capacity, Placement untuned,
                 const ProfileStore& store) {
  EngineOptions tuned = options;
  for (const StagePlan& stage : untuned.stages) {
    const Tuner tuner(program, untuned, stage, options);
    const Picks picks = tuner.worthwhile() ? load_or_race(tuner, store).value_or(Picks()) : Picks();
    if (!picks.all().empty()) {
      tuned.tuned[stage.device] = picks;
    }
    if (const Choice chunks = chunk_choice(stage.device->info().kind);
        picks.all().contains(chunks.name)) {
      tuned.step_rows = picks.get_number(chunks);
    }
  }
  if (tuned.tuned.empty()) {
    return untuned;
  }
  // Picks may need more memory, which is never worth a layer's place or a failure to load.
  for (const int rows : {tuned.step_rows, options.step_rows}) {
    tuned.step_rows = rows;
    try {
      Placement placement = place(program, host, targets, tuned, capacity);
      if (placement.describe(program) == untuned.describe(program)) {
        return placement;
      }
    } catch (const ResourceError& error) {
      log::debug("with the tuned picks, {}", error.what());
    }
  }
  log::warning("the tuned picks need more memory than is free, so the defaults stay");
  return untuned;
}

}  // namespace kamerton::tuner
