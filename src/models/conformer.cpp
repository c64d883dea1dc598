#include "models/conformer.h"

#include <cmath>
#include <utility>

#include "formats/diagnosis.h"
#include "models/program_builder.h"

namespace kamerton {
namespace {

/// From [rows][the rest] to [the rest][rows].
std::vector<float> with_channels_last(std::span<const float> values, std::size_t rows) {
  const std::size_t columns = values.size() / rows;
  std::vector<float> result(values.size());
  for (std::size_t index = 0; index < values.size(); ++index) {
    result[index % columns * rows + index / columns] = values[index];
  }
  return result;
}

class ConformerBuilder : ProgramBuilder {
 public:
  explicit ConformerBuilder(ModelReader& reader)
      : ProgramBuilder(reader),
        heads_(reader.count("attention.head_count")),
        epsilon_(reader.number("attention.layer_norm_epsilon")),
        normalized_(activation("normalized", width())),
        waves_{activation("waves behind", width()), activation("waves ahead", width())} {
    reader.require(width() % heads_ == 0 && width() % 2 == 0, "embedding_length",
                   "even, and a multiple of the head count");
  }

  Program build() {
    const ActivationId frames = add_subsampling();
    add_layers(reader().count("block_count"), [&](int layer) {
      block_ = "a." + in_block(layer, "");
      add_half_feed_forward("");
      add_attention();
      add_convolution();
      add_half_feed_forward("_1");
      add_layer_norm(block_ + "ln2", residual);
    });
    add_layer_norm("mm.a.mlp.0", normalized_);
    const ActivationId hidden = add_expansion("mm.a.mlp.1", Nonlinearity::gelu_erf);
    const Projection last = reader().projection("mm.a.mlp.3", reader().count("projection_dim"),
                                                program().activations[hidden].width);
    Program result = finish_with_rows(add({.input = hidden, .projections = {last}}, "output"));
    result.entry_points.front().inputs = {frames, waves_[0], waves_[1]};
    return result;
  }

 private:
  /// Returns its input.
  ActivationId add_subsampling() {
    ModelReader& file = reader();
    const std::int64_t bins = file.count("num_mel_bins");
    file.require(bins % SubsampleOp::factor == 0, "num_mel_bins", "a multiple of 8");
    const std::int64_t columns = bins / SubsampleOp::factor;
    const std::int64_t channels = file.shape_of("a.conv1d.0.weight").back();
    const auto read = [&]<typename Part>(Part& part, int index, std::int64_t side,
                                         std::int64_t depth) {
      const std::string stem = fmt::format("a.conv1d.{}.", index);
      const Tensor weights = file.tensor(stem + "weight", {side, side, depth, channels});
      part = {with_channels_last(weights.to_floats(), channels),
              file.vector(stem + "bias", channels)};
    };
    SubsampleOp op{.input = activation("frames", SubsampleOp::frames * bins + SubsampleOp::flags),
                   .bins = static_cast<int>(bins),
                   .output = activation("subsampled", channels * columns)};
    read(op.filters[0], 0, 3, 1);
    read(op.filters[1], 2, 3, 1);
    read(op.mixers[0], 3, 1, channels);
    read(op.filters[2], 5, 3, 1);
    read(op.mixers[1], 6, 1, channels);
    add(op);
    add(LinearOp{.input = op.output,
                 .projections = {contraction(op.output, "a.pre_encode.out")},
                 .output = residual});
    return op.input;
  }

  void add_layer_norm(const std::string& stem, ActivationId output) {
    add(NormOp{.input = residual,
               .norm = {reader().vector(stem + ".weight", width()), epsilon_},
               .centered = true,
               .bias = reader().vector(stem + ".bias", width()),
               .output = output});
  }

