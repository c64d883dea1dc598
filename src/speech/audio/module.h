#pragma once

#include <memory>

#include "speech/audio/input.h"
#include "speech/sample_source.h"

/// FFmpeg's libraries are large and slow to load, so they are linked into a module,
/// lib/kamerton/libkamerton_ffmpeg.so, which is opened only for a recording or an image. It exports
/// this function, that of media/image/module.h, and backends/module.h's `kamerton_module_build_id`.
#pragma GCC visibility push(default)
extern "C" {

/// Sets `samples` to the sound of `input`. Throws FileError unless there is some. Their `read`
/// throws FileError in place of its last 0 if part of the sound is missing.
void kamerton_module_open_audio(kamerton::speech::AudioInput input,
                                std::unique_ptr<kamerton::speech::SampleSource>& samples);
}
#pragma GCC visibility pop
