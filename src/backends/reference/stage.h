#pragma once

#include <memory>

#include "backends/backend.h"

namespace kamerton::reference {

std::unique_ptr<Stage> make_stage(const Program& program, OpRange ops, const StageOptions& options,
                                  int threads);

}  // namespace kamerton::reference
