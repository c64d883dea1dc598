#include "engine/tuner/miniature.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <type_traits>
#include <utility>

#include "base/storage.h"
#include "engine/tuner/trial.h"

namespace kamerton::tuner {
namespace {

constexpr int width = miniature_width;
constexpr int head_width = 128;
constexpr int heads = width / head_width;
constexpr int experts = 3;
constexpr int used_experts = 2;
constexpr ActivationId residual = 0;

class Builder {
 public:
  // NOLINTNEXTLINE(bugprone-random-generator-seed): every check is to be the same.
  explicit Builder(std::span<const WeightFormat> formats) : formats_(formats) {
    add_cases_of_each(std::type_identity<Op>());
    program.validate();
  }

  Program program;

 private:
  static constexpr float matrix_scale = 0x1p-12F;  ///< For a scaled format.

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
      decode_weights(format.format, block, weights, format.scaled ? matrix_scale : 1);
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
    tensor.scales.assign(info.scaled ? 1 : 0, matrix_scale);
    return tensor;
  }

  Tensor matrix(std::vector<std::int64_t> shape) {
    return matrix(std::move(shape), formats_[turn_++ % formats_.size()]);
  }

  RmsNorm norm(int columns) { return {random_values(columns, random_), 1e-6F}; }

  ChannelConv conv(int channels, int taps = 4) {
    return {taps, random_values(static_cast<std::size_t>(taps) * channels, random_)};
  }

  /// A term of the only adapter, for a matrix or a table of `width` by `width`.
  LowRankTerm term(bool of_table) {
    constexpr int rank = 16;
    LowRankTerm made{.factor = 4};
    made.down = matrix({of_table ? rank : width, of_table ? width : rank}, WeightFormat::f16);
    made.up = matrix({rank, width}, WeightFormat::f16);
    return made;
  }

  ActivationId project(int rows) {
    const ActivationId output = activation(rows);
    add(LinearOp{.input = residual,
                 .norm = norm(width),
                 .projections = {{matrix({width, rows})}},
                 .output = output});
    return output;
  }

  // Each op, and each mask of Attention, has a function that adds its cases. A new one does not
  // compile without that.

  template <typename Kind>
  using Cases = std::type_identity<Kind>;

  template <typename... Kinds>
  void add_cases_of_each(Cases<std::variant<Kinds...>> /*kinds*/) {
    (add_cases(Cases<Kinds>()), ...);
  }

  template <typename Kind>
  void add_cases(Cases<Kind> /*kind*/) {}

  void add_cases(Cases<EmbedOp> /*kind*/) {
    add(EmbedOp{.table = matrix({width, width}), .output = activation(width)});
    EmbedOp adapted = std::get<EmbedOp>(program.ops.back());
    adapted.terms = {term(true)};
    adapted.output = activation(width);
    add(std::move(adapted));
  }

  void add_cases(Cases<UnfoldOp> /*kind*/) {
    add(UnfoldOp{.input = residual, .before = 24, .after = 8, .output = activation(width + 32)});
  }

  void add_cases(Cases<LinearOp> /*kind*/) {
    for (const WeightFormat format : formats_) {
      add(LinearOp{.input = residual,
                   .projections = {{matrix({width, 80}, format)}},
                   .output = activation(80)});
    }
    const ActivationId gated = activation(width);
    add(LinearOp{.input = residual,
                 .norm = norm(width),
                 .projections = {{matrix({width, width}, formats_.back())},
                                 {matrix({width, width}, formats_.back())}},
                 .epilogue = Epilogue::gate,
                 .output = gated});
    LinearOp adapted = std::get<LinearOp>(program.ops.back());
    for (Projection& projection : adapted.projections) {
      projection.terms = {term(false)};
    }
    adapted.output = activation(width);
    add(std::move(adapted));
    add(LinearOp{.input = gated,
                 .projections = {{matrix({width, width})}},
                 .epilogue = Epilogue::add,
                 .output = residual});
    const ActivationId factors = project(width + 32);
    add(LinearOp{.input = residual,
                 .norm = norm(width),
                 .projections = {{matrix({width, width})}},
                 .epilogue = Epilogue::activate,
                 .output = activation(width),
                 .factors = Columns{factors, 32}});
  }

  void add_cases(Cases<AttentionOp> /*kind*/) { add_cases_of_each(Cases<Mask>()); }

  /// A decoder's attention: plain, windowed, with the rarer options, and gated.
  void add_cases(Cases<CausalMask> /*kind*/) {
    AttentionOp op{.input = project((heads + 2) * head_width),
                   .heads = {.queries = heads,
                             .kv = 1,
                             .width = head_width,
                             .query_norm = norm(head_width),
                             .key_norm = norm(head_width),
                             .rope = {RopePairing::halves},
                             .scale = 0.1F},
                   .output = activation(width)};
    for (int pair = 0; pair < head_width / 2; ++pair) {
      op.heads.rope.frequencies.push_back(std::pow(0.9F, static_cast<float>(pair)));
    }
    add(op);

    AttentionOp windowed = op;
    windowed.input = project((heads + 2) * head_width);
    windowed.heads.rope.pairing = RopePairing::adjacent;
    windowed.mask = CausalMask{.window = 9};
    add(std::move(windowed));

    add_rarer_attention(op);

    op.input = project((2 * heads + 2) * head_width);
    op.heads.gated = true;
    add(std::move(op));
  }

