#include "engine/tuner/device_race.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "backends/offload_request.h"
#include "backends/registry/gpu_signs.h"
#include "backends/registry/only_by_name.h"
#include "base/error.h"
#include "base/log.h"
#include "engine/tuner/sample_track.h"
#include "engine/tuner/trial.h"
#include "engine/tuner/tuner.h"

namespace kamerton::tuner {
namespace {

using Devices = std::vector<const Device*>;

/// The request that decides.
constexpr int prompt_tokens = 512;
constexpr int reply_tokens = 128;
/// More than a cache holds, and less than SampleTrack takes on any device, so that all run the
/// same.
constexpr std::size_t decode_bytes = std::size_t{96} << 20U;
constexpr int laps = 3;
/// A lap this long is not changed much by noise.
constexpr double decisive_seconds = 0.25;

/// The same for cards of one model under one driver.
std::string kind_of(const Device* device) {
  return fmt::format("{}; {}; {}", device->info().backend, device->info().description,
                     device->fingerprint());
}

/// Each card once, though a driver that is installed twice lists it twice.
Devices all_like(const Device* example, std::span<const Device* const> devices) {
  Devices alike;
  for (const Device* device : devices) {
    const auto is_same = [&](const Device* other) {
      return other->info().is_same_card(device->info());
    };
    if (kind_of(device) == kind_of(example) && std::ranges::none_of(alike, is_same)) {
      alike.push_back(device);
    }
  }
  return alike;
}

/// Throws UnsupportedError if the device lacks an op or a shape. It need not read a table from its
/// file.
void require_support(const Device& device, const Program& program, StageOptions options) {
  options.limits = LoneBatch::limits(1, 1);
  for (int op = 0; op < program.all().end; ++op) {
    if (traits_of(program.ops[op]).tensor_use == TensorUse::unloaded) {
      options.absent.push_back(op);
    }
  }
  static_cast<void>(device.estimate(program, program.all(), options));
}

double best_lap(SampleTrack track, const Picks& picks, Course course) {
  const std::unique_ptr<Benchmark> benchmark = track(picks, course);
  double best = benchmark->lap();
  for (int lap = 1; lap < laps && best < decisive_seconds; ++lap) {
    best = std::min(best, benchmark->lap());
  }
  return best;
}

/// The seconds that one layer adds to the request.
double time_request(const Device& device, const Program& program, const StageOptions& options) {
  require_support(device, program, options);
  const std::vector<OpRange> layers = sample_layers(program, program.all());
  std::size_t count = 0;
  for (std::size_t bytes = 0; count < layers.size() && bytes < decode_bytes; ++count) {
    bytes += weight_bytes(program, layers[count]);
  }
  const auto lap = [&](std::size_t sampled, Course course) {
    return best_lap({device, program, std::span(layers).first(sampled), options, prompt_tokens},
                    options.picks, course);
  };
  if (is_encoder_layer(program, layers.front())) {
    return lap(1, Course::prompt);
  }
  return lap(1, Course::small_batches) * prompt_tokens / small_batch_tokens() +
         lap(count, Course::decode) * reply_tokens / static_cast<double>(count);
}

/// The name of the device through which each card is reached, by its UUID.
using Ways = std::map<std::string, std::string>;

/// Notes the cards that this process has not used before, and returns all that it has.
Ways note_ways(const Devices& used = {}) {
  static std::mutex mutex;
  static Ways ways;
  const std::scoped_lock lock(mutex);
  for (const Device* device : used) {
    if (const DeviceInfo& info = device->info(); !info.uuid.empty()) {
      ways.try_emplace(info.uuid, info.name);
    }
  }
  return ways;
}

/// One start's choice among the GPUs that CUDA does not reach. A stored result opens only the
/// winner's driver, and none if that is the CPU.
class Chooser {
 public:
  Chooser(const Program& program, DeviceRegistry& registry, const EngineOptions& options,
          std::string_view signs)
      : program_(program),
        registry_(registry),
        options_(options.stage),
        wants_gpu_(options.gpu_layers.has_value()) {
    options_.cache = {};  // The race is too shallow for the formats to matter.
    EngineOptions any_threads = options;
    any_threads.stage.threads = {};
    const Tuner host(program, {}, {.device = &registry.cpu(), .ops = program.all()}, any_threads);
    worth_racing_ = host.worthwhile();
    key_ = host.key();
    key_.device = wants_gpu_ ? "any GPU" : key_.device + " or any GPU";
    key_.settings += wants_gpu_ ? "" : describe_threads(options_.threads);
    key_.fingerprint += fmt::format("; {}", signs);
    open_key_ = key_;
    for (const auto& [uuid, name] : ways_) {
      key_.device += ", through " + name;
    }
  }

  Devices choose(Racing racing) {
    if (!worth_racing_) {
      return wants_gpu_ ? likeliest_gpus() : Devices();
    }
    if (std::optional<Devices> stored = racing == Racing::always ? std::nullopt : load()) {
      return *stored;
    }
    if (racing == Racing::never) {
      return likeliest_gpus();
    }
    const Descriptor turn = store_.take_turn();
    const std::optional<Devices> stored = racing == Racing::always ? std::nullopt : load();
    return stored ? *stored : race_and_store();
  }

