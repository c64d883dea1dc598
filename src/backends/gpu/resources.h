#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backends/backend.h"
#include "backends/gpu/queue.h"
#include "backends/gpu/settings.h"

namespace kamerton::gpu {

/// A run of bytes that every slot of a group has, with the buffer that holds them for all slots: an
/// op's keys, its values or its recurrent state.
struct Slots {
  const Buffer* buffer = nullptr;
  std::size_t bytes = 0;   ///< In one slot.
  std::size_t offset = 0;  ///< In a slot's device-neutral layout.
};

/// Buffers that an op has to itself while it runs.
enum class Scratch {
  hidden,
  results,
  order,
  tiles,
  reduced,
  biases,
  rounded,
  fetches,
  kept_tiles,
  landed_tiles,
  tally  ///< The caches of experts all add to it.
};

/// Owns what a stage's ops ask for as they are built. Without a queue it only adds up their sizes,
/// and hands out empty buffers and kernels, so an estimate cannot differ from the real thing.
class Resources {
 public:
  Resources(Context& context, Queue* queue, const Program& program, const StageOptions& options);

  [[nodiscard]] const StageLimits& limits() const { return limits_; }
  [[nodiscard]] CacheFormats cache_formats() const { return cache_formats_; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] int width(ActivationId id) const { return program_.activations[id].width; }
  [[nodiscard]] Context& context() const { return context_; }
  /// Null in an estimate.
  [[nodiscard]] Queue* queue() const { return queue_; }
  [[nodiscard]] const MemoryUse& use() const { return use_; }

  const Buffer& allocate(std::size_t bytes, std::uint64_t MemoryUse::*kind);
  const HostBuffer& allocate_on_host(std::size_t bytes);
  /// An empty buffer for no values.
  const Buffer& upload(std::span<const std::byte> bytes);
  const Buffer& upload(std::span<const float> values) { return upload(std::as_bytes(values)); }
  const Buffer& upload(const std::optional<RmsNorm>& norm);
  const Buffer& activation(ActivationId id);
  /// It stays empty until `allocate_scratch`, when every op has said how much it needs.
  const Buffer& scratch(Scratch which, std::size_t bytes);
  /// The same for the buffers that receive weights from the host.
  const Buffer& landing(std::size_t index, std::size_t bytes);
  void allocate_scratch();

  /// Allocates the stage's parts of the cache, before any op is built.
  void allocate_cache(const CacheLayout& layout);
  /// One part's keys and then any values, or else its state.
  [[nodiscard]] std::span<const Slots> cache_part(int part) const { return cache_parts_.at(part); }
  [[nodiscard]] std::span<const Slots> cache_group(CacheGroup group) const {
    return cache_groups_[group];
  }

  [[nodiscard]] Kernel kernel(const Recipe& recipe, const char* name);
  /// The kernels that an estimate was asked for.
  [[nodiscard]] std::span<const KernelRequest> wanted_kernels() const { return wanted_kernels_; }
  /// Whether the variant of that name is right. It is empty until someone has checked.
  std::optional<bool>& verdict(const std::string& variant) { return verdicts_[variant]; }

 private:
  struct SharedBuffer {
    Buffer buffer;
    std::size_t bytes = 0;

    const Buffer& reserve(std::size_t wanted);
  };

  Buffer create_buffer(std::size_t bytes, std::uint64_t MemoryUse::*kind);

  Context& context_;
  Queue* queue_;
  const Program& program_;
  StageLimits limits_;
  CacheFormats cache_formats_;
  Settings settings_;
  MemoryUse use_;
  std::vector<KernelRequest> wanted_kernels_;
  std::deque<Buffer> buffers_;
  std::deque<HostBuffer> host_buffers_;
  std::map<ActivationId, const Buffer*> activations_;
  std::map<Scratch, SharedBuffer> scratch_;
  std::map<std::size_t, SharedBuffer> landings_;
  std::vector<std::vector<Slots>> cache_parts_;
  ByGroup<std::vector<Slots>> cache_groups_;
  std::map<std::string, std::optional<bool>> verdicts_;
};

}  // namespace kamerton::gpu
