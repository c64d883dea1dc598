#include "backends/gpu/opencl/launcher.h"

#include <fmt/format.h>

#include <mutex>

#include "backends/gpu/group_size.h"
#include "backends/gpu/intel.h"
#include "backends/gpu/opencl/driver.h"
#include "backends/gpu/opencl/traits.h"
#include "base/units.h"

namespace kamerton::gpu::opencl {
namespace {

constexpr std::uint32_t nvidia_id = 0x10de;

class ClCommands final : public Commands {
 public:
  explicit ClCommands(Owned<cl_command_queue> queue) : queue_(std::move(queue)) {}

  void set_argument(const Function& function, std::uint32_t index,
                    std::span<const std::byte> bytes) override {
    check(cl_.clSetKernelArg(kernel_of(function), index, bytes.size(), bytes.data()),
          function.action);
  }

  void launch(const Function& function, Grid grid) override {
    const auto& [x, y, z] = function.group_size;
    const std::array size{grid.x * x, grid.y * y, grid.z * z};
    check(cl_.clEnqueueNDRangeKernel(queue_.get(), kernel_of(function), size.size(), nullptr,
                                     size.data(), function.group_size.data(), 0, nullptr, nullptr),
          function.action);
  }

  void write(void* memory, std::size_t offset, std::span<const std::byte> bytes) override {
    check(cl_.clEnqueueWriteBuffer(queue_.get(), static_cast<cl_mem>(memory), CL_FALSE, offset,
                                   bytes.size(), bytes.data(), 0, nullptr, nullptr),
          "write to a device");
  }

  void read(void* memory, std::size_t offset, std::span<std::byte> bytes) override {
    check(cl_.clEnqueueReadBuffer(queue_.get(), static_cast<cl_mem>(memory), CL_FALSE, offset,
                                  bytes.size(), bytes.data(), 0, nullptr, nullptr),
          "read from a device");
  }

  void copy(void* memory, std::size_t from, std::size_t to, std::size_t bytes) override {
    auto* buffer = static_cast<cl_mem>(memory);
    check(
        cl_.clEnqueueCopyBuffer(queue_.get(), buffer, buffer, from, to, bytes, 0, nullptr, nullptr),
        "copy on a device");
  }

  void clear(void* memory, std::size_t bytes) override {
    constexpr cl_uint zero = 0;
    check(cl_.clEnqueueFillBuffer(queue_.get(), static_cast<cl_mem>(memory), &zero, sizeof(zero), 0,
                                  bytes, 0, nullptr, nullptr),
          "clear a buffer");
  }

  void flush() override { check(cl_.clFlush(queue_.get()), "start its work"); }
  void finish() override { check(cl_.clFinish(queue_.get()), "finish its work"); }

 private:
  static cl_kernel kernel_of(const Function& function) {
    return static_cast<cl_kernel>(function.handle.get());
  }

  const Driver& cl_ = driver();
  Owned<cl_command_queue> queue_;
};

class ClLauncher final : public Launcher {
 public:
  explicit ClLauncher(cl_device_id device) : device_(device), traits_(traits_of(device)) {}

  [[nodiscard]] const Traits& traits() const override { return traits_; }

  Handle allocate(std::size_t bytes) override {
    return create("allocate " + format_bytes(bytes), cl_.clCreateBuffer, context(),
                  CL_MEM_READ_WRITE, bytes, nullptr);
  }

  Handle create_image(void* memory, std::size_t texels) override {
    const cl_image_format format{CL_RGBA, CL_UNSIGNED_INT32};
    cl_image_desc shape{};
    shape.image_type = CL_MEM_OBJECT_IMAGE1D_BUFFER;
    shape.image_width = texels;
    shape.buffer = static_cast<cl_mem>(memory);
    return create("create an image", cl_.clCreateImage, context(), CL_MEM_READ_ONLY, &format,
                  &shape, nullptr);
  }

  std::unique_ptr<Commands> create_queue() override {
    return std::make_unique<ClCommands>(
        create("create a queue", cl_.clCreateCommandQueue, context(), device_, 0));
  }

