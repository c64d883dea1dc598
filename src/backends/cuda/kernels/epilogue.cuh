#pragma once

#include <tuple>

#include "backends/cuda/kernels/primitives.cuh"
#include "backends/cuda/kernels/product.h"
#include "formats/quant/all.h"

namespace kamerton::cuda {

__device__ inline float join(const Gating& gating, float gate, float up) {
  return gating.join(gate, up, [](float x) { return fast_sigmoid(x); });
}

/// `join`, for every nonlinearity.
__device__ inline float activate(const Product& product, float gate, float up = 1) {
  return product.nonlinearity == Nonlinearity::gelu_erf       ? gate * normcdff(gate) * up
         : product.nonlinearity == Nonlinearity::squared_relu ? squared_relu(gate) * up
                                                              : join(product.gating, gate, up);
}

__device__ inline float bias_of(const Part& part, int row, int expert) {
  return part.bias != nullptr ? __ldg(part.bias + expert * part.expert_biases + row) : 0;
}

__device__ inline int expert_of(const Product& product, int token) {
  return product.experts != nullptr ? product.experts[token] : 0;
}

/// The row tiles that one block of a tensor-core kernel multiplies, in its `Tiles` slots.
///
/// A 16-row fragment is normally one slot. In a gate, slots alternate between the two matrices and
/// a fragment takes eight rows from each of a pair, so that a lane holds both factors of an output.
template <int Tiles>
class Band {
 public:
  __device__ Band(const Product& product, int index) : product_(product) {
    if (!product.gated()) {
      while (index >= divide_up(product.parts[part_].matrix.row_tiles(), Tiles)) {
        index -= divide_up(product.parts[part_].matrix.row_tiles(), Tiles);
        ++part_;
      }
    }
    first_tile_ = index * (product.gated() ? Tiles / 2 : Tiles);
  }

  __device__ WeightFormat format() const { return product_.parts[part_].matrix.format; }
  __device__ int tile_bytes() const { return product_.parts[part_].matrix.tile_bytes; }

  /// The first tile of a slot's row. Slots past the matrix repeat its last row of tiles.
  __device__ const std::byte* source(int slot, int expert) const {
    const Part& part = product_.parts[product_.gated() ? slot % 2 : part_];
    return part.matrix.tile(min(tile_of(slot), part.matrix.row_tiles() - 1)) +
           expert * part.expert_bytes;
  }

  /// Where this lane's upper (0) or lower (1) row of a fragment comes from.
  __device__ int slot(int fragment, int half) const {
    return product_.gated() ? fragment / 2 * 2 + half : fragment;
  }
  __device__ int row(int fragment, int half) const {
    return (product_.gated() ? fragment % 2 : half) * 8 + lane_index() / 4;
  }

  /// Finishes and stores a fragment's sums for `Groups` groups of eight tokens.
  template <int Groups>
  __device__ void store(int fragment, const float (&sums)[Groups][4], int first_token,
                        int tokens) const {
    const Part& part = product_.parts[part_];
    const int upper = tile_of(fragment) * tile_rows + row(fragment, 0);
    if (upper >= part.matrix.rows) {
      return;
    }
    const bool has_lower = !product_.gated() && upper + 8 < part.matrix.rows;
    const int expert = expert_of(product_, tokens - 1);  // A block's tokens share it.
    const float upper_bias = bias_of(part, upper, expert);
    const float lower_bias = product_.gated() ? bias_of(product_.parts[1], upper, expert)
                             : has_lower      ? bias_of(part, upper + 8, expert)
                                              : 0;
    const int own_token = first_token + lane_index() % 4 * 2;
    const std::size_t stride = product_.output_width;
    float* output = product_.output + own_token * stride + part.first_output + upper;
    const auto for_each_token = [&](const auto& function) {
#pragma unroll
      for (int i = 0; i < 2 * Groups; ++i) {
        const int token = i / 2 * 8 + i % 2;
        function(i, own_token + token < tokens, output + token * stride,
                 sums[i / 2][i % 2] + upper_bias, sums[i / 2][2 + i % 2] + lower_bias);
      }
    };

    if (product_.gated()) {
      const Gating gating = product_.gating;
      for_each_token([&](int, bool exists, float* address, float gate, float up) {
        store_if(exists, address, join(gating, gate, up));
      });
      return;
    }
    if (product_.activates()) {
      for_each_token([&](int, bool exists, float* address, float first, float second) {
        store_if(exists, address, squared_relu(first));
        store_if(exists && has_lower, address + 8, squared_relu(second));
      });
      return;
    }
    // All the loads come before any store, so that they overlap.
    float2 earlier[2 * Groups] = {};
    if (product_.epilogue == Epilogue::add) {
      for_each_token([&](int i, bool exists, const float* address, float, float) {
        earlier[i] = {exists ? address[0] : 0, exists && has_lower ? address[8] : 0};
      });
    }
    for_each_token([&](int i, bool exists, float* address, float first, float second) {
      store_if(exists, address, earlier[i].x + first);
      store_if(exists && has_lower, address + 8, earlier[i].y + second);
    });
  }

  /// The same for sums that lack the operand's token scales. They go out in panels of groups, whose
  /// loads overlap, and to the rows of the output that lie `skipped` further on.
  template <int Panel, int Groups>
  __device__ __forceinline__ void store_scaled(int fragment, const float (&sums)[Groups][4],
                                               const Operand& operand, int first_token, int tokens,
                                               int skipped = 0) const {
#pragma unroll
    for (int first = 0; first < Groups; first += Panel, first_token += Panel * 8) {
      float scaled[Panel][4];
#pragma unroll
      for (int i = 0; i < 2 * Panel; ++i) {
        const int token = first_token + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
        const float scale = operand.token_scales[min(token, tokens - 1)];
        scaled[i / 2][i % 2] = sums[first + i / 2][i % 2] * scale;
        scaled[i / 2][2 + i % 2] = sums[first + i / 2][2 + i % 2] * scale;
      }
      store(fragment, scaled, skipped + first_token, skipped + tokens);
    }
  }

 private:
  __device__ int tile_of(int slot) const {
    return first_tile_ + (product_.gated() ? slot / 2 : slot);
  }

  const Product& product_;
  int part_ = 0;
  int first_tile_;
};

/// `Configs` is a tuple of a kernel's configurations, each with its `shape`.
template <typename Configs>
std::span<const BlockShape> shapes_of() {
  static const auto shapes =
      std::apply([](auto... configs) { return std::array{configs.shape...}; }, Configs{});
  return shapes;
}

template <typename Configs, typename Function>
void with_config(BlockShape shape, const Function& function) {
  std::apply([&](auto... configs) { ((configs.shape == shape ? function(configs) : void()), ...); },
             Configs{});
}

/// Calls `function(config, formats)` for the kernel that has this shape and the product's formats.
template <typename Configs, typename CodedConfigs, typename Function>
void with_kernel(BlockShape shape, const Product& product, const Function& function) {
  if (product.coded()) {
    with_config<CodedConfigs>(shape, [&](auto config) { function(config, quant::CodedFormats{}); });
  } else {
    with_config<Configs>(shape, [&](auto config) { function(config, quant::QuantizedFormats{}); });
  }
}

}  // namespace kamerton::cuda
