#include "backends/cuda/throttling/ptx.h"

// Its pages are read from the disk only for a throttled card.
asm(".pushsection .rodata\n"
    ".globl kamerton_ptx\n"
    ".hidden kamerton_ptx\n"
    "kamerton_ptx:\n"
    ".incbin \"kernels.ptx\"\n"
    ".byte 0\n"
    ".popsection");
extern "C" const char kamerton_ptx[];

namespace kamerton::cuda {

std::string_view embedded_ptx() {
  return static_cast<const char*>(kamerton_ptx);
}

}  // namespace kamerton::cuda
