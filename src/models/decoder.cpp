#include "models/decoder.h"

#include <cmath>
#include <string>
#include <utility>

#include "base/error.h"

namespace kamerton {
namespace {

/// The activations, which every layer reuses.
enum : ActivationId { residual, projected, attended, gated, logits };

struct Shape {
  explicit Shape(const ModelReader& reader)
      : layers(reader.count("block_count")),
        width(reader.count("embedding_length")),
        feed_forward(reader.count("feed_forward_length")),
        heads(reader.count("attention.head_count")),
        kv_heads(reader.count("attention.head_count_kv", heads)),
        head_width(reader.count("attention.key_length", width / heads)),
        epsilon(reader.number("attention.layer_norm_rms_epsilon")) {
    reader.require(heads % kv_heads == 0, "attention.head_count_kv",
                   fmt::format("a divisor of the head count, {}", heads));
    reader.require(head_width > 0, "attention.head_count", "at most the embedding length");
    reader.require(reader.count("attention.value_length", head_width) == head_width,
                   "attention.value_length", fmt::format("the keys' length, {}", head_width));
  }

  [[nodiscard]] std::int64_t query_width() const { return std::int64_t{heads} * head_width; }
  [[nodiscard]] std::int64_t kv_width() const { return std::int64_t{kv_heads} * head_width; }

  int layers;
  int width;
  int feed_forward;
  int heads;
  int kv_heads;
  int head_width;
  float epsilon;
};

class DecoderBuilder {
 public:
  DecoderBuilder(ModelReader& reader, const DecoderStyle& style)
      : reader_(reader), style_(style), shape_(reader) {}

  Program build() && {
    const Tensor table = reader_.token_table("token_embd.weight", shape_.width);
    add(EmbedOp{.table = table, .output = residual});
    for (int layer = 0; layer < shape_.layers; ++layer) {
      add_layer(layer);
    }
    const bool tied = !reader_.has_tensor("output.weight");
    add(LinearOp{.input = residual,
                 .norm = norm("output_norm", shape_.width),
                 .projections = {tied ? Projection{.weights = table}
                                      : reader_.projection("output", table.rows(), shape_.width)},
                 .output = logits});
    add(SelectOp{.logits = logits});

    program_.activations = {
        {"residual", shape_.width},
        {"projected", static_cast<int>(shape_.query_width() + 2 * shape_.kv_width())},
        {"attended", static_cast<int>(shape_.query_width())},
        {"gated", shape_.feed_forward},
        {.name = "logits", .width = static_cast<int>(table.rows()), .outputs_only = true},
    };
    return std::move(program_);
  }

 private:
  void add(Op op) { program_.ops.push_back(std::move(op)); }

  RmsNorm norm(const std::string& stem, int length) {
    return {.weight = reader_.vector(stem + ".weight", length), .epsilon = shape_.epsilon};
  }

  void add_layer(int layer) {
    const std::string block = fmt::format("blk.{}.", layer);
    const int begin = program_.all().end;
    add_attention(block);
    if (layer + 1 == shape_.layers) {
      // No later op mixes rows, so the rest of the last layer can skip those that need no output.
      add(KeepOutputsOp{.activations = {residual, attended}});
    }
    add_to_residual(attended, block + "attn_output", shape_.query_width());
    add(LinearOp{
        .input = residual,
        .norm = norm(block + "ffn_norm", shape_.width),
        .projections = {reader_.projection(block + "ffn_gate", shape_.feed_forward, shape_.width),
                        reader_.projection(block + "ffn_up", shape_.feed_forward, shape_.width)},
        .epilogue = Epilogue::gate,
        .output = gated});
    add_to_residual(gated, block + "ffn_down", shape_.feed_forward);
    program_.layers.push_back({begin, program_.all().end});
  }

  void add_attention(const std::string& block) {
    add(LinearOp{.input = residual,
                 .norm = norm(block + "attn_norm", shape_.width),
                 .projections = {attention_input(block + "attn_q", shape_.query_width()),
                                 attention_input(block + "attn_k", shape_.kv_width()),
                                 attention_input(block + "attn_v", shape_.kv_width())},
                 .output = projected});
    // Read only now that real matrices vouch for the head width, which sizes the frequencies.
    AttentionOp attention{.input = projected,
                          .heads = shape_.heads,
                          .kv_heads = shape_.kv_heads,
                          .head_width = shape_.head_width,
                          .rope = read_rope(reader_, shape_.head_width, style_.rope_pairing),
                          .scale = 1 / std::sqrt(static_cast<float>(shape_.head_width)),
                          .output = attended};
    if (style_.head_norms) {
      attention.query_norm = norm(block + "attn_q_norm", shape_.head_width);
      attention.key_norm = norm(block + "attn_k_norm", shape_.head_width);
    }
    add(std::move(attention));
  }

  Projection attention_input(const std::string& stem, std::int64_t rows) {
    Projection projection = reader_.projection(stem, rows, shape_.width);
    if (style_.attention_bias) {
      projection.bias = reader_.vector(stem + ".bias", rows);
    }
    return projection;
  }

  void add_to_residual(ActivationId input, const std::string& stem, std::int64_t input_width) {
    add(LinearOp{.input = input,
                 .projections = {reader_.projection(stem, shape_.width, input_width)},
                 .epilogue = Epilogue::add,
                 .output = residual});
  }

  ModelReader& reader_;
  DecoderStyle style_;
  Shape shape_;
  Program program_;
};

}  // namespace

Program build_decoder(ModelReader& reader, const DecoderStyle& style) {
  return DecoderBuilder(reader, style).build();
}

}  // namespace kamerton
