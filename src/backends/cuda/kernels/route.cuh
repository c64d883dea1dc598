#pragma once

#include <cfloat>
#include <climits>

#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/kernels/operand.cuh"

/// Choosing experts, in float arithmetic throughout: a rounded logit would change the choice.
namespace kamerton::cuda {

inline constexpr int lane_experts = max_experts / warp_size;

/// Integers in the order of the floats, of which none is NaN.
__device__ inline int ordered_bits(float value) {
  const int bits = __float_as_int(__fadd_rn(value, 0));
  return bits ^ (bits >> 31 & INT_MAX);
}

__device__ inline float logit_factor(const Router& router, float sum_of_squares) {
  return router.normalizes_input
             ? rsqrtf(sum_of_squares / router.input.width + router.input.epsilon)
             : 1;
}

/// A warp computes one logit.
__device__ inline void compute_logit(const Routing& routing, int token, int expert) {
  const Router& router = routing.router;
  const int width = padded_width(router.input.width);
  const float* weights = router.matrix + expert * width;
  prefetch_to_l2(reinterpret_cast<const std::byte*>(weights), width * 4);
  await_inputs();

  float sum = 0;
  float squares = 0;
#pragma unroll 2
  for (int column = lane_index() * 8; column < width; column += warp_size * 8) {
    const Piece x =
        Piece::load(router.input.rows + token * router.input.width, column, router.input.width);
    squares += x.sum_of_squares();
    sum += x.dot(Piece::load_aligned(weights, column, width));
  }
  routing.logits[token * (router.experts + 1) + expert] =
      lanes_sum(sum) * logit_factor(router, lanes_sum(squares));
}

/// Calls `function(slot, expert)` for this lane's experts, and for some past the end.
template <int Slots, typename Function>
__device__ void for_own_experts(const Router& router, const Function& function) {
#pragma unroll
  for (int slot = 0; slot < Slots && slot * warp_size < router.experts; ++slot) {
    function(slot, slot * warp_size + lane_index());
  }
}

template <int Slots>
__device__ void compute_scores(const Router& router, const float* logits, float (&scores)[Slots]) {
  float top = -FLT_MAX;
  for_own_experts<Slots>(router, [&](int slot, int expert) {
    const float bias = router.bias != nullptr ? router.bias[min(expert, router.experts - 1)] : 0;
    scores[slot] = expert < router.experts ? logits[expert] + bias : -INFINITY;
    top = fmaxf(top, scores[slot]);
  });
  if (router.scores == RouteScores::sigmoid) {
    for_own_experts<Slots>(router,
                           [&](int slot, int) { scores[slot] = 1 / (1 + expf(-scores[slot])); });
    return;
  }
  top = lanes_max(top);
  float sum = 0;
  for_own_experts<Slots>(router,
                         [&](int slot, int) { sum += scores[slot] = expf(scores[slot] - top); });
  const float factor = 1 / lanes_sum(sum);
  for_own_experts<Slots>(router,
                         [&](int slot, int) { scores[slot] = __fmul_rn(scores[slot], factor); });
}

/// Takes the merit from the experts outside the best groups. Lane g ranks group g.
template <int Slots>
__device__ void keep_best_groups(const Router& router, float (&merits)[Slots]) {
  const auto [count, used, summed] = router.groups;
  const int size = router.experts / count;
  float own_score = -INFINITY;
  for (int group = 0; group < count; ++group) {
    float best = -INFINITY;
    float next = -INFINITY;
    for_own_experts<Slots>(router, [&](int slot, int expert) {
      const bool member = static_cast<unsigned>(expert - group * size) < size;
      const float merit = member ? merits[slot] : -INFINITY;
      next = fmaxf(next, fminf(best, merit));
      best = fmaxf(best, merit);
    });
    const float first = lanes_max(best);
    const bool holds_first = lane_index() == __ffs(__ballot_sync(all_lanes, best == first)) - 1;
    const float second = summed > 1 ? lanes_max(holds_first ? next : best) : 0;
    own_score = lane_index() == group ? first + second : own_score;
  }
  int rank = 0;
  for (int group = 0; group < count; ++group) {
    const float other = __shfl_sync(all_lanes, own_score, group);
    rank += other > own_score || (other == own_score && group < lane_index()) ? 1 : 0;
  }
  const uint32_t kept = __ballot_sync(all_lanes, rank < used);
  for_own_experts<Slots>(router, [&](int slot, int expert) {
    merits[slot] = (kept >> min(expert / size, count - 1) & 1) != 0 ? merits[slot] : -INFINITY;
  });
}

/// One warp chooses for one token, and a lane holds up to `Slots` experts. The choice is of
/// distinct experts even if the logits are NaN.
template <int Slots = lane_experts>
__device__ void choose(const Router& router, const float* logits, float* output) {
  const float shared_logit = logits[router.experts];
  float scores[Slots];
  compute_scores(router, logits, scores);
  float merits[Slots];
  for_own_experts<Slots>(router, [&](int slot, int expert) {
    const float bias =
        router.choice_bias != nullptr ? router.choice_bias[min(expert, router.experts - 1)] : 0;
    merits[slot] = expert < router.experts ? fmaxf(scores[slot] + bias, -FLT_MAX) : -INFINITY;
  });

  if (router.groups.used < router.groups.count) {
    keep_best_groups(router, merits);
  }

  int own_expert = 0;
  float own_score = 0;
  for (int rank = 0; rank < router.used; ++rank) {
    float merit = -INFINITY;
    float score = 0;
    int best = 0;
    for_own_experts<Slots>(router, [&](int slot, int expert) {
      if (merits[slot] > merit) {
        merit = merits[slot];
        score = scores[slot];
        best = expert;
      }
    });
    const int key = ordered_bits(merit);
    const int winner = -warp_max(key == warp_max(key) ? -best : -max_experts);
    score = __shfl_sync(all_lanes, score, winner % warp_size);
    for_own_experts<Slots>(router, [&](int slot, int expert) {
      merits[slot] = expert == winner ? -INFINITY : merits[slot];
    });
    if (lane_index() == rank) {
      own_expert = winner;
      own_score = score;
    }
  }

  const float sum = router.normalized ? lanes_sum(own_score) + router.sum_epsilon : 1;
  if (lane_index() < router.used) {
    output[lane_index()] = static_cast<float>(own_expert);
    const float scale = router.expert_scales != nullptr ? router.expert_scales[own_expert] : 1;
    output[router.used + lane_index()] = router.scale * own_score / sum * scale;
  } else if (lane_index() == router.used) {
    output[2 * router.used] = router.shared_gate ? 1 / (1 + expf(-shared_logit)) : 1;
  }
}

__device__ inline void choose_for(const Routing& routing, int token) {
  const Router& router = routing.router;
  choose(router, routing.logits + token * (router.experts + 1),
         router.output + token * (2 * router.used + 1));
}

/// The work of block number `block` among a rider's. Any more only await the kernel's inputs.
__device__ inline void ride(const Rider& rider, int block) {
  const Routing& routing = rider.routing;
  const int warps = blockDim.x / warp_size;
  const int task = block * warps + warp_index();
  if (task >= rider.warps()) {
    await_inputs();
  } else if (rider.job == Rider::Job::logits) {
    compute_logit(routing, task % routing.tokens, task / routing.tokens);
  } else {
    await_inputs();
    choose_for(routing, task);
  }
}

}  // namespace kamerton::cuda
