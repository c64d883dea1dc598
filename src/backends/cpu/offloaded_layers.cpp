#include "backends/cpu/offloaded_layers.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/units.h"

namespace kamerton::cpu {

std::unique_ptr<Operation> OffloadedLayers::wrap(int index, int max_rows,
                                                 std::unique_ptr<Operation> on_cpu) {
  const auto* linear = std::get_if<LinearOp>(&program_.ops[index]);
  const auto layer = std::ranges::find_if(
      program_.layers, [&](OpRange ops) { return ops.begin <= index && index < ops.end; });
  const std::ptrdiff_t number = layer - program_.layers.begin();
  if (linear == nullptr || linear->factors || layer == program_.layers.end() ||
      number >= request_.layers) {
    return on_cpu;
  }
  auto operation =
      std::make_unique<OffloadedLinear>(*linear, max_rows, settings_, std::move(on_cpu));
  layers_[number].push_back(operation.get());
  return operation;
}

void OffloadedLayers::load(OffloadLink& link, std::uint64_t spare_bytes) {
  MatrixOffload* offload = request_.given() ? link.get() : nullptr;
  if (offload == nullptr) {
    return;
  }
  const int min_rows = request_.smallest_batch(offload->info());
  const std::uint64_t budget = std::min(offload->info().budget, spare_bytes);
  try {
    const Outcome outcome = attach(*offload, link, min_rows, budget);
    if (!request_.racing) {
      report(outcome, min_rows, budget);
    }
  } catch (const DeviceError& error) {
    link.give_up(error);
  }
}

OffloadedLayers::Outcome OffloadedLayers::attach(MatrixOffload& offload, OffloadLink& link,
                                                 int min_rows, std::uint64_t budget) const {
  Outcome outcome;
  for (const auto& [number, all_operations] : layers_) {
    Layer operations;
    std::uint64_t bytes = 0;
    for (OffloadedLinear* operation : all_operations) {
      if (operation->max_rows() >= min_rows) {
        operations.push_back(operation);
        bytes += offload.bytes_for(operation->matrices());
      }
    }
    if (operations.empty()) {
      outcome.shortfall = fmt::format(
          "no batch will have {} tokens; raise -ub and -c, or lower --xdna-min-tokens", min_rows);
      break;
    }
    if (outcome.bytes + bytes > budget) {
      outcome.shortfall = fmt::format(
          "the next needs {}, beyond the budget of {}; {}", format_bytes(bytes),
          format_bytes(budget),
          budget < offload.info().budget ? "free some memory" : "raise the manifest's memory_mib");
      break;
    }
    std::vector<std::unique_ptr<OffloadedProduct>> products;
    try {
      for (const OffloadedLinear* operation : operations) {
        products.push_back(offload.load(operation->matrices(), settings_.threads.threads()));
      }
    } catch (const ResourceError& error) {
      outcome.shortfall = error.what();
      break;
    }
    for (std::size_t index = 0; index < operations.size(); ++index) {
      operations[index]->attach(std::move(products[index]), link, min_rows);
    }
    ++outcome.layers;
    outcome.bytes += bytes;
  }
  return outcome;
}

void OffloadedLayers::report(const Outcome& outcome, int min_rows, std::uint64_t budget) const {
  std::string line = fmt::format("xdna2: offloaded {} layers to NPU", outcome.layers);
  if (outcome.layers > 0) {
    line += fmt::format(", for batches of {} tokens or more, in {} of a {} budget", min_rows,
                        format_bytes(outcome.bytes), format_bytes(budget));
  }
  if (!outcome.shortfall.empty()) {
    log::warning("{}: {}", line, outcome.shortfall);
  } else if (request_.layers == 0) {
    log::info("{}: no race has found it faster than the CPU; give a number to use it anyway", line);
  } else {
    log::info("{}", line);
  }
}

}  // namespace kamerton::cpu
