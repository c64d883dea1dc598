#include "backends/cuda/courier.h"

#include <algorithm>
#include <cstring>

namespace kamerton::cuda {
namespace {

/// Long enough for the bus to reach its rate, and short enough to stay in the host's cache.
constexpr std::size_t piece_bytes = std::size_t{1} << 20U;

void await(const Event& event) {
  check(cudaEventSynchronize(event.get()), "copy memory");
}

}  // namespace

template <typename Function>
void Courier::for_each_piece(std::span<const std::span<std::byte>> parts,
                             const Function& function) {
  std::size_t offset = 0;
  std::size_t turn = 0;
  for (std::span<std::byte> part : parts) {
    while (!part.empty()) {
      Buffer& buffer = buffers_.at(turn++ % buffers_.size());
      if (!buffer.memory) {
        buffer.memory = allocate_pinned(piece_bytes);
      }
      const std::span<std::byte> piece = part.first(std::min(piece_bytes, part.size()));
      function(buffer, piece, offset);
      offset += piece.size();
      part = part.subspan(piece.size());
    }
  }
}

void Courier::fetch(std::span<const std::span<std::byte>> parts, std::span<std::byte> host) {
  const Buffer* arriving = nullptr;
  std::span<std::byte> destination;
  const auto unload = [&] {
    if (arriving != nullptr) {
      await(arriving->copied);
      std::memcpy(destination.data(), arriving->memory.get(), destination.size());
    }
  };
  for_each_piece(parts, [&](const Buffer& buffer, std::span<std::byte> piece, std::size_t offset) {
    stream_.copy(buffer.memory.get(), piece.data(), piece.size());
    stream_.record(buffer.copied);
    unload();
    arriving = &buffer;
    destination = host.subspan(offset, piece.size());
  });
  unload();
}

void Courier::send(std::span<const std::byte> host, std::span<const std::span<std::byte>> parts) {
  for_each_piece(parts, [&](const Buffer& buffer, std::span<std::byte> piece, std::size_t offset) {
    await(buffer.copied);
    std::memcpy(buffer.memory.get(), &host[offset], piece.size());
    stream_.copy(piece.data(), buffer.memory.get(), piece.size());
    stream_.record(buffer.copied);
  });
  stream_.synchronize();
}

}  // namespace kamerton::cuda
