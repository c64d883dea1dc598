#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <type_traits>

#include "backends/opencl/context.h"

namespace kamerton::opencl {

/// How many work-groups a launch has.
struct Grid {
  int x = 1;
  int y = 1;
  int z = 1;
};

/// Runs commands in order. They only start work, so host memory that they name must last until
/// `finish`.
class Queue {
 public:
  explicit Queue(Context& context) : handle_(context.create_queue()) {}

  template <typename... Arguments>
  void launch(const Kernel& kernel, Grid grid, const Arguments&... arguments) {
    cl_uint index = 0;
    (set_argument(kernel, index++, arguments), ...);
    enqueue(kernel, grid);
  }

  void write(const Buffer& buffer, std::size_t offset, std::span<const std::byte> bytes);
  void read(const Buffer& buffer, std::size_t offset, std::span<std::byte> bytes);
  /// The two parts must not overlap.
  void copy(const Buffer& buffer, std::size_t from, std::size_t to, std::size_t bytes);
  void clear(const Buffer& buffer, std::size_t bytes);
  void finish();
  /// Waits as `finish` does, and ignores any failure.
  void drain() { driver().clFinish(handle_.get()); }

 private:
  template <typename Value>
  static void set_argument(const Kernel& kernel, cl_uint index, const Value& value) {
    if constexpr (std::is_same_v<Value, Buffer>) {
      cl_mem memory = value.get();
      set_bytes(kernel, index, std::as_bytes(std::span(&memory, 1)));
    } else {
      static_assert(alignof(Value) == 4, "kernels take ints, floats and structs of them");
      set_bytes(kernel, index, std::as_bytes(std::span(&value, 1)));
    }
  }

  static void set_bytes(const Kernel& kernel, cl_uint index, std::span<const std::byte> bytes);
  void enqueue(const Kernel& kernel, Grid grid);

  Owned<cl_command_queue> handle_;
};

}  // namespace kamerton::opencl
