#pragma once

#include <cstddef>
#include <vector>

#include "backends/opencl/context.h"
#include "tuning/choices.h"

namespace kamerton::opencl {

/// The picks for `list_choices`, which describes them.
struct Settings {
  int panel_rows = 0;
  int slices = 0;
  int matmul_from = 0;
  int attention_splits = 0;
  std::size_t piece_bytes = 0;
};

std::vector<Choice> list_choices(const Context& context);
Settings resolve_settings(const Context& context, const Picks& picks);

}  // namespace kamerton::opencl
