#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "backends/gpu/context.h"
#include "tuning/choices.h"

namespace kamerton::gpu {

enum class VectorKernel { portable, subgroups, images, block_reads, dots };
enum class PromptKernel { floats, bytes, halves, xmx8, xmx16, images, matrices };

std::string_view name_of(VectorKernel kernel);
std::string_view name_of(PromptKernel kernel);

/// Whether its input comes from `round_rows`.
bool takes_rounded_rows(PromptKernel kernel);

/// The picks for `list_choices`, which describes them.
struct Settings {
  VectorKernel vector_kernel = VectorKernel::portable;
  PromptKernel prompt_kernel = PromptKernel::floats;
  int subgroup_size = 0;  ///< For the vector kernel. 0 leaves it to the driver.
  int panel_rows = 0;
  int device_lanes = 0;  ///< How many work-items fill the device.
  int words_ahead = 0;
  int matmul_from = 0;
  int attention_splits = 0;
  std::size_t piece_bytes = 0;
};

std::vector<Choice> list_choices(const Context& context);
Settings resolve_settings(const Context& context, const Picks& picks);

}  // namespace kamerton::gpu
