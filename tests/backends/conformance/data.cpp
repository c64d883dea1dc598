#include "backends/conformance/data.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <utility>

#include "backends/conformance/compare.h"
#include "base/storage.h"
#include "formats/quant/all.h"

namespace kamerton::conformance {
namespace {

constexpr float uniform_peak = std::numbers::sqrt3_v<float>;

template <typename Block>
Block random_quantized_block(Random& random, float magnitude) {
  constexpr int levels = 1 << Block::bits;
  // Blocks of several groups have 6-bit scales beside offsets, and signed 8-bit scales without.
  constexpr int top_scale = Block::groups == 1 ? 1 : (Block::has_offset ? 63 : 127);
  typename Block::Unpacked block{};
  for (std::int8_t& value : block.values) {
    value = static_cast<std::int8_t>(random.below(levels) - Block::zero);
  }
  for (int group = 0; group < Block::groups; ++group) {
    const int scale = Block::has_offset ? random.below(top_scale + 1)
                                        : random.below(2 * top_scale + 2) - top_scale - 1;
    // As in real files, an offset roughly centres its group.
    const int offset = std::clamp(scale + random.below(17) - 8, 0, top_scale);
    block.group_scales[group] = static_cast<std::int8_t>(scale);
    block.group_offsets[group] = static_cast<std::int8_t>(-offset);
  }
  const float groups_spread = Block::groups == 1 ? 1 : uniform_peak / top_scale;
  const float step =
      magnitude * uniform_peak * 2 / levels * groups_spread * random.between(0.5F, 1.4F);
  const float middle = step * (levels - 1) / 2 * random.between(0.8F, 1.2F);
  block.scale = Half::from_float(Block::has_offset || random.below(2) == 0 ? step : -step);
  block.offset_scale = Half::from_float(Block::groups == 1 ? -middle : middle);
  return Block::pack(block);
}

/// Any bytes make a block, so this draws until it finds one with about the right magnitude.
template <typename Block>
Block random_coded_block(Random& random, float magnitude) {
  std::array<std::uint32_t, sizeof(Block) / 4 + 1> words{};
  const auto bytes = std::as_bytes(std::span(words)).first(sizeof(Block));
  std::array<float, Block::block_weights> weights{};
  const auto draw = [&] {
    std::ranges::generate(words, [&] { return random.next(); });
    decode_weights(Block::format, bytes, weights);
    return root_mean_square(weights) / magnitude;
  };
  for (float ratio = draw(); !std::isfinite(ratio) || ratio <= 0.4F || ratio >= 1.5F;) {
    ratio = draw();
  }
  Block block;
  std::memcpy(&block, bytes.data(), sizeof(Block));
  return block;
}

template <typename Block>
Block random_block(Random& random, float magnitude) {
  if constexpr (quant::CodedFormat<Block>) {
    return random_coded_block<Block>(random, magnitude);
  } else if constexpr (Block::quantized) {
    return random_quantized_block<Block>(random, magnitude);
  } else {
    const float value = random.between(-uniform_peak, uniform_peak) * magnitude;
    if constexpr (std::is_same_v<Block, quant::F32>) {
      return {{}, value};
    } else {
      return {{}, decltype(Block::value)::from_float(value)};
    }
  }
}

}  // namespace

/// SplitMix64.
std::uint32_t Random::next() {
  std::uint64_t word = state_ += 0x9E3779B97F4A7C15U;
  word = (word ^ (word >> 30U)) * 0xBF58476D1CE4E5B9U;
  word = (word ^ (word >> 27U)) * 0x94D049BB133111EBU;
  return static_cast<std::uint32_t>(word >> 32U);
}

int Random::below(int count) {
  return static_cast<int>((std::uint64_t{next()} * count) >> 32U);
}

float Random::between(float low, float high) {
  return low + (high - low) * static_cast<float>(next() >> 8U) * 0x1p-24F;
}

std::vector<float> Random::values(std::size_t count, float magnitude) {
  std::vector<float> result(count);
  std::ranges::generate(result, [&] { return between(-uniform_peak, uniform_peak) * magnitude; });
  return result;
}

std::vector<int> Random::permutation(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int index = 1; index < count; ++index) {
    std::swap(order[index], order[below(index + 1)]);
  }
  return order;
}

Tensor Random::matrix(WeightFormat format, int rows, int columns) {
  std::vector<std::byte> bytes(packed_bytes(format, static_cast<std::size_t>(rows) * columns));
  // The blocks of a scaled format hold large numbers, as in real files.
  const bool scaled = format_info(format).scaled;
  const float scale = scaled ? between(1, 2) / 8192 : 1;
  const float magnitude = 1 / std::sqrt(static_cast<float>(columns)) / scale;
  quant::AllFormats::visit(format, [&]<typename Block>(std::type_identity<Block>) {
    // Drawing from a stock of blocks is far quicker than packing each one.
    const std::size_t count = bytes.size() / sizeof(Block);
    std::vector<Block> stock(std::min<std::size_t>(count, quant::CodedFormat<Block> ? 256 : 2048));
    std::ranges::generate(stock, [&] { return random_block<Block>(*this, magnitude); });
    for (std::size_t index = 0; index < count; ++index) {
      const std::size_t pick = index < stock.size() ? index : below(static_cast<int>(stock.size()));
      std::memcpy(&bytes[index * sizeof(Block)], &stock[pick], sizeof(Block));
    }
  });
  Tensor tensor = make_tensor(format, rows, columns, std::move(bytes));
  tensor.scales.assign(scaled ? 1 : 0, scale);
  return tensor;
}

