#include "backends/cuda/runtime.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/restricted_kernels.h"
#include "base/error.h"
#include "base/units.h"

namespace kamerton::cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) {
    return;
  }
  cudaGetLastError();  // Clears it, so that a later call is not blamed.
  if (status == cudaErrorMemoryAllocation) {
    throw ResourceError("CUDA cannot {}: out of memory; lower -c, -ub or -ngl", action);
  }
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    throw DeviceError(
        "this build has no code for the GPU; rebuild with -DCMAKE_CUDA_ARCHITECTURES=native");
  }
  throw DeviceError("CUDA cannot {}: {} ({})", action, cudaGetErrorString(status),
                    cudaGetErrorName(status));
}

DeviceBuffer allocate_device(std::size_t bytes) {
  void* address = nullptr;
  check(cudaMalloc(&address, bytes), ("allocate " + format_bytes(bytes)).c_str());
  return DeviceBuffer(static_cast<std::byte*>(address));
}

void check_pinning(cudaError_t status, std::size_t bytes) {
  if (status != cudaSuccess) {
    cudaGetLastError();
    throw ResourceError("CUDA cannot pin {} of the host's memory: {}", format_bytes(bytes),
                        cudaGetErrorString(status));
  }
}

PinnedBuffer allocate_pinned(std::size_t bytes) {
  void* address = nullptr;
  check_pinning(cudaMallocHost(&address, bytes), bytes);
  return PinnedBuffer(static_cast<std::byte*>(address));
}

Event create_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "create an event");
  return Event(event);
}

void await(const Event& event) {
  check(cudaEventSynchronize(event.get()), "finish its work");
}

double seconds_between(const Event& start, const Event& end) {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "read a timer");
  return milliseconds / 1e3;
}

void take_half_of_each(const Hardware& hardware, LaunchShape& shape, int static_shared_bytes) {
  shape.grid.x = std::max<int>(shape.grid.x, hardware.multiprocessors);
  shape.shared_bytes =
      std::max(shape.shared_bytes, hardware.half_shared_bytes() - static_shared_bytes);
}

Stream::Stream(bool overlap, InstructionSet instructions)
    : overlap_(overlap), instructions_(instructions) {
  KAMERTON_ASSERT(!overlap || instructions.complete());
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  handle_.reset(stream);
  configured_kernels_.reserve(64);
}

void Stream::copy(void* to, const void* from, std::size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, get()), "copy memory");
  fence();
}

void Stream::fill(std::span<std::byte> bytes, int value) {
  check(cudaMemsetAsync(bytes.data(), value, bytes.size(), get()), "fill memory");
  fence();
}

void Stream::copy_rows(void* to, std::size_t to_pitch, Rows from, std::size_t row_bytes,
                       std::size_t rows) {
  check(cudaMemcpy2DAsync(to, to_pitch, from.first, from.pitch, row_bytes, rows, cudaMemcpyDefault,
                          get()),
        "copy memory");
  fence();
}

void Stream::record(const Event& event) {
  check(cudaEventRecord(event.get(), get()), "record an event");
  fence();
}

void Stream::wait_for(const Event& event) {
  check(cudaStreamWaitEvent(get(), event.get()), "wait for an event");
  fence();
}

void Stream::record_in_graph(const Event& event) {
  check(cudaEventRecordWithFlags(event.get(), get(), cudaEventRecordExternal), "record an event");
  fence();
}

void Stream::synchronize() const {
  check(cudaStreamSynchronize(get()), "finish its work");
}

void Stream::replay(const Graph& graph) {
  check(cudaGraphLaunch(graph.get(), get()), "launch a graph");
  fence();
}

void Stream::launch(const void* kernel, const LaunchShape& shape, void* arguments) {
  if (!instructions_.complete()) {
    launch_restricted(kernel, instructions_, shape, get(), arguments);
    return;
  }
  configure(kernel);
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;

  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = get();
  config.attrs = &attribute;
  const bool fenced = std::exchange(fenced_, false);
  config.numAttrs = overlap_ && !fenced ? 1 : 0;
  check(cudaLaunchKernelExC(&config, kernel, &arguments), "launch a kernel");
}

void Stream::configure(const void* kernel) {
  if (std::ranges::find(configured_kernels_, kernel) != configured_kernels_.end()) {
    return;
  }
  const char* action = "configure a kernel";
  int device = 0;
  int limit = 0;
  cudaFuncAttributes attributes{};
  check(cudaGetDevice(&device), action);
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), action);
  check(cudaFuncGetAttributes(&attributes, kernel), action);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             limit - static_cast<int>(attributes.sharedSizeBytes)),
        action);
  if (overlap_) {
    // Kernels share a multiprocessor only if they agree on its split into cache and shared memory.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          action);
  }
  configured_kernels_.push_back(kernel);
}

void Stream::begin_capture() {
  check(cudaStreamBeginCapture(get(), cudaStreamCaptureModeRelaxed), "start a graph");
  fence();
}

void Stream::abandon_capture() {
  cudaGraph_t graph = nullptr;
  if (cudaStreamEndCapture(get(), &graph) == cudaSuccess) {
    cudaGraphDestroy(graph);
  }
}

Graph Stream::end_capture() {
  cudaGraph_t recorded = nullptr;
  check(cudaStreamEndCapture(get(), &recorded), "finish a graph");
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(recorded);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, recorded, 0), "build a graph");
  return Graph(graph);
}

}  // namespace kamerton::cuda
