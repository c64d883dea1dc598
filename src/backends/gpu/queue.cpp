#include "backends/gpu/queue.h"

#include "base/error.h"
#include "base/log.h"

namespace kamerton::gpu {

void Queue::write(const Buffer& buffer, std::size_t offset, std::span<const std::byte> bytes) {
  if (!bytes.empty()) {
    commands_->write(buffer.get(), offset, bytes);
  }
}

void Queue::read(const Buffer& buffer, std::size_t offset, std::span<std::byte> bytes) {
  if (!bytes.empty()) {
    commands_->read(buffer.get(), offset, bytes);
  }
}

void Queue::copy(const Buffer& buffer, std::size_t from, std::size_t to, std::size_t bytes) {
  if (bytes != 0) {
    commands_->copy(buffer.get(), from, to, bytes);
  }
}

void Queue::clear(const Buffer& buffer, std::size_t bytes) {
  if (bytes != 0) {
    commands_->clear(buffer.get(), bytes);
  }
}

void Queue::drain() {
  try {
    finish();
  } catch (const Error& error) {
    log::debug("{}", error.what());
  }
}

}  // namespace kamerton::gpu
