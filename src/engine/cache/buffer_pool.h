#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/cache/transfer.h"

namespace kamerton {

/// Lends buffers, and keeps a few that come back. Touching new memory takes several times as long
/// as a copy from a GPU does. Any thread may give a buffer back, even after the pool is gone.
class BufferPool {
 public:
  /// The buffer is empty, or else as it was left.
  std::shared_ptr<Bytes> take();
  /// Bounds the bytes that wait to be lent again. At first none do.
  void set_limit(std::size_t bytes);

 private:
  struct Shelf {
    std::mutex mutex;
    std::vector<Bytes> buffers;
    std::size_t bytes = 0;
    std::size_t limit = 0;
  };

  std::shared_ptr<Shelf> shelf_ = std::make_shared<Shelf>();
};

}  // namespace kamerton
