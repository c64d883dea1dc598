#pragma once

#include "cli/flags.h"

/// The subcommands. Each takes the words after its name, and reports failure by throwing.
namespace kamerton::cli {

void bench_command(Arguments arguments);
void devices_command(Arguments arguments);

}  // namespace kamerton::cli
