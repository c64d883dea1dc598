#pragma once

#include <type_traits>

#include "formats/quant/floats.h"
#include "formats/quant/iq1_m.h"
#include "formats/quant/iq1_s.h"
#include "formats/quant/iq2_s.h"
#include "formats/quant/iq2_xs.h"
#include "formats/quant/iq2_xxs.h"
#include "formats/quant/iq3_s.h"
#include "formats/quant/iq3_xxs.h"
#include "formats/quant/iq4_nl.h"
#include "formats/quant/iq4_xs.h"
#include "formats/quant/mxfp4.h"
#include "formats/quant/nvfp4.h"
#include "formats/quant/pq2_0.h"
#include "formats/quant/ptq1_0.h"
#include "formats/quant/q1_0.h"
#include "formats/quant/q2_0.h"
#include "formats/quant/q2_k.h"
#include "formats/quant/q3_k.h"
#include "formats/quant/q4_0.h"
#include "formats/quant/q4_1.h"
#include "formats/quant/q4_k.h"
#include "formats/quant/q5_0.h"
#include "formats/quant/q5_1.h"
#include "formats/quant/q5_k.h"
#include "formats/quant/q6_k.h"
#include "formats/quant/q8_0.h"

namespace kamerton::quant {

template <typename... Blocks>
struct FormatList {
  /// Calls `function(std::type_identity<Block>{})` for the listed block type that `format` names.
  /// Returns false if there is none.
  template <typename Function>
  static constexpr bool visit(WeightFormat format, Function&& function) {
    return ((format == Blocks::format && (function(std::type_identity<Blocks>{}), true)) || ...);
  }

  static constexpr bool contains(WeightFormat format) {
    return ((format == Blocks::format) || ...);
  }

  template <typename... More>
  constexpr FormatList<Blocks..., More...> operator+(FormatList<More...> /*more*/) const {
    return {};
  }
};

/// The registry: a new format is one header and one entry here.
using FloatFormats = FormatList<F32, F16, BF16>;
using QuantizedFormats = FormatList<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K>;
using CodedFormats = FormatList<Q2_K, Q3_K, IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS,
                                IQ1_S, IQ1_M, MXFP4, NVFP4, Q2_0, PQ2_0, Q1_0>;
/// Coded formats with no kernels of their own: see `HeldAs`.
using WidenedFormats = FormatList<PTQ1_0>;
using EncodableFormats = decltype(FloatFormats{} + QuantizedFormats{});
using AllFormats = decltype(EncodableFormats{} + CodedFormats{} + WidenedFormats{});

/// `FormatInfo::held_as`, for device code.
constexpr WeightFormat held_format(WeightFormat format) {
  WeightFormat held = format;
  WidenedFormats::visit(
      format, [&]<typename Block>(std::type_identity<Block>) { held = HeldAs<Block>::format; });
  return held;
}

}  // namespace kamerton::quant
