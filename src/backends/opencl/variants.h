#pragma once

#include "backends/opencl/product_kernel.h"

namespace kamerton::opencl {

/// The kernel that the settings ask for, if it suits the format, builds and gives the known answer.
/// Otherwise the portable one, which reads every layout, with a warning if something was wrong.
ProductKernel choose_kernel(Resources& resources, const MatrixParts& parts, const Matrix& matrix,
                            int tile_size);

}  // namespace kamerton::opencl
