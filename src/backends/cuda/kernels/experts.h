#pragma once

#include <cstdint>

#include "backends/cuda/kernels/product.h"

/// The kernels behind Route, and those of Experts that are not products.
namespace kamerton::cuda {

inline constexpr int max_experts = 512;
inline constexpr int max_used_experts = 31;
inline constexpr int max_expert_groups = 32;

struct Router {
  /// Up to this many tokens, a block computes one logit.
  static constexpr int few_tokens = 64;
  /// A NaN that no arithmetic yields.
  static constexpr std::uint32_t no_mail = 0xFFFFFFFF;

  Input input;  ///< Its norm's weights are folded into the matrix.
  bool normalizes_input = false;
  /// [experts + 1][padded_width]. The last row is the shared expert's gate.
  const float* matrix = nullptr;
  // Each is null, or has a value for each expert.
  const float* bias = nullptr;
  const float* choice_bias = nullptr;
  const float* expert_scales = nullptr;
  int experts = 0;
  RouteGroups groups;
  int used = 0;
  RouteScores scores = RouteScores::softmax;
  bool normalized = false;
  float sum_epsilon = 0;
  float scale = 1;
  bool shared_gate = false;
  float* output = nullptr;
  std::uint32_t* arrivals = nullptr;  ///< One for each token, and zero between kernels.
  /// [few tokens][experts + 1], and `no_mail` between kernels.
  std::uint32_t* mailboxes = nullptr;

  [[nodiscard]] constexpr int rows() const { return experts + (shared_gate ? 1 : 0); }
};

/// A Route op on one batch.
struct Routing {
  Router router;
  int tokens = 0;
  float* logits = nullptr;  ///< Room for [token][experts + 1].
};

void route(Stream& stream, const Hardware& hardware, bool share_multiprocessor,
           const Routing& routing);

/// Half of a Routing, for extra blocks of a decode product that does not depend on it. In decode a
/// kernel's time is mostly latency, and two such products in a row hide all of Route's.
struct Rider {
  enum class Job { none, logits, choice };

  Job job = Job::none;
  Routing routing;

  [[nodiscard]] constexpr int warps() const {
    return job == Job::none ? 0 : routing.tokens * (job == Job::logits ? routing.router.rows() : 1);
  }
};

/// A batch's (token, choice) pairs as rows, sorted by expert. Each expert's rows start at a
/// multiple of eight, as the operand layouts need.
struct ExpertOrder {
  static constexpr int most_rows(int pairs, int experts) {
    return round_up(pairs + 7 * (pairs < experts ? pairs : experts), 8);
  }
  static constexpr int most_blocks(int pairs, int experts, int block_tokens) {
    return pairs < experts ? pairs : (pairs - experts) / block_tokens + experts;
  }

  int* places = nullptr;       ///< Each pair's row, or -1 if it is left out.
  int* row_tokens = nullptr;   ///< Each row's token, or -1 for padding.
  int* row_experts = nullptr;  ///< The same for its expert.
  TokenBlock* blocks = nullptr;
  int* block_count = nullptr;
};

/// Also cuts each expert's rows into blocks of up to `block_tokens`. Unless `slots` is null,
/// the order names each expert by its element of that, and leaves out those whose element is
/// negative.
void sort_by_expert(Stream& stream, const ExpertChoice& choice, int tokens, int experts,
                    int block_tokens, const ExpertOrder& order, const int* slots);

/// Sums each token's weighted results, which are in sorted rows, and the shared expert's. The sums
/// go where the down product's epilogue would put them.
void combine_experts(Stream& stream, const ExpertChoice& choice, int tokens, const int* places,
                     const float* results, const Product& down);

}  // namespace kamerton::cuda
