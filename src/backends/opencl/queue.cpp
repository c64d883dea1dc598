#include "backends/opencl/queue.h"

namespace kamerton::opencl {

void Queue::write(const Buffer& buffer, std::size_t offset, std::span<const std::byte> bytes) {
  if (!bytes.empty()) {
    check(driver().clEnqueueWriteBuffer(handle_.get(), buffer.get(), CL_FALSE, offset, bytes.size(),
                                        bytes.data(), 0, nullptr, nullptr),
          "write to a device");
  }
}

void Queue::read(const Buffer& buffer, std::size_t offset, std::span<std::byte> bytes) {
  if (!bytes.empty()) {
    check(driver().clEnqueueReadBuffer(handle_.get(), buffer.get(), CL_FALSE, offset, bytes.size(),
                                       bytes.data(), 0, nullptr, nullptr),
          "read from a device");
  }
}

void Queue::copy(const Buffer& buffer, std::size_t from, std::size_t to, std::size_t bytes) {
  check(driver().clEnqueueCopyBuffer(handle_.get(), buffer.get(), buffer.get(), from, to, bytes, 0,
                                     nullptr, nullptr),
        "copy on a device");
}

void Queue::clear(const Buffer& buffer, std::size_t bytes) {
  constexpr cl_uint zero = 0;
  check(driver().clEnqueueFillBuffer(handle_.get(), buffer.get(), &zero, sizeof(zero), 0, bytes, 0,
                                     nullptr, nullptr),
        "clear a buffer");
}

void Queue::finish() {
  check(driver().clFinish(handle_.get()), "finish its work");
}

void Queue::set_bytes(const Kernel& kernel, cl_uint index, std::span<const std::byte> bytes) {
  check(driver().clSetKernelArg(kernel.handle.get(), index, bytes.size(), bytes.data()),
        kernel.action);
}

void Queue::enqueue(const Kernel& kernel, Grid grid) {
  const auto& [x, y, z] = kernel.group_size;
  const std::array size{grid.x * x, grid.y * y, grid.z * z};
  check(driver().clEnqueueNDRangeKernel(handle_.get(), kernel.handle.get(), size.size(), nullptr,
                                        size.data(), kernel.group_size.data(), 0, nullptr, nullptr),
        kernel.action);
}

}  // namespace kamerton::opencl
