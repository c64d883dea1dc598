#include <algorithm>

#include "backends/opencl/operation.h"
#include "base/error.h"

namespace kamerton::opencl {
namespace {

/// What a work-group's queries may take of the 32 KiB of local memory that every device has.
constexpr int query_floats = 4096;
/// Fewer are not worth the launch that merges the splits.
constexpr int pages_per_split = 2;

const std::vector<std::string_view> lone_files{"heads.cl", "attention_lone.cl"};

AttentionShape shape_of(const AttentionOp& op) {
  if (op.head_width % 4 != 0 || op.head_width > 4 * group_lanes) {
    throw UnsupportedError(
        "OpenCL needs heads whose width is a multiple of 4 up to {}, and this model's is {}; use "
        "-dev CPU",
        4 * group_lanes, op.head_width);
  }
  return {.heads = op.heads,
          .kv_heads = op.kv_heads,
          .gated = flag(op.gated),
          .window = op.window,
          .bidirectional = flag(op.bidirectional || op.role == AttentionRole::cross),
          .rope_pairs = static_cast<int>(op.rope.frequencies.size()),
          .rope_adjacent = flag(op.rope.pairing == RopePairing::adjacent),
          .rope_magnitude = op.rope.magnitude,
          .query_epsilon = op.query_norm ? op.query_norm->epsilon : 0,
          .key_epsilon = op.key_norm ? op.key_norm->epsilon : 0,
          .scale = op.scale};
}

int bits_of(WeightFormat format) {
  return format == WeightFormat::f16 ? 16 : format == WeightFormat::q8_0 ? 8 : 4;
}

class Attention final : public Operation {
 public:
  Attention(Resources& resources, const AttentionOp& op)
      : shape_(shape_of(op)),
        cross_(op.role == AttentionRole::cross),
        head_width_(op.head_width),
        group_(op.heads / op.kv_heads),
        most_splits_(resources.settings().attention_splits),
        lone_queries_(group_ <= 4 || op.head_width > 2 * group_lanes ? 4 : 8),
        prompt_queries_(std::min(32, query_floats / op.head_width / 2 * 2)),
        input_(resources.activation(op.input)),
        output_(resources.activation(op.role == AttentionRole::store ? op.input : op.output)),
        keys_(resources.add_pages(op, &CacheFormats::keys)),
        values_(resources.add_pages(op, &CacheFormats::values)),
        query_norm_(resources.upload(op.query_norm)),
        key_norm_(resources.upload(op.key_norm)),
        frequencies_(resources.upload(op.rope.frequencies)),
        partials_(resources.scratch(Scratch::results,
                                    sizeof(float) * (op.head_width + 4) * op.heads * most_splits_)),
        prepare_(create_kernel(resources, lone_files, lone_queries_, "prepare_heads")),
        attend_lone_(create_kernel(resources, lone_files, lone_queries_, "attend_lone")),
        merge_(create_kernel(resources, lone_files, lone_queries_, "merge_splits")),
        attend_prompt_(create_kernel(resources, {"attention.cl"}, prompt_queries_, "attend")) {}

  void enqueue(Queue& queue, const Step& step, int rows) const override {
    // On the device, the memories follow the segments.
    const int first = cross_ ? static_cast<int>(step.batch.segments.size()) : 0;
    const std::span<const Segment> attending = cross_ ? step.batch.memories : step.batch.segments;
    int longest = 0;
    int lone_context = 0;
    for (const Segment& segment : attending) {
      longest = std::max(longest, segment.rows);
      lone_context = std::max(lone_context, segment.rows == 1 ? segment.position + 1 : 0);
    }
    const auto segments = static_cast<int>(attending.size());
    const int tiles = divide_up(group_, lone_queries_);
    const bool fused = longest == 1 && tiles == 1;

    if (!fused) {
      queue.launch(prepare_, {std::max(1, tiles), shape_.kv_heads, rows}, input_, keys_, values_,
                   step.buffer, shape_, query_norm_, key_norm_, frequencies_);
    }
    if (shape_.heads == 0) {
      return;
    }
    if (longest > 1) {
      queue.launch(attend_prompt_,
                   {divide_up(longest * group_, prompt_queries_), shape_.kv_heads, segments},
                   input_, keys_, values_, output_, step.buffer, shape_, first);
    }
    if (lone_context > 0) {
      const int seen = shape_.window > 0 ? std::min(lone_context, shape_.window) : lone_context;
      const int splits = std::max(
          1, std::min(most_splits_ / segments, divide_up(seen, pages_per_split * page_tokens)));
      queue.launch(attend_lone_, {tiles, shape_.kv_heads * splits, segments}, input_, keys_,
                   values_, output_, step.buffer, shape_, first, query_norm_, key_norm_,
                   frequencies_, partials_, splits, flag(fused));
      if (splits > 1) {
        queue.launch(merge_, {groups_for(shape_.heads * head_width_ / 4), segments}, input_,
                     output_, partials_, step.buffer, shape_, first, splits);
      }
    }
  }

 private:
  Kernel create_kernel(const Resources& resources, std::vector<std::string_view> files, int queries,
                       const char* name) const {
    files.insert(files.begin(), "cache.cl");
    return resources.kernel({std::move(files),
                             {{"HEAD_WIDTH", head_width_},
                              {"KEY_BITS", bits_of(resources.cache_formats().keys)},
                              {"VALUE_BITS", bits_of(resources.cache_formats().values)},
                              {"CROSS", flag(cross_)},
                              {"QUERIES", queries}}},
                            name);
  }

  AttentionShape shape_;
  bool cross_;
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
  const Buffer& partials_;
  Kernel prepare_;
  Kernel attend_lone_;
  Kernel merge_;
  Kernel attend_prompt_;
};

}  // namespace

std::unique_ptr<Operation> prepare(const Workshop& shop, const AttentionOp& op) {
  return std::make_unique<Attention>(shop.resources, op);
}

}  // namespace kamerton::opencl
