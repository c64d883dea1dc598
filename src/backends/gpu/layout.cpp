#include "backends/gpu/layout.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backends/gpu/kernels/shared.h"
#include "base/arithmetic.h"
#include "formats/quant/all.h"

namespace kamerton::gpu {
namespace {

using quant::CodebookFormat;
using quant::CodedFormat;

constexpr int run_quads = run_weights / 4;

constexpr void set_planes(Layout& layout, int code_bits) {
  layout.low_bits = static_cast<int>(std::bit_floor(static_cast<unsigned>(code_bits)));
  layout.high_bits = code_bits - layout.low_bits;
}

template <CodedFormat Block>
constexpr void describe_codes(Layout& layout) {
  static_assert(quant::code_bits<Block> > 1 || (Block::levels[0] == -1 && Block::levels[1] == 1));
  const auto is_gap = [](int level, int next) { return next != level + 1; };
  if (std::ranges::adjacent_find(Block::levels, is_gap) == Block::levels.end()) {
    layout.zero = -Block::levels.front();
  } else {
    std::ranges::copy(Block::levels, layout.levels.begin());
  }
  if constexpr (CodebookFormat<Block>) {
    layout.low_bits = quant::code_bits<Block> - 1;
    layout.entry_quads = Block::entry_weights / 4;
    layout.index_bits = std::countr_zero(Block::codebook.size()) - 8;
    layout.sign_bits = Block::signs == quant::Signs::each_group   ? layout.groups
                       : Block::signs == quant::Signs::each_octet ? run_weights / 8
                                                                  : run_weights;
  } else {
    set_planes(layout, quant::code_bits<Block>);
  }
  layout.step_bits = Block::group_scale.bits;
  layout.step_first = Block::group_scale.first;
  layout.step_stride = Block::group_scale.stride;
  layout.step_divisor = static_cast<int>(1 / Block::group_scale.unit);
  layout.floating_steps = Block::group_scale.floating;
}

template <typename Block>
constexpr Layout describe() {
  Layout layout;
  if constexpr (!Block::quantized) {
    layout.low_bits = 8 * sizeof(Block);
    layout.brain_floats = Block::format == WeightFormat::bf16;
  } else {
    layout.groups = run_weights / Block::group_weights;
    layout.block_runs = Block::block_weights / run_weights;
    if constexpr (CodedFormat<Block>) {
      describe_codes<Block>(layout);
      layout.scale_bits = quant::ScaledFormat<Block> ? 0
                          : Block::has_offset        ? 32
                                                     : 8 * sizeof(typename Block::Scale);
    } else {
      set_planes(layout, Block::bits);
      layout.zero = Block::zero;
      layout.scale_bits = Block::has_offset ? 32 : 16;
      layout.step_bits = Block::groups > 1 ? 8 : 0;
      layout.step_first = Block::groups > 1 ? -128 : 1;
    }
    layout.minimum_bits = Block::has_offset ? layout.step_bits : 0;
  }
  return layout;
}

/// Repacks the blocks of one row of a quantised format, in order, into words that start as zeros.
template <typename Block>
class RowWriter {
 public:
  RowWriter(std::span<std::uint32_t> words, int blocks)
      : run_(words.data()),
        details_{run_ + blocks * layout.block_runs * layout.run_words()},
        scales_{details_.words + divide_up(blocks * layout.block_runs * layout.detail_bits(), 32)} {
  }

  void add(const Block& block) requires(!CodedFormat<Block>) {
    const typename Block::Unpacked unpacked = block.unpack();
    for (int run = 0; run < layout.block_runs; ++run) {
      put_codes([&](int i) { return unpacked.values[run * run_weights + i] + layout.zero; });
      put_groups(run, layout.step_bits,
                 [&](int group) { return unpacked.group_scales[group] - layout.step_first; });
      put_groups(run, layout.minimum_bits,
                 [&](int group) { return -unpacked.group_offsets[group]; });
      end_run();
    }
    put_scales(unpacked.scale, unpacked.offset_scale);
  }

  void add(const Block& block) requires CodedFormat<Block> {
    const typename Block::Fields fields = block.split();
    for (int run = 0; run < layout.block_runs; ++run) {
      put_groups(run, layout.step_bits, [&](int group) { return fields.group_scales[group]; });
      put_groups(run, layout.minimum_bits, [&](int group) { return fields.group_minima[group]; });
      if constexpr (CodebookFormat<Block>) {
        put_indices(&fields.indices[run * layout.entries()]);
        put_signs(&fields.signs[run * run_weights / 8]);
      } else {
        put_codes([&](int i) { return fields.codes[run * run_weights + i]; });
      }
      end_run();
    }
    if constexpr (!quant::ScaledFormat<Block>) {
      put_scales(fields.scale, fields.minimum_scale);
    }
  }

 private:
  static constexpr Layout layout = describe<Block>();
  static_assert(layout.detail_bits() <= 32 && layout.groups <= 2);

  struct BitStream {
    std::uint32_t* words;
    int position = 0;

    void put(std::uint32_t value, int bits) {
      if (bits > 0) {
        words[position / 32] |= (value & (~0U >> (32 - bits))) << position % 32;
        position += bits;
      }
    }
  };

  static void put_plane(std::uint32_t* words, int bits, int quad, std::uint32_t codes) {
    if (bits > 0) {
      words[quad * bits / 8] |= (codes & ((1U << bits) - 1) * 0x01010101U) << (quad * bits % 8);
    }
  }

