// One core cannot fault a mapped file in as fast as the bus takes it. So several threads each copy
// slabs of rows into pinned memory, send them and have the device repack them.

#include "backends/cuda/upload.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <thread>

#include "base/parallel_for.h"
#include "base/storage.h"

namespace kamerton::cuda {
namespace {

constexpr std::size_t preferred_slab_bytes = std::size_t{2} << 20;
constexpr std::size_t slabs_per_thread = 2;
constexpr std::size_t max_threads = 8;

}  // namespace

struct Uploader::Slab {
  const Placement* placement;
  RowRange rows;
  std::span<const std::byte> bytes;
};

struct Uploader::Job {
  std::vector<Slab> slabs;
  bool release;
  std::atomic<std::size_t> next = 0;
};

std::vector<Uploader::Slab> Uploader::cut_slabs(std::span<const Placement> placements) {
  std::vector<Slab> slabs;
  for (const Placement& placement : placements) {
    const Matrix& matrix = placement.matrix;
    const std::size_t row_bytes = packed_bytes(matrix.format, matrix.columns);
    const int step =
        round_up(static_cast<int>(divide_up(preferred_slab_bytes, row_bytes)), tile_rows);
    static_assert(Tensor::rows_between_gaps % tile_rows == 0);
    const Tensor& tensor = *placement.tensor;
    const bool uniform = tensor.gap == 0 && tensor.scales.size() <= 1;
    const int unbroken = uniform ? matrix.rows : static_cast<int>(tensor.shape[1]);
    for (int first = 0; first < matrix.rows;) {
      const int count = std::min(step, unbroken - first % unbroken);
      slabs.push_back({&placement, {first, count}, tensor.row_range(first, count)});
      first += count;
    }
  }
  return slabs;
}

Uploader::Uploader(int device, std::span<const Placement> placements) : device_(device) {
  const std::vector<Slab> slabs = cut_slabs(placements);
  for (const Slab& slab : slabs) {
    slot_bytes_ = std::max(slot_bytes_, round_up(slab.bytes.size(), 256));
  }
  lanes_.resize(std::min({divide_up(slabs.size(), 8 * slabs_per_thread), max_threads,
                          std::size_t{std::max(1U, std::thread::hardware_concurrency())}}));
  pinned_ = allocate_pinned(lanes_.size() * 2 * slot_bytes_);
  staging_ = allocate_device(lanes_.size() * slot_bytes_);
}

void Uploader::send(std::span<const Placement> placements, bool release) {
  Job job{cut_slabs(placements), release};
  std::vector<std::future<void>> helpers;
  for (std::size_t lane = 1; lane < std::min(lanes_.size(), job.slabs.size() / slabs_per_thread);
       ++lane) {
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, &Uploader::work, this,
                                 lane, std::ref(job)));
  }
  work(0, job);
  for (std::future<void>& helper : helpers) {
    helper.get();
  }
}

void Uploader::work(std::size_t lane, Job& job) {
  check(cudaSetDevice(device_), "select a device");
  auto& [stream, sent] = lanes_[lane];
  std::byte* staging = staging_.get() + lane * slot_bytes_;
  for (std::size_t slot = 0, index = job.next++; index < job.slabs.size();
       slot ^= 1, index = job.next++) {
    const auto& [placement, rows, bytes] = job.slabs[index];
    std::byte* pinned = pinned_.get() + (2 * lane + slot) * slot_bytes_;
    check(cudaEventSynchronize(sent.at(slot).get()), "upload weights");
    std::memcpy(pinned, bytes.data(), bytes.size());
    stream.copy(staging, pinned, bytes.size());
    stream.record(sent.at(slot));
    repack(stream, placement->matrix, rows, staging, placement->tensor->scale_of(rows.first));
    if (job.release && placement->tensor->storage) {
      placement->tensor->storage->release(bytes);
    }
  }
  stream.synchronize();
}

void upload(int device, const Arena& arena) {
  Stream stream;
  for (const auto& [address, bytes] : arena.constants()) {
    stream.copy(address, bytes.data(), bytes.size());
  }
  stream.synchronize();
  const std::span computed = arena.computed_constants();
  parallel_for(static_cast<int>(computed.size()), max_threads, [&](int index) {
    const auto& [address, size, fill] = computed[index];
    std::vector<std::byte> bytes(size);
    fill(bytes.data());
    check(cudaSetDevice(device), "select a device");
    Stream own;
    own.copy(address, bytes.data(), size);
    own.synchronize();
  });
  if (!arena.placements().empty()) {
    Uploader(device, arena.placements()).send(arena.placements(), true);
  }
}

}  // namespace kamerton::cuda
