#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "backends/opencl/driver.h"

namespace kamerton::opencl {

/// Device memory. An empty one reaches a kernel as a null pointer.
class Buffer {
 public:
  Buffer() = default;
  /// Its size counts in `tally` for as long as it lives.
  Buffer(Owned<cl_mem> memory, std::size_t bytes, std::atomic<std::uint64_t>& tally);

  [[nodiscard]] cl_mem get() const { return memory_.get(); }

 private:
  struct Refund {
    std::size_t bytes;
    void operator()(std::atomic<std::uint64_t>* tally) const { *tally -= bytes; }
  };

  Owned<cl_mem> memory_;
  std::unique_ptr<std::atomic<std::uint64_t>, Refund> charge_;
};

/// One thread at a time may launch it.
struct Kernel {
  Owned<cl_kernel> handle;
  std::array<std::size_t, 3> group_size{};
  std::string action;  ///< "run matvec", for errors.
};

/// A program to compile: files of kernels/, which follow shared.h and common.cl, and their macros.
struct Recipe {
  std::vector<std::string_view> files;
  std::map<std::string_view, std::int64_t> macros;
};

/// One device's memory and compiled programs. Any thread may use it.
class Context {
 public:
  explicit Context(cl_device_id device) : device_(device) {}

  template <typename Value>
  [[nodiscard]] Value query(cl_device_info name) const {
    Value value{};
    check(driver().clGetDeviceInfo(device_, name, sizeof(value), &value, nullptr),
          "describe a device");
    return value;
  }
  [[nodiscard]] std::string describe(cl_device_info name) const;

  [[nodiscard]] std::size_t largest_buffer() const;
  [[nodiscard]] std::uint64_t allocated() const { return allocated_; }
  /// Throws ResourceError.
  [[nodiscard]] Buffer allocate(std::size_t bytes);
  [[nodiscard]] Owned<cl_command_queue> create_queue();
  /// Compiles the program, unless this run or an earlier one has. Throws DeviceError.
  [[nodiscard]] Kernel create_kernel(const Recipe& recipe, const char* name);

 private:
  /// Drivers are slow to create it, so listing devices does not.
  cl_context handle();
  Owned<cl_program> load_or_compile(const Recipe& recipe, const std::string& macros);
  Owned<cl_program> load(const std::string& binary);
  Owned<cl_program> compile(const std::string& source, std::string_view name);

  cl_device_id device_;
  std::atomic<std::uint64_t> allocated_ = 0;
  std::once_flag created_;
  Owned<cl_context> handle_;
  std::mutex compiling_;
  std::map<std::string, Owned<cl_program>> programs_;
};

}  // namespace kamerton::opencl