  Handle compile(const Source& source) override {
    const char* text = source.text.c_str();
    Owned<cl_program> program =
        create("create a program", cl_.clCreateProgramWithSource, context(), 1, &text, nullptr);
    if (const cl_int status = build(program.get(), source); status != CL_SUCCESS) {
      const std::string log =
          query_text(cl_.clGetProgramBuildInfo, program.get(), device_, CL_PROGRAM_BUILD_LOG);
      fail_to_compile(traits_, source, fmt::format("{}\nerror {}", log, status));
    }
    return program;
  }

  std::string binary_of(void* program) override {
    auto* built = static_cast<cl_program>(program);
    std::size_t size = 0;
    cl_.clGetProgramInfo(built, CL_PROGRAM_BINARY_SIZES, sizeof(size), &size, nullptr);
    std::string binary(size, '\0');
    char* target = binary.data();
    const cl_int status = cl_.clGetProgramInfo(built, CL_PROGRAM_BINARIES, sizeof(target),
                                               static_cast<void*>(&target), nullptr);
    return status == CL_SUCCESS ? binary : "";
  }

  Handle load(const std::string& binary, const Source& source) override {
    const std::size_t size = binary.size();
    const auto* bytes = reinterpret_cast<const unsigned char*>(binary.data());
    Owned<cl_program> program(
        cl_.clCreateProgramWithBinary(context(), 1, &device_, &size, &bytes, nullptr, nullptr));
    return program && build(program.get(), source) == CL_SUCCESS ? std::move(program) : Handle();
  }

  Function create_function(void* program, const char* name) override {
    Owned<cl_kernel> kernel = create(fmt::format("create the kernel {}", name), cl_.clCreateKernel,
                                     static_cast<cl_program>(program), name);
    const auto size = query_kernel<GroupSize>(kernel.get(), CL_KERNEL_COMPILE_WORK_GROUP_SIZE);
    const auto most_lanes = query_kernel<std::size_t>(kernel.get(), CL_KERNEL_WORK_GROUP_SIZE);
    // NVIDIA's compiler fits a kernel to its work-group, whatever its driver then answers.
    if (lanes_in(size) > most_lanes && traits_.vendor_id != nvidia_id) {
      fail_to_fit(traits_, name, most_lanes);
    }
    return {std::move(kernel), size, fmt::format("run {}", name)};
  }

 private:
  /// Drivers are slow to create it, so listing devices does not.
  cl_context context() {
    std::call_once(created_, [&] {
      context_ =
          create("open a device", cl_.clCreateContext, nullptr, 1, &device_, nullptr, nullptr);
    });
    return context_.get();
  }

  cl_int build(cl_program program, const Source& source) const {
    const std::string options =
        fmt::format("{} {} {}", source.options, intel::register_option(traits_),
                    intel::declaring_options(traits_));
    return cl_.clBuildProgram(program, 1, &device_, options.c_str(), nullptr, nullptr);
  }

  template <typename Value>
  Value query_kernel(cl_kernel kernel, cl_kernel_work_group_info name) const {
    Value value{};
    check(cl_.clGetKernelWorkGroupInfo(kernel, device_, name, sizeof(value), &value, nullptr),
          "describe a kernel");
    return value;
  }

  const Driver& cl_ = driver();
  cl_device_id device_;
  Traits traits_;
  std::once_flag created_;
  Owned<cl_context> context_;
};

}  // namespace

std::vector<Offer> find_offers() {
  std::vector<Offer> offers;
  for (const Driver::Device& device : driver().devices) {
    std::vector<Fact> facts;
    for (const std::string& attempt : driver().attempts) {
      facts.push_back({fmt::format("attempt {}", facts.size() + 1), attempt});
    }
    facts.push_back({"library", driver().path});
    if (const std::string path = vendor_path(device.platform);
        !path.empty() && path != driver().path) {
      facts.push_back({"vendor's library", path});
    }
    offers.push_back({std::make_unique<ClLauncher>(device.id), std::move(facts)});
  }
  return offers;
}

}  // namespace kamerton::gpu::opencl
