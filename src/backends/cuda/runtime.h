#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "backends/cuda/throttling/instructions.h"

/// Ownership and error handling over the CUDA runtime.
namespace kamerton::cuda {

/// Throws DeviceError, or ResourceError when memory ran out. `action` completes "cannot ...".
void check(cudaError_t status, const char* action);

template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const { Destroy(handle); }
};

template <typename Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using DeviceBuffer = Owned<std::byte*, cudaFree>;
/// Page-locked host memory, which kernels address through the same pointer.
using PinnedBuffer = Owned<std::byte*, cudaFreeHost>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

/// Throws ResourceError.
void check_pinning(cudaError_t status, std::size_t bytes);

DeviceBuffer allocate_device(std::size_t bytes);
PinnedBuffer allocate_pinned(std::size_t bytes);
Event create_event();
/// Returns once the work before the event is done.
void await(const Event& event);
double seconds_between(const Event& start, const Event& end);

/// What kernels need to know about a device to size their launches.
struct Hardware {
  int multiprocessors = 0;
  int capability = 0;  ///< The device's own instruction set, such as 86.
  /// The instruction set that the loaded kernels were written for, such as 75 or 90. It can be
  /// older than the device's own.
  int architecture = 0;
  int block_shared_bytes = 0;           ///< The most that one block can have.
  int multiprocessor_shared_bytes = 0;  ///< What resident blocks share.
  InstructionSet instructions;          ///< Those that run at full speed.

  /// The shared memory that lets two blocks be resident at once; each has 1 KiB of overhead.
  [[nodiscard]] int half_shared_bytes() const { return multiprocessor_shared_bytes / 2 - 1024; }
};

/// Weights that a later kernel will read, which this one requests into L2 when memory would
/// otherwise be idle. They lie in stripes across a whole op, so that all its blocks gain alike.
struct Lookahead {
  static constexpr int stripes = 1024;

  const std::byte* data = nullptr;
  std::size_t stride = 0;
  int bytes = 0;  ///< In each stripe.
};

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
};

/// Pads a launch to one block on every multiprocessor, with half its shared memory. If each kernel
/// of a chain does so, and its spare blocks stay until the previous kernel has ended, the place
/// that one kernel gives up is the only one open to the next but one. Otherwise some
/// multiprocessors get two of its blocks, and the whole chain waits for those.
void take_half_of_each(const Hardware& hardware, LaunchShape& shape, int static_shared_bytes = 0);

/// An ordered queue of work on the current device.
class Stream {
 public:
  /// With `overlap`, a kernel starts while the one before it still runs (programmatic dependent
  /// launch). Every kernel therefore calls `await_inputs` before it reads an activation or writes
  /// anything. Kernels that keep to fewer than all instructions cannot overlap.
  explicit Stream(bool overlap = false, InstructionSet instructions = {});

  [[nodiscard]] cudaStream_t get() const { return handle_.get(); }

  template <typename Arguments>
  void launch(void (*kernel)(Arguments), const LaunchShape& shape, Arguments arguments) {
    launch(reinterpret_cast<const void*>(kernel), shape, &arguments);
  }

  /// Makes the next kernel, and so all later ones, start only when all earlier work is complete.
  void fence() { fenced_ = true; }

  void copy(void* to, const void* from, std::size_t bytes);
  void fill(std::span<std::byte> bytes, int value);
  /// The first of some rows, and the bytes from one to the next.
  struct Rows {
    const void* first;
    std::size_t pitch;
  };
  void copy_rows(void* to, std::size_t to_pitch, Rows from, std::size_t row_bytes,
                 std::size_t rows);
  void record(const Event& event);
  /// Holds its later work until the work before the event is done.
  void wait_for(const Event& event);
  /// Records an event that can be timed, during a capture.
  void record_in_graph(const Event& event);
  void synchronize() const;

  /// Records the work that `enqueue` adds, without running it.
  template <typename Function>
  Graph capture(const Function& enqueue) {
    begin_capture();
    try {
      enqueue();
    } catch (...) {
      abandon_capture();
      throw;
    }
    return end_capture();
  }
  void replay(const Graph& graph);

 private:
  void launch(const void* kernel, const LaunchShape& shape, void* arguments);
  void configure(const void* kernel);
  void begin_capture();
  void abandon_capture();
  Graph end_capture();

  Owned<cudaStream_t, cudaStreamDestroy> handle_;
  std::vector<const void*> configured_kernels_;
  bool overlap_;
  InstructionSet instructions_;
  bool fenced_ = true;
};

}  // namespace kamerton::cuda
