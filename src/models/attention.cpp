#include "models/attention.h"

#include <cmath>
#include <utility>

#include "base/error.h"

namespace kamerton {

int kv_heads_in(const ModelReader& reader, int layer) {
  constexpr std::string_view name = "attention.head_count_kv";
  if (!reader.is_list(name)) {
    return reader.count(name, reader.count("attention.head_count"));
  }
  // An MTP head from another file has no entry, and is like the last layer with attention.
  if (layer == reader.count("block_count")) {
    int heads = 0;
    while (heads == 0 && layer > 0) {
      heads = reader.in_layer(name, --layer);
    }
    return heads;
  }
  return reader.in_layer(name, layer);
}

int read_window(const ModelReader& reader) {
  return reader.count_or_zero("attention.sliding_window");
}

BidirectionalMask read_two_sided_window(const ModelReader& reader) {
  reader.require(read_window(reader) > 1, "attention.sliding_window", "at least 2");
  return {.reach = read_window(reader) / 2};
}

AttentionOp project_attention(ProgramBuilder& builder, int layer, LinearOp linear,
                              const AttentionForm& form) {
  ModelReader& reader = builder.reader();
  AttentionOp op{.heads = {.queries = reader.count("attention.head_count"),
                           .kv = kv_heads_in(reader, layer),
                           .gated = form.gated,
                           .head_gates = form.head_gates},
                 .cache = form.cache};
  const bool own_width = form.windowed && reader.count_or_zero("attention.key_length_swa") > 0;
  const std::string_view value_key =
      own_width ? "attention.value_length_swa" : "attention.value_length";
  op.heads.width = own_width
                       ? reader.count("attention.key_length_swa")
                       : reader.count("attention.key_length", builder.width() / op.heads.queries);
  reader.require(op.heads.kv > 0 && op.heads.queries % op.heads.kv == 0, "attention.head_count_kv",
                 fmt::format("a divisor of the head count, {}", op.heads.queries));
  reader.require(op.heads.width > 0, "attention.head_count", "at most the embedding length");
  op.heads.scale = reader.number_or_zero("attention.scale");
  if (op.heads.scale == 0) {
    op.heads.scale = 1 / std::sqrt(static_cast<float>(op.heads.width));
  }

  const std::int64_t output_width = std::int64_t{op.heads.queries} * op.heads.width;
  const std::int64_t query_width = form.gated ? 2 * output_width : output_width;
  const std::int64_t kv_width = std::int64_t{op.heads.kv} * op.heads.width;
  const auto projection = [&](std::string_view stem, std::int64_t rows) {
    return reader.projection(in_block(layer, stem), rows, builder.width());
  };
  if (form.cache.borrowed) {
    linear.projections = {projection("attn_q", query_width)};
    // Some files keep the tensors that such a layer has no use for.
    reader.leave_out(in_block(layer, "attn_k"));
    reader.leave_out(in_block(layer, "attn_v"));
  } else if (reader.has_tensor(in_block(layer, "attn_qkv.weight"))) {
    linear.projections = {projection("attn_qkv", query_width + 2 * kv_width)};
  } else {
    const bool same =
        form.keys_may_be_values && !reader.has_tensor(in_block(layer, "attn_v.weight"));
    linear.projections = {projection("attn_q", query_width), projection("attn_k", kv_width),
                          projection(same ? "attn_k" : "attn_v", kv_width)};
  }
  if (form.head_gates) {
    linear.projections.push_back(projection("attn_gate", op.heads.queries));
  }
  reader.require_supported(reader.count(value_key, op.heads.width) == op.heads.width, value_key);
  op.input = builder.add(std::move(linear), "projected");
  op.output = builder.activation("attended", output_width);
  return op;
}

void store_keys(ProgramBuilder& builder, LinearOp linear, AttentionOp op) {
  std::vector<Projection>& projections = linear.projections;
  if (projections.size() > 1) {
    projections.erase(projections.begin());
  } else {
    const std::int64_t rows = std::int64_t{2} * op.heads.kv * op.heads.width;
    projections = {rows_of(projections.front(), projections.front().weights.rows() - rows, rows)};
  }
  op.input = builder.add(std::move(linear), "projected");
  op.heads.queries = 0;
  op.mask = CausalMask{op.window()};
  builder.add(std::move(op));
}

}  // namespace kamerton
