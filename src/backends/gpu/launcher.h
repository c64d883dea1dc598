#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace kamerton::gpu {

/// What a device's kernels are compiled as. Most are written in a dialect that is both.
enum class Language { opencl_c, glsl };

/// A cooperative matrix product of halves, with float sums: m by k, times k by n.
struct MatrixShape {
  int m = 0;
  int n = 0;
  int k = 0;

  auto operator<=>(const MatrixShape&) const = default;
};

/// What a device offers to kernels, whichever API reaches it.
struct Traits {
  std::string name;
  std::string uuid;  ///< 32 lower-case hex digits, or empty.
  Language language = Language::opencl_c;
  std::uint32_t vendor_id = 0;
  bool is_gpu = false;
  std::string driver;  ///< Its version, and the API's.
  int compute_units = 0;
  std::size_t largest_work_group = 0;
  std::size_t local_bytes = 0;
  std::uint64_t global_bytes = 0;
  bool integrated = false;  ///< Its memory is on the host's chips.
  std::size_t largest_buffer = 0;
  std::size_t largest_image = 0;  ///< In texels of 16 bytes; 0 if there are no images.
  bool compiles_source = true;    ///< If not, only programs that an earlier run built are on offer.
  bool fuses = false;             ///< It multiplies and adds floats with one rounding.
  int language_version = 120;     ///< The latest OpenCL C: 120, 200 or 300.
  std::vector<std::string> extensions;  ///< With OpenCL C 3.0's features.
  std::vector<int> subgroup_sizes;      ///< Those that a kernel can require. In GLSL, all have one.
  bool integer_dots = false;            ///< In GLSL: it multiplies and adds four bytes at once.
  std::optional<MatrixShape> matrices;  ///< In GLSL.

  [[nodiscard]] bool has(std::string_view extension) const {
    return std::ranges::find(extensions, extension) != extensions.end();
  }
};

/// Owns one of a driver's objects. For memory, the pointer is also what a kernel is given.
using Handle = std::shared_ptr<void>;

/// Memory of the host's that kernels can be given too.
struct HostHandle {
  Handle memory;
  std::byte* bytes = nullptr;
};

/// The most that a kernel takes. Vulkan 1.4 promises as many bytes of push constants.
constexpr std::uint32_t argument_bytes = 256;

using GroupSize = std::array<std::size_t, 3>;

/// How many work-groups a launch has.
struct Grid {
  int x = 1;
  int y = 1;
  int z = 1;

  bool operator==(const Grid&) const = default;
};

/// One kernel of a program, as a driver holds it.
struct Function {
  Handle handle;
  GroupSize group_size{};
  std::string action;  ///< "run matvec", for errors.
};

/// A program's text.
struct Source {
  std::string_view name;  ///< For errors.
  std::string text;
  std::string options;     ///< For an OpenCL C compiler, separated by spaces.
  std::string_view entry;  ///< In GLSL, where a program is one kernel.
  bool strict = false;     ///< As in Recipe.
};

/// An in-order queue of one API. `Queue` describes the calls. No range is empty.
class Commands {
 public:
  Commands() = default;
  Commands(const Commands&) = delete;
  Commands& operator=(const Commands&) = delete;
  virtual ~Commands() = default;

  /// An argument keeps its value from one launch to the next.
  virtual void set_argument(const Function& function, std::uint32_t index,
                            std::span<const std::byte> bytes) = 0;
  virtual void launch(const Function& function, Grid grid) = 0;
  virtual void allow_overlap() {}
  virtual void write(void* memory, std::size_t offset, std::span<const std::byte> bytes) = 0;
  virtual void read(void* memory, std::size_t offset, std::span<std::byte> bytes) = 0;
  virtual void copy(void* memory, std::size_t from, std::size_t to, std::size_t bytes) = 0;
  virtual void clear(void* memory, std::size_t bytes) = 0;
  /// Makes sure that the commands start, without waiting for them.
  virtual void flush() = 0;
  virtual void finish() = 0;
};

/// One device, as OpenCL, Level Zero or Vulkan reaches it. It outlives what it creates, and any
/// thread may use it. Calls throw ResourceError if memory runs out, and DeviceError for other
/// failures.
class Launcher {
 public:
  Launcher() = default;
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;
  virtual ~Launcher() = default;

  [[nodiscard]] virtual const Traits& traits() const = 0;
  /// What is left by this and other programs, if the API tells.
  [[nodiscard]] virtual std::optional<std::uint64_t> free_bytes() const { return std::nullopt; }
  [[nodiscard]] virtual Handle allocate(std::size_t bytes) = 0;
  /// Pinned, and read by kernels over the bus. Only Vulkan has it.
  [[nodiscard]] virtual HostHandle allocate_on_host(std::size_t /*bytes*/) {
    throw UnsupportedError("{} cannot read the host's memory", traits().name);
  }
  [[nodiscard]] virtual Handle create_image(void* memory, std::size_t texels) = 0;
  [[nodiscard]] virtual std::unique_ptr<Commands> create_queue() = 0;

  [[nodiscard]] virtual Handle compile(const Source& source) = 0;
  /// What `load` takes in a later run. Empty if the driver gives none.
  [[nodiscard]] virtual std::string binary_of(void* program) = 0;
  /// Null if the driver refuses the binary.
  [[nodiscard]] virtual Handle load(const std::string& binary, const Source& source) = 0;
  [[nodiscard]] virtual Function create_function(void* program, const char* name) = 0;
};

/// A device's compiler rejected a kernel.
class CompileError : public DeviceError {
 public:
  explicit CompileError(std::string_view cause) : DeviceError("{}{}", cause, remedy) {}

  /// The message without its remedy, for a caller that has another kernel to use.
  [[nodiscard]] std::string_view cause() const {
    const std::string_view message = what();
    return message.substr(0, message.size() - remedy.size());
  }

 private:
  static constexpr std::string_view remedy = "; update its driver, or use another -dev";
};

/// Logs a compiler's whole `log`, and throws CompileError with its first error.
[[noreturn]] void fail_to_compile(const Traits& device, const Source& source, std::string_view log);

}  // namespace kamerton::gpu
