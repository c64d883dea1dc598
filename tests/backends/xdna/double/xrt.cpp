// A strict stand-in for libxrt_coreutil, written against its real headers.
//
// Its xclbin is the text "xclbin2 KERNEL i8|bf16 M K N B_COL_MAJ", and its instructions must be the
// words M, K and N. A buffer has a host copy and a device copy, which only `sync` joins, and a run
// takes place when it is waited for. Up to four are queued. A call that breaks the protocol throws
// std::logic_error.
//
// XRT_DOUBLE_FAULT is "no_driver" or "busy"; "memory N", which refuses buffers beyond N MiB; or a
// fault of run N, counted from 0: "refusal N", "error N", "timeout N", "stale N" (it writes
// nothing) or "flip N" (one bit is wrong). XRT_DOUBLE_REPORT names a file for some counts.

#include <xrt/experimental/xrt_version.h>
#include <xrt/xrt_bo.h>
#include <xrt/xrt_device.h>
#include <xrt/xrt_hw_context.h>
#include <xrt/xrt_kernel.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <span>
#include <sstream>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "backends/xdna/double/array.h"

namespace {

enum Argument { opcode, instructions, word_count, a, b, c, argument_count };

/// Unlike the argument's number, so that one cannot pass for the other.
constexpr int group_of(int argument) {
  return 0x10000 + argument;
}

void require(bool condition, const char* rule) {
  if (!condition) {
    throw std::logic_error(std::string("protocol violation: ") + rule);
  }
}

[[noreturn]] void fail(std::errc code, const char* call) {
  throw std::system_error(std::make_error_code(code), call);
}

std::string variable(const char* name) {
  const char* value = secure_getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

class xrt_core::device {
 public:
  device() { std::istringstream(variable("XRT_DOUBLE_FAULT")) >> fault >> fault_at; }
  device(const device&) = delete;
  device& operator=(const device&) = delete;
  ~device() {
    std::ofstream(variable("XRT_DOUBLE_REPORT"))
        << runs << ' ' << overlapped_sends << ' ' << overlapped_fetches << ' ' << most_queued
        << '\n';
  }

  std::string fault;
  std::size_t fault_at = 0;
  std::shared_ptr<xrt::xclbin_impl> registered;
  std::size_t allocated = 0;
  std::size_t runs = 0;
  std::size_t queued = 0;
  std::size_t most_queued = 0;
  std::size_t overlapped_sends = 0;
  std::size_t overlapped_fetches = 0;
};

namespace xrt {

using Device = std::shared_ptr<xrt_core::device>;

class xclbin::kernel_impl {
 public:
  std::string name;
};

class xclbin_impl {
 public:
  std::string kernel;
  xrt_double::Array array;
  uuid id{"5f0e4d3c-2b1a-4c9d-8e7f-6a5b4c3d2e1f"};
};

class hw_context_impl {
 public:
  Device device;
};

class kernel_impl {
 public:
  Device device;
  xrt_double::Array array;
};

class bo_impl {
 public:
  /// Neither copy starts as zeros, and they start apart.
  bo_impl(Device owner, std::size_t size, bo::flags its_flags, memory_group its_group)
      : device(std::move(owner)),
        flags(its_flags),
        group(its_group),
        host_copy(size, std::byte{0x55}),
        device_copy(size, std::byte{0x7F}) {
    device->allocated += size;
  }
  bo_impl(const bo_impl&) = delete;
  bo_impl& operator=(const bo_impl&) = delete;
  ~bo_impl() { device->allocated -= host_copy.size(); }

  Device device;
  bo::flags flags;
  memory_group group;
  std::vector<std::byte> host_copy;
  std::vector<std::byte> device_copy;
  int users = 0;  ///< Among the queued runs.
};

class run_impl {
 public:
  [[nodiscard]] bool has(std::string_view fault) const {
    return kernel->device->fault == fault && kernel->device->fault_at == number;
  }

  void check_arguments() const {
    const xrt_double::Array& array = kernel->array;
    const std::array<std::uint32_t, 3> words{static_cast<std::uint32_t>(array.m),
                                             static_cast<std::uint32_t>(array.k),
                                             static_cast<std::uint32_t>(array.n)};
    require(scalars[opcode] == 3, "the opcode is 3");
    require(scalars[word_count] == words.size(), "argument 2 counts the instructions' words");
    check_buffer(instructions, bo::flags::cacheable, sizeof(words));
    require(std::ranges::equal(buffers[instructions]->device_copy, std::as_bytes(std::span(words))),
            "the device has this design's instructions");
    check_buffer(a, bo::flags::host_only, array.m * array.k * array.element_bytes());
    check_buffer(b, bo::flags::host_only, array.k * array.n * array.element_bytes());
    check_buffer(c, bo::flags::host_only, array.m * array.n * 4);
    require(buffers[c]->users == 0, "each queued run has its own C");
  }

  void change_queue(int change) const {
    xrt_core::device& device = *kernel->device;
    device.queued += change;
    device.most_queued = std::max(device.most_queued, device.queued);
    for (const Argument argument : {instructions, a, b, c}) {
      buffers[argument]->users += change;
    }
  }

  void compute() const {
    // A real NPU reads host memory, so it would see a change that was made meanwhile.
    for (const Argument argument : {a, b}) {
      const bo_impl& buffer = *buffers[argument];
      require(std::memcmp(buffer.host_copy.data(), buffer.device_copy.data(),
                          buffer.host_copy.size()) == 0,
              "A and B are synced before a run, and left alone during it");
    }
    std::vector<std::byte>& sums = buffers[c]->device_copy;
    if (!has("stale")) {
      kernel->array.multiply(buffers[a]->device_copy.data(), buffers[b]->device_copy.data(),
                             sums.data());
    }
    if (has("flip")) {
      sums[sums.size() - 2] ^= std::byte{1};
    }
  }

  std::shared_ptr<kernel_impl> kernel;
  std::array<std::uint64_t, argument_count> scalars{};
  std::array<std::shared_ptr<bo_impl>, argument_count> buffers;
  std::size_t number = 0;
  bool started = false;

 private:
  void check_buffer(Argument argument, bo::flags flags, std::size_t size) const {
    const std::shared_ptr<bo_impl>& buffer = buffers[argument];
    require(buffer != nullptr, "every buffer is set");
    require(std::cmp_equal(buffer->group, group_of(argument)),
            "a buffer is of its argument's group");
    require(buffer->flags == flags, "instructions are cacheable, and matrices host-only");
    require(buffer->host_copy.size() == size, "a buffer has the design's shape");
  }
};

unsigned int version::major() {
  return 2;
}

unsigned int version::minor() {
  return 25;
}

unsigned int version::patch() {
  return 0;
}

xclbin::xclbin(const std::string& filename) : pimpl(std::make_shared<xclbin_impl>()) {
  xrt_double::Array& array = handle->array;
  std::string magic;
  std::string type;
  std::ifstream file(filename);
  file >> magic >> handle->kernel >> type >> array.m >> array.k >> array.n >> array.b_column_major;
  array.integers = type == "i8";
  if (!file || magic != "xclbin2" || !array.can_be_built()) {
    throw std::runtime_error("Invalid xclbin");
  }
}

std::vector<xclbin::kernel> xclbin::get_kernels() const {
  return {kernel(std::make_shared<kernel_impl>(kernel_impl{"vadd"})),
          kernel(std::make_shared<kernel_impl>(kernel_impl{handle->kernel}))};
}

std::string xclbin::kernel::get_name() const {
  return handle->name;
}

uuid xclbin::get_uuid() const {
  return handle->id;
}

device::device(unsigned int didx) : handle(std::make_shared<xrt_core::device>()) {
  if (didx != 0 || handle->fault == "no_driver") {
    throw std::runtime_error("No such device with index '" + std::to_string(didx) + "'");
  }
}

device::~device() = default;

uuid device::register_xclbin(const xrt::xclbin& xclbin) {
  handle->registered = xclbin.get_handle();
  return xclbin.get_uuid();
}

hw_context::hw_context(const xrt::device& device, const xrt::uuid& xclbin_id, access_mode /*mode*/)
    : pimpl(std::make_shared<hw_context_impl>(hw_context_impl{device.get_handle()})) {
  const auto& registered = handle->device->registered;
  require(registered && registered->id == xclbin_id, "a context is for a registered xclbin");
  if (handle->device->fault == "busy") {
    fail(std::errc::device_or_resource_busy, "DRM_IOCTL_AMDXDNA_CREATE_HWCTX IOCTL failed");
  }
}

hw_context::~hw_context() = default;

kernel::kernel(const xrt::hw_context& ctx, const std::string& name) {
  const Device& device = ctx.get_handle()->device;
  require(name == device->registered->kernel, "the kernel is the design's");
  handle = std::make_shared<kernel_impl>(kernel_impl{device, device->registered->array});
}

kernel::~kernel() = default;

int kernel::group_id(int argno) const {
  require(handle && (argno == instructions || (a <= argno && argno <= c)),
          "only buffers have groups");
  return group_of(argno);
}

bo::bo(const xrt::device& device, size_t sz, bo::flags flag, memory_group grp) {
  const Device owner = device.get_handle();
  if (owner->fault == "memory" && owner->allocated + sz > owner->fault_at << 20U) {
    fail(std::errc::resource_unavailable_try_again, "mmap failed");
  }
  handle = std::make_shared<bo_impl>(owner, sz, flag, grp);
}

bo::~bo() = default;

void* bo::map() {
  return handle->host_copy.data();
}

void bo::sync(xclBOSyncDirection dir, size_t sz, size_t offset) {
  require(sz > 0 && offset + sz <= handle->host_copy.size(), "a sync lies within its buffer");
  require(handle->users == 0, "a buffer is not synced during its run");
  std::byte* host = &handle->host_copy[offset];
  std::byte* device = &handle->device_copy[offset];
  if (dir == XCL_BO_SYNC_BO_TO_DEVICE) {
    std::copy_n(host, sz, device);
    handle->device->overlapped_sends += handle->device->queued > 0 ? 1 : 0;
  } else {
    std::copy_n(device, sz, host);
    handle->device->overlapped_fetches += handle->device->queued > 0 ? 1 : 0;
  }
}

run::run(const kernel& krnl) : handle(std::make_shared<run_impl>()) {
  handle->kernel = krnl.get_handle();
}

run::~run() = default;

void run::set_arg_at_index(int index, const void* value, size_t bytes) {
  require((index == opcode || index == word_count) && (bytes == 4 || bytes == 8),
          "arguments 0 and 2 alone are numbers");
  std::memcpy(&handle->scalars[index], value, bytes);
}

void run::set_arg_at_index(int index, const xrt::bo& buffer) {
  require(index == instructions || (a <= index && index <= c),
          "arguments 1 and 3 to 5 are buffers");
  handle->buffers[index] = buffer.get_handle();
}

void run::start() {
  xrt_core::device& device = *handle->kernel->device;
  require(device.queued < 4, "a context queues at most four runs");
  handle->check_arguments();
  handle->number = device.runs++;
  if (handle->has("refusal")) {
    fail(std::errc::io_error, "DRM_IOCTL_AMDXDNA_EXEC_CMD IOCTL failed");
  }
  handle->started = true;
  handle->change_queue(1);
}

ert_cmd_state run::wait(const std::chrono::milliseconds& timeout) const {
  require(handle && std::exchange(handle->started, false), "only a started run is waited for");
  require(timeout.count() > 0, "a wait has a time-out");
  const xrt_core::device& device = *handle->kernel->device;
  require(handle->number + device.queued == device.runs, "the oldest run is waited for first");
  if (handle->has("timeout")) {
    return ERT_CMD_STATE_TIMEOUT;
  }
  handle->change_queue(-1);
  if (handle->has("error")) {
    return ERT_CMD_STATE_ERROR;
  }
  handle->compute();
  return ERT_CMD_STATE_COMPLETED;
}

}  // namespace xrt
