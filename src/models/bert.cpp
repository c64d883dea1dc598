#include <algorithm>
#include <functional>

#include "base/error.h"
#include "models/attention.h"
#include "models/encoder.h"
#include "models/families.h"
#include "models/heads.h"
#include "models/keys.h"

namespace kamerton {
namespace {

/// Empty if the file has no such type.
std::vector<float> token_type(ModelReader& reader, int type) {
  constexpr std::string_view name = "token_types.weight";
  if (!reader.has_tensor(name)) {
    return {};
  }
  const Tensor types = reader.table(name, reader.count("embedding_length"));
  return type < types.rows() ? types.slice(type, 1).to_floats() : std::vector<float>();
}

/// The post-norm encoder. With `positions` it has learnt those, and otherwise it has RoPE.
/// `add_hidden` adds the first half of a layer's feed-forward block.
Program build_post_norm(ProgramBuilder& builder, std::optional<Tensor> positions,
                        const std::function<ActivationId(int)>& add_hidden) {
  ModelReader& reader = builder.reader();
  reader.require_supported(read_window(reader) == 0, "attention.sliding_window");
  const bool rotates = !positions;
  // The first type acts as a bias. A reranker's input holds the difference to the second.
  const bool has_input = reader.ranks() && !token_type(reader, 1).empty();
  builder.add(EmbedOp{.table = reader.token_table("token_embd.weight", builder.width()),
                      .positions = std::move(positions),
                      .bias = token_type(reader, 0),
                      .output = ProgramBuilder::residual,
                      .accumulates = has_input});
  add_layer_norm(builder, "token_embd_norm", /*has_bias=*/true);
  builder.add_layers(reader.layers(), [&](int layer) {
    AttentionOp attention = project_attention(builder, layer, {.input = ProgramBuilder::residual});
    if (rotates) {
      attention.heads.rope = read_rope(reader, attention.heads.width, RopePairing::halves, 1000);
    }
    if (!reader.flag("attention.causal", false)) {
      attention.mask = BidirectionalMask{};
    }
    builder.add(attention);
    builder.add_to_residual(attention.output, in_block(layer, "attn_output"));
    add_layer_norm(builder, in_block(layer, "attn_output_norm"), /*has_bias=*/true);
    builder.add_to_residual(add_hidden(layer), in_block(layer, "ffn_down"));
    add_layer_norm(builder, in_block(layer, "layer_output_norm"), /*has_bias=*/true);
  });
  Program program = finish_embedding(builder, ProgramBuilder::residual);
  if (has_input) {
    program.entry_points.front().inputs = {ProgramBuilder::residual};
  }
  return program;
}

Projection expansion(ProgramBuilder& builder, int layer, std::string_view name) {
  return builder.reader().projection(
      in_block(layer, name), builder.reader().count("feed_forward_length"), builder.width());
}

}  // namespace

/// Also RoBERTa and XLM-R.
Program build_bert(ModelReader& reader) {
  check_activation(reader, Nonlinearity::gelu_erf);
  ProgramBuilder builder(reader);
  return build_post_norm(
      builder,
      reader.matrix("position_embd.weight", reader.count("context_length"), builder.width()),
      [&](int layer) {
        return builder.add({.input = ProgramBuilder::residual,
                            .projections = {expansion(builder, layer, "ffn_up")},
                            .epilogue = Epilogue::activate,
                            .nonlinearity = Nonlinearity::gelu_erf},
                           "hidden");
      });
}

Program build_nomic_bert(ModelReader& reader) {
  check_activation(reader, Nonlinearity::silu);
  ProgramBuilder builder(reader);
  return build_post_norm(builder, std::nullopt, [&](int layer) {
    const Projection gate = expansion(builder, layer, "ffn_gate");
    const Projection up = expansion(builder, layer, "ffn_up");
    return builder.add(
        {.input = ProgramBuilder::residual, .projections = {gate, up}, .epilogue = Epilogue::gate},
        "hidden");
  });
}

void read_bert_head(ModelReader& reader, Model& model) {
  if (!reader.has_tensor("cls.weight")) {
    throw UnsupportedError(
        "{} lacks cls.weight, the reranker's pooler, so its scores would be wrong; run `kamerton "
        "convert` on the checkpoint",
        reader.metadata().source());
  }
  // DistilBERT, which has no token types, has another curve in its head.
  reader.require_tensor("token_types.weight");
  Reranker& reranker = read_encoder_head(reader, model, Pooling::cls, "tanh");
  reranker.document_shift = token_type(reader, 1);
  std::ranges::transform(reranker.document_shift, token_type(reader, 0),
                         reranker.document_shift.begin(), std::minus());
}

}  // namespace kamerton
