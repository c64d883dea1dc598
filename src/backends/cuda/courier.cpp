#include "backends/cuda/courier.h"

#include <algorithm>
#include <cstring>

namespace kamerton::cuda {
namespace {

/// Long enough for the bus to reach its rate, and short enough to stay in the host's cache.
constexpr std::size_t piece_bytes = std::size_t{1} << 20U;

}  // namespace

template <typename Function>
void Courier::for_each_piece(std::span<const Parcel> parcels, const Function& function) {
  std::size_t turn = 0;
  for (const auto& [device, host_offset, bytes] : parcels) {
    for (std::size_t done = 0; done < bytes; done += piece_bytes) {
      Buffer& buffer = buffers_.at(turn++ % buffers_.size());
      if (!buffer.memory) {
        buffer.memory = allocate_pinned(piece_bytes);
      }
      function(buffer, std::span(device + done, std::min(piece_bytes, bytes - done)),
               host_offset + done);
    }
  }
}

void Courier::fetch(std::span<const Parcel> parcels, std::span<std::byte> host) {
  const Buffer* arriving = nullptr;
  std::span<std::byte> destination;
  const auto unload = [&] {
    if (arriving != nullptr) {
      await(arriving->copied);
      std::memcpy(destination.data(), arriving->memory.get(), destination.size());
    }
  };
  for_each_piece(parcels,
                 [&](const Buffer& buffer, std::span<std::byte> piece, std::size_t offset) {
                   stream_.copy(buffer.memory.get(), piece.data(), piece.size());
                   stream_.record(buffer.copied);
                   unload();
                   arriving = &buffer;
                   destination = host.subspan(offset, piece.size());
                 });
  unload();
}

void Courier::send(std::span<const std::byte> host, std::span<const Parcel> parcels) {
  for_each_piece(parcels,
                 [&](const Buffer& buffer, std::span<std::byte> piece, std::size_t offset) {
                   await(buffer.copied);
                   std::memcpy(buffer.memory.get(), &host[offset], piece.size());
                   stream_.copy(piece.data(), buffer.memory.get(), piece.size());
                   stream_.record(buffer.copied);
                 });
  stream_.synchronize();
}

}  // namespace kamerton::cuda
