// LatentAttention, in its absorbed form. Each head's query is multiplied into the latents' space,
// all heads attend to the cache as one KV head, and each result is multiplied out again.

#include <memory>
#include <optional>

#include "backends/gpu/attention.h"
#include "backends/gpu/product.h"

namespace kamerton::gpu {
namespace {

/// What the absorbed queries do: they read a cache that has been written, and are already rotated.
AttentionOp absorbed_form(const LatentAttentionOp& op) {
  return {.heads = {.queries = op.heads(),
                    .kv = 1,
                    .width = op.rank() + op.rope_width(),
                    .scale = op.scale,
                    .growth = op.growth},
          .cache = {.borrowed = true}};
}

AttentionShape preparation_of(const LatentAttentionOp& op) {
  AttentionOp form = absorbed_form(op);
  form.heads.key_norm = op.norm;
  form.heads.rope = op.rope;
  return shape_of(form);
}

/// Everything that follows the cache's write.
class Reader {
 public:
  Reader(const Workshop& shop, const LatentAttentionOp& op)
      : query_width_(op.plain_width() + op.rope_width()),
        queries_(shop.resources.activation(op.queries)),
        absorbed_(for_each_head(shop, op, Scratch::hidden, op.rank() + op.rope_width())),
        attended_(for_each_head(shop, op, Scratch::reduced, op.rank())),
        output_(shop.resources.activation(op.output)),
        absorb_(shop.resources, shop.matrices, {.projections = {{op.key_up}}}, shop.most_rows),
        attend_(make_attention(shop.resources, absorbed_form(op),
                               {absorbed_, attended_, shop.cache, op.rank()})),
        expand_(shop.resources, shop.matrices, {.projections = {{op.value_up}}}, shop.most_rows) {
    absorb_.apply_to_heads(op.heads(), query_width_, op.rank() + op.rope_width());
    expand_.apply_to_heads(op.heads(), op.rank(), op.value_width());
  }

  [[nodiscard]] int query_width() const { return query_width_; }
  [[nodiscard]] const Buffer& queries() const { return queries_; }
  [[nodiscard]] const Buffer& absorbed() const { return absorbed_; }

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const {
    absorb_.enqueue(queue, queries_, absorbed_, rows, batch.host.phase);
    attend_->enqueue(queue, batch, rows);
    expand_.enqueue(queue, attended_, output_, rows, batch.host.phase);
  }

 private:
  static const Buffer& for_each_head(const Workshop& shop, const LatentAttentionOp& op,
                                     Scratch which, int floats) {
    return shop.resources.scratch(which, sizeof(float) * floats * op.heads() * shop.most_rows);
  }

  int query_width_;
  const Buffer& queries_;
  const Buffer& absorbed_;
  const Buffer& attended_;
  const Buffer& output_;
  Products absorb_;
  std::unique_ptr<Operation> attend_;
  Products expand_;
};

class LatentAttention final : public Operation {
 public:
  LatentAttention(const Workshop& shop, const LatentAttentionOp& op)
      : shape_(preparation_of(op)),
        prepare_(shop.resources.kernel(
            heads_recipe(shop.resources, absorbed_form(op), op.rank(), 1, {"latent.cl"}),
            "prepare_latents")),
        latents_(shop.resources.activation(op.latents)),
        keys_(*shop.cache.front().buffer),
        norm_(shop.resources.upload(op.norm.weight)),
        frequencies_(shop.resources.upload(op.rope.frequencies)) {
    if (!op.stores_only) {
      reader_.emplace(shop, op);
    }
  }

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    queue.launch(prepare_, {rows}, reader_ ? reader_->queries() : none_, latents_,
                 reader_ ? reader_->absorbed() : none_, keys_, batch.buffer, shape_, norm_,
                 frequencies_, reader_ ? reader_->query_width() : 0);
    if (reader_) {
      reader_->enqueue(queue, batch, rows);
    }
  }

 private:
  AttentionShape shape_;
  Kernel prepare_;
  Buffer none_;
  const Buffer& latents_;
  const Buffer& keys_;
  const Buffer& norm_;
  const Buffer& frequencies_;
  std::optional<Reader> reader_;
};

}  // namespace

std::unique_ptr<Operation> prepare(const Workshop& shop, const LatentAttentionOp& op) {
  return std::make_unique<LatentAttention>(shop, op);
}

}  // namespace kamerton::gpu
