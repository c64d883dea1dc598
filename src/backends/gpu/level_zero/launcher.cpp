#include "backends/gpu/level_zero/launcher.h"

#include <fmt/format.h>

#include <algorithm>
#include <mutex>
#include <optional>

#include "backends/gpu/group_size.h"
#include "backends/gpu/intel.h"
#include "backends/gpu/level_zero/spirv.h"
#include "backends/gpu/level_zero/stream.h"
#include "backends/gpu/level_zero/traits.h"
#include "base/error.h"
#include "base/log.h"
#include "base/units.h"

namespace kamerton::gpu::level_zero {
namespace {

/// Enough for the widest vector and for block reads, as in OpenCL.
constexpr std::size_t buffer_alignment = 128;

class ZeCommands final : public Commands {
 public:
  explicit ZeCommands(Stream& stream) : stream_(stream) {}

  void set_argument(const Function& function, std::uint32_t index,
                    std::span<const std::byte> bytes) override {
    // A null pointer is passed as no value, since drivers look an address up among their buffers.
    const bool is_null = bytes.size() == sizeof(void*) &&
                         std::ranges::count(bytes, std::byte{0}) == std::ssize(bytes);
    check(ze_.zeKernelSetArgumentValue(kernel_of(function), index, bytes.size(),
                                       is_null ? nullptr : bytes.data()),
          function.action);
  }

  void launch(const Function& function, Grid grid) override {
    const ze_group_count_t groups{static_cast<std::uint32_t>(grid.x),
                                  static_cast<std::uint32_t>(grid.y),
                                  static_cast<std::uint32_t>(grid.z)};
    stream_.append(function.action, [&](ze_command_list_handle_t list) {
      return ze_.zeCommandListAppendLaunchKernel(list, kernel_of(function), &groups, nullptr, 0,
                                                 nullptr);
    });
  }

  void write(void* memory, std::size_t offset, std::span<const std::byte> bytes) override {
    stream_.write(at(memory, offset), bytes);
  }

  void read(void* memory, std::size_t offset, std::span<std::byte> bytes) override {
    stream_.read(at(memory, offset), bytes);
  }

  void copy(void* memory, std::size_t from, std::size_t to, std::size_t bytes) override {
    stream_.append("copy on a device", [&](ze_command_list_handle_t list) {
      return ze_.zeCommandListAppendMemoryCopy(list, at(memory, to), at(memory, from), bytes,
                                               nullptr, 0, nullptr);
    });
  }

  void clear(void* memory, std::size_t bytes) override {
    static constexpr std::byte zero{};
    stream_.append("clear a buffer", [&](ze_command_list_handle_t list) {
      return ze_.zeCommandListAppendMemoryFill(list, memory, &zero, 1, bytes, nullptr, 0, nullptr);
    });
  }

  void flush() override {}  // Each command has started already.
  void finish() override { stream_.finish(); }

 private:
  static ze_kernel_handle_t kernel_of(const Function& function) {
    return static_cast<ze_kernel_handle_t>(function.handle.get());
  }

  static std::byte* at(void* memory, std::size_t offset) {
    return static_cast<std::byte*>(memory) + offset;
  }

  const Loader& ze_ = loader();
  Stream& stream_;
};

/// All of a device's queues are one stream, so that it can be finished before anything is freed:
/// unlike OpenCL, Level Zero does not keep what a command still needs.
class ZeLauncher final : public Launcher {
 public:
  ZeLauncher(ze_driver_handle_t driver, ze_device_handle_t device)
      : driver_(driver), device_(device), traits_(traits_of(driver, device)) {}

  [[nodiscard]] const Traits& traits() const override { return traits_; }

