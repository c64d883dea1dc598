#include "models/latent_attention.h"

#include <cmath>
#include <utility>

namespace kamerton {
namespace {

/// Of the heads, once the latent has been expanded.
struct HeadSizes {
  std::int64_t count = 0;
  std::int64_t plain_width = 0;
  std::int64_t rope_width = 0;
  std::int64_t value_width = 0;
};

HeadSizes read_sizes(const ModelReader& reader) {
  // Where the `_mla` keys are present, the plain ones describe the cache.
  const bool split = reader.count_or_zero("attention.key_length_mla") > 0;
  const int key_width = reader.count(split ? "attention.key_length_mla" : "attention.key_length");
  const int rope_width = reader.count("rope.dimension_count");
  reader.require(rope_width < key_width, "rope.dimension_count", "less than a key's length");
  return {reader.count("attention.head_count"), key_width - rope_width, rope_width,
          reader.count(split ? "attention.value_length_mla" : "attention.value_length")};
}

/// Files from before April 2025 have one matrix, with each head's key rows and then its value rows.
/// The keys' part has to be transposed, which no quantised format survives.
void split_expansion(const Tensor& both, const HeadSizes& heads, LatentAttentionOp& op) {
  const std::int64_t rank = both.columns();
  std::vector<float> transposed(heads.plain_width * rank);
  op.key_up = {.name = both.name,
               .format = format_info(both.format).quantized ? WeightFormat::f16 : both.format,
               .shape = {heads.plain_width, rank, heads.count}};
  op.value_up = {.name = both.name,
                 .format = both.format,
                 .shape = {rank, heads.value_width, heads.count},
                 .scales = std::vector(both.scales.size() * heads.count, both.scale_of(0))};
  std::vector<std::byte> keys;
  std::vector<std::byte> values;
  for (std::int64_t row = 0; row < both.rows(); row += heads.plain_width + heads.value_width) {
    const std::vector<float> plain = both.slice(row, heads.plain_width).to_floats();
    for (std::int64_t index = 0; index < std::ssize(plain); ++index) {
      transposed[index % rank * heads.plain_width + index / rank] = plain[index];
    }
    append_encoded(op.key_up.format, transposed, keys);
    const auto own = both.row_range(row + heads.plain_width, heads.value_width);
    values.insert(values.end(), own.begin(), own.end());
  }
  adopt_bytes(op.key_up, std::move(keys));
  adopt_bytes(op.value_up, std::move(values));
}

void read_expansion(ModelReader& reader, int layer, const HeadSizes& heads, LatentAttentionOp& op) {
  if (const std::string both = in_block(layer, "attn_kv_b.weight");
      reader.has_tensor(both) && !reader.has_tensor(in_block(layer, "attn_k_b.weight"))) {
    const std::int64_t rows = heads.count * (heads.plain_width + heads.value_width);
    split_expansion(reader.matrix(both, rows, op.rank()), heads, op);
    return;
  }
  reader.leave_out(in_block(layer, "attn_kv_b."));  // Some files have both forms.
  op.key_up = reader.tensor(in_block(layer, "attn_k_b.weight"),
                            {heads.plain_width, op.rank(), heads.count});
  op.value_up = reader.tensor(in_block(layer, "attn_v_b.weight"),
                              {op.rank(), heads.value_width, heads.count});
}

/// Adds the projection of the latents. Returns the op that follows, without its queries.
LatentAttentionOp project_latents(Decoder& decoder, int layer, ActivationId input) {
  ModelReader& reader = decoder.reader();
  const HeadSizes heads = read_sizes(reader);
  const int rank = reader.count("attention.kv_lora_rank");
  LinearOp linear = decoder.begin_mixer(layer);
  linear.input = input;
  linear.projections = {reader.projection(in_block(layer, "attn_kv_a_mqa"), rank + heads.rope_width,
                                          decoder.width())};
  auto [rope, sharpening] = read_latent_rope(reader, static_cast<int>(heads.rope_width));
  LatentAttentionOp op{
      .latents = decoder.add(std::move(linear), "latents"),
      .norm = decoder.norm(in_block(layer, "attn_kv_a_norm"), rank),
      .rope = std::move(rope),
      .scale = sharpening / std::sqrt(static_cast<float>(heads.plain_width + heads.rope_width))};
  if (layer == reader.layers()) {
    op.shared_cache = 0;  // The draft head's, which the model's own pass fills too.
  }
  return op;
}

/// In all but the smallest models, the queries pass through a low rank too.
ActivationId project_queries(Decoder& decoder, int layer, std::int64_t rows) {
  ModelReader& reader = decoder.reader();
  LinearOp linear = decoder.begin_mixer(layer);
  const int rank = reader.count_or_zero("attention.q_lora_rank");
  if (rank == 0) {
    linear.projections = {reader.projection(in_block(layer, "attn_q"), rows, decoder.width())};
    return decoder.add(std::move(linear), "projected");
  }
  linear.projections = {reader.projection(in_block(layer, "attn_q_a"), rank, decoder.width())};
  return decoder.add({.input = decoder.add(std::move(linear), "low-rank queries"),
                      .norm = decoder.norm(in_block(layer, "attn_q_a_norm"), rank),
                      .projections = {reader.projection(in_block(layer, "attn_q_b"), rows, rank)}},
                     "projected");
}

}  // namespace

void add_latent_attention(Decoder& decoder, int layer) {
  ModelReader& reader = decoder.reader();
  reader.require_supported(reader.flag("attention.causal", true), "attention.causal");
  reader.require_supported(reader.count_or_zero("attention.sliding_window") == 0,
                           "attention.sliding_window");
  const HeadSizes heads = read_sizes(reader);
  LatentAttentionOp op = project_latents(decoder, layer, Decoder::residual);
  op.queries =
      project_queries(decoder, layer, heads.count * (heads.plain_width + heads.rope_width));
  read_expansion(reader, layer, heads, op);
  if (const float rate = reader.number_or_zero("attention.temperature_scale"); rate != 0) {
    op.growth = {rate, reader.count("attention.temperature_length")};
  }
  const ActivationId output = op.output =
      decoder.activation("attended", heads.count * heads.value_width);
  decoder.add(std::move(op));
  decoder.finish_mixer(layer, output, "attn_output");
}

void store_latents(Decoder& decoder, int layer, ActivationId input) {
  LatentAttentionOp op = project_latents(decoder, layer, input);
  op.stores_only = true;
  decoder.add(std::move(op));
}

}  // namespace kamerton
