#include "backends/xdna/npu.h"

#include <mutex>
#include <utility>

#include "backends/xdna/known_answer.h"
#include "backends/xdna/multiplier.h"
#include "base/error.h"

namespace kamerton::xdna {
namespace {

class Npu final : public MatrixOffload {
 public:
  explicit Npu(Design design) : design_(std::move(design)) { check_known_answer(design_, kernel_); }

  [[nodiscard]] const OffloadInfo& info() const override { return info_; }

  [[nodiscard]] std::uint64_t bytes_for(Matrices matrices) const override {
    return TiledWeights::bytes_for(design_, matrices);
  }

  [[nodiscard]] std::unique_ptr<OffloadedProduct> load(Matrices matrices, int threads) override {
    return std::make_unique<Product>(*this, TiledWeights(design_, kernel_, matrices, threads));
  }

 private:
  class Product final : public OffloadedProduct {
   public:
    Product(Npu& npu, TiledWeights weights) : npu_(npu), weights_(std::move(weights)) {}

    void multiply(std::span<const float> input, std::span<float> output) override {
      const std::scoped_lock lock(npu_.mutex_);
      if (std::exchange(npu_.unfinished_, true)) {
        throw DeviceError("the NPU has already failed");
      }
      npu_.multiplier_.multiply(weights_, input, output);
      npu_.unfinished_ = false;
    }

   private:
    Npu& npu_;
    TiledWeights weights_;
  };

  Design design_;
  Kernel kernel_{design_};
  Multiplier multiplier_{design_, kernel_};
  OffloadInfo info_{.fingerprint = fmt::format("XRT {}, {}, {} instructions", xrt_version(),
                                               design_.describe(), design_.instructions.size()),
                    .tile_tokens = design_.tokens,
                    .budget = design_.budget};
  std::mutex mutex_;
  bool unfinished_ = false;  ///< It stays set if a product fails.
};

}  // namespace

std::unique_ptr<MatrixOffload> open_npu(const Design& design) {
  return std::make_unique<Npu>(design);
}

}  // namespace kamerton::xdna
