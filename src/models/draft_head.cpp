// The head for multi-token prediction (MTP): one more block, which guesses the token after next.
//
// At each position it takes that token's embedding and the model's final state at the position
// before. The model's own pass stores the head's keys and values from those, for every row. A draft
// runs the whole block, and the next draft takes that block's result in place of the model's state.

#include <utility>

#include "models/attention.h"
#include "models/decoder.h"
#include "models/latent_attention.h"

namespace kamerton {

HeadWiring Decoder::usual_head_wiring(const RmsNorm& output_norm) {
  const std::string stem = in_block(layers_, "nextn.");
  const std::vector<Tensor> mixers =
      reader().column_parts(stem + "eh_proj.weight", width(), width(), 2);
  const RmsNorm head_norm = reader().has_tensor(stem + "shared_head_norm.weight")
                                ? norm(stem + "shared_head_norm", width())
                                : output_norm;
  const auto add_input = [=, this](ActivationId embedded, ActivationId state, ActivationId stream) {
    add(LinearOp{.input = embedded,
                 .norm = norm(stem + "enorm", width()),
                 .projections = {{mixers[0]}},
                 .output = stream});
    add(LinearOp{.input = state,
                 .norm = norm(stem + "hnorm", width()),
                 .projections = {{mixers[1]}},
                 .epilogue = Epilogue::add,
                 .output = stream});
  };
  const auto normalise_by = [this](const RmsNorm& own) {
    return [=, this](ActivationId state) {
      add(NormOp{.input = residual, .norm = own, .output = state});
      return state;
    };
  };
  return {.add_model_state = normalise_by(output_norm),
          .add_input = add_input,
          .add_attention_input = [](ActivationId stream) { return stream; },
          .add_head_state = normalise_by(head_norm)};
}

Program Decoder::finish_with_head(const Tensor& table, const LinearOp& output,
                                  const std::function<void(int)>& add_layer,
                                  const std::function<void()>& add_outputs) {
  ModelReader& file = reader();
  const HeadWiring wiring = head_wiring_ ? *head_wiring_ : usual_head_wiring(output.norm.value());
  // A head may have its own copy of what it usually shares with the model.
  const std::string own_table = in_block(layers_, "nextn.embed_tokens.weight");
  const std::string own_scores = in_block(layers_, "nextn.shared_head_head");
  const EmbedOp embed{
      .table = file.has_tensor(own_table) ? file.matrix(own_table, table.rows(), width()) : table,
      .scale = style_.embedding_scale,
      .output = activation("embedded", width())};
  const Projection scores = file.has_tensor(own_scores + ".weight")
                                ? file.projection(own_scores, table.rows(), width())
                                : output.projections.front();
  const int state_width = program().activations[wiring.stream].width;
  const ActivationId previous = activation("previous state", state_width);

  // The model's stream must stay as it is for the output matrix.
  const ActivationId spare = activation("head's input", state_width);
  wiring.add_model_state(spare);
  add(CarryOp{.input = spare, .width = state_width, .output = previous});
  add(embed);
  wiring.add_input(embed.output, previous, spare);
  store_head_keys(wiring.add_attention_input(spare));
  add(KeepOutputsOp{.activations = {wiring.stream}});
  if (add_outputs) {
    add_outputs();
  }
  end_prediction(add(output, "logits"), file.number_or_zero("final_logit_softcapping"));

  add(CarryOp{.width = state_width, .output = previous});
  const int later_begin = op_count();
  add(embed);
  wiring.add_input(embed.output, previous, wiring.stream);
  add_layer(layers_);
  const ActivationId result = wiring.add_head_state(previous);
  add(KeepOutputsOp{.activations = {result}});
  end_drafts(later_begin, add({.input = result, .projections = {scores}}, "logits"));
  return std::move(program());
}

void Decoder::store_head_keys(ActivationId input) {
  if (reader().count_or_zero("attention.kv_lora_rank") > 0) {
    store_latents(*this, layers_, input);
    return;
  }
  AttentionOp op = begin_attention(layers_);
  LinearOp linear = std::get<LinearOp>(take_last());
  linear.input = input;
  store_keys(*this, std::move(linear), std::move(op));
}

}  // namespace kamerton
