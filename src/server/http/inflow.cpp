#include "server/http/inflow.h"

#include <utility>

namespace kamerton::server::http {

bool Inflow::add(std::string_view bytes) {
  const std::scoped_lock lock(mutex_);
  held_ += bytes;
  changed_.notify_one();
  return held_.size() < capacity;
}

void Inflow::end(std::optional<Fault> fault) {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(ended_, true)) {
    fault_ = std::move(fault);
    changed_.notify_one();
  }
}

std::size_t Inflow::read(std::span<char> bytes) {
  has_reader_ = true;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !held_.empty() || ended_; });
  if (held_.empty() && fault_) {
    throw Refusal(*fault_);
  }
  const bool was_full = held_.size() >= capacity;
  const std::size_t count = held_.copy(bytes.data(), bytes.size());
  held_.erase(0, count);
  if (was_full && held_.size() < capacity && !ended_) {
    on_room_();
  }
  return count;
}

}  // namespace kamerton::server::http
