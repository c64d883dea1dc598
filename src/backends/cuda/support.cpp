#include "backends/cuda/support.h"

#include <fmt/format.h>

#include <algorithm>

#include "backends/cuda/kernels/conformer.h"
#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/kernels/latent.h"
#include "backends/cuda/kernels/limits.h"
#include "backends/cuda/kernels/rows.h"
#include "backends/cuda/mixers.h"
#include "base/overloaded.h"

namespace kamerton::cuda {
namespace {

using Obstacle = std::optional<std::string>;

Obstacle at_most(std::string_view what, int value, int limit) {
  return value <= limit ? Obstacle()
                        : fmt::format("{} must be at most {}, and is {}", what, limit, value);
}

Obstacle check_heads(const AttentionOp& op) {
  if (op.heads.width > max_head_width || op.heads.width % 2 != 0) {
    return fmt::format("a head's width must be even and at most {}, and is {}", max_head_width,
                       op.heads.width);
  }
  // Rows of the input must stay aligned.
  if (op.heads.head_gates && op.heads.queries % 4 != 0) {
    return fmt::format("heads with one gate each must come in fours, and there are {}",
                       op.heads.queries);
  }
  return std::nullopt;
}

/// Of an Index op, or of attention over what that chooses.
Obstacle check_choice(int head_width, int budget) {
  const Obstacle obstacle =
      at_most("a head's width in sparse attention", head_width, warp_head_width);
  return obstacle ? obstacle : at_most("the number of chosen spans", budget, max_budget);
}

Obstacle check_streams(int streams) {
  return at_most("the number of streams", streams, MixLayer::most_streams);
}

Obstacle check_heads(const DeltaNetOp& op) {
  if (op.conv.taps > usual_taps) {
    return fmt::format("its convolution may have up to {} taps, and has {}", usual_taps,
                       op.conv.taps);
  }
  return at_most("a head's width", std::max(op.key_width, op.value_width), max_delta_width);
}

Obstacle check_counts(std::int64_t experts, int used) {
  if (experts > max_experts || used > max_used_experts) {
    return fmt::format("a token may use up to {} of {} experts, and uses {} of {}",
                       max_used_experts, max_experts, used, experts);
  }
  return std::nullopt;
}

Obstacle check_route(const RouteOp& op) {
  if (op.groups.count > max_expert_groups) {
    return fmt::format("experts may form up to {} groups, and form {}", max_expert_groups,
                       op.groups.count);
  }
  return check_counts(op.router.rows(), op.used);
}

Obstacle check_latent(const LatentAttentionOp& op) {
  const bool fits = op.rank() <= latent_values && op.rank() + op.rope_width() <= latent_width;
  if (!fits || op.rank() % 8 != 0 || op.rope_width() % 8 != 0) {
    return fmt::format(
        "a latent and its rotated key must be multiples of 8 up to {} and {} wide, and are {} and "
        "{}",
        latent_values, latent_width - latent_values, op.rank(), op.rope_width());
  }
  if (op.stores_only) {
    return std::nullopt;
  }
  if (op.plain_width() % 8 != 0 || op.value_width() % 2 != 0) {
    return fmt::format(
        "a query head's width must be a multiple of 8 and a value head's even, and they are {} and "
        "{}",
        op.plain_width(), op.value_width());
  }
  return at_most("a query head's width", op.plain_width(), latent_values);
}

Obstacle check_experts(const ExpertsOp& op, int used) {
  for (const Tensor* tensor : {&op.up, &op.down}) {
    if (format_info(tensor->format).quantized && tensor->shape[1] % tile_rows != 0) {
      return fmt::format("a quantised expert's rows must be a multiple of {}, and {} has {}",
                         tile_rows, tensor->name, tensor->shape[1]);
    }
  }
  return check_counts(op.up.shape[2], used);
}

}  // namespace

Obstacle find_obstacle(const Program& program, const Op& op) {
  return std::visit(
      Overloaded{
          [&](const AttentionOp& attention) {
            const Obstacle obstacle = check_heads(attention);
            const IndexedMask* mask = attention.indexed();
            return obstacle || mask == nullptr
                       ? obstacle
                       : check_choice(attention.heads.width,
                                      program.activations[mask->spans].width);
          },
          [](const IndexOp& index) { return check_choice(index.width(), index.budget); },
          [](const MixOp& mix) { return check_streams(mix.streams); },
          [](const SpreadOp& spread) { return check_streams(spread.streams); },
          [](const HadamardOp& hadamard) {
            return at_most("its block", hadamard.block, HadamardLayer::largest_block);
          },
          [](const DeltaNetOp& delta) { return check_heads(delta); },
          [](const LatentAttentionOp& latent) { return check_latent(latent); },
          [](const RouteOp& route) { return check_route(route); },
          [](const ScanOp& scan) {
            return at_most("a state's width", scan.state_width, ScanLayer::widest_state);
          },
          [](const SubsampleOp& subsample) {
            return at_most("the number of channels", subsample.channels(),
                           SubsampleLayer::most_channels);
          },
          [](const RelativeAttentionOp& attention) {
            return at_most("a head's width", attention.width, RelativeAttentionLayer::widest_head);
          },
          [](const NgramOp& /*ngram*/) {
            return Obstacle("its table stays in the file, which only the CPU reads");
          },
          [&](const ExpertsOp& experts) {
            return check_experts(experts, program.used_experts(experts.route));
          },
          [](const auto& /*of any shape*/) { return Obstacle(); },
      },
      op);
}

}  // namespace kamerton::cuda
