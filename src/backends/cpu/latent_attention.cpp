#include "backends/cpu/latent_attention.h"

#include <algorithm>

#include "backends/cpu/attention.h"
#include "backends/cpu/stack.h"

namespace kamerton::cpu {
namespace {

/// Normalises and rotates each row's latents, and stores them.
class LatentStore final : public Operation {
 public:
  LatentStore(const LatentAttentionOp& op, const Settings& settings, KvCache& cache, int layer,
              Rotations& rotations)
      : op_(op), kernels_(settings.kernels), cache_(cache), layer_(layer), rotations_(rotations) {}

  void run(const Context& context) override {
    rotations_.update(context);
    const Rows latents = context.activations[op_.latents];
    with_threads_for(context, latents.width).for_each(context.rows, [&](int row, std::byte*) {
      const Segment& segment = context.batch.segment_of(row);
      float* entry = latents[row];
      kernels_.normalize(entry, op_.norm.weight.data(), op_.norm.epsilon, op_.rank(), entry);
      rotations_.rotate(row, entry + op_.rank());
      cache_.write_row(
          kernels_, KvCache::slot_of(layer_, segment, segment.position + row - segment.first_row),
          std::span(entry, latents.width));
    });
  }

 private:
  const LatentAttentionOp& op_;
  const Kernels& kernels_;
  KvCache& cache_;
  int layer_;
  Rotations& rotations_;
};

/// The absorbed form. Each head's query is multiplied by its `key_up`, which makes it as wide as an
/// entry of the cache. All the heads then attend as one group, so a page is read once, as both keys
/// and values. Each head's mixture of latents replaces its query, and `value_up` multiplies that.
class LatentAttentionOperation final : public Operation {
 public:
  LatentAttentionOperation(const LatentAttentionOp& op, const Settings& settings,
                           PackedWeights& weights, KvCache& cache, int layer, Rotations& rotations)
      : op_(op),
        settings_(settings),
        rotations_(rotations),
        store_(op, settings, cache, layer, rotations),
        key_up_(op.key_up, {}, settings, weights),
        value_up_(op.value_up, {}, settings, weights),
        absorbed_op_{.heads = {.queries = op.heads(),
                               .kv = 1,
                               .width = op.rank() + op.rope_width(),
                               .scale = op.scale,
                               .growth = op.growth},
                     .cache = {.borrowed = true}},
        no_rotations_(absorbed_op_.heads.rope, 0),
        attention_(make_attention(absorbed_op_, settings, cache, layer, no_rotations_, op.rank())) {
    // The attention's scratch comes first, where it expects it.
    shared().add<std::byte>(attention_->shared_scratch_bytes());
    per_thread().add<std::byte>(attention_->thread_scratch_bytes());
    absorbed_ = shared().add<float>(settings.limits.rows * absorbed_op_.input_width());
    inputs_ = per_thread().add<std::byte>(head_tokens *
                                          std::max(key_up_.input_bytes(), value_up_.input_bytes()));
    sums_ = per_thread().add<float>(Stack::sum_floats(head_tokens));
    kernel_scratch_ = per_thread().add<std::byte>(product_scratch_bytes);
  }

  void run(const Context& context) override {
    store_.run(context);
    const Rows absorbed{absorbed_.in(context.shared_scratch),
                        static_cast<int>(absorbed_op_.input_width())};
    const Rows queries = context.activations[op_.queries];
    for_each_group(context, [&](const Group& group, std::byte* scratch) {
      multiply(key_up_, group, queries, absorbed, scratch);
      for (int row = group.first_slot; row < group.first_slot + group.slots; ++row) {
        float* rotated = head_of(absorbed, row, group.matrix) + op_.rank();
        std::copy_n(head_of(queries, row, group.matrix) + op_.plain_width(), op_.rope_width(),
                    rotated);
        rotations_.rotate(row, rotated);
      }
    });
    Context attending = context;
    attending.activations = {&absorbed, 1};
    attention_->run(attending);
    for_each_group(context, [&](const Group& group, std::byte* scratch) {
      multiply(value_up_, group, absorbed, context.activations[op_.output], scratch);
    });
  }

 private:
  /// The most rows of one head that a task multiplies.
  static constexpr int head_tokens = 3 * token_padding;

  void for_each_group(const Context& context, const auto& function) const {
    const int ranges = divide_up(context.rows, head_tokens);
    context.for_each(op_.heads() * ranges, [&](int task, std::byte* scratch) {
      const int first = task % ranges * head_tokens;
      function(Group{task / ranges, first, std::min(context.rows - first, +head_tokens)}, scratch);
    });
  }

  [[nodiscard]] float* head_of(Rows rows, int row, int head) const {
    return Rows{rows[row], rows.width / op_.heads()}[head];
  }

  /// From the start of a head of the input to the start of that head of the output.
  void multiply(const Stack& stack, const Group& group, Rows input, Rows output,
                std::byte* scratch) const {
    for (int row = group.first_slot; row < group.first_slot + group.slots; ++row) {
      stack.prepare(head_of(input, row, group.matrix), group, row, inputs_.in(scratch));
    }
    for (int band = 0; band < stack.bands(); ++band) {
      const Stack::BandRows rows = stack.rows_in(group.matrix, band);
      if (rows.count <= 0) {
        return;
      }
      stack.multiply(group, band, inputs_.in(scratch),
                     {.tokens = group.slots,
                      .sums = sums_.in(scratch),
                      .scratch = kernel_scratch_.in(scratch),
                      .prefetch_bytes = settings_.prefetch_bytes});
      settings_.kernels.finish(
          {.tokens = group.slots,
           .rows = rows.count,
           .sums = {sums_.in(scratch) + rows.skipped},
           .output = head_of(output, group.first_slot, group.matrix) + rows.first,
           .output_stride = static_cast<std::size_t>(output.width)});
    }
  }

  const LatentAttentionOp& op_;
  const Settings& settings_;
  const Rotations& rotations_;
  LatentStore store_;
  Stack key_up_;
  Stack value_up_;
  AttentionOp absorbed_op_;  ///< On one activation, `absorbed_`.
  Rotations no_rotations_;
  std::unique_ptr<Operation> attention_;
  ScratchArray<float> absorbed_;
  ScratchArray<std::byte> inputs_;
  ScratchArray<float> sums_;
  ScratchArray<std::byte> kernel_scratch_;
};

}  // namespace

std::unique_ptr<Operation> make_latent_attention(const LatentAttentionOp& op,
                                                 const Settings& settings, PackedWeights& weights,
                                                 KvCache& cache, int layer, Rotations& rotations) {
  if (op.stores_only) {
    return std::make_unique<LatentStore>(op, settings, cache, layer, rotations);
  }
  return std::make_unique<LatentAttentionOperation>(op, settings, weights, cache, layer, rotations);
}

}  // namespace kamerton::cpu
