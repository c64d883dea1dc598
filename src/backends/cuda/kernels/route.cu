// Choosing experts, in float arithmetic throughout: a rounded logit would change the choice.
//
// A warp computes the logits of a few experts for a few tokens. The last block to finish a group of
// tokens chooses for them, a warp for each, so the op is one launch.

#include <cfloat>

#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/kernels/operand.cuh"

namespace kamerton::cuda {
namespace {

constexpr int warps = 8;
constexpr int lane_experts = max_experts / warp_size;

struct Arguments {
  Router router;
  int tokens;
  int working_blocks;  ///< For each group of tokens.
  float* logits;
};

template <int Tokens, int Experts>
__device__ void compute_logits(const Arguments& arguments, int first_token, int first_expert) {
  const Router& router = arguments.router;
  const int width = padded_width(router.input.width);
  const float* weights[Experts];
#pragma unroll
  for (int expert = 0; expert < Experts; ++expert) {
    weights[expert] = router.matrix + min(first_expert + expert, router.experts) * width;
    prefetch_to_l2(reinterpret_cast<const std::byte*>(weights[expert]),
                   Tokens == 1 ? width * 4 : 0);
  }
  await_inputs();

  float sums[Tokens][Experts] = {};
  float squares[Tokens] = {};
#pragma unroll(Tokens == 1 ? 4 : 1)
  for (int column = lane_index() * 8; column < width; column += warp_size * 8) {
    Piece rows[Experts];
#pragma unroll
    for (int expert = 0; expert < Experts; ++expert) {
      rows[expert] = Piece::load_aligned(weights[expert], column, width);
    }
#pragma unroll
    for (int token = 0; token < Tokens; ++token) {
      const std::size_t row = min(first_token + token, arguments.tokens - 1);
      const Piece x =
          Piece::load(router.input.rows + row * router.input.width, column, router.input.width);
      squares[token] += x.sum_of_squares();
#pragma unroll
      for (int expert = 0; expert < Experts; ++expert) {
        sums[token][expert] += x.dot(rows[expert]);
      }
    }
  }
#pragma unroll
  for (int token = 0; token < Tokens; ++token) {
    const float factor =
        rsqrtf(lanes_sum(squares[token]) / router.input.width + router.input.epsilon);
#pragma unroll
    for (int expert = 0; expert < Experts; ++expert) {
      const float logit = lanes_sum(sums[token][expert]) * factor;
      if (first_token + token < arguments.tokens && first_expert + expert <= router.experts) {
        arguments.logits[(first_token + token) * (router.experts + 1) + first_expert + expert] =
            logit;
      }
    }
  }
}

/// Calls `function(slot, expert)` for this lane's experts, and for some past the end.
template <typename Function>
__device__ void for_own_experts(const Router& router, const Function& function) {
#pragma unroll
  for (int slot = 0; slot < lane_experts && slot * warp_size < router.experts; ++slot) {
    function(slot, slot * warp_size + lane_index());
  }
}

__device__ void compute_scores(const Router& router, const float* logits,
                               float (&scores)[lane_experts]) {
  float top = -FLT_MAX;
  for_own_experts(router, [&](int slot, int expert) {
    scores[slot] = expert < router.experts ? logits[expert] : -INFINITY;
    top = fmaxf(top, scores[slot]);
  });
  if (router.scores == RouteScores::sigmoid) {
    for_own_experts(router, [&](int slot, int) { scores[slot] = 1 / (1 + expf(-scores[slot])); });
    return;
  }
  top = lanes_max(top);
  float sum = 0;
  for_own_experts(router, [&](int slot, int) { sum += scores[slot] = expf(scores[slot] - top); });
  const float factor = 1 / lanes_sum(sum);
  for_own_experts(router, [&](int slot, int) { scores[slot] *= factor; });
}

/// One warp chooses for one token. The choice is of distinct experts even if the logits are NaN.
__device__ void choose(const Router& router, const float* logits, float* output) {
  const float shared_logit = logits[router.experts];
  float scores[lane_experts];
  compute_scores(router, logits, scores);
  float merits[lane_experts];
  for_own_experts(router, [&](int slot, int expert) {
    const float bias =
        router.choice_bias != nullptr ? router.choice_bias[min(expert, router.experts - 1)] : 0;
    merits[slot] = expert < router.experts ? fmaxf(scores[slot] + bias, -FLT_MAX) : -INFINITY;
  });

  int own_expert = 0;
  float own_score = 0;
  for (int rank = 0; rank < router.used; ++rank) {
    float merit = -INFINITY;
    float score = 0;
    int best = 0;
    for_own_experts(router, [&](int slot, int expert) {
      if (merits[slot] > merit) {
        merit = merits[slot];
        score = scores[slot];
        best = expert;
      }
    });
    const bool contends = merit == lanes_max(merit);
    const int winner = -lanes_max(contends ? -best : -max_experts);
    score = __shfl_sync(all_lanes, score, winner % warp_size);
    for_own_experts(router, [&](int slot, int expert) {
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
    output[router.used + lane_index()] = router.scale * own_score / sum;
  } else if (lane_index() == router.used) {
    output[2 * router.used] = router.shared_gate ? 1 / (1 + expf(-shared_logit)) : 1;
  }
}

template <int Tokens, int Experts>
__global__ void __launch_bounds__(warps* warp_size, 2)
    route_kernel(const __grid_constant__ Arguments arguments) {
  const Router& router = arguments.router;
  const int warp = warp_index();
  start_next_kernel();
  if (blockIdx.x >= arguments.working_blocks) {
    await_inputs();
    return;
  }
  compute_logits<Tokens, Experts>(arguments, blockIdx.y * Tokens,
                                  (blockIdx.x * warps + warp) * Experts);
  const int token = blockIdx.y * Tokens + warp;
  if (arrived_last(router.arrivals[blockIdx.y], arguments.working_blocks) && warp < Tokens &&
      token < arguments.tokens) {
    choose(router, arguments.logits + token * (router.experts + 1),
           router.output + token * (2 * router.used + 1));
  }
}

template <int Tokens, int Experts>
void launch(Stream& stream, const Hardware& hardware, bool share_multiprocessor,
            Arguments arguments) {
  const int rows = arguments.router.experts + (arguments.router.shared_gate ? 1 : 0);
  arguments.working_blocks = divide_up(rows, warps * Experts);
  LaunchShape shape{dim3(arguments.working_blocks, divide_up(arguments.tokens, Tokens)),
                    warps * warp_size};
  if (share_multiprocessor && arguments.tokens == 1) {
    take_half_of_each(hardware, shape);
  }
  stream.launch(route_kernel<Tokens, Experts>, shape, arguments);
}

}  // namespace

void route(Stream& stream, const Hardware& hardware, bool share_multiprocessor,
           const Router& router, int tokens, float* logits) {
  (tokens <= 64 ? launch<1, 1> : launch<warps, 4>)(stream, hardware, share_multiprocessor,
                                                   {router, tokens, 0, logits});
}

}  // namespace kamerton::cuda
