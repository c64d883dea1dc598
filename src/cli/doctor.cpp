#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iterator>

#include "backends/registry/npu.h"
#include "backends/registry/only_by_name.h"
#include "backends/registry/registry.h"
#include "base/build_id.h"
#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/values.h"
#include "engine/tuner/self_check.h"

namespace kamerton::cli {
namespace {

/// What was learnt of a device before any failure.
struct Examination {
  DeviceInfo info;
  DeviceMemory memory;
  std::vector<Fact> facts;
  DeviceRates rates;
  std::vector<tuner::Verdict> verdicts;
  std::string failure;

  [[nodiscard]] bool healthy() const {
    return failure.empty() && std::ranges::all_of(verdicts, &tuner::Verdict::passed);
  }
};

Examination examine(const Device& device, const tuner::SelfCheck& check, const Picks& picks) {
  Examination found{device.info()};
  const std::string& name = found.info.name;
  auto last_report = std::chrono::steady_clock::now();
  const auto report = [&](const std::string& op, int done, int total) {
    if (const auto now = std::chrono::steady_clock::now();
        now >= last_report + std::chrono::seconds(1)) {
      last_report = now;
      log::info("checking {}: {} ({} of {})", name, op, done + 1, total);
    }
  };
  try {
    log::info("checking {}", name);
    found.memory = device.memory();
    found.facts = device.facts();
    if (!found.info.uuid.empty()) {
      found.facts.push_back({"UUID", found.info.uuid});
    }
    found.verdicts = check.run(device, {.picks = picks}, report);
    log::info("measuring {}", name);
    found.rates = device.measure_rates({.picks = picks});
  } catch (const ArgumentError&) {
    throw;
  } catch (const Error& error) {
    found.failure = error.what();
  }
  return found;
}

void line(std::string_view name, const std::string& value) {
  output("  {:<23}{}\n", name, value);
}

void print_text(const Examination& found) {
  output("\n{}: {}\n", found.info.name, found.info.description);
  for (const auto& [name, value] : found.facts) {
    line(name, value);
  }
  if (!found.failure.empty()) {
    line("FAILED", found.failure);
    return;
  }
  line("memory", fmt::format("{} free of {}", format_bytes(found.memory.free),
                             format_bytes(found.memory.total)));
  line("reading", fmt::format("{:.1f} GB/s", found.rates.read_bytes_per_second / 1e9));
  if (found.rates.operations_per_second > 0) {
    line("multiplying", fmt::format("{:.2f} TOP/s", found.rates.operations_per_second / 1e12));
  }
  line("known answers",
       fmt::format("{} of {} right", std::ranges::count_if(found.verdicts, &tuner::Verdict::passed),
                   found.verdicts.size()));
  for (const tuner::Verdict& verdict : found.verdicts) {
    if (!verdict.passed()) {
      line("WRONG", fmt::format("{} is off by {:.0f}%", verdict.op, 100 * verdict.error));
    }
  }
}

/// The items' JSON texts, between commas.
std::string join_json(const auto& items, const auto& text_of) {
  std::vector<std::string> texts;
  std::ranges::transform(items, std::back_inserter(texts), text_of);
  return fmt::to_string(fmt::join(texts, ", "));
}

std::string json_member(const Fact& fact) {
  return json_string(fact.name) + ": " + json_string(fact.value);
}

std::string json_of(const Examination& found) {
  const auto verdict = [](const tuner::Verdict& item) {
    return fmt::format(R"({{"op": {}, "passed": {}, "error": {}}})", json_string(item.op),
                       item.passed(),
                       std::isfinite(item.error) ? fmt::format("{:.6f}", item.error) : "null");
  };
  return fmt::format(
      R"({{"name": {}, "backend": {}, "description": {}, "healthy": {}, "failure": {}, )"
      R"("free_bytes": {}, "total_bytes": {}, "read_bytes_per_second": {:.0f}, )"
      R"("operations_per_second": {:.0f}, "facts": {{{}}}, "checks": [{}]}})",
      json_string(found.info.name), json_string(found.info.backend),
      json_string(found.info.description), found.healthy(),
      found.failure.empty() ? "null" : json_string(found.failure), found.memory.free,
      found.memory.total, found.rates.read_bytes_per_second, found.rates.operations_per_second,
      join_json(found.facts, json_member), join_json(found.verdicts, verdict));
}

std::vector<ModuleFailure> list_unusable(DeviceRegistry& registry) {
  std::vector<ModuleFailure> unusable(registry.failures().begin(), registry.failures().end());
  const auto is_cuda = [](const Device* device) { return device->info().backend == "CUDA"; };
  if (std::ranges::none_of(registry.all(), is_cuda) &&
      std::ranges::count(unusable, "cuda", &ModuleFailure::module) == 0) {
    unusable.push_back(
        {"cuda", "its module is not installed; install the CUDA toolkit and rebuild"});
  }
  return unusable;
}

/// The devices of those names, or else the usual ones.
std::vector<const Device*> choose_devices(DeviceRegistry& registry,
                                          std::span<const std::string> names) {
  std::vector<const Device*> devices;
  for (const std::string& name : names) {
    devices.push_back(&registry.find(name));
  }
  return names.empty() ? registry.usual() : devices;
}

/// Those that are used only by name. A runtime for the CPU takes minutes to compile every kernel.
std::vector<const Device*> list_unchecked(DeviceRegistry& registry) {
  std::vector<const Device*> devices = registry.all();
  std::erase_if(devices, [](const Device* device) {
    return device->info().kind == DeviceKind::reference || why_only_by_name(*device).empty();
  });
  return devices;
}

void check_picks(std::span<const Device* const> devices, const Picks& picks) {
  Picks::Map unknown = picks.all();
  for (const Device* device : devices) {
    for (const Choice& choice : unknown.empty() ? std::vector<Choice>() : device->choices()) {
      unknown.erase(choice.name);
    }
  }
  if (!unknown.empty()) {
    throw ArgumentError("no device has a choice '{}'; `kamerton devices` lists them",
                        unknown.begin()->first);
  }
}

}  // namespace

void doctor_command(Arguments arguments) {
  Flags flags("doctor", "Describes, measures and checks the CPU and every GPU.");
  bool json = false;
  std::vector<std::string> names;
  Picks picks;
  flags.add({"-dev,--device", "NAMES", "Check these devices instead"},
            [&](const auto& value) { names = split(value, ",/"); });
  flags.add_switch("--json", "Print one JSON object", json);
  flags.add({"--set", "NAME=VALUE", "Force one of the choices that `kamerton devices` lists"},
            [&](const auto& value) { picks.parse(value); });
  if (!flags.parse(arguments)) {
    return;
  }
  DeviceRegistry registry;
  const std::vector<const Device*> devices = choose_devices(registry, names);
  check_picks(devices, picks);
  std::vector<WeightFormat> formats;
  std::ranges::transform(weight_formats(), std::back_inserter(formats), &FormatInfo::format);
  const tuner::SelfCheck check(formats);

  std::vector<Examination> examinations;
  write_output(json ? "" : fmt::format("Kamerton {}\n", build_id()));
  for (const Device* device : devices) {
    examinations.push_back(examine(*device, check, picks));
    if (!json) {
      print_text(examinations.back());
    }
  }
  const std::vector<Fact> npu = examine_npu();
  // Naming devices keeps the other drivers closed.
  const auto unusable = names.empty() ? list_unusable(registry) : std::vector<ModuleFailure>();
  const auto unchecked = names.empty() ? list_unchecked(registry) : std::vector<const Device*>();
  if (json) {
    const auto failure = [](const ModuleFailure& item) {
      return json_string(item.module) + ": " + json_string(item.reason);
    };
    const auto name = [](const Device* device) { return json_string(device->info().name); };
    output(R"({{"build": {}, "devices": [{}], "unchecked_devices": [{}], "npu": {{{}}}, )"
           R"("unusable_backends": {{{}}}}})"
           "\n",
           json_string(build_id()), join_json(examinations, json_of), join_json(unchecked, name),
           join_json(npu, json_member), join_json(unusable, failure));
  } else {
    for (const Device* device : unchecked) {
      const DeviceInfo& info = device->info();
      output("\n{}: {}\n", info.name, info.description);
      line("not checked",
           fmt::format("{} is used only with -dev {}", why_only_by_name(*device), info.name));
    }
    output("\nAMD XDNA2 NPU, for --xdna-offload-layers\n");
    for (const auto& [name, value] : npu) {
      line(name, value);
    }
    for (const auto& [module, reason] : unusable) {
      output("\nThe {} back end is not usable: {}\n", module, reason);
    }
  }
  if (const auto sick = std::ranges::find_if_not(examinations, &Examination::healthy);
      sick != examinations.end()) {
    throw DeviceError("{} {}; leave it out with -dev", sick->info.name,
                      sick->failure.empty() ? "gives wrong answers" : "does not work");
  }
}

}  // namespace kamerton::cli
