#include "backends/backend.h"

#include <algorithm>
#include <set>

#include "base/error.h"

namespace kamerton {
namespace {

/// What an op adds to a page. `shared` holds the shared caches that are counted already.
std::size_t added_page_bytes(const Op& op, CacheFormats cache, std::set<int>& shared) {
  const auto* attention = std::get_if<AttentionOp>(&op);
  if (attention == nullptr ||
      (attention->shared_cache && !shared.insert(*attention->shared_cache).second)) {
    return 0;
  }
  const std::size_t position = packed_bytes(cache.keys, attention->head_width) +
                               packed_bytes(cache.values, attention->head_width);
  return position * attention->kv_heads * page_tokens;
}

}  // namespace

bool StageOptions::is_absent(int op) const {
  return std::ranges::binary_search(absent, op);
}

bool StageOptions::is_streamed(int op) const {
  return std::ranges::binary_search(streamed, op);
}

std::size_t portable_page_bytes(std::span<const Op> ops, CacheFormats cache) {
  std::size_t bytes = 0;
  std::set<int> shared;
  for (const Op& op : ops) {
    bytes += added_page_bytes(op, cache, shared);
  }
  return bytes;
}

void clear_page_tail(std::span<const Op> ops, CacheFormats cache, int tokens,
                     std::span<std::byte> page) {
  std::set<int> shared;
  for (const Op& op : ops) {
    if (added_page_bytes(op, cache, shared) == 0) {
      continue;
    }
    const auto& attention = std::get<AttentionOp>(op);
    for (const WeightFormat format : {cache.keys, cache.values}) {
      const std::size_t row = packed_bytes(format, attention.head_width);
      for (int head = 0; head < attention.kv_heads; ++head) {
        std::ranges::fill(page.first(row * page_tokens).subspan(row * tokens), std::byte{});
        page = page.subspan(row * page_tokens);
      }
    }
  }
}

std::size_t portable_state_bytes(std::span<const Op> ops) {
  const auto history = [](const ChannelConv& conv) {
    return conv.weights.size() - conv.channels();
  };
  std::size_t floats = 0;
  for (const Op& op : ops) {
    if (const auto* short_conv = std::get_if<ShortConvOp>(&op)) {
      floats += history(short_conv->conv);
    } else if (const auto* delta = std::get_if<DeltaNetOp>(&op)) {
      floats += history(delta->conv) + static_cast<std::size_t>(delta->value_heads) *
                                           delta->key_width * delta->value_width;
    }
  }
  return floats * sizeof(float);
}

std::vector<int> present_ops(OpRange ops, const StageOptions& options) {
  std::vector<int> present;
  for (int index = ops.begin; index < ops.end; ++index) {
    if (!options.is_absent(index)) {
      present.push_back(index);
    }
  }
  return present;
}

std::size_t portable_page_bytes(const Program& program, OpRange ops, const StageOptions& options) {
  std::size_t bytes = 0;
  std::set<int> shared;
  for (const int index : present_ops(ops, options)) {
    bytes += added_page_bytes(program.ops[index], options.cache, shared);
  }
  return bytes;
}

std::size_t portable_state_bytes(const Program& program, OpRange ops, const StageOptions& options) {
  std::size_t bytes = 0;
  for (const int index : present_ops(ops, options)) {
    bytes += portable_state_bytes(program.slice({index, index + 1}));
  }
  return bytes;
}

void check_cache_formats(std::span<const Op> ops, CacheFormats cache) {
  for (const WeightFormat format : {cache.keys, cache.values}) {
    const FormatInfo& info = format_info(format);
    if (format != WeightFormat::f16 && format != WeightFormat::q8_0 &&
        format != WeightFormat::q4_0) {
      throw UnsupportedError("the KV cache cannot be {}; set -ctk and -ctv to f16, q8_0 or q4_0",
                             info.name);
    }
    for (const Op& op : ops) {
      const auto* attention = std::get_if<AttentionOp>(&op);
      if (attention != nullptr && attention->head_width % info.block_weights != 0) {
        throw UnsupportedError(
            "a {} KV cache needs heads whose width is a multiple of {}, and this model's is {}; "
            "set -ctk and -ctv to f16",
            info.name, info.block_weights, attention->head_width);
      }
    }
  }
}

int activation_rows(const Activation& activation, const StageLimits& limits) {
  return activation.outputs_only ? limits.outputs : limits.rows;
}

}  // namespace kamerton