  /// One op with the widest heads and every rare option, and another that borrows its cache.
  void add_rarer_attention(AttentionOp op) {
    constexpr int widest = 512;
    op.heads = {.queries = 4,
                .kv = 1,
                .width = widest,
                .query_norm = norm(widest),
                .key_norm = norm(widest),
                .rope = op.heads.rope,
                .scale = 0.05F,
                .head_gates = true,
                .value_epsilon = 1e-6F,
                .growth = {.rate = 0.2F, .period = 16},
                .sinks = random_values(4, random_)};
    op.output = activation(op.heads.queries * widest);
    for (const bool borrowed : {false, true}) {
      op.cache = {.shared = 2, .borrowed = borrowed};
      op.input = project(static_cast<int>(op.input_width()));
      add(op);
    }
  }

  /// With the narrow heads that encoders have.
  AttentionOp encoder_attention(int input_width, const Mask& mask) {
    constexpr int narrow_width = 64;
    return {.input = project(input_width),
            .heads = {.queries = width / narrow_width,
                      .kv = width / narrow_width,
                      .width = narrow_width,
                      .scale = 0.1F},
            .mask = mask,
            .output = activation(width)};
  }

  void add_cases(Cases<BidirectionalMask> /*kind*/) {
    add(encoder_attention(3 * width, BidirectionalMask{}));
    add(encoder_attention(3 * width, BidirectionalMask{.reach = 3}));
  }

  void add_cases(Cases<MemoryMask> /*kind*/) {
    AttentionOp store = encoder_attention(2 * width, CausalMask{});
    store.heads.queries = 0;
    store.cache.shared = 0;
    add(std::move(store));

    AttentionOp cross = encoder_attention(width, MemoryMask{});
    cross.cache.shared = 0;
    add(std::move(cross));
  }

  /// The causal op gives the block its history.
  void add_cases(Cases<BlockMask> /*kind*/) {
    for (const Mask& mask : {Mask(CausalMask{}), Mask(BlockMask{})}) {
      AttentionOp op = encoder_attention(3 * width, mask);
      op.cache.shared = 1;
      add(std::move(op));
    }
  }

  void add_cases(Cases<NormOp> /*kind*/) {
    add(NormOp{.input = residual, .norm = norm(width), .centered = true, .output = residual});
    add(NormOp{.input = project(width),
               .norm = norm(width),
               .accumulates = true,
               .kept = 0.5F,
               .output = residual,
               .stretches = width / 64});
  }

  void add_cases(Cases<RouteOp> /*kind*/) {
    route_ = activation(2 * used_experts + 1);
    add(RouteOp{.input = residual,
                .norm = norm(width),
                .router = matrix({width, experts}, WeightFormat::f32),
                .used = used_experts,
                .output = route_});
    RouteOp adjusted = std::get<RouteOp>(program.ops.back());
    adjusted.bias = random_values(experts, random_);
    adjusted.expert_scales = random_values(experts, random_);
    adjusted.output = activation(2 * used_experts + 1);
    add(std::move(adjusted));
  }

  void add_cases(Cases<ExpertsOp> /*kind*/) {
    Tensor gate = matrix({width, width, experts});
    Tensor up = matrix(gate.shape, gate.format);
    add(ExpertsOp{.residual = residual,
                  .norm = norm(width),
                  .route = route_,
                  .gate = std::move(gate),
                  .up = std::move(up),
                  .down = matrix({width, width, experts})});
    ExpertsOp clamped = std::get<ExpertsOp>(program.ops.back());
    for (std::vector<float>* bias : {&clamped.gate_bias, &clamped.up_bias, &clamped.down_bias}) {
      *bias = random_values(std::size_t{experts} * width, random_);
    }
    clamped.clamped = ClampedSwiglu{.limit = 1, .slope = 1.7F};
    clamped.output = activation(width);
    add(std::move(clamped));
  }

  void add_cases(Cases<DeltaNetOp> /*kind*/) {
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

  void add_cases(Cases<ShortConvOp> /*kind*/) {
    const ActivationId input = project(3 * 32);
    add(ShortConvOp{.input = input, .conv = conv(32), .output = activation(32)});
    add(ShortConvOp{
        .input = input, .conv = conv(32, ChannelConv::max_taps), .output = activation(32)});
    add(ShortConvOp{
        .input = input, .conv = conv(32, 3), .output = activation(32), .centered = true});
  }

  void add_cases(Cases<BlockConvOp> /*kind*/) {
    add(BlockConvOp{.input = residual,
                    .taps = 2,
                    .weights = random_values(std::size_t{2} * width, random_),
                    .corrections = project(2 * width / 16),
                    .group_width = 16,
                    .output = activation(width)});
  }

  void add_cases(Cases<CarryOp> /*kind*/) {
    add(CarryOp{.input = residual, .width = width, .output = activation(width)});
  }

  void add_cases(Cases<KeepOutputsOp> /*kind*/) { add(KeepOutputsOp{{residual}}); }

  void add_cases(Cases<SelectOp> /*kind*/) {
    const ActivationId logits = project(width);
    program.activations[logits].outputs_only = true;
    add(SelectOp{logits});
  }

  std::span<const WeightFormat> formats_;
  std::size_t turn_ = 0;
  ActivationId route_ = 0;
  std::minstd_rand random_;
  std::map<WeightFormat, std::vector<std::byte>> blocks_;
};

}  // namespace

Program make_miniature(std::span<const WeightFormat> formats) {
  return Builder(formats).program;
}

}  // namespace kamerton::tuner
