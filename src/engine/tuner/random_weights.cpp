#include "engine/tuner/random_weights.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/storage.h"
#include "engine/tuner/trial.h"

namespace kamerton::tuner {
namespace {

constexpr float matrix_scale = 0x1p-12F;  ///< For a scaled format.

}  // namespace

/// Any bytes make a block, so this draws some until their weights have a useful size.
std::vector<std::byte> RandomWeights::draw_blocks(const FormatInfo& format) {
  constexpr int count = 61;
  std::vector<std::byte> blocks;
  std::vector<std::byte> block(format.block_bytes);
  std::vector<float> weights(format.block_weights);
  while (blocks.size() < count * block.size()) {
    std::ranges::generate(block, [&] { return static_cast<std::byte>(random_() >> 8U); });
    decode_weights(format.format, block, weights, format.scaled ? matrix_scale : 1);
    const float squares = std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.F);
    const float gain = squares / static_cast<float>(weights.size()) * static_cast<float>(width_);
    if (gain > 0.1F && gain < 4) {
      blocks.insert(blocks.end(), block.begin(), block.end());
    }
  }
  return blocks;
}

Tensor RandomWeights::matrix(std::vector<std::int64_t> shape, WeightFormat format) {
  const FormatInfo& info = format_info(format);
  std::vector<std::byte>& blocks = blocks_[format];
  if (blocks.empty()) {
    blocks = draw_blocks(info);
  }
  Tensor tensor{std::string(info.name), format, std::move(shape)};
  std::vector<std::byte> bytes(packed_bytes(format, tensor.elements()));
  for (std::size_t first = 0; first < bytes.size(); first += info.block_bytes) {
    const std::size_t drawn = random_() % (blocks.size() / info.block_bytes);
    std::copy_n(&blocks[drawn * info.block_bytes], info.block_bytes, &bytes[first]);
  }
  tensor.storage = Storage::adopt(std::move(bytes));
  tensor.bytes = tensor.storage->bytes();
  tensor.scales.assign(info.scaled ? 1 : 0, matrix_scale);
  return tensor;
}

Tensor RandomWeights::matrix(std::vector<std::int64_t> shape) {
  return matrix(std::move(shape), formats_[turn_++ % formats_.size()]);
}

std::vector<float> RandomWeights::values(std::size_t count, float size) {
  std::vector<float> drawn = random_values(count, random_);
  std::ranges::for_each(drawn, [&](float& value) { value *= size; });
  return drawn;
}

RmsNorm RandomWeights::norm(int columns) {
  return {values(columns), 1e-6F};
}

ChannelConv RandomWeights::conv(int channels, int taps) {
  return {taps, values(static_cast<std::size_t>(taps) * channels)};
}

}  // namespace kamerton::tuner
