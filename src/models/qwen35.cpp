// Qwen3-Next, Qwen3.5 and later: gated delta-rule layers, with gated attention in every few.

#include "models/qwen35.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "models/attention.h"
#include "models/families.h"

namespace kamerton {
namespace {

int attention_interval(const ModelReader& reader) {
  return reader.count("full_attention_interval", 4);
}

/// `block_count` may include blocks for multi-token prediction, whether or not the file has them,
/// and not every writer says so.
void leave_out_extras(ModelReader& reader) {
  const int blocks = reader.layers();
  int extra = reader.declared_draft_blocks();
  const std::string last = in_block(blocks - 1, "");
  const bool after_whole_groups = blocks > 1 && (blocks - 1) % attention_interval(reader) == 0;
  if (reader.has_tensors(last + "nextn.") || (after_whole_groups && !reader.has_tensors(last))) {
    extra = std::max(extra, 1);
  }
  reader.leave_out_last_blocks(extra);
  reader.leave_out("mtp.");
}

/// Queries, keys and values; gates; alpha; and beta.
std::vector<Projection> read_projections(Decoder& decoder, int layer, const DeltaNetOp& op) {
  ModelReader& reader = decoder.reader();
  const auto name = [&](std::string_view stem) { return in_block(layer, stem); };
  // Qwen3-Next's merged matrices hold all of one key head's rows, and then the next one's.
  const auto unmerge = [&](std::string_view stem, std::int64_t first, std::int64_t second,
                           std::initializer_list<std::int64_t> runs) {
    const Tensor whole =
        gather_runs(reader.matrix(name(stem), first + second, decoder.width()), runs);
    return std::array{Projection{whole.slice(0, first)}, Projection{whole.slice(first, second)}};
  };
  const std::int64_t group = op.value_heads / op.key_heads;
  const std::int64_t values = std::int64_t{op.value_heads} * op.value_width;
  const std::int64_t channels = std::int64_t{2} * op.key_heads * op.key_width + values;
  const auto [qkv, gate] =
      op.adjacent_values && reader.has_tensor(name("ssm_in.weight"))
          ? unmerge("ssm_in.weight", channels, values,
                    {op.key_width, op.key_width, group * op.value_width, group * op.value_width})
          : reader.projections(name("attn_qkv_gate"), {name("attn_qkv"), channels},
                               {name("attn_gate"), values}, decoder.width());
  const auto [beta, alpha] =
      op.adjacent_values
          ? unmerge("ssm_ba.weight", op.value_heads, op.value_heads, {group, group})
          : reader.projections(name("ssm_beta_alpha"), {name("ssm_beta"), op.value_heads},
                               {name("ssm_alpha"), op.value_heads}, decoder.width());
  return {qkv, gate, alpha, beta};
}

enum class Kind { dense, experts, next };

Program build(ModelReader& reader, Kind kind) {
  leave_out_extras(reader);
  Decoder decoder(
      reader,
      {.head_norms = true, .gated_attention = true, .feed_forward_norm = "post_attention_norm"});
  return decoder.build([&](int layer) {
    if (has_delta_net(reader, layer)) {
      add_delta_net(decoder, layer, {.adjacent_values = kind == Kind::next});
    } else {
      decoder.add_attention(layer);
    }
    if (kind != Kind::dense) {
      add_qwen_experts(decoder, layer);
    } else {
      decoder.add_feed_forward(layer);
    }
  });
}

}  // namespace

bool has_delta_net(const ModelReader& reader, int layer) {
  if (layer == reader.layers()) {
    return false;  // The MTP head.
  }
  if (reader.is_list("attention.recurrent_layers")) {
    return reader.in_layer("attention.recurrent_layers", layer) != 0;
  }
  // A list of KV heads has a zero for each recurrent layer, unless it merely repeats one number.
  if (reader.is_list("attention.head_count_kv") && kv_heads_in(reader, 0) == 0) {
    return kv_heads_in(reader, layer) == 0;
  }
  return (layer + 1) % attention_interval(reader) != 0;
}

void add_delta_net(Decoder& decoder, int layer, DeltaNetOp op) {
  ModelReader& reader = decoder.reader();
  const auto name = [&](std::string_view stem) { return in_block(layer, stem); };
  op.key_heads = reader.count("ssm.group_count");
  op.key_width = reader.count("ssm.state_size");
  op.value_heads = reader.count("ssm.time_step_rank");
  op.l2_epsilon = 1e-6F;
  const int values = reader.count("ssm.inner_size");
  reader.require(op.value_heads % op.key_heads == 0 && values % op.value_heads == 0,
                 "ssm.time_step_rank", "a multiple of ssm.group_count that divides ssm.inner_size");
  if (!op.adjacent_values && op.value_heads != op.key_heads &&
      !reader.flag("ssm.v_head_reordered", true)) {
    throw UnsupportedError(
        "{} keeps its value heads in the checkpoint's order; run `kamerton convert` on the "
        "checkpoint",
        reader.metadata().source());
  }
  op.value_width = values / op.value_heads;
  const std::int64_t channels = std::int64_t{2} * op.key_heads * op.key_width + values;
  LinearOp linear = decoder.begin_mixer(layer);
  linear.projections = read_projections(decoder, layer, op);
  op.input = decoder.add(std::move(linear), "projected");
  op.conv = reader.conv(name("ssm_conv1d.weight"), "ssm.conv_kernel", channels);
  op.decay_rate = reader.decay_rates(name("ssm_a"), {op.value_heads});
  op.time_bias = reader.vector(name(reader.has_tensor(name("ssm_dt")) ? "ssm_dt" : "ssm_dt.bias"),
                               op.value_heads);
  op.output_norm = decoder.norm(name("ssm_norm"), op.value_width);
  op.output = decoder.activation("attended", values);
  decoder.add(op);
  decoder.finish_mixer(layer, op.output, "ssm_out");
}

void add_qwen_experts(Decoder& decoder, int layer) {
  const std::string gate = in_block(layer, "ffn_gate_inp_shexp.weight");
  decoder.add_experts(
      layer, {.sum_epsilon = 0, .shared_gate = decoder.reader().vector(gate, decoder.width())});
}

Program build_qwen3_next(ModelReader& reader) {
  return build(reader, Kind::next);
}

Program build_qwen35(ModelReader& reader) {
  return with_interleaved_axes(reader, build(reader, Kind::dense));
}

Program build_qwen35_moe(ModelReader& reader) {
  return with_interleaved_axes(reader, build(reader, Kind::experts));
}

}  // namespace kamerton
