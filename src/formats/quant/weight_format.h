#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace kamerton {

/// The formats that Kamerton runs. The values are GGUF's type ids.
enum class WeightFormat : std::uint32_t {
  f32 = 0,
  f16 = 1,
  q4_0 = 2,
  q4_1 = 3,
  q5_0 = 6,
  q5_1 = 7,
  q8_0 = 8,
  q2_k = 10,
  q3_k = 11,
  q4_k = 12,
  q5_k = 13,
  q6_k = 14,
  iq2_xxs = 16,
  iq2_xs = 17,
  iq3_xxs = 18,
  iq1_s = 19,
  iq4_nl = 20,
  iq3_s = 21,
  iq2_s = 22,
  iq4_xs = 23,
  iq1_m = 29,
  bf16 = 30,
  mxfp4 = 39,
  nvfp4 = 40,
  q1_0 = 41,
  q2_0 = 42,
  pq2_0 = 142,
  ptq1_0 = 143,
};

struct FormatInfo {
  WeightFormat format;
  std::string_view name;  ///< As llama.cpp's file types spell it: "Q4_K".
  int block_weights;
  int block_bytes;
  bool quantized;
  bool coded;   ///< See coded.h. These have no encoders.
  bool scaled;  ///< Its matrices can have `Tensor::scales`.
  /// The format whose layout and kernels back ends use for it: itself, or one that holds its
  /// weights.
  WeightFormat held_as;
};

std::span<const FormatInfo> weight_formats();
const FormatInfo& format_info(WeightFormat format);

/// Looks a format up by name, in any letter case.
std::optional<WeightFormat> find_weight_format(std::string_view name);

/// The size of `weights` values, which must be whole blocks.
std::size_t packed_bytes(WeightFormat format, std::size_t weights);

/// Decodes whole blocks, exactly. `packed` needs no alignment. Only a `scaled` format takes the
/// scale of their matrix.
void decode_weights(WeightFormat format, std::span<const std::byte> packed,
                    std::span<float> weights, float matrix_scale = 1);

}  // namespace kamerton
