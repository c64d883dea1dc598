#pragma once

#include "hub/progress.h"

namespace kamerton::cli {

/// Shows progress on stderr: a line that is redrawn on a terminal, and a line now and then
/// elsewhere.
hub::ProgressCallback show_progress();

}  // namespace kamerton::cli
