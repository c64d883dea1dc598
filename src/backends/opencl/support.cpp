#include "backends/opencl/support.h"

#include <fmt/format.h>

#include "backends/opencl/kernels/shared.h"
#include "program/op_traits.h"

namespace kamerton::opencl {

std::optional<std::string> find_obstacle(const Op& op) {
  const OpTraits traits = traits_of(op);
  if (traits.kv && (traits.kv->head_width % 4 != 0 || traits.kv->head_width > 4 * group_lanes)) {
    return fmt::format("a head's width must be a multiple of 4 up to {}, and is {}",
                       4 * group_lanes, traits.kv->head_width);
  }
  for (const Tensor* tensor : traits.tensors) {
    if (tensor->columns() % run_weights != 0) {
      return fmt::format("a row's length must be a multiple of {}, and {}'s is {}",
                         int{run_weights}, tensor->name, tensor->columns());
    }
  }
  return std::nullopt;
}

}  // namespace kamerton::opencl
