#pragma once

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/piece.cuh"

namespace kamerton::cuda {

/// The start of a head in the input. `head` counts within its role.
__device__ inline const float* find_head(const AttentionLayer& layer, std::size_t row, int role,
                                         int head) {
  const int query_stride = layer.gated ? 2 : 1;
  const int queries = layer.heads * query_stride;
  const int index = role == query_role ? head * query_stride
                                       : queries + (role - key_role) * layer.kv_heads + head;
  return layer.input + row * layer.input_width + index * layer.head_width;
}

/// The gates of a query head, in a layer that has them.
__device__ inline const float* find_gates(const AttentionLayer& layer, std::size_t row, int head) {
  return find_head(layer, row, query_role, head) + layer.head_width;
}

/// What turns a query head's weighted sum into its output, given the total of those weights and the
/// score that has a weight of 1.
__device__ inline float output_factor(const AttentionLayer& layer, std::size_t row, int head,
                                      float total, float top) {
  const float sink = layer.sinks != nullptr ? fast_exp2(layer.sinks[head] - top) : 0;
  const float* gates = layer.input + (row + 1) * layer.input_width - layer.heads;
  return __fdividef(layer.head_gates ? fast_sigmoid(gates[head]) : 1, total + sink);
}

/// Under an IndexedMask, the first position of one of the spans that a row sees. After those that
/// it has chosen comes the one that is not yet full.
__device__ inline int find_span(const AttentionLayer& layer, std::size_t row, int position,
                                int index) {
  const int full = (position + 1) / layer.span_tokens;
  if (index >= min(full, layer.budget)) {
    return full * layer.span_tokens;
  }
  // Whatever the activation holds, a span stays within the sequence.
  const auto chosen = static_cast<int>(layer.spans[row * layer.budget + index]);
  return min(max(chosen, 0), full - 1) * layer.span_tokens;
}

/// For blocks of up to this many warps.
inline constexpr int paired_warps = 8;
inline constexpr int pair_exchange_bytes = paired_warps * warp_size * sizeof(float4);

/// Adds what the same lane has in the other warp of an even and an odd one. Both must call it.
__device__ inline float4 sum_over_pair(const float4& own) {
  __shared__ float4 exchange[paired_warps * warp_size];
  const auto meet = [] {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warp_index() / 2), "n"(2 * warp_size) : "memory");
  };
  exchange[threadIdx.x] = own;
  meet();
  const float4 other = exchange[threadIdx.x ^ warp_size];
  meet();
  return {own.x + other.x, own.y + other.y, own.z + other.z, own.w + other.w};
}

/// Over the neighbouring threads that hold the pieces of a head.
template <int Width>
__device__ float sum_over_head(float value) {
  if constexpr (warps_per_head(Width) == 1) {
    return lanes_sum<Width / 8>(value);
  } else {
    return sum_over_pair({lanes_sum(value)}).x;
  }
}

/// In radians, within half a turn of 0. See `to_turns`.
__device__ inline float angle_at(uint32_t turns, uint32_t position) {
  return static_cast<float>(static_cast<int>(turns * position)) * (6.2831853F * 0x1p-32F);
}

__device__ inline float growth_at(const QueryGrowth& growth, uint32_t position) {
  return growth.rate != 0 ? 1 + growth.rate * __logf(1 + position / growth.period) : 1;
}

/// Where a row's Place lies in the packed batch.
struct RowPlace {
  const std::int32_t* first_axis = nullptr;
  int batch_rows = 0;
  int origin = 0;  ///< Added on every axis.

  __device__ uint32_t on(int axis) const { return origin + first_axis[axis * batch_rows]; }
};

