#include <algorithm>

#include "backends/opencl/operation.h"

namespace kamerton::opencl {
namespace {

/// What a work-group's queries may take of the 32 KiB of local memory that every device has.
constexpr int query_floats = 4096;

/// Either of two kernels may prepare a row's heads, and they must agree.
const Recipe lone_recipe{.files = {"cache.cl", "heads.cl", "attention_lone.cl"}, .strict = true};
const Recipe prompt_recipe{.files = {"cache.cl", "attention.cl"}};

AttentionShape shape_of(const AttentionOp& op) {
  return {.heads = op.heads.queries,
          .kv_heads = op.heads.kv,
          .gated = flag(op.heads.gated),
          .head_gates = flag(op.heads.head_gates),
          .input_width = static_cast<int>(op.input_width()),
          .window = op.window(),
          .bidirectional = flag(!std::holds_alternative<CausalMask>(op.mask)),
          .reach = op.reach(),
          .rope_pairs = static_cast<int>(op.heads.rope.frequencies.size()),
          .rope_adjacent = flag(op.heads.rope.pairing == RopePairing::adjacent),
          .rope_magnitude = op.heads.rope.magnitude,
          .rope_offset = op.heads.rope.offset,
          .query_epsilon = op.heads.query_norm ? op.heads.query_norm->epsilon : 0,
          .key_epsilon = op.heads.key_norm ? op.heads.key_norm->epsilon : 0,
          .normalizes_values = flag(op.heads.value_epsilon.has_value()),
          .value_epsilon = op.heads.value_epsilon.value_or(0),
          .scale = op.heads.scale,
          .growth_rate = op.heads.growth.rate,
          .growth_period = op.heads.growth.period};
}

int bits_of(WeightFormat format) {
  return format == WeightFormat::f16 ? 16 : format == WeightFormat::q8_0 ? 8 : 4;
}

/// The most rows of a decode batch.
int most_decoded(const StageLimits& limits) {
  return std::min(max_decode_rows, limits.drafts ? limits.rows : limits.segments);
}

class Attention final : public Operation {
 public:
  Attention(Resources& resources, std::span<const Slots> cache, const AttentionOp& op)
      : shape_(shape_of(op)),
        cross_(op.cross()),
        stores_keys_(op.stores_keys()),
        head_width_(op.heads.width),
        group_(op.heads.queries / op.heads.kv),
        most_splits_(resources.settings().attention_splits),
        lone_queries_(group_ <= 4 || op.heads.width > 2 * group_lanes ? 4 : 8),
        prompt_queries_(std::min(32, query_floats / op.heads.width / 2 * 2)),
        input_(resources.activation(op.input)),
        output_(resources.activation(op.stores_only() ? op.input : op.output)),
        keys_(*cache.front().buffer),
        values_(*cache.back().buffer),
        query_norm_(resources.upload(op.heads.query_norm)),
        key_norm_(resources.upload(op.heads.key_norm)),
        frequencies_(resources.upload(op.heads.rope.frequencies)),
        sinks_(resources.upload(op.heads.sinks)),
        partials_(resources.scratch(Scratch::results, sizeof(float) * (op.heads.width + 4) *
                                                          op.heads.queries * most_splits_ *
                                                          most_decoded(resources.limits()))),
        prepare_(create_kernel(resources, lone_recipe, lone_queries_, "prepare_heads")),
        attend_lone_(create_kernel(resources, lone_recipe, lone_queries_, "attend_lone")),
        merge_(create_kernel(resources, lone_recipe, lone_queries_, "merge_splits")),
        attend_prompt_(create_kernel(resources, prompt_recipe, prompt_queries_, "attend")) {}

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    const int first = cross_ ? batch.packed.memories().first : 0;
    const std::span<const Segment> attending = cross_ ? batch.host.memories : batch.host.segments;
    const bool decodes = batch.host.phase == Phase::decode;
    int longest = 0;
    int lone_context = 0;
    for (const Segment& segment : attending) {
      longest = std::max(longest, segment.rows);
      if (decodes || segment.rows == 1) {
        lone_context = std::max(lone_context, segment.position + segment.rows);
      }
    }
    // A tentative segment is listed as lone rows, and they need each other's keys in the cache.
    const int segments = decodes ? rows : static_cast<int>(attending.size());
    const int tiles = divide_up(group_, lone_queries_);
    const bool fused = longest == 1 && tiles == 1;

    if (!fused) {
      queue.launch(prepare_, {std::max(1, tiles), shape_.kv_heads, rows}, input_, keys_, values_,
                   batch.buffer, shape_, query_norm_, key_norm_, frequencies_);
    }
    if (shape_.heads == 0) {
      return;
    }
    if (longest > 1 && !decodes) {
      queue.launch(attend_prompt_,
                   {divide_up(longest * group_, prompt_queries_), shape_.kv_heads, segments},
                   input_, keys_, values_, output_, batch.buffer, shape_, first, sinks_);
    }
    if (lone_context > 0) {
      const int seen = shape_.window > 0 ? std::min(lone_context, shape_.window) : lone_context;
      // In a decode batch, a row's splits must not depend on how many others there are.
      const int allowed = decodes ? most_splits_ : std::max(1, most_splits_ / segments);
      const int splits = std::min(allowed, divide_up(seen, int{split_slots}));
      queue.launch(attend_lone_, {tiles, shape_.kv_heads * splits, segments}, input_, keys_,
                   values_, output_, batch.buffer, shape_, first, sinks_, query_norm_, key_norm_,
                   frequencies_, partials_, splits, flag(fused));
      if (splits > 1) {
        queue.launch(merge_, {groups_for(shape_.heads * head_width_ / 4), segments}, input_,
                     output_, partials_, batch.buffer, shape_, first, sinks_, splits);
      }
    }
  }

 private:
  Kernel create_kernel(const Resources& resources, Recipe recipe, int queries,
                       const char* name) const {
    recipe.macros = {{"HEAD_WIDTH", head_width_},
                     {"KEY_BITS", bits_of(resources.cache_formats().keys)},
                     {"VALUE_BITS", bits_of(resources.cache_formats().values)},
                     {"CROSS", flag(cross_)},
                     {"STORES", flag(stores_keys_)},
                     {"QUERIES", queries}};
    return resources.kernel(recipe, name);
  }

  AttentionShape shape_;
  bool cross_;
  bool stores_keys_;
  int head_width_;
  int group_;
  int most_splits_;
  int lone_queries_;
  int prompt_queries_;
  const Buffer& input_;
  const Buffer& output_;
  const Buffer& keys_;
  const Buffer& values_;
  const Buffer& query_norm_;
  const Buffer& key_norm_;
  const Buffer& frequencies_;
  const Buffer& sinks_;
  const Buffer& partials_;
  Kernel prepare_;
  Kernel attend_lone_;
  Kernel merge_;
  Kernel attend_prompt_;
};

}  // namespace

std::unique_ptr<Operation> prepare(const Workshop& shop, const AttentionOp& op) {
  return std::make_unique<Attention>(shop.resources, shop.cache, op);
}

}  // namespace kamerton::opencl
