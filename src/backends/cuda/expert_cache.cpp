#include "backends/cuda/expert_cache.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <vector>

#include "base/units.h"

namespace kamerton::cuda {

ExpertCache::ExpertCache(const ExpertsOp& op, int used, int slots, int routed_tokens, Arena& arena)
    : tensors_{&op.gate, &op.up, &op.down},
      biases_{op.gate_bias, op.up_bias, op.down_bias},
      pool_{.experts = static_cast<int>(op.up.shape[2])},
      hosted_{.count = pool_.experts,
              .used = used,
              .width = static_cast<int>(op.up.columns()),
              .hidden = static_cast<int>(op.down.columns()),
              .gated = op.gated()},
      slots_(std::min(slots, pool_.experts)) {
  std::size_t bytes = 0;
  for (std::size_t index = first_matrix(); index < tensors_.size(); ++index) {
    const Matrix matrix = matrix_in(nullptr, index);
    HostedExperts::Matrix& hosted = hosted_.matrices.at(index);
    hosted = {.format = matrix.format, .offset = bytes, .tile_bytes = matrix.tile_bytes};
    bytes += stored_bytes(matrix);
    if (!biases_.at(index).empty()) {
      hosted.bias_offset = bytes;
      bytes += round_up(matrix.rows * sizeof(float), 16);
    }
  }
  hosted_.record_bytes = pool_.record_bytes = bytes;
  hosted_.records = pool_.records = records_ = arena.pinned(pool_.experts * bytes);
  pool_.slots = arena.expert_slots(slots_ * bytes);

  // The spare slots start at a whole number of records from the others.
  arena.next_landing();
  const std::byte* landing = arena.landing((pool_.experts - slots_ + 1) * bytes);
  pool_.first_spare =
      static_cast<int>(divide_up(static_cast<std::size_t>(landing - pool_.slots), bytes));

  std::vector<CacheState> state(1);
  for (int expert = 0; expert < slots_; ++expert) {
    state.front().entries.at(expert).slot = expert;
  }
  pool_.state = arena.constant(state);
  pool_.found = arena.scratch<int>(pool_.experts);
  pool_.route = arena.scratch<float>(static_cast<std::size_t>(routed_tokens) * (2 * used + 1));
}

Matrix ExpertCache::matrix_in(std::byte* record, std::size_t index) const {
  Matrix matrix = describe_matrix(*tensors_.at(index));
  matrix.rows /= pool_.experts;
  matrix.data = record != nullptr ? record + hosted_.matrices.at(index).offset : nullptr;
  return matrix;
}

std::array<Part, 3> ExpertCache::parts() const {
  std::array<Part, 3> parts;
  for (std::size_t index = first_matrix(); index < parts.size(); ++index) {
    const std::optional<std::size_t> bias = hosted_.matrices.at(index).bias_offset;
    parts.at(index) = {.matrix = matrix_in(pool_.slots, index),
                       .bias = bias && pool_.slots != nullptr
                                   ? reinterpret_cast<const float*>(pool_.slots + *bias)
                                   : nullptr,
                       .expert_bytes = pool_.record_bytes,
                       .expert_biases = pool_.record_bytes / sizeof(float)};
  }
  return parts;
}

std::vector<Placement> ExpertCache::placements() const {
  std::vector<Placement> whole;
  for (const Tensor* tensor : std::span(tensors_).subspan(first_matrix())) {
    whole.push_back({tensor, describe_matrix(*tensor)});
  }
  return whole;
}

/// The device repacks each expert into its slot or its spare one, and sends those back.
void ExpertCache::load(Uploader& uploader, Stream& stream) const {
  struct Run {
    int first;
    int count;
    std::byte* slots;
  };
  const std::size_t bytes = pool_.record_bytes;
  const std::array runs{Run{0, slots_, pool_.slots},
                        Run{slots_, pool_.experts - slots_, pool_.slot(pool_.first_spare)}};
  std::deque<Tensor> slices;
  std::vector<Placement> placements;
  for (std::size_t index = first_matrix(); index < tensors_.size(); ++index) {
    const std::int64_t rows = tensors_.at(index)->shape[1];
    for (const auto& [first, count, slots] : runs) {
      for (int expert = 0; expert < count; ++expert) {
        slices.push_back(tensors_.at(index)->slice((first + expert) * rows, rows));
        placements.push_back({&slices.back(), matrix_in(slots + expert * bytes, index)});
      }
      if (const auto bias = hosted_.matrices.at(index).bias_offset; bias && count > 0) {
        const std::size_t pitch = rows * sizeof(float);
        stream.copy_rows(slots + *bias, bytes, {&biases_.at(index)[first * rows], pitch}, pitch,
                         count);
      }
    }
  }
  uploader.send(placements, true);
  for (const auto& [first, count, slots] : runs) {
    stream.copy(records_ + first * bytes, slots, count * bytes);
  }
  stream.synchronize();
}

std::string describe_tally(const ExpertTally& tally) {
  std::string line;
  for (const auto& [counts, phase] :
       {std::pair(tally.decode, "generation"), std::pair(tally.prompts, "prompts")}) {
    const auto percent = [needed = static_cast<double>(counts.needed)](std::uint64_t count) {
      return 100 * static_cast<double>(count) / needed;
    };
    if (counts.needed > 0) {
      line += fmt::format("{} {:.1f}% in {} ({:.1f}% ran on the CPU, and {} was sent)",
                          line.empty() ? "the cache of experts has hit" : ", and",
                          percent(counts.needed - counts.missed), phase, percent(counts.delegated),
                          format_bytes(counts.bytes));
    }
  }
  return line;
}

}  // namespace kamerton::cuda