/// A HeadTransform for one piece at one position. It does not depend on the input, so it can be
/// made before that exists, and serve many heads.
template <int Width>
class PieceTransform {
 public:
  __device__ PieceTransform(const AttentionLayer& layer, int role, int piece, uint32_t position,
                            RowPlace place = {})
      : layer_(layer),
        transform_(role == query_role ? layer.query
                   : role == key_role ? layer.key
                                      : layer.value),
        unrotated_(role == value_role),
        column_(piece * 8),
        own_(Piece::load_aligned(transform_.own, column_, Width)),
        partner_(Piece::load_aligned(transform_.partner, column_, Width)) {
    const auto* turns = reinterpret_cast<const uint4*>(layer.turns + column_);
    const uint4 rates[2] = {turns[0], turns[1]};
    uint64_t axes = 0;
    uint3 along{position, position, position};
    if (layer.axes != nullptr) {
      axes = *reinterpret_cast<const uint64_t*>(layer.axes + column_);
      along = {place.on(0), place.on(1), place.on(2)};
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto axis = static_cast<uint8_t>(axes >> 8 * i);
      const uint32_t own = axis == 0 ? along.x : axis == 1 ? along.y : along.z;
      const float angle = angle_at(word_of(rates[i / 4], i % 4), own + layer.rope_offset);
      own_.values[i] *= __cosf(angle);
      partner_.values[i] *= __sinf(angle);
    }
    if (role == query_role && layer.growth.rate != 0) {
      const float growth = growth_at(layer.growth, position);
      own_.scale(growth);
      partner_.scale(growth);
    }
  }

  /// Neighbouring threads hold the pieces of a head, and their whole warps must call it.
  __device__ Piece apply(const float* head) const {
    return apply(head, Piece::load(head, column_, layer_.head_width));
  }

  /// The same, where the lane has its piece of the head already.
  __device__ Piece apply(const float* head, const Piece& input) const {
    return combine(input, load_partners(head, input));
  }

  /// The same for a head that is yet to be multiplied by `scale`, and given any `bias`.
  __device__ Piece apply(const float* head, float scale, const float* bias) const {
    Piece input = Piece::load(head, column_, layer_.head_width);
    Piece partners = load_partners(head, input);
    const Piece addends = bias != nullptr ? Piece::load(bias, column_, layer_.head_width) : Piece{};
    const Piece partners_addends = bias != nullptr ? load_partners(bias, addends) : Piece{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      input.values[i] = fmaf(input.values[i], scale, addends.values[i]);
      partners.values[i] = fmaf(partners.values[i], scale, partners_addends.values[i]);
    }
    return combine(input, partners);
  }

 private:
  __device__ Piece combine(const Piece& input, const Piece& partners) const {
    float factor = 1;
    if (layer_.query.normalized || layer_.key.normalized || layer_.value.normalized) {
      const float mean =
          __fdividef(sum_over_head<Width>(input.sum_of_squares()), layer_.head_width);
      factor = transform_.normalized ? rsqrtf(mean + transform_.epsilon) : 1;
    }
    Piece result;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float turned =
          input.values[i] * own_.values[i] + partners.values[i] * partner_.values[i];
      result.values[i] = (unrotated_ ? input.values[i] : turned) * factor;
    }
    return result;
  }

  __device__ Piece load_partners(const float* head, const Piece& input) const {
    const int pairs = layer_.pairs;
    const auto partner_of = [&](int column) {
      return column < pairs ? column + pairs : column < 2 * pairs ? column - pairs : 0;
    };
    Piece partners;
    if (layer_.pairing == RopePairing::adjacent) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        partners.values[i] = input.values[i ^ 1];
      }
    } else if (pairs % 8 == 0) {
      partners = Piece::load(head, partner_of(column_), layer_.head_width);
    } else if (pairs % 4 == 0 && layer_.head_width % 4 == 0) {
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        const auto four = *reinterpret_cast<const float4*>(head + partner_of(column_ + i));
        partners.values[i] = four.x;
        partners.values[i + 1] = four.y;
        partners.values[i + 2] = four.z;
        partners.values[i + 3] = four.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        partners.values[i] = head[partner_of(column_ + i)];
      }
    }
    return partners;
  }

  const AttentionLayer& layer_;
  const HeadTransform& transform_;
  bool unrotated_;
  int column_;
  Piece own_;
  Piece partner_;
};

/// The prepared queries are [KV head][batch row][head of the group][Width] halves, so the rows that
/// share keys are consecutive.
template <int Width>
__device__ inline std::size_t query_offset(const AttentionLayer& layer, const DeviceBatch& batch,
                                           std::size_t kv_head, int row) {
  return (kv_head * batch.rows + row) * layer.group() * (Width * 2);
}

}  // namespace kamerton::cuda
