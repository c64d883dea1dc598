#include "backends/gpu/vulkan/launcher.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <mutex>
#include <tuple>

#include "backends/gpu/vulkan/commands.h"
#include "backends/gpu/vulkan/pipeline.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton::gpu::vulkan {
namespace {

class VulkanLauncher final : public Launcher {
 public:
  VulkanLauncher(std::shared_ptr<const Instance> instance, vk::raii::PhysicalDevice device)
      : adapter_(std::move(instance), std::move(device)) {}

  /// A device that does not answer is left to the end of the process, with its instance.
  ~VulkanLauncher() override {
    if (opened_ && opened_->connection.is_stuck()) {
      std::ignore = opened_.release();
    }
  }

  [[nodiscard]] const Traits& traits() const override { return adapter_.traits(); }
  [[nodiscard]] std::optional<std::uint64_t> free_bytes() const override {
    return adapter_.free_bytes();
  }

  Handle allocate(std::size_t bytes) override {
    return std::make_shared<Allocation>(open().allocator.allocate(bytes, Place::device));
  }

  HostHandle allocate_on_host(std::size_t bytes) override {
    auto memory = std::make_shared<Allocation>(open().allocator.allocate(bytes, Place::host));
    return {memory, memory->block->mapped};
  }

  Handle create_image(void* /*memory*/, std::size_t /*texels*/) override {
    throw InternalError("no Vulkan kernel reads images");
  }

  std::unique_ptr<Commands> create_queue() override {
    return create_commands(open().connection, open().allocator);
  }

  Handle compile(const Source& source) override {
    const Shader shader = compile_shader(traits(), adapter_.macros(), source);
    try {
      return open().connection.create<Pipeline>(open().connection, shader);
    } catch (const vk::SystemError& error) {
      fail_to_compile(traits(), source, error.what());
    }
  }

  std::string binary_of(void* program) override {
    return static_cast<Pipeline*>(program)->take_saved();
  }

  Handle load(const std::string& binary, const Source& /*source*/) override {
    try {
      return Pipeline::restore(open().connection, binary);
    } catch (const vk::SystemError&) {
      return nullptr;
    }
  }

  Function create_function(void* program, const char* name) override {
    const auto& pipeline = *static_cast<const Pipeline*>(program);
    return {
        .handle = std::make_shared<Call>(Call{pipeline.signature(), {.pipeline = pipeline.get()}}),
        .action = fmt::format("run {}", name)};
  }

 private:
  struct Opened {
    explicit Opened(const Adapter& adapter)
        : instance(adapter.instance()), connection(adapter), allocator(connection) {}

    std::shared_ptr<const Instance> instance;
    Connection connection;
    Allocator allocator;
  };

  /// A device is started only once it is used, since that takes time and memory.
  Opened& open() {
    const std::scoped_lock lock(opening_);
    if (!opened_) {
      opened_ = try_to("start the device", [&] { return std::make_unique<Opened>(adapter_); });
    }
    return *opened_;
  }

  Adapter adapter_;
  std::mutex opening_;
  std::unique_ptr<Opened> opened_;
};

std::vector<Fact> facts_of(const Traits& traits) {
  const MatrixShape shape = traits.matrices.value_or(MatrixShape{});
  return {{"cooperative matrices",
           traits.matrices ? fmt::format("{} by {} by {}", shape.m, shape.n, shape.k) : "none"},
          {"integer dot products", traits.integer_dots ? "yes" : "no"}};
}

}  // namespace

std::vector<Offer> find_offers() {
  const auto instance = std::make_shared<const Instance>();
  std::vector<Offer> offers;
  std::vector<std::string> refusals;
  try_to("list its devices", [&] {
    for (vk::raii::PhysicalDevice& device : instance->get().enumeratePhysicalDevices()) {
      if (const std::optional<std::string> obstacle = Adapter::find_obstacle(device)) {
        refusals.push_back(
            fmt::format("{}: {}", device.getProperties().deviceName.data(), *obstacle));
        log::debug("Vulkan passes over {}", refusals.back());
      } else {
        auto launcher = std::make_unique<VulkanLauncher>(instance, std::move(device));
        std::vector<Fact> facts = facts_of(launcher->traits());
        offers.push_back({std::move(launcher), std::move(facts)});
      }
    }
  });
  if (offers.empty()) {
    throw DeviceError("Vulkan has no device that can run the kernels{}{}; update the card's driver",
                      refusals.empty() ? "" : ". ", fmt::join(refusals, ". "));
  }
  std::ranges::stable_partition(offers,
                                [](const Offer& offer) { return offer.launcher->traits().is_gpu; });
  return offers;
}

}  // namespace kamerton::gpu::vulkan
