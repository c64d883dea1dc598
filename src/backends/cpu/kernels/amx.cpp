#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/tile_product.h"

namespace kamerton::cpu::amx {
namespace {

/// In assembly, because GCC's intrinsics do not say that they touch memory.
struct HardwareTiles {
  static void configure() {
    struct alignas(cache_line_bytes) Configuration {
      std::uint8_t palette = 1;
      std::array<std::uint8_t, 15> reserved{};
      std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
      std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration configuration;
    asm volatile("ldtilecfg %0" : : "m"(configuration));
  }

  static void release() { asm volatile("tilerelease"); }

  template <int Tile>
  static void clear() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }

  template <int Tile>
  static void load(const void* address, std::size_t stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(address), "r"(stride), "i"(Tile) : "memory");
  }

  /// Loads data that is not worth keeping in the first-level cache.
  template <int Tile>
  static void stream(const void* address, std::size_t stride) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2"
                 :
                 : "r"(address), "r"(stride), "i"(Tile)
                 : "memory");
  }

  template <int Tile>
  static void store(void* address, std::size_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)"
                 :
                 : "r"(address), "r"(stride), "i"(Tile)
                 : "memory");
  }

  template <int Sums, int Inputs, int Weights>
  static void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
  }
};

ProductKernel large_product(WeightFormat format) {
  const ProductKernel tiled = tile_product<HardwareTiles>(format);
  return tiled.multiply != nullptr ? tiled : avx512::kernels().large_product(format);
}

std::int64_t multiply_probe(int rounds) {
  HardwareTiles::configure();
  for (int round = 0; round < rounds; ++round) {
    HardwareTiles::add_product<0, 4, 6>();
    HardwareTiles::add_product<1, 4, 7>();
    HardwareTiles::add_product<2, 5, 6>();
    HardwareTiles::add_product<3, 5, 7>();
  }
  HardwareTiles::release();
  return std::int64_t{2} * rounds * 4 * tile_rows * panel_rows * run_columns;
}

}  // namespace

Kernels kernels() {
  Kernels table = avx512::kernels();
  table.large_product = large_product;
  table.token_multiple = token_padding;
  table.multiply_probe = multiply_probe;
  return table;
}

}  // namespace kamerton::cpu::amx
