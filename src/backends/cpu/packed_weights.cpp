#include "backends/cpu/packed_weights.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/storage.h"

namespace kamerton::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

/// How much of a matrix is resident twice while it is repacked.
constexpr std::size_t slice_bytes = std::size_t{16} << 20;

/// Panels start a quarter of a 4 KiB page apart, so that their streams use different cache sets.
std::size_t stagger(std::size_t bytes) {
  return bytes < (std::size_t{64} << 10) ? round_up(bytes, cache_line_bytes)
                                         : round_up(bytes, 4096) + 1024;
}

template <typename Planes>
void insert_quads(std::uint32_t* words, std::span<const std::int8_t> bytes) {
  for (int index = 0; index < std::ssize(bytes) / 4; ++index) {
    std::uint32_t quad = 0;
    std::memcpy(&quad, &bytes[index * sizeof(quad)], sizeof(quad));
    Planes::insert(words, index, quad);
  }
}

template <typename Block>
[[gnu::flatten]] void repack_block(const Block& source, int row, PanelBlock<Block>& panel) {
  using Panel = PanelBlock<Block>;
  auto block = source.unpack();
  std::array<std::uint32_t, Panel::first_word_of(Panel::runs)> words{};
  panel.scales[0][row] = block.scale;
  if constexpr (Block::has_offset) {
    panel.scales[1][row] = block.offset_scale;
  }
  if constexpr (Block::groups > 1) {
    std::array<std::int8_t, Block::groups * Panel::kinds> groups{};
    for (int group = 0; group < Block::groups; ++group) {
      groups[group] = block.group_scales[group];
      if constexpr (Block::has_offset) {
        groups[Block::groups + group] = static_cast<std::int8_t>(-block.group_offsets[group]);
      }
    }
    insert_quads<typename Panel::GroupPlanes>(words.data(), groups);
  }
  for (std::int8_t& value : block.values) {
    value = static_cast<std::int8_t>(value + stored_zero<Block>);
  }
  for (int run = 0; run < Panel::runs; ++run) {
    insert_quads<typename Panel::ValuePlanes>(
        &words[Panel::first_word_of(run)],
        std::span(block.values).subspan(run * run_columns, run_columns));
  }
  for (std::size_t index = 0; index < words.size(); ++index) {
    panel.words[index][row] = words[index];
  }
}

/// Interleaves up to `panel_rows` consecutive rows of `blocks` blocks each.
template <typename Block>
void repack_panel(const std::byte* source, int rows, std::size_t blocks, std::byte* panel) {
  for (std::size_t index = 0; index < blocks; ++index) {
    for (int row = 0; row < rows; ++row) {
      Block block;
      std::memcpy(&block, source + (row * blocks + index) * sizeof(Block), sizeof(Block));
      if constexpr (quant::CodedFormat<Block>) {
        reinterpret_cast<PanelOf<Block>*>(panel)[index].store(row, block.split());
      } else if constexpr (Block::quantized) {
        repack_block(block, row, reinterpret_cast<PanelBlock<Block>*>(panel)[index]);
      } else {
        reinterpret_cast<Block*>(panel)[index * panel_rows + row] = block;
      }
    }
  }
}

}  // namespace

PackedMatrix::PackedMatrix(const Tensor& source)
    : source_(&source),
      rows_(static_cast<int>(source.rows())),
      columns_(static_cast<int>(source.columns())),
      bands_(divide_up(rows_, band_rows)),
      span_bytes_(packed_bytes(format_info(source.format).held_as, span_columns) * panel_rows),
      panel_bytes_(packed_bytes(format_info(source.format).held_as, columns_) * panel_rows),
      panel_stride_(stagger(panel_bytes_ * bands_)) {}

void PackedMatrix::fill(std::byte* memory, ThreadPool& pool) {
  data_ = memory;
  if (format_info(source_->format).scaled) {
    scales_.resize(static_cast<std::size_t>(bands_) * band_rows);
    for (int row = 0; row < rows_; ++row) {
      scales_[row] = source_->scale_of(row);
    }
  }
  static_assert(Tensor::rows_between_gaps % panel_rows == 0);
  const int panels = divide_up(rows_, panel_rows);
  const auto slice_panels = static_cast<int>(divide_up(slice_bytes, panel_bytes_));
  for (int first = 0; first < panels; first += slice_panels) {
    const int count = std::min(slice_panels, panels - first);
    pool.run(pool.plan().threads(), count, [&](int task, int /*thread*/) {
      const int panel = first + task;
      const int row = panel * panel_rows;
      const int rows = std::min(panel_rows, rows_ - row);
      quant::AllFormats::visit(source_->format, [&]<typename Block>(std::type_identity<Block>) {
        repack_panel<Block>(
            source_->row_range(row, rows).data(), rows, columns_ / Block::block_weights,
            data_ + panel % band_panels * panel_stride_ + panel / band_panels * panel_bytes_);
      });
    });
    if (source_->storage) {
      // From the start, since the system maps in the neighbours of a page that is read.
      const auto last = source_->row(std::min(rows_, (first + count) * panel_rows) - 1);
      source_->storage->release({source_->bytes.data(), last.data() + last.size()});
    }
  }
}

const PackedMatrix& PackedWeights::add(const Tensor& tensor) {
  const auto found = std::ranges::find_if(matrices_, [&](const PackedMatrix& matrix) {
    const Tensor& other = matrix.source();
    return other.bytes.data() == tensor.bytes.data() && other.format == tensor.format &&
           other.shape == tensor.shape;
  });
  return found != matrices_.end() ? *found : matrices_.emplace_back(tensor);
}

const PlainMatrix& PackedWeights::add_plain(const Tensor& tensor) {
  return plain_matrices_.emplace_back(PlainMatrix{&tensor});
}

std::size_t PackedWeights::bytes() const {
  std::size_t total = 0;
  for (const PlainMatrix& matrix : plain_matrices_) {
    total += round_up(matrix.source->bytes.size(), cache_line_bytes);
  }
  for (const PackedMatrix& matrix : matrices_) {
    total += matrix.bytes();
  }
  return total;
}

void PackedWeights::load(ThreadPool& pool, bool lock_memory) {
  memory_ = HostBuffer(bytes(), "weights", lock_memory);
  std::byte* next = memory_.data();
  for (PackedMatrix& matrix : matrices_) {
    matrix.fill(next, pool);
    next += matrix.bytes();
  }
  for (PlainMatrix& matrix : plain_matrices_) {
    matrix.data = next;
    std::ranges::copy(matrix.source->bytes, next);
    next += round_up(matrix.source->bytes.size(), cache_line_bytes);
  }
  for (const PackedMatrix& matrix : matrices_) {
    if (const Tensor& source = matrix.source(); source.storage) {
      source.storage->release(source.bytes);
    }
  }
}

}  // namespace kamerton::cpu
