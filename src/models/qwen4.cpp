// Qwen3.8-Flash-Next: Qwen3.5's blocks on a residual of several streams. Attention sees only what
// an indexer chooses, and one layer takes in hashed n-grams.

#include <utility>

#include "models/families.h"
#include "models/qwen35.h"
#include "program/cache_groups.h"

namespace kamerton {
namespace {

/// The residual. A block reads a gated mean of its streams, and each takes a share of the result.
class Streams {
 public:
  explicit Streams(Decoder& decoder)
      : decoder_(decoder),
        reader_(decoder.reader()),
        count_(reader_.count("hyper_connection.count")),
        width_(std::int64_t{count_} * decoder.width()),
        streams_(decoder.activation("streams", width_)),
        normed_(decoder.activation("normed streams", width_)) {
    reader_.require(count_ > 1, "hyper_connection.count", "at least 2");
  }

  /// Each starts as the token's embedding. Returns what a block needs in order to write to them.
  std::vector<ActivationId> begin() {
    decoder_.add(SpreadOp{.input = Decoder::residual, .streams = count_, .output = streams_});
    return {streams_, normed_};
  }

  /// The names of the tensors that join the block to the streams start with `stem`.
  void add_block(const std::string& stem, const std::function<void()>& add_ops) {
    const auto [down, shares] = reader_.projections(stem + "down_inject", {stem + "down", rank()},
                                                    {stem + "inject", count_}, width_);
    read(stem, down);
    add_ops();
    decoder_.add(SpreadOp{.input = decoder_.block_result(),
                          .streams = count_,
                          .shares = LearnedShares{normed_, shares.weights.to_floats()},
                          .accumulates = true,
                          .output = streams_});
  }

  void finish() { read("output_hc_", reader_.projection("output_hc_down", rank(), width_)); }

  /// A stream takes the n-grams' value as far as it matches its key, and a convolution of that.
  void take_ngrams(int layer, const NgramOp& ngrams) {
    const auto name = [&](std::string_view stem) { return in_block(layer, "ple_").append(stem); };
    const auto project = [&](std::string_view stem, std::int64_t rows) {
      const std::int64_t columns = ngrams.table.columns() * std::ssize(ngrams.heads);
      return LinearOp{.input = ngrams.output,
                      .projections = {reader_.projection(name(stem), rows, columns)}};
    };
    const ActivationId keys = decoder_.add(project("key", width_), "stream gates");
    add_norm(keys, norm(name("norm_key")), keys);
    add_norm(streams_, norm(name("norm_query")), normed_);
    const ActivationId taken = decoder_.activation("taken n-grams", width_);
    SpreadOp spread{.input = decoder_.add(project("value", decoder_.width()), "result"),
                    .streams = count_,
                    .shares = MatchedShares{keys, normed_},
                    .output = taken};
    decoder_.add(spread);
    spread.accumulates = true;
    spread.output = streams_;
    decoder_.add(spread);
    add_norm(taken, norm(name("norm_conv")), taken);
    SiluConvOp conv{.input = {taken, 0},
                    .conv = reader_.conv(name("conv1d.weight"), "ple.conv_kernel", width_),
                    .dilation = static_cast<int>(ngrams.multipliers.size()),
                    .accumulates = true,
                    .output = streams_};
    reader_.require_supported(conv.history() <= SiluConvOp::max_history, "ple.conv_kernel");
    decoder_.add(std::move(conv));
  }

 private:
  [[nodiscard]] int rank() const { return reader_.count("hyper_connection.low_rank"); }

  RmsNorm norm(const std::string& stem) { return decoder_.norm(stem, static_cast<int>(width_)); }

  void add_norm(ActivationId input, RmsNorm norm, ActivationId output) {
    decoder_.add(
        NormOp{.input = input, .norm = std::move(norm), .output = output, .stretches = count_});
  }

  /// The model divides the gates' input, the shares' input and the sum of the streams by their
  /// number. All three come from the norm, so its weights do that.
  void read(const std::string& stem, const Projection& down) {
    RmsNorm divided = norm(stem + "norm");
    for (float& weight : divided.weight) {
      weight /= static_cast<float>(count_);
    }
    add_norm(streams_, std::move(divided), normed_);
    const ActivationId low = decoder_.add(
        {.input = normed_, .projections = {down}, .epilogue = Epilogue::activate}, "low rank");
    const ActivationId gates = decoder_.add(
        {.input = low, .projections = {reader_.projection(stem + "up", width_, rank())}},
        "stream gates");
    decoder_.add(
        MixOp{.input = normed_, .gates = gates, .streams = count_, .output = Decoder::residual});
  }

