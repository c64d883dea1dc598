#include "engine/tuner/miniature.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

#include "base/storage.h"
#include "engine/tuner/trial.h"

namespace kamerton::tuner {
namespace {

constexpr int width = miniature_width;
constexpr int head_width = 128;
constexpr int heads = width / head_width;
constexpr ActivationId residual = 0;

class Builder {
 public:
  // NOLINTNEXTLINE(bugprone-random-generator-seed): every check is to be the same.
  explicit Builder(std::span<const WeightFormat> formats) : formats_(formats) {
    add(EmbedOp{.table = matrix({width, width}), .output = activation(width)});
    add_attention();
    add_encoder();
    add_delta_net();
    add_short_conv();
    add_experts();
    for (const WeightFormat format : formats) {
      add(LinearOp{.input = residual,
                   .projections = {{matrix({width, 80}, format)}},
                   .output = activation(80)});
    }
    add(LinearOp{.input = residual,
                 .norm = norm(width),
                 .projections = {{matrix({width, width}, formats.back())},
                                 {matrix({width, width}, formats.back())}},
                 .epilogue = Epilogue::gate,
                 .output = activation(width)});
    add(NormOp{.input = residual, .norm = norm(width), .centered = true, .output = residual});
    add(KeepOutputsOp{{residual}});
    const ActivationId logits = project(width);
    program.activations[logits].outputs_only = true;
    add(SelectOp{logits});
    program.validate();
  }

  Program program;

 private:
  void add(Op op) { program.ops.push_back(std::move(op)); }

  ActivationId activation(int columns) {
    program.activations.push_back({.width = columns});
    return static_cast<ActivationId>(program.activations.size() - 1);
  }

  /// Any bytes make a block, so this draws some until their weights have a useful size.
  std::vector<std::byte> draw_blocks(const FormatInfo& format) {
    constexpr int count = 61;
    std::vector<std::byte> blocks;
    std::vector<std::byte> block(format.block_bytes);
    std::vector<float> weights(format.block_weights);
    while (blocks.size() < count * block.size()) {
      std::ranges::generate(block, [&] { return static_cast<std::byte>(random_() >> 8U); });
      decode_weights(format.format, block, weights);
      const float squares =
          std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.F);
      const float gain = squares / static_cast<float>(weights.size()) * width;
      if (gain > 0.1F && gain < 4) {
        blocks.insert(blocks.end(), block.begin(), block.end());
      }
    }
    return blocks;
  }

  Tensor matrix(std::vector<std::int64_t> shape, WeightFormat format) {
    const FormatInfo& info = format_info(format);
    std::vector<std::byte>& blocks = blocks_[format];
    if (blocks.empty()) {
      blocks = draw_blocks(info);
    }
    Tensor tensor{std::string(info.name), format, std::move(shape)};
    std::vector<std::byte> bytes(packed_bytes(format, tensor.elements()));
    for (std::size_t first = 0; first < bytes.size(); first += info.block_bytes) {
      const std::size_t drawn = random_() % (blocks.size() / info.block_bytes);
      std::copy_n(&blocks[drawn * info.block_bytes], info.block_bytes, &bytes[first]);
    }
    tensor.storage = Storage::adopt(std::move(bytes));
    tensor.bytes = tensor.storage->bytes();
    return tensor;
  }

  Tensor matrix(std::vector<std::int64_t> shape) {
    return matrix(std::move(shape), formats_[turn_++ % formats_.size()]);
  }

  RmsNorm norm(int columns) { return {random_values(columns, random_), 1e-6F}; }

  ChannelConv conv(int channels, int taps = ChannelConv::max_taps) {
    return {taps, random_values(static_cast<std::size_t>(taps) * channels, random_)};
  }

  ActivationId project(int rows) {
    const ActivationId output = activation(rows);
    add(LinearOp{.input = residual,
                 .norm = norm(width),
                 .projections = {{matrix({width, rows})}},
                 .output = output});
    return output;
  }

