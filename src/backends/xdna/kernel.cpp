#include "backends/xdna/kernel.h"

#include <xrt/experimental/xrt_version.h>
#include <xrt/experimental/xrt_xclbin.h>

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "base/error.h"

namespace kamerton::xdna {
namespace {

constexpr std::string_view kernel_prefix = "MLIR_AIE";
/// Tells the firmware that the instructions are a list of transactions.
constexpr unsigned int opcode = 3;

/// Returns `call()`. If XRT throws, the message is `failure` and then its own, on one line.
template <typename Failure = DeviceError>
auto attempt(std::string_view failure, const auto& call) {
  try {
    return call();
  } catch (const std::exception& error) {
    std::string reason = error.what();
    std::ranges::replace(reason, '\n', ' ');
    throw Failure("{} (XRT: {})", failure, reason);
  }
}

/// Empty if there is none.
std::string find_kernel(const xrt::xclbin& xclbin) {
  for (const xrt::xclbin::kernel& kernel : xclbin.get_kernels()) {
    if (std::string name = kernel.get_name(); name.starts_with(kernel_prefix)) {
      return name;
    }
  }
  return {};
}

}  // namespace

std::string xrt_version() {
  return fmt::format("{}.{}.{}", xrt::version::major(), xrt::version::minor(),
                     xrt::version::patch());
}

void Buffer::send(std::size_t count) {
  attempt("a buffer did not reach the NPU",
          [&] { object_.sync(XCL_BO_SYNC_BO_TO_DEVICE, count, 0); });
}

void Buffer::fetch(std::size_t count) {
  attempt("a buffer did not come back from the NPU",
          [&] { object_.sync(XCL_BO_SYNC_BO_FROM_DEVICE, count, 0); });
}

Kernel::Kernel(const Design& design)
    : design_(design), device_(attempt("no NPU can be opened, so its driver may be missing", [] {
        return xrt::device(0U);
      })) {
  const std::string path = design.xclbin.string();
  xrt::xclbin xclbin;
  const std::string name = attempt(path + " cannot be read", [&] {
    xclbin = xrt::xclbin(path);
    return find_kernel(xclbin);
  });
  if (name.empty()) {
    throw DeviceError("{} has no kernel named {}; build it with mlir-aie", path, kernel_prefix);
  }
  attempt("the NPU is busy, or cannot take this design", [&] {
    device_.register_xclbin(xclbin);
    context_ = xrt::hw_context(device_, xclbin.get_uuid());
    kernel_ = xrt::kernel(context_, name);
  });
  instructions_ = allocate(Operand::instructions);
  std::ranges::copy(std::as_bytes(std::span(design.instructions)), instructions_.bytes().begin());
  instructions_.send();
}

std::size_t Kernel::size_of(Operand operand) const {
  switch (operand) {
    case Operand::inputs:
      return design_.tokens * design_.line_bytes();
    case Operand::weights:
      return design_.rows * design_.line_bytes();
    case Operand::sums:
      return design_.tokens * design_.sums_bytes();
    default:
      return std::span(design_.instructions).size_bytes();
  }
}

Buffer Kernel::allocate(Operand operand) const {
  const auto flags =
      operand == Operand::instructions ? xrt::bo::flags::cacheable : xrt::bo::flags::host_only;
  const std::size_t size = size_of(operand);
  Buffer buffer;
  attempt<ResourceError>("the NPU was refused memory, so `ulimit -l` may be too low", [&] {
    const xrt::memory_group group = kernel_.group_id(static_cast<int>(operand));
    buffer.object_ = xrt::bo(device_, size, flags, group);
    buffer.bytes_ = {buffer.object_.map<std::byte*>(), size};
  });
  std::ranges::fill(buffer.bytes_, std::byte{0});
  buffer.send();
  return buffer;
}

void Kernel::start(const Buffer& inputs, const Buffer& weights, const Buffer& sums) {
  const auto words = static_cast<std::uint32_t>(design_.instructions.size());
  KAMERTON_ASSERT(started_ - finished_ < queue_depth);
  const std::size_t slot = started_++ % queue_depth;
  operands_[slot] = {inputs.object_, weights.object_, sums.object_};
  runs_[slot] = attempt("the NPU refused a product", [&] {
    return kernel_(opcode, instructions_.object_, words, inputs.object_, weights.object_,
                   sums.object_);
  });
}

void Kernel::wait() {
  KAMERTON_ASSERT(finished_ < started_);
  const xrt::run& run = runs_[finished_++ % queue_depth];
  const ert_cmd_state state =
      attempt("the NPU failed in a product", [&] { return run.wait(design_.timeout); });
  // Such a run is left to the driver: XRT's `abort` waits for it without a limit.
  if (state == ERT_CMD_STATE_TIMEOUT) {
    throw DeviceError("the NPU timed out after {} ms", design_.timeout.count());
  }
  if (state != ERT_CMD_STATE_COMPLETED) {
    throw DeviceError("the NPU failed in a product, with state {}", static_cast<int>(state));
  }
}

}  // namespace kamerton::xdna
