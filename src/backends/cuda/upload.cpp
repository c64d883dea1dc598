// One core cannot fault a mapped file in as fast as the bus takes it. So several threads each copy
// slabs of rows into pinned memory, send them and have the device repack them.

#include "backends/cuda/upload.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <future>
#include <thread>

#include "base/storage.h"

namespace kamerton::cuda {
namespace {

constexpr std::size_t preferred_slab_bytes = std::size_t{2} << 20;
constexpr std::size_t slabs_per_thread = 16;
constexpr std::size_t max_threads = 8;
constexpr std::size_t slots_per_thread = 2;

struct Slab {
  const Placement* placement;
  RowRange rows;
  std::span<const std::byte> bytes;
};

std::vector<Slab> cut_slabs(std::span<const Placement> placements) {
  std::vector<Slab> slabs;
  for (const Placement& placement : placements) {
    const Matrix& matrix = placement.matrix;
    const std::size_t row_bytes = packed_bytes(matrix.format, matrix.columns);
    const int step =
        round_up(static_cast<int>(divide_up(preferred_slab_bytes, row_bytes)), tile_rows);
    for (int first = 0; first < matrix.rows; first += step) {
      const int count = std::min(step, matrix.rows - first);
      slabs.push_back({&placement,
                       {first, count},
                       placement.tensor->bytes.subspan(first * row_bytes, count * row_bytes)});
    }
  }
  return slabs;
}

/// What the threads share.
class Transfer {
 public:
  Transfer(int device, std::vector<Slab> slabs) : device_(device), slabs_(std::move(slabs)) {
    for (const Slab& slab : slabs_) {
      slot_bytes_ = std::max(slot_bytes_, round_up(slab.bytes.size(), 256));
    }
    threads_ = std::min({divide_up(slabs_.size(), slabs_per_thread), max_threads,
                         std::size_t{std::max(1U, std::thread::hardware_concurrency())}});
    pinned_ = allocate_pinned(threads_ * slots_per_thread * slot_bytes_);
    staging_ = allocate_device(threads_ * slot_bytes_);
  }

  void run() {
    std::vector<std::future<void>> helpers;
    for (std::size_t thread = 1; thread < threads_; ++thread) {
      helpers.push_back(std::async(std::launch::async, &Transfer::work, this, thread));
    }
    work(0);
    for (std::future<void>& helper : helpers) {
      helper.get();
    }
  }

 private:
  void work(std::size_t thread) {
    check(cudaSetDevice(device_), "select a device");
    Stream stream;
    const std::array<Event, slots_per_thread> sent = {create_event(), create_event()};
    std::byte* staging = staging_.get() + thread * slot_bytes_;
    std::size_t slot = 0;
    for (std::size_t index = next_++; index < slabs_.size(); index = next_++) {
      const auto& [placement, rows, bytes] = slabs_[index];
      std::byte* pinned = pinned_.get() + (thread * slots_per_thread + slot) * slot_bytes_;
      check(cudaEventSynchronize(sent[slot].get()), "upload weights");
      std::memcpy(pinned, bytes.data(), bytes.size());
      stream.copy(staging, pinned, bytes.size());
      stream.record(sent[slot]);
      repack(stream, placement->matrix, rows, staging);
      if (placement->tensor->storage) {
        placement->tensor->storage->release(bytes);
      }
      slot = (slot + 1) % slots_per_thread;
    }
    stream.synchronize();
  }

  int device_;
  std::vector<Slab> slabs_;
  std::atomic<std::size_t> next_ = 0;
  std::size_t threads_ = 0;
  std::size_t slot_bytes_ = 0;
  PinnedBuffer pinned_;
  DeviceBuffer staging_;
};

}  // namespace

void upload(int device, const Arena& arena) {
  Stream stream;
  for (const auto& [address, bytes] : arena.constants()) {
    stream.copy(address, bytes.data(), bytes.size());
  }
  stream.synchronize();
  if (!arena.placements().empty()) {
    Transfer(device, cut_slabs(arena.placements())).run();
  }
}

}  // namespace kamerton::cuda