  Handle allocate(std::size_t bytes) override {
    const ze_device_mem_alloc_desc_t request{ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
    void* memory = nullptr;
    check(ze_.zeMemAllocDevice(context(), &request, bytes, buffer_alignment, device_, &memory),
          "allocate " + format_bytes(bytes));
    return hold(memory, [this](void* freed) { ze_.zeMemFree(context_.get(), freed); });
  }

  Handle create_image(void* /*memory*/, std::size_t /*texels*/) override {
    throw DeviceError("Level Zero has no images over buffers");
  }

  std::unique_ptr<Commands> create_queue() override {
    context();
    return std::make_unique<ZeCommands>(*stream_);
  }

  Handle compile(const Source& source) override {
    const std::vector<std::uint32_t> words =
        compile_to_spirv(source, traits_, properties_of(device_).deviceId);
    std::string log;
    Handle module = build(ZE_MODULE_FORMAT_IL_SPIRV, std::as_bytes(std::span(words)), log);
    if (!module) {
      fail_to_compile(traits_, source, log);
    }
    return module;
  }

  std::string binary_of(void* program) override {
    auto* module = static_cast<ze_module_handle_t>(program);
    std::size_t size = 0;
    ze_.zeModuleGetNativeBinary(module, &size, nullptr);
    std::string binary(size, '\0');
    const ze_result_t result =
        ze_.zeModuleGetNativeBinary(module, &size, reinterpret_cast<std::uint8_t*>(binary.data()));
    return result == ZE_RESULT_SUCCESS ? binary : "";
  }

  Handle load(const std::string& binary, const Source& /*source*/) override {
    std::string ignored;
    return build(ZE_MODULE_FORMAT_NATIVE, std::as_bytes(std::span(binary)), ignored);
  }

  Function create_function(void* program, const char* name) override {
    const std::string action = fmt::format("create the kernel {}", name);
    const ze_kernel_desc_t request{.stype = ZE_STRUCTURE_TYPE_KERNEL_DESC, .pKernelName = name};
    auto kernel = create<ze_kernel_handle_t>(action, ze_.zeKernelCreate,
                                             static_cast<ze_module_handle_t>(program), &request);
    ze_kernel_properties_t properties{ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES};
    check(ze_.zeKernelGetProperties(kernel.get(), &properties), action);
    const GroupSize size{properties.requiredGroupSizeX, properties.requiredGroupSizeY,
                         properties.requiredGroupSizeZ};
    const ze_result_t result = ze_.zeKernelSetGroupSize(kernel.get(), size[0], size[1], size[2]);
    if (result == ZE_RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION) {
      fail_to_fit(traits_, name, lanes_in(size) / 2);
    }
    check(result, action);
    return {hold(kernel.release(), Destroy()), size, fmt::format("run {}", name)};
  }

 private:
  /// Drivers are slow to create it and the stream, so listing devices does not.
  ze_context_handle_t context() {
    std::call_once(created_, [&] {
      const ze_context_desc_t request{ZE_STRUCTURE_TYPE_CONTEXT_DESC};
      context_ =
          create<ze_context_handle_t>("open a device", ze_.zeContextCreate, driver_, &request);
      stream_.emplace(driver_, context_.get(), device_);
    });
    return context_.get();
  }

  /// Owns an object that commands may name.
  template <typename Object, typename Release>
  Handle hold(Object* object, Release release) {
    return {object, [this, release](Object* held) {
              try {
                stream_->finish();
              } catch (const Error& error) {
                log::debug("{}", error.what());
              }
              release(held);
            }};
  }

  /// Null if the driver refuses it, for the reason that is then in `log`.
  Handle build(ze_module_format_t format, std::span<const std::byte> bytes, std::string& log) {
    const ze_module_desc_t request{
        .stype = ZE_STRUCTURE_TYPE_MODULE_DESC,
        .format = format,
        .inputSize = bytes.size(),
        .pInputModule = reinterpret_cast<const std::uint8_t*>(bytes.data()),
        .pBuildFlags = intel::register_option(traits_)};
    ze_module_handle_t module = nullptr;
    ze_module_build_log_handle_t messages = nullptr;
    const ze_result_t result = ze_.zeModuleCreate(context(), device_, &request, &module, &messages);
    if (const Owned<ze_module_build_log_handle_t> owned(messages); owned) {
      std::size_t size = 0;
      ze_.zeModuleBuildLogGetString(messages, &size, nullptr);
      log.assign(size, '\0');
      ze_.zeModuleBuildLogGetString(messages, &size, log.data());
    }
    log = fmt::format("{}\nerror {:#x}", log.c_str(), static_cast<unsigned>(result));
    return result == ZE_RESULT_SUCCESS ? hold(module, Destroy()) : nullptr;
  }

  const Loader& ze_ = loader();
  ze_driver_handle_t driver_;
  ze_device_handle_t device_;
  Traits traits_;
  std::once_flag created_;
  Owned<ze_context_handle_t> context_;
  std::optional<Stream> stream_;
};

}  // namespace

std::vector<Offer> find_offers() {
  const Loader& ze = loader();
  std::vector<Offer> offers;
  for (ze_driver_handle_t driver : list(ze_driver_handle_t{}, ze.zeDriverGet)) {
    for (ze_device_handle_t device : list(ze_device_handle_t{}, ze.zeDeviceGet, driver)) {
      // The compiler knows no other.
      if (const ze_device_properties_t properties = properties_of(device);
          properties.type == ZE_DEVICE_TYPE_GPU && properties.vendorId == intel::vendor_id) {
        offers.push_back({std::make_unique<ZeLauncher>(driver, device),
                          {{"library", ze.path}, {"compiler", compiler_path()}}});
      }
    }
  }
  if (offers.empty()) {
    throw DeviceError("{} finds no Intel GPU; use another -dev", ze.path);
  }
  return offers;
}

}  // namespace kamerton::gpu::level_zero
