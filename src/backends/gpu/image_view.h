#pragma once

#include <cstdint>

#include "backends/gpu/context.h"

namespace kamerton::gpu {

/// An image of a buffer that does not exist yet when a kernel is built, as scratch does not.
class ImageView {
 public:
  explicit ImageView(Context& context) : context_(&context) {}

  /// It is created anew only for another buffer.
  const Image& of(const Buffer& buffer) {
    if (buffer.serial() != serial_) {
      image_ = context_->create_image(buffer);
      serial_ = buffer.serial();
    }
    return image_;
  }

 private:
  Context* context_;
  std::uint64_t serial_ = 0;
  Image image_;
};

}  // namespace kamerton::gpu
