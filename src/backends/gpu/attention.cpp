#include "backends/gpu/attention.h"

#include <algorithm>

namespace kamerton::gpu {
namespace {

int bits_of(WeightFormat format) {
  return format == WeightFormat::f16 ? 16 : format == WeightFormat::q8_0 ? 8 : 4;
}

int span_tokens_of(const AttentionOp& op) {
  return op.indexed() != nullptr ? op.indexed()->span_tokens : 0;
}

/// The most rows of a decode batch.
int most_decoded(const StageLimits& limits) {
  return std::min(max_decode_rows, limits.drafts ? limits.rows : limits.segments);
}

/// The heads in one work-group of `attend_lone`. Eight wide ones need more than the 32 KiB of local
/// memory that every device has, and pay only where they still leave enough work-groups.
int lone_queries_for(const Heads& heads, const Traits& device) {
  constexpr int many_heads = 64;
  constexpr std::size_t other_bytes = std::size_t{21} << 10U;
  const int group = heads.queries / heads.kv;
  const bool fit = sizeof(float) * (8 + 2) * heads.width + other_bytes <= device.local_bytes;
  return group > 4 && (heads.width <= 2 * group_lanes || (fit && group >= many_heads)) ? 8 : 4;
}

/// The queries in one work-group of `attend`. They take half of those 32 KiB, or most of it if
/// they are as wide as a latent.
int prompt_queries_for(const Heads& heads) {
  const int floats = heads.width > 4 * group_lanes ? 7000 : 4096;
  return std::min(32, floats / heads.width / 2 * 2);
}

class Attention final : public Operation {
 public:
  Attention(Resources& resources, const AttentionOp& op, const AttentionBuffers& buffers)
      : shape_(shape_of(op)),
        cross_(op.cross()),
        stores_keys_(op.stores_keys()),
        span_tokens_(span_tokens_of(op)),
        value_width_(buffers.value_width),
        group_(op.heads.queries / op.heads.kv),
        most_splits_(resources.settings().attention_splits),
        lone_queries_(lone_queries_for(op.heads, resources.context().traits())),
        prompt_queries_(prompt_queries_for(op.heads)),
        input_(buffers.input),
        output_(buffers.output),
        spans_(op.indexed() != nullptr ? resources.activation(op.indexed()->spans) : none_),
        keys_(*buffers.cache.front().buffer),
        values_(*buffers.cache.back().buffer),
        query_norm_(resources.upload(op.heads.query_norm)),
        key_norm_(resources.upload(op.heads.key_norm)),
        frequencies_(resources.upload(frequencies_and_axes(op.heads.rope))),
        sinks_(resources.upload(op.heads.sinks)),
        partials_(resources.scratch(Scratch::results, sizeof(float) * (value_width_ + 4) *
                                                          op.heads.queries * most_splits_ *
                                                          most_decoded(resources.limits()))) {
    // Either of two kernels may prepare a row's heads, and they must agree.
    Recipe recipe = heads_recipe(resources, op, value_width_, lone_queries_, "attention_lone.cl");
    prepare_ = resources.kernel(recipe, "prepare_heads");
    attend_lone_ = resources.kernel(recipe, "attend_lone");
    merge_ = resources.kernel(recipe, "merge_splits");
    if (op.indexed() != nullptr) {
      shape_.budget = resources.width(op.indexed()->spans);
    } else {
      recipe.macros["QUERIES"] = prompt_queries_;
      recipe.macros["SEES_MEDIA"] = flag(op.sees_media_both_ways());
      attend_prompt_ = resources.kernel({{"cache.cl", "attention.cl"}, recipe.macros}, "attend");
    }
  }

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override {
    const int first = cross_ ? batch.packed.memories().first : 0;
    const std::span<const Segment> attending = cross_ ? batch.host.memories : batch.host.segments;
    const bool decodes = batch.host.phase == Phase::decode;
    const bool all_lone = decodes || span_tokens_ > 0;
    int longest = 0;
    int lone_context = 0;
    for (const Segment& segment : attending) {
      longest = std::max(longest, segment.rows);
      if (all_lone || segment.rows == 1) {
        lone_context = std::max(lone_context, segment.position + segment.rows);
      }
    }
    const int segments = all_lone ? rows : static_cast<int>(attending.size());
    const int tiles = divide_up(group_, lone_queries_);
    // A tentative segment is listed as lone rows, and they need each other's keys in the cache.
    const bool fused = longest == 1 && (!stores_keys_ || (tiles == 1 && span_tokens_ == 0));

    if (!fused) {
      queue.launch(prepare_, {std::max(1, tiles), shape_.kv_heads, rows}, input_, keys_, values_,
                   batch.buffer, shape_, query_norm_, key_norm_, frequencies_);
    }
    if (shape_.heads == 0) {
      return;
    }
    if (longest > 1 && !all_lone) {
      queue.launch(attend_prompt_,
                   {divide_up(longest * group_, prompt_queries_), shape_.kv_heads, segments},
                   input_, keys_, values_, output_, batch.buffer, shape_, first, sinks_);
    }
    if (lone_context > 0) {
      // In a decode batch, a row's splits must not depend on how many others there are.
      const int allowed = decodes ? most_splits_ : std::max(1, most_splits_ / segments);
      const int splits = std::min(allowed, divide_up(most_seen(lone_context), int{split_slots}));
      queue.launch(attend_lone_, {tiles, shape_.kv_heads * splits, segments}, input_, keys_,
                   values_, output_, batch.buffer, shape_, first, sinks_, query_norm_, key_norm_,
                   frequencies_, spans_, partials_, splits, flag(fused));
      if (splits > 1) {
        queue.launch(merge_, {groups_for(shape_.heads * value_width_ / 4), segments}, input_,
                     output_, partials_, batch.buffer, shape_, first, sinks_, splits);
      }
    }
  }

