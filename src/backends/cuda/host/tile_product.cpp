// Tiles times one token, on the CPU, with the bits that matvec.cu gives.
//
// Sums of bytes are exact however they are made. So it is enough to repeat the card's float
// arithmetic (QuadSum and Output in kernels/matvec.cuh) step for step, and to cut a row's sum where
// the card's warps cut it. Memory is the limit, so AVX2 serves every CPU that has it.

#include "backends/cuda/host/tile_kernels.h"
#include "backends/cuda/host/tile_strip.h"
#include "formats/quant/all.h"

namespace kamerton::cpu::KAMERTON_ISA {
namespace {

using cuda::InputBlock;

constexpr int strips = cuda::tile_rows / lanes;

/// The card flushes subnormal floats to zero, and so does this thread while one of these lives.
class FlushedSubnormals {
 public:
  FlushedSubnormals() { _mm_setcsr(previous_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  FlushedSubnormals(const FlushedSubnormals&) = delete;
  FlushedSubnormals& operator=(const FlushedSubnormals&) = delete;
  ~FlushedSubnormals() { _mm_setcsr(previous_); }

 private:
  unsigned previous_ = _mm_getcsr();
};

/// The sum of bytes over one of a block's groups.
template <typename Block>
[[gnu::always_inline]] inline Floats dot_group(const BlockValues& values, const InputBlock& input,
                                               int group) {
  constexpr int words = Block::group_weights / 4;
  // So many words' products fit in 16 bits.
  constexpr int batch = std::min(words, std::max(128 >> Block::bits, 1));
  const int inputs = words == 8 ? input.half_sums[0] + input.half_sums[1] : input.half_sums[group];
  auto sum = broadcast<Ints>(-stored_zero<Block> * inputs);
  KAMERTON_UNROLL
  for (int first = group * words; first < (group + 1) * words; first += batch) {
    Shorts pairs{};
    KAMERTON_UNROLL
    for (int word = first; word < first + batch; ++word) {
      pairs += multiply_pairs<Block::bits == 8>(
          values[word], broadcast<Words>(load<std::uint32_t>(&input.bytes[word * 4UL])));
    }
    sum = add_pairs(sum, pairs);
  }
  return to_floats(sum << QuadStrip<Block>::widening);
}

template <typename Block>
[[gnu::always_inline]] inline Floats dot_quad(const QuadStrip<Block>& quad,
                                              const InputBlock* inputs) {
  constexpr int groups = InputBlock::columns / Block::group_weights;
  Floats scaled{};
  Floats offsets{};
  KAMERTON_UNROLL
  for (int block = 0; block < quad_blocks; ++block) {
    const InputBlock& input = inputs[block];
    const BlockValues values = quad.values(block);
    Floats sum = quad.step(block * groups) * dot_group<Block>(values, input, 0);
    if constexpr (groups == 2) {
      sum = fused(quad.step(block * 2 + 1), dot_group<Block>(values, input, 1), sum);
    }
    if constexpr (Block::has_offset) {
      const Floats last = quad.offset(block * groups + groups - 1);
      offsets = fused(last, broadcast<Floats>(input.sum), offsets);
      if constexpr (groups == 2) {
        sum = fused(quad.offset(block * 2) - last, to_floats(broadcast<Ints>(input.half_sums[0])),
                    sum);
      }
    }
    scaled = fused(sum, broadcast<Floats>(input.scale), scaled);
  }
  return fused(scaled, broadcast<Floats>(1.0F / (1 << QuadStrip<Block>::widening)), offsets);
}

/// What one of the card's warps has summed of a row of tiles, by quad and then by strip.
using WarpSums = std::array<Floats, 2 * strips>;

/// Asks for the memory two tiles on as it goes, since a CPU's own prefetch stops at each page.
template <typename Block>
void add_tile(const std::byte* tile, int tile_bytes, const InputBlock* inputs, WarpSums& sums) {
  const int share = tile_bytes / (2 * strips);
#pragma GCC unroll 1
  for (int part = 0; part < 2 * strips; ++part) {
    for (int offset = 0; offset < share; offset += cache_line_bytes) {
      __builtin_prefetch(tile + 2L * tile_bytes + (part * share + offset));
    }
    const int quad = part / strips;
    sums[part] += dot_quad(QuadStrip<Block>(tile, part % strips * lanes, quad),
                           inputs + std::ptrdiff_t{quad} * quad_blocks);
  }
}

void multiply(const cuda::TileTask& task) {
  const FlushedSubnormals flushed;
  void (*add)(const std::byte*, int, const InputBlock*, WarpSums&) = nullptr;
  (quant::QuantizedFormats{} + quant::CodedFormats{})
      .visit(quant::held_format(task.format),
             [&]<typename Block>(std::type_identity<Block>) { add = add_tile<Block>; });

  const std::byte* tile =
      task.matrix + std::ptrdiff_t{task.first_tile} * task.column_tiles * task.tile_bytes;
  for (int index = 0; index < task.tiles; ++index) {
    float* rows = task.sums + std::ptrdiff_t{index} * cuda::tile_rows;
    const int first_in_band = (task.first_tile + index) % task.order.band_tiles * task.column_tiles;
    WarpSums warp{load_floats(rows), load_floats(rows + lanes)};
    std::array<Floats, strips> totals{};
    for (int column = 0; column < task.column_tiles; ++column, tile += task.tile_bytes) {
      add(tile, task.tile_bytes, task.input + column * 2L * quad_blocks, warp);
      if ((first_in_band + column + 1) % task.order.run_tiles == 0 ||
          column + 1 == task.column_tiles) {
        totals[0] += warp[0] + warp[strips];
        totals[1] += warp[1] + warp[strips + 1];
        warp = {};
      }
    }
    store(rows, totals[0]);
    store(rows + lanes, totals[1]);
  }
}

InputBlock gate(const cuda::GateTask& task) {
  const FlushedSubnormals flushed;
  std::array<float, InputBlock::columns> values{};
  for (int row = 0; row < InputBlock::columns; ++row) {
    const float gated = fmaf(task.sums[0][row], task.factor, task.biases[0][row]);
    const float up = fmaf(task.sums[1][row], task.factor, task.biases[1][row]);
    values[row] =
        (task.gated ? task.gating.join_exactly(gated, up) : cuda::squared_relu(up)) * task.weight;
  }
  float largest = 0;
  for (const float value : values) {
    largest = maximum(largest, fabsf(value));
  }
  const cuda::ByteRounding rounding(largest);
  InputBlock block{.scale = rounding.scale()};
  for (int row = 0; row < InputBlock::columns; ++row) {
    block.bytes[row] = static_cast<std::int8_t>(rounding.round(values[row]));
    block.half_sums[row / 16] += block.bytes[row];
  }
  block.sum = block.scale * static_cast<float>(block.half_sums[0] + block.half_sums[1]);
  return block;
}

}  // namespace

const cuda::TileKernels& kernels() {
  static constexpr cuda::TileKernels table{multiply, gate};
  return table;
}

}  // namespace kamerton::cpu::KAMERTON_ISA
