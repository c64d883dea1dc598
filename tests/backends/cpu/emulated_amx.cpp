// The AMX kernel over a model of the tile instructions, as Intel's manual defines them.

#include "backends/cpu/kernels/tile_product.h"
#include "base/error.h"

namespace kamerton::cpu::emulated_amx {
namespace {

struct Registers {
  bool configured = false;
  std::array<std::array<TileRow, tile_rows>, 8> tiles{};
};

Registers& registers() {
  thread_local Registers state;
  return state;
}

std::array<TileRow, tile_rows>& tile_at(int number) {
  KAMERTON_ASSERT(registers().configured);
  return registers().tiles.at(number);
}

void add_tile_product(int sums, int left, int right) {
  const auto low = [](std::uint32_t pair) { return std::bit_cast<float>(pair << 16); };
  const auto high = [](std::uint32_t pair) { return std::bit_cast<float>(pair & 0xFFFF0000U); };
  const auto& right_rows = tile_at(right);
  for (int m = 0; m < tile_rows; ++m) {
    auto row = std::bit_cast<std::array<float, panel_rows>>(tile_at(sums)[m]);
    const TileRow pairs = tile_at(left)[m];
    for (int k = 0; k < tile_rows; ++k) {
      for (int n = 0; n < panel_rows; ++n) {
        row[n] += low(pairs[k]) * low(right_rows[k][n]) + high(pairs[k]) * high(right_rows[k][n]);
      }
    }
    tile_at(sums)[m] = std::bit_cast<TileRow>(row);
  }
}

struct EmulatedTiles {
  static void configure() { registers() = {.configured = true}; }
  static void release() { registers().configured = false; }

  template <int Tile>
  static void clear() {
    tile_at(Tile) = {};
  }

  template <int Tile>
  static void load(const void* address, std::size_t stride) {
    for (int row = 0; row < tile_rows; ++row) {
      std::memcpy(&tile_at(Tile)[row], static_cast<const std::byte*>(address) + row * stride,
                  sizeof(TileRow));
    }
  }

  template <int Tile>
  static void stream(const void* address, std::size_t stride) {
    load<Tile>(address, stride);
  }

  template <int Tile>
  static void store(void* address, std::size_t stride) {
    for (int row = 0; row < tile_rows; ++row) {
      std::memcpy(static_cast<std::byte*>(address) + row * stride, &tile_at(Tile)[row],
                  sizeof(TileRow));
    }
  }

  template <int Sums, int Inputs, int Weights>
  static void add_product() {
    add_tile_product(Sums, Inputs, Weights);
  }
};

}  // namespace

Kernels kernels() {
  Kernels table = portable::kernels();
  table.large_product = tile_product<EmulatedTiles>;
  table.token_multiple = token_padding;
  return table;
}

}  // namespace kamerton::cpu::emulated_amx