 private:
  [[nodiscard]] bool may_use(const Device& device) const {
    const auto way = ways_.find(device.info().uuid);
    return why_only_by_name(device).empty() &&
           (way == ways_.end() || way->second == device.info().name);
  }

  Devices usable_gpus() {
    Devices gpus = registry_.all();
    std::erase_if(gpus, [&](const Device* device) {
      return device->info().kind != DeviceKind::gpu || !may_use(*device);
    });
    return gpus;
  }

  Devices likeliest_gpus() {
    Devices gpus = usable_gpus();
    // Memory of its own is faster, and only Vulkan reaches every maker's matrix instructions.
    std::ranges::stable_sort(gpus, {}, [](const Device* gpu) {
      return std::pair(gpu->info().shares_host_memory, gpu->info().backend != "Vulkan");
    });
    for (const Device* gpu : gpus) {
      try {
        require_support(*gpu, program_, options_);
        return all_like(gpu, gpus);
      } catch (const UnsupportedError& error) {
        log::warning("{} is not used: {}", gpu->info().name, error.what());
      }
    }
    return {};
  }

  /// What won among all the ways would win among fewer.
  std::optional<Devices> load() {
    const std::optional<Devices> winners = load(open_key_);
    return winners || ways_.empty() ? winners : load(key_);
  }

  std::optional<Devices> load(const ProfileKey& key) {
    const std::optional<Picks> stored = store_.load(key);
    if (!stored) {
      return std::nullopt;
    }
    Devices winners;
    for (const auto& [name, kind] : stored->all()) {
      try {
        winners.push_back(&registry_.find(name));
      } catch (const DeviceError&) {
        return std::nullopt;
      }
      if (kind_of(winners.back()) != kind || !may_use(*winners.back())) {
        return std::nullopt;
      }
    }
    return without_cpu(std::move(winners));
  }

  Devices race_and_store() {
    Devices devices = usable_gpus();
    DeviceRace race;
    if (!devices.empty()) {
      if (!wants_gpu_) {
        devices.insert(devices.begin(), &registry_.cpu());
      }
      race = race_devices(program_, devices, options_);
    }
    if (race.conclusive && !(wants_gpu_ && race.winners.empty())) {
      RaceResult result{.heats = race.heats};
      for (const Device* winner : race.winners) {
        result.picks.set(winner->info().name, kind_of(winner));
      }
      store_.save(key_, result);
    }
    return without_cpu(std::move(race.winners));
  }

  [[nodiscard]] Devices without_cpu(Devices winners) const {
    if (std::erase(winners, &registry_.cpu()) > 0) {
      log::info("no GPU beat the CPU on this model; -ngl 99 or -dev asks for one anyway");
    }
    return winners;
  }

  const Program& program_;
  DeviceRegistry& registry_;
  StageOptions options_;
  bool wants_gpu_;
  bool worth_racing_ = false;
  Ways ways_ = note_ways();
  ProfileKey open_key_;  ///< Of the race in a process that has used no card yet.
  ProfileKey key_;
  ProfileStore store_ = default_store();
};

}  // namespace

DeviceRace race_devices(const Program& program, std::span<const Device* const> devices,
                        const StageOptions& options) {
  log::info("racing the devices on this model; later starts reuse the result, and -dev skips it");
  DeviceRace race;
  double best = 0;
  for (const Device* device : devices) {
    Devices alike = all_like(device, devices);
    if (alike.front() != device) {
      continue;
    }
    Heat& heat = race.heats.emplace_back(Heat{"device", device->info().name});
    try {
      heat.speed = 1 / within_memory([&] { return time_request(*device, program, options); });
    } catch (const ArgumentError&) {
      throw;
    } catch (const Error& error) {
      race.conclusive = race.conclusive && dynamic_cast<const ResourceError*>(&error) == nullptr;
      heat.fault = error.what();
      log::warning("dropped {}: {}", heat.candidate, heat.fault);
    }
    if (heat.speed > best) {
      best = heat.speed;
      race.winners = std::move(alike);
    }
  }
  std::vector<std::string> speeds;
  for (Heat& heat : race.heats) {
    if (heat.fault.empty()) {
      heat.speed /= best;
      speeds.push_back(fmt::format("{} {:.2f}x", heat.candidate, heat.speed));
    }
  }
  if (!speeds.empty()) {
    log::info("raced the devices: {}", fmt::join(speeds, ", "));
  }
  return race;
}

std::vector<const Device*> choose_targets(const Program& program, DeviceRegistry& registry,
                                          const EngineOptions& options, Racing racing) {
  Devices targets = find_targets(registry, options);
  if (!targets.empty() || !options.devices.empty() || options.gpu_layers == 0) {
    note_ways(targets);
    return targets;
  }
  // An NPU always has an integrated GPU beside it, which must not take its work unasked.
  if (!options.gpu_layers && OffloadRequest::read(options.stage.picks).given()) {
    return {};
  }
  if (const std::string signs = gpu_signs(); !signs.empty()) {
    targets = Chooser(program, registry, options, signs).choose(racing);
  }
  note_ways(targets);
  if (targets.empty() && options.gpu_layers) {
    log::warning(
        "-ngl asks for a GPU, but none is usable, so the CPU runs the model; see "
        "`kamerton devices`");
  }
  return targets;
}

}  // namespace kamerton::tuner
