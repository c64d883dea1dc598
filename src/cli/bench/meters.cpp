#include "cli/bench/meters.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace kamerton::cli {
namespace {

/// "Linear attn_q+attn_k+attn_v": the op, and its tensors without their layer.
std::string role_of(const Program& program, int index) {
  std::string role(traits_of(program.ops[index]).name);
  char separator = ' ';
  for (const Tensor* tensor : traits_of(program.ops[index]).tensors) {
    const std::string stem = tensor->name.substr(0, tensor->name.rfind('.'));
    role += std::exchange(separator, '+') + stem.substr(stem.rfind('.') + 1);
  }
  return role;
}

}  // namespace

MemoryMeter::MemoryMeter(const Placement& placement) {
  for (const StagePlan& stage : placement.stages) {
    if (stage.device->info().kind == DeviceKind::gpu) {
      gpus_.push_back(stage.device);
    }
  }
  free_at_start_ = device_free();
  // Resets the peak. Where the system forbids it, the peak covers earlier models too.
  std::ofstream("/proc/self/clear_refs") << "5";
}

std::uint64_t MemoryMeter::host_peak() {
  std::ifstream status("/proc/self/status");
  std::uint64_t peak = 0;
  for (std::string word; status >> word;) {
    // Some sandboxes report only the present size.
    if (std::uint64_t kibibytes = 0;
        (word == "VmHWM:" || word == "VmRSS:") && status >> kibibytes) {
      peak = std::max(peak, kibibytes * 1024);
    }
  }
  return peak;
}

std::uint64_t MemoryMeter::device_use() const {
  return free_at_start_ - std::min(free_at_start_, device_free());
}

std::uint64_t MemoryMeter::device_free() const {
  std::uint64_t bytes = 0;
  for (const Device* gpu : gpus_) {
    bytes += gpu->memory().free;
  }
  return bytes;
}

PowerMeter::PowerMeter(const Placement& placement) {
  for (const StagePlan& stage : placement.working_stages()) {
    if (!meters_.emplace_back(stage.device->open_energy_meter())) {
      meters_.clear();
      break;
    }
  }
}

std::optional<double> PowerMeter::take_watts() {
  double total = 0;
  for (const auto& meter : meters_) {
    total += meter->take_watts().value_or(NAN);
  }
  return total > 0 ? std::optional(total) : std::nullopt;
}

std::string format_profile(const Engine& engine, std::span<const double> op_seconds,
                           const Tally& tally) {
  struct Role {
    std::string name;
    int ops = 0;
    double seconds = 0;
    Work work;
  };
  const Program& program = engine.model().program;
  std::vector<Role> roles;
  for (int index = 0; index < program.all().end; ++index) {
    const std::string name = role_of(program, index);
    auto role = std::ranges::find(roles, name, &Role::name);
    if (role == roles.end()) {
      role = roles.insert(role, {.name = name});
    }
    ++role->ops;
    role->seconds += op_seconds[index];
    role->work += engine.work(tally, {index, index + 1});
  }
  const double total = std::accumulate(op_seconds.begin(), op_seconds.end(), 0.0);
  roles.push_back({"all", program.all().end, total, engine.work(tally, program.all())});

  std::string table =
      "| op                          | count |    us/step |      us/op | share |    GB/s | TFLOP/s "
      "|\n"
      "| --------------------------- | ----: | ---------: | ---------: | ----: | ------: | ------: "
      "|\n";
  for (const Role& role : roles) {
    const double microseconds = 1e6 * role.seconds / static_cast<double>(tally.steps);
    const double per_second = role.seconds > 0 ? 1 / role.seconds : 0;
    table += fmt::format(
        "| {:<27} | {:>5} | {:>10.1f} | {:>10.2f} | {:>4.0f}% | {:>7.1f} | {:>7.3f} |\n", role.name,
        role.ops, microseconds, microseconds / role.ops, 100 * role.seconds / total,
        role.work.bytes * per_second / 1e9, role.work.operations * per_second / 1e12);
  }
  return table;
}

}  // namespace kamerton::cli
