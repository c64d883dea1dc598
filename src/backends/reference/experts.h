#pragma once

#include <optional>

#include "backends/reference/numerics.h"

namespace kamerton::reference {

void route(const RouteOp& op, Rows input, Rows output, int threads);
void experts(const ExpertsOp& op, Rows residual, Rows routes, std::optional<Rows> shared,
             Rows output, int threads);

}  // namespace kamerton::reference
