#include "backends/registry/npu.h"

#include <optional>
#include <string>

#include "backends/registry/modules.h"
#include "backends/xdna/module.h"
#include "backends/xdna/system_state.h"
#include "base/error.h"

namespace kamerton {
namespace {

Module open_module(std::span<const std::filesystem::path> folders) {
  const auto modules = find_modules(folders);
  const auto found = modules.find(std::string(npu_module));
  if (found == modules.end()) {
    throw DeviceError("the NPU's module is not installed; install libxrt-dev 2.25 and rebuild");
  }
  return Module(found->second);
}

std::unique_ptr<MatrixOffload> load_design(const Module& module, const xdna::Design& design) {
  std::unique_ptr<MatrixOffload> offload;
  module.function<decltype(kamerton_module_open_npu)>("kamerton_module_open_npu")(design, offload);
  return offload;
}

/// What `describe` returns, or else why it failed.
std::string outcome_of(const auto& describe) {
  try {
    return describe();
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

std::unique_ptr<MatrixOffload> open_npu(std::span<const std::filesystem::path> module_folders) {
  const Module module = open_module(module_folders);
  return load_design(module, xdna::read_design(xdna::manifest_path()));
}

std::vector<Fact> examine_npu() {
  std::optional<Module> module;
  std::optional<xdna::Design> design;
  const auto describe_xrt = [&] {
    module = open_module(default_module_folders());
    std::string version;
    module->function<decltype(kamerton_module_xrt_version)>("kamerton_module_xrt_version")(version);
    return version;
  };
  const auto describe_design = [&] {
    design = xdna::read_design(xdna::manifest_path());
    return fmt::format("{}, from {}", design->describe(), design->manifest.string());
  };
  const auto describe_answer = [&]() -> std::string {
    if (!module || !design) {
      return "not tried";
    }
    load_design(*module, *design);
    return "right";
  };
  return {{"driver", xdna::describe_driver()},
          {"device node", xdna::describe_device_node()},
          {"locked memory", xdna::describe_locked_memory()},
          {"XRT", outcome_of(describe_xrt)},
          {"design", outcome_of(describe_design)},
          {"known answer", outcome_of(describe_answer)}};
}

}  // namespace kamerton