  /// From the normalised rows to as many as the matrix has. Files do not state that number.
  ActivationId add_expansion(const std::string& stem, Nonlinearity nonlinearity) {
    const std::int64_t hidden = reader().table(stem + ".weight", width()).rows();
    return add({.input = normalized_,
                .projections = {reader().projection(stem, hidden, width())},
                .epilogue = Epilogue::activate,
                .nonlinearity = nonlinearity},
               "hidden");
  }

  /// Only half of its result joins the residual stream.
  void add_half_feed_forward(const std::string& suffix) {
    add_layer_norm(block_ + "ffn_norm" + suffix, normalized_);
    const ActivationId hidden = add_expansion(block_ + "ffn_up" + suffix, Nonlinearity::silu);
    const int count = program().activations[hidden].width;
    add(PointwiseOp{
        .input = {hidden}, .width = count, .scales = std::vector(count, 0.5F), .output = {hidden}});
    add_to_residual(hidden, block_ + "ffn_down" + suffix);
    for (float& bias : std::get<LinearOp>(program().ops.back()).projections.front().bias) {
      bias /= 2;
    }
  }

  void add_attention() {
    const int head_width = width() / heads_;
    const auto square = [&](const char* stem) {
      return reader().projection(block_ + stem, width(), width());
    };
    add_layer_norm(block_ + "ln1", normalized_);
    const RelativeAttentionOp op{
        .input = add({.input = normalized_,
                      .projections = {square("attn_q"), square("attn_k"), square("attn_v")}},
                     "projected"),
        .behind = add({.input = waves_[0], .projections = {square("linear_pos")}}, "behind"),
        .ahead = add({.input = waves_[1], .projections = {square("linear_pos")}}, "ahead"),
        .content_bias = reader().floats(block_ + "pos_bias_u", heads_, head_width),
        .distance_bias = reader().floats(block_ + "pos_bias_v", heads_, head_width),
        .heads = heads_,
        .width = head_width,
        .scale = 1 / std::sqrt(static_cast<float>(head_width)),
        .output = activation("mixed", width())};
    add(op);
    add_to_residual(op.output, block_ + "attn_out");
  }

  /// The batch norm after the convolution, which files hold as a factor and a bias, joins it.
  void add_convolution() {
    ModelReader& file = reader();
    const std::string filter = block_ + "conv_dw.";
    const std::int64_t taps = file.shape_of(filter + "weight").front();
    if (taps % 2 == 0) {
      throw_inconsistent(file.metadata().source(), "{}weight has {} taps, and so no middle one",
                         filter, taps);
    }
    add_layer_norm(block_ + "norm_conv", normalized_);
    const Projection doubling =
        file.projection(block_ + "conv_pw1", std::int64_t{2} * width(), width());
    GluConvOp op{
        .input = add({.input = normalized_, .projections = {doubling}}, "doubled"),
        .taps = static_cast<int>(taps),
        .weights = with_channels_last(file.floats(filter + "weight", width(), taps), width()),
        .bias = file.vector(filter + "bias", width()),
        .output = activation("mixed", width())};
    const std::vector<float> factors = file.vector(block_ + "conv_norm.weight", width());
    const std::vector<float> shifts = file.vector(block_ + "conv_norm.bias", width());
    for (std::size_t index = 0; index < op.weights.size(); ++index) {
      op.weights[index] *= factors[index % factors.size()];
    }
    for (std::size_t channel = 0; channel < factors.size(); ++channel) {
      op.bias[channel] = op.bias[channel] * factors[channel] + shifts[channel];
    }
    add(op);
    add_to_residual(op.output, block_ + "conv_pw2");
  }

  int heads_;
  float epsilon_;
  ActivationId normalized_;
  std::array<ActivationId, 2> waves_;
  std::string block_;  ///< What the names of the current layer's tensors start with.
};

}  // namespace

Program build_conformer(ModelReader& reader) {
  // The table for the model's own speech, which llama.cpp's converter takes for the encoder's.
  reader.leave_out("a.position_embd");
  reader.leave_out("a.embd_to_logits");
  return ConformerBuilder(reader).build();
}

}  // namespace kamerton