  /// A decoder's: plain, windowed and gated.
  void add_attention() {
    AttentionOp op{.input = project((heads + 2) * head_width),
                   .heads = heads,
                   .kv_heads = 1,
                   .head_width = head_width,
                   .query_norm = norm(head_width),
                   .key_norm = norm(head_width),
                   .rope = {RopePairing::halves},
                   .scale = 0.1F,
                   .output = activation(width)};
    for (int pair = 0; pair < head_width / 2; ++pair) {
      op.rope.frequencies.push_back(std::pow(0.9F, static_cast<float>(pair)));
    }
    add(op);
    add(LinearOp{.input = op.output,
                 .projections = {{matrix({width, width})}},
                 .epilogue = Epilogue::add,
                 .output = residual});

    AttentionOp windowed = op;
    windowed.input = project((heads + 2) * head_width);
    windowed.rope.pairing = RopePairing::adjacent;
    windowed.window = 9;
    add(std::move(windowed));

    op.input = project((2 * heads + 2) * head_width);
    op.gated = true;
    add(std::move(op));
  }

  /// What Whisper adds: Unfold, and bidirectional and cross attention.
  void add_encoder() {
    constexpr int narrow_width = 64;
    constexpr int narrow_heads = width / narrow_width;
    add(UnfoldOp{.input = residual, .before = 24, .after = 8, .output = activation(width + 32)});
    const auto attention = [&](int input_width) {
      return AttentionOp{.input = project(input_width),
                         .heads = narrow_heads,
                         .kv_heads = narrow_heads,
                         .head_width = narrow_width,
                         .scale = 0.1F,
                         .output = activation(width)};
    };
    AttentionOp bidirectional = attention(3 * width);
    bidirectional.bidirectional = true;
    add(std::move(bidirectional));

    AttentionOp store = attention(2 * width);
    store.heads = 0;
    store.role = AttentionRole::store;
    store.shared_cache = 0;
    add(std::move(store));

    AttentionOp cross = attention(width);
    cross.role = AttentionRole::cross;
    cross.shared_cache = 0;
    add(std::move(cross));
  }

  void add_delta_net() {
    constexpr int channels = 2 * head_width + width;
    add(DeltaNetOp{.input = project(channels + width + 2 * heads),
                   .key_heads = 1,
                   .key_width = head_width,
                   .value_heads = heads,
                   .value_width = head_width,
                   .conv = conv(channels),
                   .l2_epsilon = 1e-6F,
                   .decay_rate = std::vector<float>(heads, -0.1F),
                   .time_bias = random_values(heads, random_),
                   .output_norm = norm(head_width),
                   .output = activation(width)});
  }

  void add_short_conv() {
    const ActivationId input = project(3 * 32);
    add(ShortConvOp{.input = input, .conv = conv(32), .output = activation(32)});
    add(ShortConvOp{
        .input = input, .conv = conv(32, 3), .output = activation(32), .centered = true});
  }

  void add_experts() {
    constexpr int experts = 3;
    constexpr int used = 2;
    const ActivationId route = activation(2 * used + 1);
    add(RouteOp{.input = residual,
                .norm = norm(width),
                .router = matrix({width, experts}, WeightFormat::f32),
                .used = used,
                .output = route});
    Tensor gate = matrix({width, width, experts});
    Tensor up = matrix(gate.shape, gate.format);
    add(ExpertsOp{.residual = residual,
                  .norm = norm(width),
                  .route = route,
                  .gate = std::move(gate),
                  .up = std::move(up),
                  .down = matrix({width, width, experts})});
  }

  std::span<const WeightFormat> formats_;
  std::size_t turn_ = 0;
  std::minstd_rand random_;
  std::map<WeightFormat, std::vector<std::byte>> blocks_;
};

}  // namespace

Program make_miniature(std::span<const WeightFormat> formats) {
  return Builder(formats).program;
}

}  // namespace kamerton::tuner
