#pragma once

#include "cli/flags.h"

/// The subcommands. Each takes the words after its name, and reports failure by throwing.
namespace kamerton::cli {

void bench_command(Arguments arguments);
void cache_command(Arguments arguments);
void convert_command(Arguments arguments);
void devices_command(Arguments arguments);
void doctor_command(Arguments arguments);
void inspect_command(Arguments arguments);
void list_command(Arguments arguments);
void perplexity_command(Arguments arguments);
void pull_command(Arguments arguments);
void rm_command(Arguments arguments);
void run_command(Arguments arguments);
void serve_command(Arguments arguments);
void speak_command(Arguments arguments);
void tokenize_command(Arguments arguments);
void transcribe_command(Arguments arguments);
void tune_command(Arguments arguments);

// whisper.cpp's programs, whose flags and defaults differ from those of the commands above.
void whisper_bench_command(Arguments arguments);
void whisper_cli_command(Arguments arguments);
void whisper_server_command(Arguments arguments);

}  // namespace kamerton::cli
