#include <algorithm>

#include "backends/gpu/operation.h"

namespace kamerton::gpu {
namespace {

class Hadamard final : public Operation {
 public:
  Hadamard(Resources& resources, const HadamardOp& op)
      : width_(resources.width(op.input)),
        groups_(divide_up(width_, std::max<int>(op.block, group_lanes))),
        epsilon_(op.norm ? op.norm->epsilon : 0),
        kernel_(resources.kernel({{"hadamard.cl"}, {{"BLOCK", op.block}}}, "hadamard")),
        input_(resources.activation(op.input)),
        output_(resources.activation(op.output)),
        norm_(resources.upload(op.norm)),
        sources_(resources.upload(std::as_bytes(std::span(op.sources)))),
        before_(resources.upload(op.before)),
        after_(resources.upload(op.after)) {}

  void enqueue(Queue& queue, const DeviceBatch& /*batch*/, int rows) const override {
    queue.launch(kernel_, {groups_, rows}, input_, output_, norm_, sources_, before_, after_,
                 width_, epsilon_);
  }

 private:
  int width_;
  int groups_;
  float epsilon_;
  Kernel kernel_;
  const Buffer& input_;
  const Buffer& output_;
  const Buffer& norm_;
  const Buffer& sources_;
  const Buffer& before_;
  const Buffer& after_;
};

}  // namespace

std::unique_ptr<Operation> prepare(const Workshop& shop, const HadamardOp& op) {
  return std::make_unique<Hadamard>(shop.resources, op);
}

}  // namespace kamerton::gpu