RmsNorm Random::norm(int width) {
  RmsNorm result{std::vector<float>(width), 1e-4F};
  std::ranges::generate(result.weight, [&] { return between(0.6F, 1.4F); });
  return result;
}

Tensor Random::stack(WeightFormat format, int count, int rows, int columns) {
  Tensor tensor = matrix(format, count * rows, columns);
  tensor.shape = {columns, rows, count};
  while (!tensor.scales.empty() && std::ssize(tensor.scales) < count) {
    tensor.scales.push_back(tensor.scales.front() * between(0.6F, 1.4F));
  }
  return tensor;
}

ChannelConv Random::conv(int channels, int taps) {
  ChannelConv result{taps, values(static_cast<std::size_t>(channels) * taps, 0.3F)};
  for (int channel = 1; channel <= channels; ++channel) {
    result.weights[channel * taps - 1] += 0.9F;
  }
  return result;
}

DeltaNetOp Random::delta_net(const DeltaShape& shape, int taps) {
  const int keys = shape.key_heads * shape.key_width;
  DeltaNetOp op{.key_heads = shape.key_heads,
                .key_width = shape.key_width,
                .value_heads = shape.value_heads,
                .value_width = shape.value_width,
                .conv = conv(2 * keys + shape.value_heads * shape.value_width, taps),
                .l2_epsilon = 0.02F * static_cast<float>(shape.key_width),
                .time_bias = values(shape.value_heads),
                .output_norm = norm(shape.value_width)};
  // Large enough to matter, and to keep the norm from magnifying a head that nearly cancels.
  op.output_norm.epsilon = 0.005F / static_cast<float>(shape.key_width);
  for (int head = 0; head < shape.value_heads; ++head) {
    const float share = static_cast<float>(head) / static_cast<float>(shape.value_heads - 1);
    op.decay_rate.push_back(-shape.weakest_decay *
                            std::pow(shape.strongest_decay / shape.weakest_decay, share));
  }
  return op;
}

ScanOp Random::scan(const ScanShape& shape) {
  ScanOp op{.heads = shape.heads,
            .head_width = shape.head_width,
            .groups = shape.groups,
            .state_width = shape.state_width,
            .skip = values(shape.heads)};
  const int period = shape.by_state ? shape.state_width : shape.heads;
  for (int index = 0; index < shape.heads * (shape.by_state ? period : 1); ++index) {
    const float share = static_cast<float>(index % period) / static_cast<float>(period - 1);
    op.decay_rate.push_back(-shape.weakest_decay * between(0.8F, 1.2F) *
                            std::pow(shape.strongest_decay / shape.weakest_decay, share));
  }
  for (int head = 0; head < shape.heads; ++head) {
    op.time_bias.push_back(between(-3, -1));
  }
  return op;
}

NgramOp Random::ngram(WeightFormat format, int columns, int longest) {
  NgramOp op{.separator = 2};
  std::int64_t rows = 0;
  for (int n = 1; n <= longest; ++n) {
    const std::uint64_t high = next();
    op.multipliers.push_back(high << 32U | next() | 1U);
    for (int head = 0; head < 2 && n > 1; ++head) {
      op.heads.push_back({n, rows, 101 + 2 * below(100)});
      rows += op.heads.back().rows;
    }
  }
  op.table = matrix(format, static_cast<int>(rows), columns);
  return op;
}

Tensor make_tensor(WeightFormat format, int rows, int columns, std::vector<std::byte> bytes) {
  const std::shared_ptr<const Storage> storage = Storage::adopt(std::move(bytes));
  return {"weights", format, {columns, rows}, storage->bytes(), storage};
}

Tensor make_tensor(std::span<const float> values, int columns) {
  const auto bytes = std::as_bytes(values);
  return make_tensor(WeightFormat::f32, static_cast<int>(std::ssize(values) / columns), columns,
                     {bytes.begin(), bytes.end()});
}

void append(std::vector<float>& values, std::span<const float> more) {
  values.insert(values.end(), more.begin(), more.end());
}

Rope make_rope(RopePairing pairing, int pairs, float magnitude) {
  Rope rope{pairing, std::vector<float>(pairs), magnitude};
  for (int pair = 0; pair < pairs; ++pair) {
    rope.frequencies[pair] = static_cast<float>(std::pow(10000.0, -1.0 * pair / pairs));
  }
  return rope;
}

}  // namespace kamerton::conformance
