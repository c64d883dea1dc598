#include "backends/cuda/energy.h"

#include <cuda_runtime_api.h>

#include <array>
#include <optional>

#include "backends/library.h"

namespace kamerton::cuda {
namespace {

/// NVML's header is a package of its own, and this is all that is needed of it. Zero is success.
using Handle = struct nvmlDevice_st*;
using Start = int();
using Find = int(const char* bus_id, Handle* device);
template <typename Number>
using Read = int(Handle device, Number* thousandths);

template <typename Number>
EnergyMeter::Sensor sensor(const Library& nvml, const char* name, Handle device) {
  Read<Number>* read = nullptr;
  nvml.find(read, name);
  return [=]() -> std::optional<double> {
    if (Number thousandths = 0; read != nullptr && read(device, &thousandths) == 0) {
      return static_cast<double>(thousandths) / 1000;
    }
    return std::nullopt;
  };
}

}  // namespace

std::unique_ptr<EnergyMeter> open_energy_meter(int device) {
  const Library nvml("libnvidia-ml.so.1");
  std::array<char, 32> bus_id{};
  Start* start = nullptr;
  Find* find = nullptr;
  Handle handle = nullptr;
  if (!nvml.find(start, "nvmlInit_v2") || !nvml.find(find, "nvmlDeviceGetHandleByPciBusId_v2") ||
      cudaDeviceGetPCIBusId(bus_id.data(), bus_id.size(), device) != cudaSuccess || start() != 0 ||
      find(bus_id.data(), &handle) != 0) {
    return nullptr;
  }
  auto meter = std::make_unique<EnergyMeter>();
  const bool found = meter->add_counter(sensor<unsigned long long>(
                         nvml, "nvmlDeviceGetTotalEnergyConsumption", handle)) ||
                     meter->add_gauge(sensor<unsigned>(nvml, "nvmlDeviceGetPowerUsage", handle));
  return found ? std::move(meter) : nullptr;
}

}  // namespace kamerton::cuda