  Decoder& decoder_;
  ModelReader& reader_;
  int count_;
  std::int64_t width_;
  ActivationId streams_;
  ActivationId normed_;
};

/// The layer that takes the n-grams, if any.
std::optional<int> read_ngram_layer(const ModelReader& reader) {
  constexpr std::string_view name = "ple.layers";
  const MetadataEntry* entry = reader.metadata().entry(reader.key(name));
  if (entry == nullptr || entry->count == 0) {
    return std::nullopt;
  }
  reader.require_supported(entry->count == 1, name);
  const int layer = reader.in_layer(name, 0);
  reader.require(layer < reader.layers(), name, "a list of layers");
  return layer;
}

NgramOp read_ngrams(Decoder& decoder) {
  constexpr int longest_ngram = 8;
  ModelReader& reader = decoder.reader();
  const int length = reader.count("ple.ngram_size");
  reader.require_supported(length >= 2 && length <= longest_ngram, "ple.ngram_size");
  const int heads_each = reader.count("ple.heads_per_ngram");
  const std::int64_t heads = std::int64_t{heads_each} * (length - 1);
  const auto list = [&](std::string_view name, std::int64_t count) {
    auto values = reader.metadata().get_array<std::uint64_t>(reader.key(name));
    reader.require(std::ssize(values) >= count, name, fmt::format("a list of {} numbers", count));
    values.resize(count);
    return values;
  };
  NgramOp op{.table = reader.table("per_layer_token_embd.weight",
                                   reader.count("embedding_length_per_layer_input")),
             .multipliers = list("ple.layer_multipliers", length),
             .separator = reader.count_or_zero("ple.eos_token_id")};
  const std::vector<std::uint64_t> firsts = list("ple.head_offsets", heads);
  const std::vector<std::uint64_t> sizes = list("ple.head_vocab_sizes", heads);
  const auto rows = static_cast<std::uint64_t>(op.table.rows());
  for (int head = 0; head < heads; ++head) {
    reader.require(sizes[head] > 0 && firsts[head] < rows && sizes[head] <= rows - firsts[head],
                   "ple.head_vocab_sizes", fmt::format("within the table's {} rows", rows));
    op.heads.push_back({2 + head / heads_each, static_cast<std::int64_t>(firsts[head]),
                        static_cast<std::int64_t>(sizes[head])});
  }
  op.output = decoder.activation("n-grams", heads * op.table.columns());
  return op;
}

/// Adds a layer's indexer, if it has one, and returns the mask for its attention.
Mask add_indexer(Decoder& decoder, int layer) {
  constexpr std::string_view span_key = "attention.compress_ratios";
  ModelReader& reader = decoder.reader();
  const auto name = [&](std::string_view stem) { return in_block(layer, "indexer.").append(stem); };
  const int span =
      reader.is_list(span_key) ? reader.in_layer(span_key, layer) : reader.count_or_zero(span_key);
  if (span == 0) {
    reader.leave_out(name(""));
    return CausalMask{};
  }
  reader.require_supported(page_tokens % span == 0, span_key);
  const int tokens = reader.count("attention.indexer.top_k");
  reader.require(tokens % span == 0, "attention.indexer.top_k", "a whole number of spans");
  const int heads = reader.count("attention.indexer.head_count");
  const int width = reader.count("attention.indexer.key_length");
  LinearOp linear = decoder.begin_mixer(layer);
  linear.projections = {
      reader.projection(name("q_proj"), std::int64_t{heads} * width, decoder.width()),
      reader.projection(name("k_proj"), width, decoder.width())};
  const IndexOp op{.input = decoder.add(std::move(linear), "indexer's heads"),
                   .heads = heads,
                   .query_norm = decoder.norm(name("q_norm"), width),
                   .key_norm = decoder.norm(name("k_norm"), width),
                   .rope = read_rope(reader, width, RopePairing::halves, 10000),
                   .span_tokens = span,
                   .budget = tokens / span,
                   .output = decoder.activation("chosen spans", tokens / span)};
  decoder.add(op);
  return IndexedMask{op.output, span};
}

void add_mixer(Decoder& decoder, int layer) {
  if (has_delta_net(decoder.reader(), layer)) {
    add_delta_net(decoder, layer, {.sigmoid_gates = true});
    return;
  }
  const Mask mask = add_indexer(decoder, layer);
  decoder.add_attention(layer, [&](AttentionOp& op) { op.mask = mask; });
}

}  // namespace

Program build_qwen4_exp(ModelReader& reader) {
  reader.forgo_draft_head();
  reader.leave_out_last_blocks(reader.declared_draft_blocks());
  reader.require_supported(reader.flag("attention.causal", true), "attention.causal");
  reader.require_supported(reader.count_or_zero("attention.sliding_window") == 0,
                           "attention.sliding_window");
  Decoder decoder(reader, {.head_norms = true, .gated_attention = true, .bare_blocks = true});
  Streams streams(decoder);
  const std::optional<int> ngram_layer = read_ngram_layer(reader);
  const NgramOp ngrams = ngram_layer ? read_ngrams(decoder) : NgramOp();
  if (ngram_layer) {
    decoder.add(ngrams);  // First, since it runs on the host wherever the other ops do.
  }
  const auto add_layer = [&](int layer) {
    if (layer == ngram_layer) {
      streams.take_ngrams(layer, ngrams);
    }
    streams.add_block(in_block(layer, "hc_attn_"), [&] { add_mixer(decoder, layer); });
    streams.add_block(in_block(layer, "hc_ffn_"), [&] { add_qwen_experts(decoder, layer); });
  };
  return decoder.build(
      add_layer, [&] { return streams.begin(); }, [&] { streams.finish(); });
}

}  // namespace kamerton
