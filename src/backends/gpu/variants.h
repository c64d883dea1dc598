#pragma once

#include <span>

#include "backends/gpu/product_kernel.h"

namespace kamerton::gpu {

/// The kernels that the settings ask for, if each suits the format, builds and gives the known
/// answer. Otherwise the portable ones, which read every layout, with a warning if something was
/// wrong. The two kinds add in different orders, so they are never mixed. Work-groups shrink
/// to what the driver has room for.
ProductKernels choose_kernels(Resources& resources, const MatrixParts& parts, const Matrix& matrix,
                              std::span<const int> tile_sizes);

}  // namespace kamerton::gpu