  void put_codes(const auto& code_of) {
    std::array<std::uint8_t, run_weights> codes{};
    for (int i = 0; i < run_weights; ++i) {
      codes[i] = code_of(i);
    }
    const auto quads = std::bit_cast<std::array<std::uint32_t, run_quads>>(codes);
    for (int quad = 0; quad < run_quads; ++quad) {
      put_plane(run_, layout.low_bits, quad, quads[quad]);
      put_plane(run_ + layout.low_bits, layout.high_bits, quad, quads[quad] >> layout.low_bits);
    }
  }

  void put_groups(int run, int bits, const auto& code_of) {
    for (int group = 0; group < layout.groups; ++group) {
      details_.put(code_of(run * layout.groups + group), bits);
    }
  }

  void put_indices(const std::uint16_t* indices) {
    BitStream bytes{run_};
    for (int entry = 0; entry < layout.entries(); ++entry) {
      bytes.put(indices[entry], 8);
      details_.put(indices[entry] >> 8, layout.index_bits);
    }
  }

  void put_signs(const std::uint8_t* signs) {
    if constexpr (layout.sign_bits == run_weights) {
      std::memcpy(run_ + layout.code_words(), signs, sizeof(std::uint32_t));
    } else {
      for (int sign = 0; sign < layout.sign_bits; ++sign) {
        details_.put(signs[sign * run_weights / 8 / layout.sign_bits], 1);
      }
    }
  }

  void end_run() {
    run_ += layout.run_words();
    details_.position = round_up(details_.position, std::max(1, layout.detail_bits()));
  }

  void put_scales(const auto& scale, Half minimum_scale) {
    const auto [bits] = scale;
    scales_.put(bits | std::uint32_t{minimum_scale.bits} << 16, layout.scale_bits);
  }

  std::uint32_t* run_;
  BitStream details_;
  BitStream scales_;
};

}  // namespace

int Layout::row_words(int width) const {
  const int runs = width / run_weights;
  return runs * run_words() + divide_up(runs * detail_bits(), 32) +
         divide_up(runs / block_runs * scale_bits, 32) + (floating_steps ? 1 : 0);
}

int Layout::load_words(const Settings& settings) const {
  // A block read deals words out one to a lane.
  return settings.vector_kernel == VectorKernel::block_reads ? 1 : std::gcd(run_words(), 4);
}

Layout layout_of(WeightFormat format) {
  Layout layout;
  quant::AllFormats::visit(
      format, [&]<typename Block>(std::type_identity<Block>) { layout = describe<Block>(); });
  return layout;
}

std::vector<std::uint32_t> codebook_of(WeightFormat format) {
  std::vector<std::uint32_t> quads;
  quant::CodedFormats::visit(format, [&]<typename Block>(std::type_identity<Block>) {
    if constexpr (CodebookFormat<Block>) {
      constexpr int width = 16 / Block::entry_weights;
      quads.resize(Block::codebook.size() * Block::entry_weights / 4);
      for (std::size_t weight = 0; weight < 4 * quads.size(); ++weight) {
        quads[weight / 4] |= quant::packed_field<width>(Block::codebook, weight) << weight % 4 * 8;
      }
    }
  });
  return quads;
}

void repack_row(WeightFormat format, std::span<const std::byte> row, float scale,
                std::span<std::uint32_t> words) {
  quant::AllFormats::visit(format, [&]<typename Block>(std::type_identity<Block>) {
    if constexpr (Block::quantized) {
      const auto blocks = static_cast<int>(row.size() / sizeof(Block));
      std::ranges::fill(words, 0);
      RowWriter<Block> writer(words, blocks);
      for (int index = 0; index < blocks; ++index) {
        Block block;
        std::memcpy(&block, &row[index * sizeof(Block)], sizeof(Block));
        writer.add(block);
      }
      if constexpr (quant::ScaledFormat<Block>) {
        words.back() = std::bit_cast<std::uint32_t>(scale);
      }
    } else {
      std::memcpy(words.data(), row.data(), row.size());
    }
  });
}

Recipe weights_recipe(WeightFormat format, const Settings& settings) {
  const Layout layout = layout_of(format);
  const auto levels = std::bit_cast<std::array<std::int32_t, 4>>(layout.levels);
  const int entries = layout.entry_quads > 0 ? 256 << layout.index_bits : 0;
  return {{"weights.cl"},
          {{"PANEL", settings.panel_rows},
           {"LOAD_WORDS", layout.load_words(settings)},
           {"LOW_BITS", layout.low_bits},
           {"HIGH_BITS", layout.high_bits},
           {"BRAIN_FLOATS", layout.brain_floats},
           {"ZERO", layout.zero},
           {"LEVELS_0", levels[0]},
           {"LEVELS_1", levels[1]},
           {"LEVELS_2", levels[2]},
           {"LEVELS_3", levels[3]},
           {"ENTRY_QUADS", layout.entry_quads},
           {"INDEX_BITS", layout.index_bits},
           {"SIGN_BITS", layout.sign_bits},
           {"CODEBOOK_WORDS", entries * layout.entry_quads},
           {"RUN_WORDS", layout.run_words()},
           {"GROUPS", layout.groups},
           {"STEP_BITS", layout.step_bits},
           {"MINIMUM_BITS", layout.minimum_bits},
           {"MINIMA_AT", layout.minima_at()},
           {"INDICES_AT", layout.indices_at()},
           {"SIGNS_AT", layout.signs_at()},
           {"DETAIL_BITS", layout.detail_bits()},
           {"STEP_FIRST", layout.step_first},
           {"STEP_STRIDE", layout.step_stride},
           {"STEP_DIVISOR", layout.step_divisor},
           {"FLOATING_STEPS", layout.floating_steps},
           {"BLOCK_RUNS", layout.block_runs},
           {"SCALE_BITS", layout.scale_bits}}};
}

}  // namespace kamerton::gpu
