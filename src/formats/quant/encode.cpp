#include "formats/quant/encode.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "formats/quant/all.h"
#include "formats/quant/search.h"

namespace kamerton {
namespace {

template <typename Block>
using BlockWeights = std::span<const float, Block::block_weights>;

/// Zero for a step so small that its inverse overflows: as a 16-bit scale it is zero anyway.
float inverse_of(float step) {
  return std::abs(step) > 0x1p-128F ? 1 / step : 0;
}

/// Rounds to nearest on the grid that the extreme weights span, as the 32-weight formats define.
template <typename Block>
typename Block::Unpacked round_block(BlockWeights<Block> weights, float magnitude) {
  constexpr int top = (1 << Block::bits) - 1;
  typename Block::Unpacked block{};
  if constexpr (Block::bits == 8) {
    const float step = magnitude / 127;
    const float inverse = inverse_of(step);
    for (int i = 0; i < Block::block_weights; ++i) {
      // Halves round away from zero. Adding the float just below one half does that exactly.
      const float scaled = weights[i] * inverse;
      block.values[i] = static_cast<std::int8_t>(scaled + std::copysign(0x1.fffffep-2F, scaled));
    }
    block.scale = Half::from_float(step);
  } else {
    float step = 0;
    float origin = 0;
    if constexpr (Block::has_offset) {
      const auto [lowest, highest] = std::ranges::minmax(weights);
      step = (highest - lowest) / top;
      origin = lowest;
    } else {
      // The largest weight takes the one level that has no mirror image.
      const auto is_largest = [&](float weight) { return std::abs(weight) == magnitude; };
      step = *std::ranges::find_if(weights, is_largest) / -Block::zero;
    }
    const float inverse = inverse_of(step);
    for (int i = 0; i < Block::block_weights; ++i) {
      const auto level = static_cast<int>((weights[i] - origin) * inverse + (Block::zero + 0.5F));
      block.values[i] = static_cast<std::int8_t>(std::min(level, top) - Block::zero);
    }
    block.scale = Half::from_float(step);
    block.offset_scale = Half::from_float(origin);
  }
  return block;
}

template <typename Block>
typename Block::Unpacked choose_block(BlockWeights<Block> weights, float magnitude) {
  if constexpr (Block::groups == 1) {
    return round_block<Block>(weights, magnitude);
  } else {
    return quant::search_block<Block>(weights);
  }
}

template <typename Block>
Block encode_block(BlockWeights<Block> weights) {
  if constexpr (std::is_same_v<Block, quant::F32>) {
    return {{}, weights[0]};
  } else if constexpr (!Block::quantized) {
    return {{}, decltype(Block::value)::from_float(weights[0])};
  } else {
    // Beyond what any format holds, yet small enough that no arithmetic below overflows.
    constexpr float limit = 0x1p32F;
    const float magnitude = largest_magnitude(weights);
    if (magnitude < limit) {
      const auto block = choose_block<Block>(weights, magnitude);
      if (std::isfinite(block.scale.to_float() + block.offset_scale.to_float())) {
        return Block::pack(block);
      }
    }
    throw ArgumentError("{} cannot hold a value of magnitude {}", Block::name, magnitude);
  }
}

}  // namespace

float largest_magnitude(std::span<const float> weights) {
  // Compared as integers, NaNs rank above infinity, and the loop vectorises.
  std::int32_t largest = 0;
  for (const float weight : weights) {
    largest = std::max(largest, std::bit_cast<std::int32_t>(weight) & 0x7FFFFFFF);
  }
  return std::bit_cast<float>(largest);
}

void encode_weights(WeightFormat format, std::span<const float> weights,
                    std::span<std::byte> packed) {
  KAMERTON_ASSERT(packed.size() == packed_bytes(format, weights.size()));
  if (format_info(format).coded) {
    throw UnsupportedError("Kamerton runs {} but cannot write it", format_info(format).name);
  }
  quant::EncodableFormats::visit(format, [&]<typename Block>(std::type_identity<Block>) {
    for (std::size_t index = 0; index < packed.size() / sizeof(Block); ++index) {
      const auto part = weights.subspan(index * Block::block_weights);
      const auto block = encode_block<Block>(part.template first<Block::block_weights>());
      std::memcpy(&packed[index * sizeof(Block)], &block, sizeof(Block));
    }
  });
}

}  // namespace kamerton
