#include "backends/opencl/context.h"

#include <fmt/format.h>

#include <utility>

#include "backends/opencl/binary_cache.h"
#include "backends/opencl/sources.h"
#include "base/error.h"
#include "base/log.h"
#include "base/units.h"

namespace kamerton::opencl {
namespace {

constexpr const char* build_options = "-cl-std=CL1.2 -cl-mad-enable -w";

std::string binary_of(cl_program program) {
  std::size_t size = 0;
  driver().clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof(size), &size, nullptr);
  std::string binary(size, '\0');
  char* target = binary.data();
  const cl_int status = driver().clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof(target),
                                                  static_cast<void*>(&target), nullptr);
  return status == CL_SUCCESS ? binary : "";
}

/// The first line of a compiler's log that tells of an error, or else its first line.
std::string_view first_error(std::string_view log) {
  if (const std::size_t error = log.find("error"); error != std::string_view::npos) {
    log.remove_prefix(log.rfind('\n', error) + 1);
  }
  return log.substr(0, log.find('\n'));
}

}  // namespace

Buffer::Buffer(Owned<cl_mem> memory, std::size_t bytes, std::atomic<std::uint64_t>& tally)
    : memory_(std::move(memory)), charge_(&tally, Refund{bytes}) {
  tally += bytes;
}

std::string Context::describe(cl_device_info name) const {
  return query_text(driver().clGetDeviceInfo, device_, name);
}

std::size_t Context::largest_buffer() const {
  return query<cl_ulong>(CL_DEVICE_MAX_MEM_ALLOC_SIZE);
}

Buffer Context::allocate(std::size_t bytes) {
  if (bytes == 0) {
    return {};
  }
  if (bytes > largest_buffer()) {
    throw ResourceError("{} allows buffers of {}, and one of {} is needed; lower -c, -ub or -np",
                        describe(CL_DEVICE_NAME), format_bytes(largest_buffer()),
                        format_bytes(bytes));
  }
  return {create("allocate " + format_bytes(bytes), driver().clCreateBuffer, handle(),
                 CL_MEM_READ_WRITE, bytes, nullptr),
          bytes, allocated_};
}

Owned<cl_command_queue> Context::create_queue() {
  return create("create a queue", driver().clCreateCommandQueue, handle(), device_, 0);
}

Kernel Context::create_kernel(const Recipe& recipe, const char* name) {
  std::string macros;
  for (const auto& [macro, value] : recipe.macros) {
    macros += fmt::format("#define {} ({})\n", macro, value);
  }
  const std::scoped_lock lock(compiling_);
  Owned<cl_program>& program = programs_[fmt::format("{}{}", macros, recipe.files.back())];
  if (!program) {
    program = load_or_compile(recipe, macros);
  }
  Kernel kernel{create("create a kernel", driver().clCreateKernel, program.get(), name),
                {},
                fmt::format("run {}", name)};
  check(driver().clGetKernelWorkGroupInfo(
            kernel.handle.get(), device_, CL_KERNEL_COMPILE_WORK_GROUP_SIZE,
            sizeof(kernel.group_size), kernel.group_size.data(), nullptr),
        "describe a kernel");
  return kernel;
}

cl_context Context::handle() {
  std::call_once(created_, [&] {
    handle_ =
        create("open a device", driver().clCreateContext, nullptr, 1, &device_, nullptr, nullptr);
  });
  return handle_.get();
}

Owned<cl_program> Context::load_or_compile(const Recipe& recipe, const std::string& macros) {
  std::vector<std::string_view> files{"shared.h", "common.cl"};
  files.insert(files.end(), recipe.files.begin(), recipe.files.end());
  std::string source = macros;
  for (const std::string_view file : files) {
    source += fmt::format("#line 1 \"{}\"\n{}", file, source_of(file));
  }
  const CachedBinary cached(fmt::format("{}\n{}\n{}\n{}\n{}", describe(CL_DEVICE_NAME),
                                        describe(CL_DEVICE_VERSION), describe(CL_DRIVER_VERSION),
                                        build_options, source));
  if (Owned<cl_program> program = load(cached.load())) {
    return program;
  }
  log::debug("compiling {} for {}", files.back(), describe(CL_DEVICE_NAME));
  Owned<cl_program> program = compile(source, files.back());
  cached.store(binary_of(program.get()));
  return program;
}

Owned<cl_program> Context::load(const std::string& binary) {
  if (binary.empty()) {
    return nullptr;
  }
  const std::size_t size = binary.size();
  const auto* bytes = reinterpret_cast<const unsigned char*>(binary.data());
  Owned<cl_program> program(
      driver().clCreateProgramWithBinary(handle(), 1, &device_, &size, &bytes, nullptr, nullptr));
  const bool built = program && driver().clBuildProgram(program.get(), 1, &device_, build_options,
                                                        nullptr, nullptr) == CL_SUCCESS;
  return built ? std::move(program) : nullptr;
}

Owned<cl_program> Context::compile(const std::string& source, std::string_view name) {
  const char* text = source.c_str();
  Owned<cl_program> program =
      create("create a program", driver().clCreateProgramWithSource, handle(), 1, &text, nullptr);
  const cl_int status =
      driver().clBuildProgram(program.get(), 1, &device_, build_options, nullptr, nullptr);
  if (status != CL_SUCCESS) {
    const std::string log =
        query_text(driver().clGetProgramBuildInfo, program.get(), device_, CL_PROGRAM_BUILD_LOG);
    log::debug("{}", log);
    throw DeviceError("{} cannot compile {} (error {}): {}; update its driver, or use another -dev",
                      describe(CL_DEVICE_NAME), name, status, first_error(log));
  }
  return program;
}

}  // namespace kamerton::opencl