 private:
  /// The most positions that a row sees in a context up to this long.
  [[nodiscard]] int most_seen(int context) const {
    const int limit = span_tokens_ > 0 ? (shape_.budget + 1) * span_tokens_ - 1 : shape_.window;
    return limit > 0 ? std::min(context, limit) : context;
  }

  AttentionShape shape_;
  bool cross_;
  bool stores_keys_;
  int span_tokens_;  ///< 0 unless the mask is indexed.
  int value_width_;
  int group_;
  int most_splits_;
  int lone_queries_;
  int prompt_queries_;
  Buffer none_;
  const Buffer& input_;
  const Buffer& output_;
  const Buffer& spans_;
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

AttentionShape shape_of(const AttentionOp& op) {
  return {.heads = op.heads.queries,
          .kv_heads = op.heads.kv,
          .gated = flag(op.heads.gated),
          .head_gates = flag(op.heads.head_gates),
          .input_width = static_cast<int>(op.input_width()),
          .window = op.window(),
          .bidirectional = flag(op.bidirectional() || op.cross() || op.sees_block()),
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

std::vector<float> frequencies_and_axes(const Rope& rope) {
  std::vector<float> values = rope.frequencies;
  values.insert(values.end(), rope.axes.begin(), rope.axes.end());
  return values;
}

Recipe heads_recipe(const Resources& resources, const AttentionOp& op, int value_width, int queries,
                    std::string_view file) {
  const auto [keys, values] = resources.cache_formats();
  return {.files = {"cache.cl", "heads.cl", file},
          .macros = {{"HEAD_WIDTH", op.heads.width},
                     {"VALUE_WIDTH", value_width},
                     {"KEY_BITS", bits_of(keys)},
                     {"VALUE_BITS", bits_of(value_width < op.heads.width ? keys : values)},
                     {"CROSS", flag(op.cross())},
                     {"STORES", flag(op.stores_keys())},
                     {"ROPE_AXES", flag(!op.heads.rope.axes.empty())},
                     {"SPAN_TOKENS", span_tokens_of(op)},
                     {"QUERIES", queries}},
          .strict = true};
}

std::unique_ptr<Operation> make_attention(Resources& resources, const AttentionOp& op,
                                          const AttentionBuffers& buffers) {
  return std::make_unique<Attention>(resources, op, buffers);
}

std::unique_ptr<Operation> prepare(const Workshop& shop, const AttentionOp& op) {
  Resources& resources = shop.resources;
  return make_attention(
      resources, op,
      {resources.activation(op.input),
       resources.activation(op.stores_only() ? op.input : op.output), shop.cache, op.heads.width});
}

}  // namespace kamerton::gpu
