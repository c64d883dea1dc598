#include "backends/gpu/support.h"

#include <fmt/format.h>

#include <string_view>
#include <variant>

#include "backends/gpu/kernels/shared.h"
#include "base/overloaded.h"
#include "program/op_traits.h"

namespace kamerton::gpu {
namespace {

using Obstacle = std::optional<std::string>;

/// A lane sums one quad of a value.
constexpr int widest_value = 4 * group_lanes;
/// With the rotated key. Local memory must hold several queries that wide.
constexpr int widest_latent = 768;
/// A work-group holds twice as many ranks in its registers.
constexpr int largest_budget = 4096;

Obstacle check_quads(std::string_view what, int width, int most) {
  if (width % 4 != 0 || width > most) {
    return fmt::format("{} must be a multiple of 4 up to {}, and is {}", what, most, width);
  }
  return std::nullopt;
}

Obstacle check_most(std::string_view what, int value, int most) {
  if (value > most) {
    return fmt::format("{} must be at most {}, and is {}", what, most, value);
  }
  return std::nullopt;
}

Obstacle check_head(int width) {
  return check_quads("a head's width", width, widest_value);
}

Obstacle check_shape(const Op& op) {
  return std::visit(
      Overloaded{
          [](const NgramOp& ngram) -> Obstacle {
            return fmt::format("{} stays in the file, which only the CPU reads", ngram.table.name);
          },
          [](const AttentionOp& attention) { return check_head(attention.heads.width); },
          [](const LatentAttentionOp& latent) {
            const Obstacle rank = check_quads("a latent's rank", latent.rank(), widest_value);
            return rank ? rank
                        : check_quads("a latent's width with its rotated key",
                                      latent.rank() + latent.rope_width(), widest_latent);
          },
          [](const IndexOp& index) {
            const Obstacle head = check_head(index.width());
            return head ? head : check_most("the budget of spans", index.budget, largest_budget);
          },
          [](const HadamardOp& hadamard) {
            return check_most("a Hadamard block", hadamard.block, longest_hadamard);
          },
          [](const SubsampleOp& subsample) {
            return check_most("the number of channels", subsample.channels(),
                              most_subsampled_channels);
          },
          [](const RelativeAttentionOp& attention) {
            return check_most("a head's width", attention.width, widest_relative_head);
          },
          [](const DeltaNetOp& delta) {
            const Obstacle key = check_quads("a key's width", delta.key_width, widest_state);
            return key ? key : check_quads("a value's width", delta.value_width, widest_state);
          },
          [](const ScanOp& scan) {
            return check_quads("a scan's state width", scan.state_width, widest_state);
          },
          [](const auto& /*any_shape*/) { return Obstacle(); }},
      op);
}

}  // namespace

std::optional<std::string> find_obstacle(const Op& op) {
  if (Obstacle obstacle = check_shape(op)) {
    return obstacle;
  }
  const OpTraits traits = traits_of(op);
  if (std::holds_alternative<GatherOp>(op) ||
      (std::holds_alternative<LinearOp>(op) && traits.terms.empty())) {
    return std::nullopt;  // Their rows can have any length.
  }
  for (const Tensor* tensor : traits.tensors) {
    if (tensor->columns() % run_weights != 0) {
      return fmt::format("a row's length must be a multiple of {}, and {}'s is {}",
                         int{run_weights}, tensor->name, tensor->columns());
    }
  }
  return std::nullopt;
}

}  // namespace kamerton::gpu
