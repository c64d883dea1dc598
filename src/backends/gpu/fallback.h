#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "backends/gpu/group_size.h"
#include "backends/gpu/resources.h"
#include "base/log.h"

namespace kamerton::gpu {

/// Makes a fast kernel with `build`, and tells whether it can be used. `check` throws DeviceError
/// if it is wrong, and runs once for each `program`. A refusal is logged once, under `name`. Only a
/// GroupSizeError passes through, since a smaller work-group may still do.
bool try_variant(Resources& resources, std::string_view name, const std::string& program,
                 const auto& build, const auto& check) {
  if (resources.queue() == nullptr) {
    build();
    return true;
  }
  std::optional<bool>& right = resources.verdict(program);
  const auto reject = [&](std::string_view reason) {
    log::warning("{} falls back to the portable one: {}", name, reason);
    right = false;
  };
  try {
    if (right.value_or(true)) {
      build();
    }
    if (!right) {
      check();
      right = true;
    }
  } catch (const GroupSizeError&) {
    throw;
  } catch (const CompileError& error) {
    reject(error.cause());
  } catch (const DeviceError& error) {
    reject(error.what());
  }
  return right.value_or(false);
}

}  // namespace kamerton::gpu
