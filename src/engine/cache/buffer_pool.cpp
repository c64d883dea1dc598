#include "engine/cache/buffer_pool.h"

#include <utility>

namespace kamerton {
namespace {

constexpr std::size_t most_buffers = 64;

}  // namespace

std::shared_ptr<Bytes> BufferPool::take() {
  // There is room reserved for it, so giving one back cannot fail.
  const auto give_back = [shelf = shelf_](Bytes* lent) {
    const std::unique_ptr<Bytes> buffer(lent);
    const std::scoped_lock lock(shelf->mutex);
    if (!buffer->empty() && shelf->buffers.size() < shelf->buffers.capacity() &&
        shelf->bytes + buffer->size() <= shelf->limit) {
      shelf->bytes += buffer->size();
      shelf->buffers.push_back(std::move(*buffer));
    }
  };
  std::shared_ptr<Bytes> buffer(std::make_unique<Bytes>().release(), give_back);
  const std::scoped_lock lock(shelf_->mutex);
  if (!shelf_->buffers.empty()) {
    *buffer = std::move(shelf_->buffers.back());
    shelf_->buffers.pop_back();
    shelf_->bytes -= buffer->size();
  }
  return buffer;
}

void BufferPool::set_limit(std::size_t bytes) {
  const std::scoped_lock lock(shelf_->mutex);
  shelf_->buffers.reserve(most_buffers);
  shelf_->limit = bytes;
  for (; shelf_->bytes > bytes; shelf_->buffers.pop_back()) {
    shelf_->bytes -= shelf_->buffers.back().size();
  }
}

}  // namespace kamerton
