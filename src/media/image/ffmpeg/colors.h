#pragma once

#include "media/image.h"

struct AVFrame;

namespace kamerton::image {

/// Takes any layout that the JPEG, PNG, WebP and GIF decoders give. The arithmetic is that of the
/// formats' usual readers, through which models saw their training data: chroma is interpolated
/// from its two nearest samples each way, and a 16-bit sample keeps its high byte.
Image to_opaque_rgb(const AVFrame& frame);

}  // namespace kamerton::image
