// The ops of kernels/streams.cl: Mix and Spread.

#include <variant>

#include "backends/gpu/operation.h"
#include "base/overloaded.h"

namespace kamerton::gpu {
namespace {

class Mix final : public Operation {
 public:
  Mix(Resources& resources, const MixOp& op)
      : streams_(op.streams),
        width_(resources.width(op.output)),
        kernel_(resources.kernel({{"streams.cl"}}, "mix_streams")),
        input_(resources.activation(op.input)),
        gates_(resources.activation(op.gates)),
        output_(resources.activation(op.output)) {}

  void enqueue(Queue& queue, const DeviceBatch& /*batch*/, int rows) const override {
    queue.launch(kernel_, {groups_for(width_), rows}, input_, gates_, output_, width_, streams_);
  }

 private:
  int streams_;
  int width_;
  Kernel kernel_;
  const Buffer& input_;
  const Buffer& gates_;
  const Buffer& output_;
};

/// A kind of shares, and the two sides of their dot products.
struct ShareSources {
  ShareKind kind;
  const Buffer* left;
  const Buffer* right;
};

ShareSources sources_of(Resources& resources, const SpreadOp& op) {
  const auto equal = [&](EqualShares) {
    const Buffer& unread = resources.activation(op.input);
    return ShareSources{shares_equal, &unread, &unread};
  };
  const auto learned = [&](const LearnedShares& shares) {
    return ShareSources{shares_learned, &resources.activation(shares.source),
                        &resources.upload(shares.weights)};
  };
  const auto matched = [&](MatchedShares shares) {
    return ShareSources{shares_matched, &resources.activation(shares.keys),
                        &resources.activation(shares.queries)};
  };
  return std::visit(Overloaded{equal, learned, matched}, op.shares);
}

class Spread final : public Operation {
 public:
  Spread(Resources& resources, const SpreadOp& op)
      : streams_(op.streams),
        sources_(sources_of(resources, op)),
        shape_{.width = resources.width(op.input),
               .shares = sources_.kind,
               .least_match = MatchedShares::least,
               .accumulates = flag(op.accumulates)},
        kernel_(resources.kernel({{"streams.cl"}}, "spread_streams")),
        input_(resources.activation(op.input)),
        output_(resources.activation(op.output)) {}

  void enqueue(Queue& queue, const DeviceBatch& /*batch*/, int rows) const override {
    queue.launch(kernel_, {streams_, rows}, input_, *sources_.left, *sources_.right, output_,
                 shape_);
  }

 private:
  int streams_;
  ShareSources sources_;
  SpreadShape shape_;
  Kernel kernel_;
  const Buffer& input_;
  const Buffer& output_;
};

}  // namespace

std::unique_ptr<Operation> prepare(const Workshop& shop, const MixOp& op) {
  return std::make_unique<Mix>(shop.resources, op);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const SpreadOp& op) {
  return std::make_unique<Spread>(shop.resources, op);
}

}  // namespace kamerton::gpu
