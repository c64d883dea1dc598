#include "backends/gpu/vulkan/connection.h"

#include <chrono>

#include "base/error.h"

namespace kamerton::gpu::vulkan {
namespace {

using namespace std::chrono_literals;

/// Waking from a driver's sleep takes as long as a layer of a small model.
constexpr std::chrono::nanoseconds longest_poll = 20ms;
/// No submission should take a tenth of this on a GPU. Most drivers reset it well before.
constexpr std::chrono::seconds patience = 60s;

vk::raii::PipelineLayout create_layout(const vk::raii::Device& device) {
  const vk::PushConstantRange arguments{vk::ShaderStageFlagBits::eCompute, 0, argument_bytes};
  return {device, vk::PipelineLayoutCreateInfo{}.setPushConstantRanges(arguments)};
}

vk::raii::Semaphore create_counter(const vk::raii::Device& device) {
  const vk::SemaphoreTypeCreateInfo kind{.semaphoreType = vk::SemaphoreType::eTimeline};
  return {device, vk::SemaphoreCreateInfo{.pNext = &kind}};
}

}  // namespace

Connection::Connection(const Adapter& adapter)
    : adapter_(adapter),
      device_(adapter.create_device()),
      queue_(device_, adapter.queue_family(), 0),
      layout_(create_layout(device_)),
      finished_(create_counter(device_)) {}

std::uint64_t Connection::submit(vk::CommandBuffer commands) {
  const std::scoped_lock lock(submitting_);
  const std::uint64_t number = submitted_ + 1;
  const auto values = vk::TimelineSemaphoreSubmitInfo{}.setSignalSemaphoreValues(number);
  try_to("start its work", [&] {
    queue_.submit(vk::SubmitInfo{.pNext = &values}.setCommandBuffers(commands).setSignalSemaphores(
        *finished_));
  });
  return submitted_ = number;
}

void Connection::wait_for(std::uint64_t submission) {
  using Clock = std::chrono::steady_clock;
  const Traits& traits = adapter_.traits();
  // An integrated GPU shares its power with the CPU, which had better sleep.
  const Clock::time_point polls_until = Clock::now() + (traits.integrated ? 0ns : longest_poll);
  try_to("finish its work", [&] {
    for (std::uint64_t done = 0; !stuck_ && (done = finished_.getCounterValue()) < submission;) {
      if (Clock::now() >= polls_until) {
        const std::uint64_t next = done + 1;
        const vk::Result result = device_.waitSemaphores(
            vk::SemaphoreWaitInfo{}.setSemaphores(*finished_).setValues(next),
            std::chrono::nanoseconds(patience).count());
        if (result == vk::Result::eTimeout && traits.is_gpu) {
          stuck_ = true;
        }
      }
    }
  });
  if (stuck_) {
    throw DeviceError("{} has not answered for {} seconds; start again, or use another -dev",
                      traits.name, patience.count());
  }
}

}  // namespace kamerton::gpu::vulkan
