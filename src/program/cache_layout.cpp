#include "program/cache_layout.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace kamerton {
namespace {

void check_cache_format(WeightFormat format) {
  if (format != WeightFormat::f16 && format != WeightFormat::q8_0 && format != WeightFormat::q4_0) {
    throw UnsupportedError("the KV cache cannot be {}; set -ctk and -ctv to f16, q8_0 or q4_0",
                           format_info(format).name);
  }
}

std::size_t cached_head_bytes(WeightFormat format, int head_width) {
  if (const FormatInfo& info = format_info(format); head_width % info.block_weights != 0) {
    throw UnsupportedError(
        "a {} KV cache needs heads whose width is a multiple of {}, and this model's is {}; "
        "set -ctk and -ctv to f16",
        info.name, info.block_weights, head_width);
  }
  return packed_bytes(format, head_width);
}

}  // namespace

CacheLayout::CacheLayout(const Program& program, CacheFormats formats) : formats_(formats) {
  check_cache_format(formats.keys);
  check_cache_format(formats.values);
  for (const Op& op : program.ops) {
    const OpTraits traits = traits_of(op);
    if (!traits.kv && traits.state_floats == 0) {
      part_of_.push_back(-1);
      continue;
    }
    Part part = part_for(traits);
    const auto same = std::ranges::find_if(parts_, [&](const Part& earlier) {
      return (part.kv.shared && earlier.kv.shared == part.kv.shared) ||
             (part.shared_state && earlier.shared_state);
    });
    part_of_.push_back(static_cast<int>(same - parts_.begin()));
    if (same == parts_.end()) {
      part.offset = std::exchange(slot_bytes_[part.group], slot_bytes_[part.group] + part.bytes);
      window_ = std::max(window_, part.kv.window);
      parts_.push_back(part);
    }
  }
}

CacheLayout::CacheLayout(const Program& program, CacheFormats formats, std::span<const int> ops)
    : CacheLayout(program, formats) {
  const std::vector<Part> all = std::exchange(parts_, {});
  const std::vector<int> old_part_of = std::exchange(part_of_, std::vector(part_of_.size(), -1));
  std::vector<int> new_index(all.size(), -1);
  for (const int op : ops) {
    if (const int old = old_part_of[op]; old >= 0) {
      if (new_index[old] < 0) {
        new_index[old] = static_cast<int>(parts_.size());
        parts_.push_back(all[old]);
      }
      part_of_[op] = new_index[old];
    }
  }
}

CacheLayout::Part CacheLayout::part_for(const OpTraits& traits) const {
  if (!traits.kv) {
    return {.group = CacheGroup::recurrent,
            .bytes = traits.state_floats * sizeof(float),
            .shared_state = traits.shares_state};
  }
  Part part{.group = traits.kv->window > 0 ? CacheGroup::windowed : CacheGroup::full,
            .kv = *traits.kv,
            .key_bytes = cached_head_bytes(formats_.keys, traits.kv->head_width),
            .value_bytes = traits.kv->has_values
                               ? cached_head_bytes(formats_.values, traits.kv->head_width)
                               : 0};
  part.bytes = (part.key_bytes + part.value_bytes) * part.kv.heads * page_tokens;
  return part;
}

std::size_t CacheLayout::part_bytes(CacheGroup group) const {
  std::size_t bytes = 0;
  for (const Part& part : parts_) {
    bytes += part.group == group ? part.bytes : 0;
  }
  return bytes;
}

void CacheLayout::clear_tail(CacheGroup group, int tokens, std::span<std::byte> page) const {
  for (const Part& part : parts_) {
    if (part.group != group) {
      continue;
    }
    std::span<std::byte> rest = page.subspan(part.offset);
    for (const std::size_t row : {part.key_bytes, part.value_bytes}) {
      for (int head = 0; head < part.kv.heads; ++head) {
        std::ranges::fill(rest.first(row * page_tokens).subspan(row * tokens), std::byte{});
        rest = rest.subspan(row * page_tokens);
      }
    }
  }
}

}  // namespace kamerton
