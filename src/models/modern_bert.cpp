#include "models/attention.h"
#include "models/encoder.h"
#include "models/families.h"
#include "models/heads.h"
#include "models/keys.h"

namespace kamerton {
namespace {

/// The first of every few layers sees the whole text.
bool is_local(const ModelReader& reader, int layer) {
  constexpr std::string_view name = "attention.sliding_window_pattern";
  return read_window(reader) > 0 && (reader.is_list(name) ? reader.in_layer(name, layer) != 0
                                                          : layer % reader.count(name, 3) != 0);
}

}  // namespace

/// A pre-norm encoder with RoPE, in which most layers see only a window.
Program build_modern_bert(ModelReader& reader) {
  const Nonlinearity nonlinearity = read_activation(reader, Nonlinearity::gelu_erf);
  ProgramBuilder builder(reader);
  const int width = builder.width();
  const auto add_norm = [&](const std::string& stem, ActivationId output) {
    return add_layer_norm(builder, stem, reader.has_tensor(stem + ".bias"), output);
  };
  const ActivationId normed = builder.activation("normed", width);
  builder.add(EmbedOp{.table = reader.token_table("token_embd.weight", width),
                      .output = ProgramBuilder::residual});
  add_norm("token_embd_norm", ProgramBuilder::residual);
  builder.add_layers(reader.layers(), [&](int layer) {
    const ActivationId input =
        layer == 0 ? ProgramBuilder::residual : add_norm(in_block(layer, "attn_norm"), normed);
    AttentionOp attention = project_attention(builder, layer, {.input = input});
    Rope& rope = attention.heads.rope;
    rope = read_rope(reader, attention.heads.width, RopePairing::halves, 160000);
    attention.mask = BidirectionalMask{};
    if (is_local(reader, layer)) {
      rope = read_window_rope(reader, attention.heads.width, rope.pairing,
                              reader.number("rope.freq_base_swa", 10000));
      attention.mask = read_two_sided_window(reader);
    }
    builder.add(attention);
    builder.add_to_residual(attention.output, in_block(layer, "attn_output"));

    const int hidden = reader.count("feed_forward_length");
    const Projection both =
        reader.projection(in_block(layer, "ffn_up"), std::int64_t{2} * hidden, width);
    const ActivationId gated =
        builder.add({.input = add_norm(in_block(layer, "ffn_norm"), normed),
                     .projections = {rows_of(both, 0, hidden), rows_of(both, hidden, hidden)},
                     .epilogue = Epilogue::gate,
                     .nonlinearity = nonlinearity},
                    "gated");
    builder.add_to_residual(gated, in_block(layer, "ffn_down"));
  });
  if (!reader.ranks()) {
    reader.leave_out("cls.");  // Of the head that pre-training used.
  }
  return finish_embedding(builder, add_norm("output_norm", ProgramBuilder::residual));
}

void read_modern_bert_head(ModelReader& reader, Model& model) {
  reader.require_tensor("cls.weight");
  Reranker& reranker = read_encoder_head(reader, model, Pooling::mean, "gelu");
  const float epsilon = reader.number("attention.layer_norm_epsilon");
  reranker.layer_norm = {reader.vector("cls.norm.weight", reader.count("embedding_length")),
                         epsilon};
}

}  // namespace kamerton
