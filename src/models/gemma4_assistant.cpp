// Gemma 4's assistant: a few narrow layers that guess one token at a time.
//
// It takes a token's embedding, and the model's final state at the position before. Its layers have
// only queries. Each reads the cache of the model's last layer of its kind, windowed or not, so a
// prompt leaves it nothing to do. The next draft takes its result in place of the model's state.
//
// Every draft's row lies at the last cached position, and so sees just the keys that are there. It
// is rotated as at the next position, which is that of the sequence's last token.

#include "models/gemma4_assistant.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "models/attention.h"
#include "models/drafter_builder.h"
#include "models/hadamard.h"
#include "models/keys.h"

namespace kamerton {
namespace {

constexpr std::string_view assistant_family = "gemma4-assistant";
constexpr auto assistant_keys = std::to_array<std::string_view>({"attention.shared_kv_layers"});

class AssistantBuilder : DrafterBuilder {
 public:
  AssistantBuilder(ModelReader& reader, const Model& model)
      : DrafterBuilder(reader, model),
        state_width_(source_.activations[residual].width),
        stream_(activation("assistant's residual", width())),
        previous_(activation("previous state", state_width_)) {}

  Program build() {
    require_match("for a width of", reader().count("embedding_length_out"), state_width_);
    const Tensor scores = reader().table("token_embd.weight", width());
    require_match("for a vocabulary of", scores.rows(), embedding().table.rows());

    copy_layers();
    const ActivationId state = activation("final state", state_width_);
    add(NormOp{.input = residual, .norm = output_norm(), .output = state});
    add(CarryOp{.input = state, .width = state_width_, .output = previous_});
    copy_rest();

    const int begin = op_count();
    add(CarryOp{.width = state_width_, .output = previous_});
    add_input();
    for (int layer = 0; layer < reader().layers(); ++layer) {
      add_attention(layer);
      add_feed_forward(layer);
    }
    add_output(scores);
    end_drafts(begin + 1, output_matrix().output);
    return finish(begin);
  }

 private:
  void require_match(std::string_view what, std::int64_t own, std::int64_t of_model) const {
    if (own != of_model) {
      throw ArgumentError(
          "the assistant {} is {} {}, and the model has {}; use the assistant of this model",
          reader().metadata().source(), what, own, of_model);
    }
  }

  void add_input() {
    const std::vector<Tensor> mixers =
        reader().column_parts("nextn.pre_projection.weight", width(), state_width_, 2);
    const ActivationId embedded = activation("embedded", state_width_);
    add_model_embedding(embedding().scale, embedded);
    add(LinearOp{.input = embedded, .projections = {{mixers[0]}}, .output = stream_});
    add(LinearOp{.input = previous_,
                 .projections = {{mixers[1]}},
                 .epilogue = Epilogue::add,
                 .output = stream_});
  }

  /// The model's last op that fills a cache of that kind, which is now shared.
  AttentionOp find_lender(bool windowed) {
    for (int index = program().layers.back().end - 1; index >= 0; --index) {
      auto* op = std::get_if<AttentionOp>(&program().ops[index]);
      if (op != nullptr && op->stores_keys() && (op->window() > 0) == windowed) {
        // The model's own numbers are minus a layer's, and so nearer to 0.
        op->cache.shared = op->cache.shared.value_or(-op_count());
        return *op;
      }
    }
    throw ArgumentError(
        "the assistant {} reads a layer {} a window, and the model has none; use the assistant of "
        "this model",
        reader().metadata().source(), windowed ? "with" : "without");
  }

  void add_attention(int layer) {
    const bool windowed = reader().in_layer("attention.sliding_window_pattern", layer) != 0;
    const AttentionOp lender = find_lender(windowed);
    AttentionOp op = project_attention(
        *this, layer, {.input = stream_, .norm = norm(in_block(layer, "attn_norm"), width())},
        {.windowed = windowed, .cache = {.shared = lender.cache.shared, .borrowed = true}});
    require_match("for a KV head count of", op.heads.kv, lender.heads.kv);
    require_match("for a head width of", op.heads.width, lender.heads.width);
    require_match("for a window of", windowed ? read_window(reader()) : 0, lender.window());
    op.mask = lender.mask;
    op.heads.scale = reader().number("attention.scale", 1);
    op.heads.query_norm = norm(in_block(layer, "attn_q_norm"), op.heads.width);
    // Queries must turn as the keys did, whatever the user has done to the model's RoPE.
    op.heads.rope = lender.heads.rope;
    op.heads.rope.offset = 1;
    add(op);
    add_normalized(op.output, in_block(layer, "attn_output"),
                   in_block(layer, "post_attention_norm"), 1);
  }

  void add_feed_forward(int layer) {
    ModelReader& file = reader();
    const auto name = [&](std::string_view stem) { return in_block(layer, stem); };
    const int hidden = file.count_in("feed_forward_length", layer);
    const ActivationId gated =
        add({.input = stream_,
             .norm = norm(name("ffn_norm"), width()),
             .projections = {file.projection(name("ffn_gate"), hidden, width()),
                             file.projection(name("ffn_up"), hidden, width())},
             .epilogue = Epilogue::gate,
             .nonlinearity = Nonlinearity::gelu},
            "gated");
    add_normalized(gated, name("ffn_down"), name("post_ffw_norm"),
                   file.vector(name("layer_output_scale.weight"), 1).front());
  }

  /// stream = (stream + the norm `post_norm` of (`stem` * input)) * scale.
  void add_normalized(ActivationId input, const std::string& stem, const std::string& post_norm,
                      float scale) {
    NormOp op{.input = add({.input = input, .projections = {contraction(input, stem)}}, "result"),
              .norm = norm(post_norm, width()),
              .accumulates = true,
              .kept = scale,
              .output = stream_};
    for (float& weight : op.norm.weight) {
      weight *= scale;
    }
    add(std::move(op));
  }

  void add_output(const Tensor& scores) {
    const RmsNorm own_norm = norm("output_norm", width());
    add(LinearOp{
        .input = stream_,
        .norm = own_norm,
        .projections = {reader().projection("nextn.post_projection", state_width_, width())},
        .output = previous_});
    add(KeepOutputsOp{.activations = {stream_}});
    add(LinearOp{.input = stream_,
                 .norm = own_norm,
                 .projections = {{scores}},
                 .output = output_matrix().output});
  }

  int state_width_;  ///< The model's.
  ActivationId stream_;
  ActivationId previous_;
};

}  // namespace

bool is_gemma4_assistant(const Metadata& metadata) {
  return metadata.get<std::string_view>("general.architecture", "") == assistant_family;
}

Model add_gemma4_assistant(const Model& model, const Metadata& metadata,
                           std::span<const Tensor> tensors) {
  if (model.family != "gemma4") {
    throw ArgumentError("the assistant {} drafts for the family gemma4, and the model is {}",
                        metadata.source(), model.family);
  }
  ModelReader reader(metadata, tensors, assistant_family, {});
  check_keys(reader, assistant_keys);
  check_activation(reader, Nonlinearity::gelu);
  reader.leave_out("rope_freqs.");
  // Clusters of tokens, which only save scoring them all.
  reader.leave_out("masked_embd_");
  Model joined = model;
  joined.program = AssistantBuilder(reader, model).build();
  reader.check_all_used();
  apply_hadamard_keys(reader, tensors, joined.program);
  joined.program.validate();
  return joined;
}

}  // namespace kamerton
