#include "backends/gpu/resources.h"

#include <algorithm>

namespace kamerton::gpu {

Resources::Resources(Context& context, Queue* queue, const Program& program,
                     const StageOptions& options)
    : context_(context),
      queue_(queue),
      program_(program),
      limits_(options.limits),
      cache_formats_(options.cache),
      settings_(resolve_settings(context, options.picks)) {}

const Buffer& Resources::allocate(std::size_t bytes, std::uint64_t MemoryUse::*kind) {
  return buffers_.emplace_back(create_buffer(bytes, kind));
}

const HostBuffer& Resources::allocate_on_host(std::size_t bytes) {
  use_.pinned += bytes;
  return host_buffers_.emplace_back(queue_ != nullptr ? context_.allocate_on_host(bytes)
                                                      : HostBuffer());
}

const Buffer& Resources::upload(std::span<const std::byte> bytes) {
  const Buffer& buffer = allocate(bytes.size(), &MemoryUse::weights);
  if (queue_ != nullptr && !bytes.empty()) {
    queue_->write(buffer, 0, bytes);
    queue_->finish();
  }
  return buffer;
}

const Buffer& Resources::upload(const std::optional<RmsNorm>& norm) {
  return upload(norm ? std::span(norm->weight) : std::span<const float>());
}

const Buffer& Resources::activation(ActivationId id) {
  const Buffer*& buffer = activations_[id];
  if (buffer == nullptr) {
    const Activation& shape = program_.activations.at(id);
    buffer = &allocate(sizeof(float) * shape.width * activation_rows(shape, limits_),
                       &MemoryUse::scratch);
  }
  return *buffer;
}

const Buffer& Resources::SharedBuffer::reserve(std::size_t wanted) {
  bytes = std::max(bytes, wanted);
  return buffer;
}

const Buffer& Resources::scratch(Scratch which, std::size_t bytes) {
  return scratch_[which].reserve(bytes);
}

const Buffer& Resources::landing(std::size_t index, std::size_t bytes) {
  return landings_[index].reserve(bytes);
}

void Resources::allocate_scratch() {
  const auto allocate_all = [&](auto& buffers) {
    for (auto& [key, shared] : buffers) {
      shared.buffer = create_buffer(shared.bytes, &MemoryUse::scratch);
    }
  };
  allocate_all(scratch_);
  allocate_all(landings_);
}

void Resources::allocate_cache(const CacheLayout& layout) {
  for (const CacheLayout::Part& part : layout.parts()) {
    std::vector<Slots>& own = cache_parts_.emplace_back();
    const auto add = [&](std::size_t offset, std::size_t bytes) {
      const Buffer& buffer = allocate(bytes * limits_.slots(part.group), &MemoryUse::cache);
      own.push_back({&buffer, bytes, part.offset + offset});
      cache_groups_[part.group].push_back(own.back());
    };
    const std::size_t key_bytes = part.all_key_bytes();
    if (key_bytes > 0) {
      add(0, key_bytes);
    }
    if (part.bytes > key_bytes) {
      add(key_bytes, part.bytes - key_bytes);
    }
  }
}

Kernel Resources::kernel(const Recipe& recipe, const char* name) {
  if (queue_ == nullptr) {
    wanted_kernels_.push_back({recipe, name});
    return {};
  }
  return context_.create_kernel(recipe, name);
}

Buffer Resources::create_buffer(std::size_t bytes, std::uint64_t MemoryUse::*kind) {
  use_.*kind += bytes;
  if (queue_ == nullptr || bytes == 0) {
    return {};
  }
  Buffer buffer = context_.allocate(bytes);
  if (kind != &MemoryUse::weights) {
    // Drivers find the memory at first use, and a lack of it must show while loading.
    queue_->clear(buffer, bytes);
  }
  return buffer;
}

}  // namespace kamerton::gpu
