#include "models/attention.h"
#include "models/families.h"
#include "models/keys.h"

namespace kamerton {
namespace {

void add_layer_norm(ProgramBuilder& builder, const std::string& stem) {
  ModelReader& reader = builder.reader();
  // In nested braces, g++ 12 would free this twice if reading the bias threw.
  const RmsNorm norm{reader.vector(stem + ".weight", builder.width()),
                     reader.number("attention.layer_norm_epsilon")};
  builder.add(NormOp{.input = ProgramBuilder::residual,
                     .norm = norm,
                     .centered = true,
                     .bias = reader.vector(stem + ".bias", builder.width()),
                     .output = ProgramBuilder::residual});
}

/// Every token is of the first type, whose row therefore acts as a bias.
std::vector<float> first_token_type(ModelReader& reader, int width) {
  constexpr std::string_view name = "token_types.weight";
  std::vector<float> row;
  if (reader.has_tensor(name)) {
    const Tensor types = reader.table(name, width);
    row.resize(width);
    decode_weights(types.format, types.row(0), row);
  }
  return row;
}

}  // namespace

/// The post-norm encoder with learned positions, for embeddings.
Program build_bert(ModelReader& reader) {
  check_activation(reader, Nonlinearity::gelu_erf);
  reader.require_supported(read_window(reader) == 0, "attention.sliding_window");
  ProgramBuilder builder(reader);
  const int width = builder.width();
  builder.add(EmbedOp{
      .table = reader.token_table("token_embd.weight", width),
      .positions = reader.matrix("position_embd.weight", reader.count("context_length"), width),
      .bias = first_token_type(reader, width),
      .output = ProgramBuilder::residual});
  add_layer_norm(builder, "token_embd_norm");
  builder.add_layers(reader.layers(), [&](int layer) {
    AttentionOp attention = project_attention(builder, layer, {});
    if (!reader.flag("attention.causal", false)) {
      attention.mask = BidirectionalMask{};
    }
    builder.add(attention);
    builder.add_to_residual(attention.output, in_block(layer, "attn_output"));
    add_layer_norm(builder, in_block(layer, "attn_output_norm"));

    const Projection up =
        reader.projection(in_block(layer, "ffn_up"), reader.count("feed_forward_length"), width);
    const ActivationId hidden = builder.add({.input = ProgramBuilder::residual,
                                             .projections = {up},
                                             .epilogue = Epilogue::activate,
                                             .nonlinearity = Nonlinearity::gelu_erf},
                                            "hidden");
    builder.add_to_residual(hidden, in_block(layer, "ffn_down"));
    add_layer_norm(builder, in_block(layer, "layer_output_norm"));
  });
  return builder.finish_with_rows(ProgramBuilder::residual);
}

}  // namespace kamerton
