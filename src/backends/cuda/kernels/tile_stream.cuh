#pragma once

#include "backends/cuda/kernels/barrier.cuh"
#include "backends/cuda/kernels/product.h"

/// The ways in which one warp reads a run of tiles that are consecutive in memory. Each requests
/// its first tiles when it is made. The warp then alternates `open` and `close`, once for each
/// tile. `Bytes` is the size of a tile, for the compiler's benefit.
namespace kamerton::cuda {

struct TileRun {
  const std::byte* tiles;
  int count;
  int tile_bytes;
  /// A ring in shared memory. Bulk copies also have a barrier for each stage.
  std::byte* ring;
  Barrier* barriers;
  int stages;
  /// Fill the ring one tile at a time. A burst from every warp would lengthen the memory system's
  /// queues by microseconds, just when the running kernel needs quick answers.
  bool paced;
};

template <MatvecLoads Loads>
class TileStream;

/// Loads from global memory where the values are used, with the next tile on its way into L2.
template <>
class TileStream<MatvecLoads::direct> {
 public:
  __device__ explicit TileStream(const TileRun& run) : next_(run.tiles), remaining_(run.count) {
    prefetch_to_l2(next_, min(remaining_, 1) * run.tile_bytes);
  }

  template <int Bytes>
  __device__ const std::byte* open() {
    if (--remaining_ > 0) {
      prefetch_to_l2(next_ + Bytes, Bytes);
    }
    return next_;
  }

  template <int Bytes>
  __device__ void close() {
    next_ += Bytes;
  }

 private:
  const std::byte* next_;
  int remaining_;
};

/// Every lane copies 16 bytes at a time into the ring.
template <>
class TileStream<MatvecLoads::staged> {
 public:
  __device__ explicit TileStream(const TileRun& run) : run_(run) {
    for (int stage = 0; stage < run.stages; ++stage) {
      if (run.paced) {
        await_copies<0>();
      }
      request(stage, run.tile_bytes);
    }
  }

  template <int Bytes>
  __device__ const std::byte* open() {
    await_copies(run_.stages - 1);
    __syncwarp();
    return run_.ring + stage_ * Bytes;
  }

  template <int Bytes>
  __device__ void close() {
    __syncwarp();
    request(stage_, Bytes);
    stage_ = stage_ + 1 == run_.stages ? 0 : stage_ + 1;
  }

 private:
  __device__ void request(int stage, int bytes) {
    if (run_.count-- > 0) {
      const int own = lane_index() * 16;
#pragma unroll
      for (int offset = 0; offset < bytes; offset += warp_size * 16) {
        if (offset + warp_size * 16 <= bytes || offset + own < bytes) {
          stream_16_bytes(run_.ring + stage * bytes + own + offset, run_.tiles + own + offset);
        }
      }
      run_.tiles += bytes;
    }
    commit_copies();
  }

  TileRun run_;
  int stage_ = 0;
};

/// One instruction copies a tile. The copy engine has queues of its own, so the loads of the kernel
/// that runs beside this one do not wait behind these.
template <>
class TileStream<MatvecLoads::bulk> {
 public:
  __device__ explicit TileStream(const TileRun& run) : run_(run) {
    if (lane_index() < run.stages) {
      run.barriers[lane_index()].initialize(1);
      publish_shared_writes();
    }
    __syncwarp();
#pragma unroll 1
    for (int stage = 0; stage < min(run.stages, run.count); ++stage) {
      if (run.paced && stage > 0) {
        run.barriers[stage - 1].wait(0);
      }
      request(stage, run.tile_bytes);
    }
  }

  template <int Bytes>
  __device__ const std::byte* open() {
    run_.barriers[stage_].wait(parity_);
    return run_.ring + stage_ * Bytes;
  }

  template <int Bytes>
  __device__ void close() {
    __syncwarp();
    if (run_.count > 0) {
      request(stage_, Bytes);
    }
    if (++stage_ == run_.stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  __device__ void request(int stage, int bytes) {
    if (elect_lane()) {
      run_.barriers[stage].arrive_expecting(bytes);
      run_.barriers[stage].copy(run_.ring + stage * bytes, run_.tiles, bytes, Reuse::none);
    }
    run_.tiles += bytes;
    --run_.count;
  }

  TileRun run_;
  int stage_ = 0;
  int parity_ = 0;
};

}  // namespace kamerton::cuda
