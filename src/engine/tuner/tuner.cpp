#include "engine/tuner/tuner.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <functional>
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
/// Compiling counts against a race after this, so that a first start ends on any driver.
constexpr double most_stopped_seconds = 90;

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

/// Given threads leave the cores out of a race, and their number does not bear on the kernels, so
/// all values share a profile. It is not the default's, which a race on one thread must not decide.
constexpr std::string_view given_threads = ", given threads";

/// The user's settings that bear on a race, but for the cache formats.
std::string describe_settings(const StageOptions& options, DeviceKind kind, bool chooses_chunk,
                              bool races_npu) {
  std::string text = chooses_chunk ? "any chunk" : "a given chunk";
  if (!options.picks.all().empty()) {
    text += ", " + options.picks.describe();
  }
  if (kind == DeviceKind::cpu && options.threads.any_given()) {
    // The NPU is raced against those very threads.
    text += races_npu ? describe_threads(options.threads) : std::string(given_threads);
  }
  return text;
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

/// Only there does attention take enough of the time for the cache's formats to matter.
bool chooses_attention(const Choice& choice) {
  return choice.course == Course::long_decode;
}

/// The same rules, with a clock that stops while the device's kernels compile. Or else a slow
/// compiler would leave later choices untried, and the profile would keep their defaults for good.
RaceRules without_compiling(RaceRules rules, const Device& device) {
  rules.now = [now = rules.now, &device, before = device.compiling_seconds()] {
    const std::chrono::duration<double> stopped(
        std::min(device.compiling_seconds() - before, most_stopped_seconds));
    return now() - std::chrono::duration_cast<Clock::duration>(stopped);
  };
  return rules;
}

Picks picks_or_defaults(const Tuner& tuner, const ProfileStore& store) {
  try {
    return tuner.worthwhile() ? tuner.load_or_race(store) : Picks();
  } catch (const ResourceError& error) {
    log::warning("there is no room to tune, so the defaults stay: {}", error.what());
    return {};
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
      chunk_(step_rows(options, device_.info())),
      // A sample shows nothing of what larger steps save on the bus.
      chooses_chunk_(options.step_rows == 0 && !placement.stages.empty() &&
                     placement.working_stages().size() == 1 && stage.cached.empty()),
      key_{.device = device_.info().description,
           .model = describe_shapes(program, layers_),
           .settings =
               describe_settings(options_, device_.info().kind, chooses_chunk_, npu_ != nullptr),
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
    choices.push_back(chunk_choice(device_.info()));
  }
  if (std::ranges::none_of(layers_, std::bind_front(attends, std::cref(program_)))) {
    std::erase_if(choices, chooses_attention);
  }
  if (encodes()) {
    std::erase_if(choices, [](const Choice& choice) { return choice.course != Course::prompt; });
  }
  return choices;
}

RaceResult Tuner::run(const RaceRules& rules, const std::optional<Picks>& settled) const {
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
    if (settled) {
      std::erase_if(open, std::not_fn(chooses_attention));
    }
    drop_cores_if_shared(open, device_.info());
    return race(std::ref(track), open, settled.value_or(Picks()).overridden_by(options_.picks),
                without_compiling(rules, device_), report);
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

bool Tuner::save(const ProfileStore& store, const RaceResult& result) const {
  return store.save(key_, part_of(result, false)) &&
         (!races_attention() || store.save(attention_key(), part_of(result, true)));
}

Picks Tuner::load_or_race(const ProfileStore& store) const {
  std::optional<Picks> common;
  std::optional<Picks> attention;
  const auto load = [&] {
    common = load_common(store);
    attention = races_attention() ? store.load(attention_key()) : Picks();
    return common && attention;
  };
  if (!load()) {
    const Descriptor turn = store.take_turn();
    if (!load()) {
      const RaceResult result = run(RaceRules::quick(), common);
      common ? store.save(attention_key(), result) : save(store, result);
      return common.value_or(Picks()).overridden_by(result.picks);
    }
  }
  return common->overridden_by(*attention);
}

bool Tuner::races_attention() const {
  return std::ranges::any_of(choices(), [&](const Choice& choice) {
    return chooses_attention(choice) && !options_.picks.all().contains(choice.name);
  });
}

ProfileKey Tuner::attention_key() const {
  ProfileKey key = key_;
  key.settings +=
      fmt::format(", attention over {} keys and {} values", format_info(options_.cache.keys).name,
                  format_info(options_.cache.values).name);
  return key;
}

RaceResult Tuner::part_of(const RaceResult& result, bool attention) const {
  const std::vector<Choice> all = choices();
  const auto belongs = [&](const std::string& name) {
    const auto choice = std::ranges::find(all, name, &Choice::name);
    return (choice != all.end() && chooses_attention(*choice)) == attention;
  };
  RaceResult part{.heats = result.heats};
  std::erase_if(part.heats, [&](const Heat& heat) { return !belongs(heat.choice); });
  for (const auto& [name, candidate] : result.picks.all()) {
    if (belongs(name)) {
      part.picks.set(name, candidate);
    }
  }
  return part;
}

/// Given threads can also take the default's profile, less its cores.
std::optional<Picks> Tuner::load_common(const ProfileStore& store) const {
  if (std::optional<Picks> own = store.load(key_); own || !key_.settings.ends_with(given_threads)) {
    return own;
  }
  ProfileKey usual = key_;
  usual.settings.resize(usual.settings.size() - given_threads.size());
  const std::optional<Picks> stored = store.load(usual);
  if (!stored) {
    return std::nullopt;
  }
  Picks picks;
  for (const auto& [name, candidate] : stored->all()) {
    if (!chooses_cores({name})) {
      picks.set(name, candidate);
    }
  }
  return picks;
}

double Tuner::gain(const Picks& picks, Course course) const {
  SampleTrack track(device_, program_, layers_, options_, chunk_);
  const std::unique_ptr<Benchmark> tuned = track(picks.overridden_by(options_.picks), course);
  return compare(*track(options_.picks, course), *tuned, RaceRules::thorough().laps);
}

std::string describe_threads(const ThreadOptions& threads) {
  return threads.any_given()
             ? fmt::format(", -t {} -tb {} on [{}]{}", threads.decode, threads.prefill,
                           fmt::join(threads.cpus, " "), threads.strict ? " strictly" : "")
             : "";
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
    const Picks picks = picks_or_defaults(tuner, store);
    if (!picks.all().empty()) {
      tuned.tuned[stage.device] = picks;
    }
    if (const Choice chunks = chunk_choice(stage.device->info());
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
