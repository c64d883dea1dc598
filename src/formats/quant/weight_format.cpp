#include "formats/quant/weight_format.h"

#include <algorithm>
#include <cctype>
#include <cstring>

#include "base/error.h"
#include "formats/quant/all.h"

namespace kamerton {
namespace {

template <typename... Blocks>
constexpr auto describe(quant::FormatList<Blocks...> /*formats*/) {
  return std::array{FormatInfo{Blocks::format, Blocks::name, Blocks::block_weights, sizeof(Blocks),
                               Blocks::quantized, quant::CodedFormat<Blocks>,
                               quant::ScaledFormat<Blocks>, quant::HeldAs<Blocks>::format}...};
}

constexpr auto format_table = describe(quant::AllFormats{});

template <typename Block>
void decode_block(const Block& block, float /*matrix_scale*/, float* weights) {
  if constexpr (Block::quantized) {
    const auto unpacked = block.unpack();
    for (int group = 0; group < Block::groups; ++group) {
      const float step = unpacked.step(group);
      const float offset = unpacked.offset(group);
      for (int i = group * Block::group_weights; i < (group + 1) * Block::group_weights; ++i) {
        const float scaled = step * static_cast<float>(unpacked.values[i]);
        weights[i] = Block::has_offset ? scaled + offset : scaled;
      }
    }
  } else {
    *weights = block.to_float();
  }
}

template <quant::CodedFormat Block>
void decode_block(const Block& block, float matrix_scale, float* weights) {
  const auto fields = block.split();
  const float scale = fields.scale.to_float() * matrix_scale;
  for (int group = 0; group < Block::groups; ++group) {
    const float step = scale * Block::group_scale.of(fields.group_scales[group]);
    const float minimum =
        fields.minimum_scale.to_float() * static_cast<float>(fields.group_minima[group]);
    for (int i = group * Block::group_weights; i < (group + 1) * Block::group_weights; ++i) {
      weights[i] =
          step * static_cast<float>(Block::levels[quant::code_of<Block>(fields, i)]) - minimum;
    }
  }
}

}  // namespace

std::span<const FormatInfo> weight_formats() {
  return format_table;
}

const FormatInfo& format_info(WeightFormat format) {
  const auto* found = std::ranges::find(format_table, format, &FormatInfo::format);
  KAMERTON_ASSERT(found != format_table.end());
  return *found;
}

std::optional<WeightFormat> find_weight_format(std::string_view name) {
  const auto upper = [](unsigned char letter) { return std::toupper(letter); };
  for (const FormatInfo& info : format_table) {
    if (std::ranges::equal(name, info.name, {}, upper)) {
      return info.format;
    }
  }
  return std::nullopt;
}

std::size_t packed_bytes(WeightFormat format, std::size_t weights) {
  const FormatInfo& info = format_info(format);
  KAMERTON_ASSERT(weights % info.block_weights == 0);
  return weights / info.block_weights * info.block_bytes;
}

void decode_weights(WeightFormat format, std::span<const std::byte> packed,
                    std::span<float> weights, float matrix_scale) {
  KAMERTON_ASSERT(matrix_scale == 1 || format_info(format).scaled);
  KAMERTON_ASSERT(packed.size() == packed_bytes(format, weights.size()));
  quant::AllFormats::visit(format, [&]<typename Block>(std::type_identity<Block>) {
    for (std::size_t index = 0; index < packed.size() / sizeof(Block); ++index) {
      Block block;
      std::memcpy(&block, &packed[index * sizeof(Block)], sizeof(Block));
      decode_block(block, matrix_scale, &weights[index * Block::block_weights]);
    }
  });
}

}  // namespace kamerton
