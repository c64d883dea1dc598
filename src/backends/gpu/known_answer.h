#pragma once

#include "backends/gpu/product_kernel.h"

namespace kamerton::gpu {

/// Multiplies the first rows of a matrix on the device, and on the host from the file's own bytes.
/// Throws DeviceError if the two differ by more than rounding can explain.
void check_known_answer(Resources& resources, const ProductKernel& kernel, const MatrixParts& parts,
                        const Matrix& matrix, int tile_size);

}  // namespace kamerton::gpu
