#pragma once

#include <string_view>

#include "media/image.h"
#include "media/image/container.h"

/// What the FFmpeg module of speech/audio/module.h exports for images.
#pragma GCC visibility push(default)
extern "C" {

/// Sets `image` to the frame, over white. Throws ArgumentError, which calls it `name`, unless it
/// decodes without a fault and has the size that it states.
void kamerton_module_decode_frame(const kamerton::image::CodedFrame& frame, std::string_view name,
                                  kamerton::Image& image);
}
#pragma GCC visibility pop
