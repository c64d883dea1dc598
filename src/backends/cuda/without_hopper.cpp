// Takes the place of the sm_90a kernels in a build for other cards. With no shapes on offer, the
// settings never choose them.

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/latent.h"
#include "backends/cuda/kernels/probe.h"
#include "backends/cuda/kernels/product.h"
#include "base/error.h"

namespace kamerton::cuda {
namespace {

[[noreturn]] void unavailable() {
  throw InternalError("this build has no wgmma kernels");
}

}  // namespace

std::span<const BlockShape> wgmma_shapes(bool /*coded*/) {
  return {};
}

void multiply_wgmma(Stream& /*stream*/, const Hardware& /*hardware*/, BlockShape /*shape*/,
                    int /*splits*/, const Operand& /*operand*/, const Product& /*product*/) {
  unavailable();
}

void attend_prompts_wgmma(Stream& /*stream*/, const AttentionLayer& /*layer*/,
                          const DeviceBatch& /*batch*/, const std::byte* /*queries*/) {
  unavailable();
}

void attend_latent_prompts_wgmma(Stream& /*stream*/, const LatentLayer& /*layer*/,
                                 const DeviceBatch& /*batch*/, std::byte* /*rows*/) {
  unavailable();
}

double probe_wgmma(Stream& /*stream*/, const Hardware& /*hardware*/, std::byte* /*sink*/) {
  unavailable();
}

}  // namespace kamerton::cuda
