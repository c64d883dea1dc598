#include "backends/gpu/attention_check.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace kamerton::gpu {
namespace {

/// Against the size of a value. Rounding to halves costs up to about a quarter of it.
constexpr double attention_tolerance = 0.02;

template <typename Value>
Buffer copy_to_device(Resources& resources, const std::vector<Value>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  Buffer buffer = resources.context().allocate(bytes.size());
  resources.queue()->write(buffer, 0, bytes);
  resources.queue()->finish();
  return buffer;
}

/// The keys or the values of one KV head.
class RandomCache {
 public:
  RandomCache(Resources& resources, WeightFormat format, int width, int pages,
              std::minstd_rand& engine)
      : format_(format),
        width_(width),
        words_(packed_bytes(format, width) * pages * page_slots / 2) {
    // Any word can be a half or a block's scale, and gives elements of about 1.
    const unsigned exponent = format == WeightFormat::f16    ? 14
                              : format == WeightFormat::q8_0 ? 8
                                                             : 12;
    std::ranges::generate(
        words_, [&] { return static_cast<std::uint16_t>((engine() & 0x83FFU) | exponent << 10U); });
    buffer_ = copy_to_device(resources, words_);
  }

  [[nodiscard]] const Buffer& buffer() const { return buffer_; }

  /// The heads that the device holds for a segment's positions, end to end.
  std::vector<float> read(Queue& queue, const Segment& segment) {
    queue.read(buffer_, 0, std::as_writable_bytes(std::span(words_)));
    queue.finish();
    const std::size_t page_floats = std::size_t{page_slots} * width_;
    const std::size_t page_bytes = packed_bytes(format_, page_floats);
    std::vector<float> heads(segment.pages.size() * page_floats);
    for (std::size_t index = 0; const PageId page : segment.pages) {
      decode_weights(format_,
                     std::as_bytes(std::span(words_)).subspan(page * page_bytes, page_bytes),
                     std::span(heads).subspan(page_floats * index++, page_floats));
    }
    return heads;
  }

 private:
  WeightFormat format_;
  int width_;
  std::vector<std::uint16_t> words_;
  Buffer buffer_;
};

/// As queries, they spread scores by about 2, so that a few positions decide each result. Every
/// other one spreads them by 6, so that a running softmax has its sums to rescale.
std::vector<float> random_heads(std::minstd_rand& engine, int count, int width) {
  std::normal_distribution<float> normal(0, 2.5F / std::sqrt(static_cast<float>(width)));
  std::vector<float> values;
  values.reserve(static_cast<std::size_t>(count) * width);
  for (int index = 0; index < count * width; ++index) {
    values.push_back(normal(engine) * (index / width % 2 == 0 ? 1.0F : 3.0F));
  }
  return values;
}

/// Compares one query's result, over that many positions.
void check_result(std::span<const float> query, std::span<const float> keys,
                  std::span<const float> values, int positions, std::span<const float> result) {
  std::vector<double> sums(result.size());
  double total = 0;
  for (std::size_t start = 0; start < positions * query.size(); start += query.size()) {
    const double weight =
        std::exp(std::inner_product(query.begin(), query.end(), &keys[start], 0.0));
    total += weight;
    for (std::size_t index = 0; index < sums.size(); ++index) {
      sums[index] += weight * values[start + index];
    }
  }
  for (std::size_t index = 0; index < sums.size(); ++index) {
    if (!(std::abs(result[index] - sums[index] / total) <= attention_tolerance)) {
      throw DeviceError("it gives {:.4g} where the answer is {:.4g}", result[index],
                        sums[index] / total);
    }
  }
}

/// Gives each segment pages of its own, in descending order, and returns them all.
std::vector<PageId> assign_pages(std::span<Segment> segments) {
  const auto pages_of = [](const Segment& segment) {
    return divide_up(segment.position + segment.rows, int{page_slots});
  };
  std::vector<PageId> pages(
      std::transform_reduce(segments.begin(), segments.end(), 0, std::plus(), pages_of));
  std::iota(pages.rbegin(), pages.rend(), 0);
  for (std::span<const PageId> rest = pages; Segment & segment : segments) {
    segment.pages = rest.first(pages_of(segment));
    rest = rest.subspan(pages_of(segment));
  }
  return pages;
}

}  // namespace

void check_attention(Resources& resources, const AttentionOp& op, int value_width,
                     std::vector<Segment> segments, const AttentionLaunch& launch) {
  // An odd number, so that the last work-group is not full.
  constexpr int heads = 3;
  const int width = op.heads.width;
  const int rows = segments.back().first_row + segments.back().rows;
  const std::vector<PageId> table = assign_pages(segments);
  const auto pages = static_cast<int>(table.size());
  const StageLimits limits{
      .rows = rows, .segments = static_cast<int>(segments.size()), .context = pages * page_slots};
  const Batch batch{.segments = segments};
  PackedBatch packed(limits, 0, PackedBatch::Memories::as_given);
  std::vector<std::int32_t> words(PackedBatch::capacity(limits, 0));
  packed.pack(batch, words);

  std::minstd_rand engine(width);
  const std::vector<float> inputs = random_heads(engine, (heads + 2) * rows, width);
  std::vector<float> results(std::size_t{heads} * value_width * rows, NAN);
  RandomCache keys(resources, resources.cache_formats().keys, width, pages, engine);
  RandomCache own_values(resources, resources.cache_formats().values, width, pages, engine);
  RandomCache& values = value_width < width ? keys : own_values;

  const Buffer packed_buffer = copy_to_device(resources, words);
  const Buffer input = copy_to_device(resources, inputs);
  const Buffer output = copy_to_device(resources, results);
  const Buffer partials = resources.context().allocate(
      partial_bytes(value_width, std::size_t{heads} * checked_splits * rows));
  const Buffer none;
  const AttentionShape shape{.heads = heads,
                             .kv_heads = 1,
                             .input_width = (heads + 2) * width,
                             .bidirectional = flag(op.cross()),
                             .scale = 1,
                             .growth_period = 1};
  Queue& queue = *resources.queue();
  launch(queue,
         {shape, input, output, keys.buffer(), values.buffer(), none, none, none, none, none,
          partials},
         {batch, packed, packed_buffer});
  queue.read(output, 0, std::as_writable_bytes(std::span(results)));
  queue.finish();

  for (const Segment& segment : segments) {
    const std::vector<float> seen_keys = keys.read(queue, segment);
    const std::vector<float> seen_values = values.read(queue, segment);
    for (int query = 0; query < segment.rows * heads; ++query) {
      const std::size_t row = segment.first_row + query / heads;
      check_result(
          std::span(inputs).subspan((row * (heads + 2) + query % heads) * width, width), seen_keys,
          seen_values, segment.position + (op.cross() ? 0 : query / heads + 1),
          std::span(results).subspan((row * heads + query % heads) * value_width, value_width));
    }
  }
}

}  // namespace kamerton::gpu
