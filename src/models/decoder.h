#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "models/program_builder.h"

namespace kamerton {

/// How a family departs from the plain decoder.
struct DecoderStyle {
  bool rotates = true;  ///< Otherwise attention knows nothing of positions.
  RopePairing rope_pairing = RopePairing::halves;
  /// Each query and key head is normalised before RoPE.
  bool head_norms = false;
  bool gated_attention = false;
  bool head_gates = false;
  bool keys_may_be_values = false;  ///< As in AttentionForm.
  /// It embeds, and its tokens and their windows look both ways.
  bool bidirectional = false;
  Nonlinearity nonlinearity = Nonlinearity::silu;
  /// Otherwise a feed-forward block or an expert is down(nonlinearity(up(x))).
  bool gated_feed_forward = true;
  /// Each block's result is normalised before it joins the residual stream.
  bool post_norms = false;
  /// The family joins the blocks itself. Each, and the output matrix, reads `residual` with no
  /// norm, and a block stores its result in `block_result()`.
  bool bare_blocks = false;
  float embedding_scale = 1;
  /// A factor on each block's result. Since norms ignore scale, it is applied by keeping the
  /// residual stream divided by it.
  float block_scale = 1;
  float logit_scale = 1;
  float default_rope_base = 10000;
  /// Unless the file says otherwise, the last of every so many layers has no window. 0: all have
  /// it.
  int default_window_period = 0;
  /// Unless it is 0, layers with a window have a RoPE of their own, which is never scaled.
  float default_window_rope_base = 0;
  YarnEdges yarn_edges = YarnEdges::whole;
  /// Where `ffn_gate` and `ffn_up` are one matrix, its name.
  std::string_view gate_and_up = "ffn_gate_up";
  std::string_view feed_forward_norm = "ffn_norm";
  std::string_view head_feed_forward_norm = feed_forward_norm;  ///< In an MTP head.
  std::string_view output_norm = "output_norm";
};

/// How an MTP head joins a family's layers. Each function adds ops. A *state* is what the head
/// takes from the position before, and is as wide as the stream.
struct HeadWiring {
  ActivationId stream = ProgramBuilder::residual;  ///< What the layers add to.
  /// Writes the state that follows the model's layers.
  std::function<void(ActivationId state)> add_model_state;
  /// Starts a stream from a token's embedding and a state.
  std::function<void(ActivationId embedded, ActivationId state, ActivationId stream)> add_input;
  /// Returns what the head's attention block reads of such a stream.
  std::function<ActivationId(ActivationId stream)> add_attention_input;
  /// Writes the state that follows the head's layer, and returns what the output matrix reads.
  std::function<ActivationId(ActivationId state)> add_head_state;
};

/// The blocks of a pre-norm transformer. Each layer is one mixer, then one feed-forward block.
class Decoder : public ProgramBuilder {
 public:
  Decoder(ModelReader& reader, const DecoderStyle& style);

  /// The embedding, the layers that `add_layer` adds, and an output matrix that may be tied to the
  /// token table. A model with a pooling type ends in the output norm instead. If the reader has a
  /// draft head, `add_layer` must add that too, as a layer with attention after the last.
  /// `add_inputs` may add ops before the first layer, and returns those of their results that the
  /// layers read. `add_outputs` may add ops after the last.
  Program build(const std::function<void(int)>& add_layer,
                const std::function<std::vector<ActivationId>()>& add_inputs = {},
                const std::function<void()>& add_outputs = {});
  /// Before `build`, for a family whose head departs from the usual one.
  void wire_head(HeadWiring wiring) { head_wiring_ = std::move(wiring); }
  /// With attention and a dense feed-forward block in every layer.
  Program build_dense();

  RmsNorm norm(const std::string& stem, int length);
  [[nodiscard]] float epsilon() const;
  ActivationId block_result() { return activation("result", width()); }

  /// `adjust` may change the op before it is added.
  void add_attention(int layer, const std::function<void(AttentionOp&)>& adjust = {});
  /// The op that precedes a mixer, still without its matrices and output.
  LinearOp begin_mixer(int layer);
  /// Follows a mixer op: the matrix `stem` takes its output, after any norm, to the residual
  /// stream.
  void finish_mixer(int layer, ActivationId mixed, std::string_view stem,
                    std::optional<RmsNorm> mixed_norm = {});
  /// For the point in a layer after which no op mixes rows. The rest of the last layer then skips
  /// the rows that need no output. `live` are what it reads beside the residual stream.
  void keep_outputs_if_last(int layer, std::vector<ActivationId> live = {});

  void add_feed_forward(int layer);
  /// The first half of that block. Returns its hidden rows.
  ActivationId add_gated(int layer);
  /// `route` need only say how scores become weights. If it has a shared gate, or the file says so,
  /// there is a shared expert. `adjust` may change the ops before they are added.
  void add_experts(int layer, RouteOp route,
                   const std::function<void(RouteOp&, ExpertsOp&)>& adjust = {});

  // The parts of that block, for a family that joins them in another way.

  /// Completes such a `route`.
  RouteOp read_route(int layer, RouteOp route);
  /// An op with only its matrices, which work on rows of `row_width`, and its nonlinearity.
  ExpertsOp read_experts(int layer, int row_width);
  /// The first half of the shared expert. Returns its hidden rows.
  ActivationId add_shared_hidden(int layer);

  /// residual += the norm `post_norm` of (`stem` * input).
  void add_normalized(ActivationId input, const std::string& stem, const std::string& post_norm);
  /// Multiplies the residual stream, which the last op must have added a norm's result to.
  void scale_residual(float factor);

 private:
  /// Adds the projection of the heads, and returns the op that is to follow it.
  AttentionOp begin_attention(int layer);
  /// In draft_head.cpp. `output` yields the model's own logits.
  Program finish_with_head(const Tensor& table, const LinearOp& output,
                           const std::function<void(int)>& add_layer,
                           const std::function<void()>& add_outputs);
  HeadWiring usual_head_wiring(const RmsNorm& output_norm);
  void store_head_keys(ActivationId input);
  [[nodiscard]] bool has_window(int layer) const;
  [[nodiscard]] Rope read_layer_rope(int layer, int head_width);
  [[nodiscard]] CacheChoice cache_of(int layer) const;
  ActivationId add_gated(int layer, std::string_view suffix, std::int64_t hidden);
  [[nodiscard]] int expert_width(int layer) const;
  /// None with bare blocks.
  std::optional<RmsNorm> residual_norm(const std::string& stem);
  std::optional<RmsNorm> feed_forward_norm(int layer);
  void finish_block(ActivationId input, const std::string& stem, const std::string& post_norm,
                    std::optional<RmsNorm> input_norm = {});

  DecoderStyle style_;
  int layers_;
  bool embeds_;
  bool drafts_;
  std::vector<ActivationId> layer_inputs_;
  std::optional<HeadWiring> head_wiring_;
};

/// For `add_experts`. Any bias is for choosing alone, and only a file that says so has its weights
/// normalised.
RouteOp read_deepseek_route(ModelReader& reader, int layer, RouteScores scores);

}  // namespace kamerton
