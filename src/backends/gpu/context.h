#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backends/gpu/launcher.h"

namespace kamerton::gpu {

/// What a kernel can be given by reference. An empty one reaches it as a null pointer.
class Memory {
 public:
  Memory() = default;
  explicit Memory(Handle handle);
  Memory(Memory&&) = default;
  Memory& operator=(Memory&&) = default;

  [[nodiscard]] void* get() const { return handle_.get(); }
  /// Unlike a driver's handle, it is never used again for other memory.
  [[nodiscard]] std::uint64_t serial() const { return handle_ ? serial_ : 0; }

 private:
  Handle handle_;
  std::uint64_t serial_ = 0;
};

/// Device memory.
class Buffer : public Memory {
 public:
  Buffer() = default;
  /// Its size counts in `tally` for as long as it lives.
  Buffer(Handle memory, std::size_t bytes, std::atomic<std::uint64_t>& tally);

  [[nodiscard]] std::size_t size() const { return charge_ ? charge_.get_deleter().bytes : 0; }

 private:
  struct Refund {
    std::size_t bytes;
    void operator()(std::atomic<std::uint64_t>* tally) const { *tally -= bytes; }
  };

  std::unique_ptr<std::atomic<std::uint64_t>, Refund> charge_;
};

/// Pinned memory of the host's, which kernels read over the bus.
struct HostBuffer {
  Buffer buffer;
  std::span<std::byte> bytes;
};

/// A buffer seen as a `read_only image1d_buffer_t`, whose texels `read_imageui` gives as `uint4`.
/// The buffer must outlive it.
class Image : public Memory {
 public:
  using Memory::Memory;

  static constexpr std::size_t texel_bytes = 16;
};

/// One thread at a time may launch it, always with arguments of the same types.
class Kernel {
 public:
  Kernel() = default;
  explicit Kernel(Function function) : function_(std::move(function)) {}
  Kernel(Kernel&&) = default;
  Kernel& operator=(Kernel&&) = default;

 private:
  friend class Queue;

  Function function_;
  /// The arguments that the driver holds, end to end, of which `known_bytes_` have been set.
  mutable std::array<std::byte, argument_bytes> arguments_{};
  mutable std::size_t known_bytes_ = 0;
};

/// A program to compile: files of kernels/, which follow the dialect, the headers and common.cl,
/// and their macros.
struct Recipe {
  std::vector<std::string_view> files;
  std::map<std::string_view, std::int64_t> macros;
  /// The compiler may fuse no product with a sum, except where MULTIPLY_ADD says so. A formula then
  /// gives the same bits in any kernel and in any turn of a loop, as Phase::decode needs.
  bool strict = false;
  int language_version = 120;  ///< As in Traits.
};

struct KernelRequest {
  Recipe recipe;
  const char* name;
};

/// Gives a GLSL program the device's cooperative matrices, as MATRIX_M, MATRIX_N and MATRIX_K.
void use_matrices(Recipe& recipe, const Traits& device);

/// One device's memory and compiled programs. Any thread may use it.
class Context {
 public:
  explicit Context(std::unique_ptr<Launcher> launcher) : launcher_(std::move(launcher)) {}

  [[nodiscard]] const Traits& traits() const { return launcher_->traits(); }
  [[nodiscard]] std::size_t largest_buffer() const { return traits().largest_buffer; }
  [[nodiscard]] std::uint64_t allocated() const { return allocated_; }
  [[nodiscard]] std::optional<std::uint64_t> free_bytes() const { return launcher_->free_bytes(); }
  [[nodiscard]] double compiling_seconds() const { return compiling_seconds_; }
  /// Throws ResourceError.
  [[nodiscard]] Buffer allocate(std::size_t bytes);
  /// Only Vulkan has it. It is no part of `allocated`.
  [[nodiscard]] HostBuffer allocate_on_host(std::size_t bytes);
  /// Empty for an empty buffer. Throws DeviceError if it exceeds Traits::largest_image.
  [[nodiscard]] Image create_image(const Buffer& buffer);
  [[nodiscard]] std::unique_ptr<Commands> create_queue() { return launcher_->create_queue(); }
  /// Compiles the program, unless this run or an earlier one has. Throws DeviceError if it cannot
  /// be built, and then again at once for the same recipe.
  [[nodiscard]] Kernel create_kernel(const Recipe& recipe, const char* name);
  /// Compiles programs on all cores, so that `create_kernel` finds them, or their failures.
  void prepare_kernels(std::span<const KernelRequest> requests);

 private:
  struct Build {
    Handle program;
    std::exception_ptr failure;
  };

  Handle load_or_compile(const KernelRequest& request);

  std::unique_ptr<Launcher> launcher_;
  std::atomic<std::uint64_t> allocated_ = 0;
  std::atomic<std::uint64_t> pinned_ = 0;  ///< Host buffers count here, apart from the device's.
  std::mutex compiling_;
  std::atomic<double> compiling_seconds_ = 0;
  std::map<std::string, Build> builds_;
};

}  // namespace kamerton::gpu
