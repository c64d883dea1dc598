// Qwen3.8-Flash-Next: Qwen3.5's blocks on a residual of several streams. Attention sees only what
// an indexer chooses, and one layer takes in hashed n-grams.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "models/families.h"
#include "models/qwen35.h"
#include "program/cache_groups.h"

namespace kamerton {
namespace {

/// A matrix that multiplies each of `count` stretches of its input by this one. In every format, a
/// block of zero bytes holds zeros.
Tensor repeat_on_diagonal(const Tensor& matrix, int count) {
  const std::size_t row_bytes = matrix.row(0).size();
  std::vector<std::byte> bytes(matrix.size_bytes() * count * count);
  for (std::int64_t row = 0; row < count * matrix.rows(); ++row) {
    const std::int64_t stretch = row / matrix.rows();
    std::ranges::copy(matrix.row(row % matrix.rows()), &bytes[(row * count + stretch) * row_bytes]);
  }
  Tensor whole = matrix;
  whole.shape = {count * matrix.columns(), count * matrix.rows()};
  adopt_bytes(whole, std::move(bytes));
  return whole;
}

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
    const auto [down, shares] = read_down_and_shares(stem);
    read(streams_, stem, down);
    add_ops();
    decoder_.add(SpreadOp{.input = decoder_.block_result(),
                          .streams = count_,
                          .shares = LearnedShares{normed_, shares.weights.to_floats()},
                          .accumulates = true,
                          .output = streams_});
  }

  /// Mixes the streams for the output matrix.
  void finish(const std::string& stem = "output_hc_") {
    read(streams_, stem, reader_.projection(stem + "down", rank(), width_));
  }

  /// The head's state is all the streams, normalised. One matrix takes each to the head's own.
  HeadWiring wire_head() {
    const std::string block = in_block(reader_.layers(), "");
    const int width = decoder_.width();
    const std::vector<Tensor> mixers =
        reader_.column_parts(block + "nextn.eh_proj.weight", width, width, 2);
    const auto add_state = [=, this](ActivationId state) {
      add_norm(streams_, norm(block + "nextn.hnorm"), state);
    };
    const auto add_input = [=, this, each = repeat_on_diagonal(mixers[1], count_)](
                               ActivationId embedded, ActivationId state, ActivationId streams) {
      decoder_.add(LinearOp{.input = state, .projections = {{each}}, .output = streams});
      const ActivationId token = decoder_.add({.input = embedded,
                                               .norm = decoder_.norm(block + "nextn.enorm", width),
                                               .projections = {{mixers[0]}}},
                                              "result");
      decoder_.add(
          SpreadOp{.input = token, .streams = count_, .accumulates = true, .output = streams});
    };
    const auto add_attention_input = [=, this](ActivationId streams) {
      read(streams, block + "hc_attn_", read_down_and_shares(block + "hc_attn_").front());
      return Decoder::residual;
    };
    const auto add_head_state = [=, this](ActivationId state) {
      add_state(state);
      finish(block + "nextn.hc_head_");
      return Decoder::residual;
    };
    return {streams_, add_state, add_input, add_attention_input, add_head_state};
  }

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

  std::array<Projection, 2> read_down_and_shares(const std::string& stem) {
    return reader_.projections(stem + "down_inject", {stem + "down", rank()},
                               {stem + "inject", count_}, width_);
  }

  void add_norm(ActivationId input, RmsNorm norm, ActivationId output) {
    decoder_.add(
        NormOp{.input = input, .norm = std::move(norm), .output = output, .stretches = count_});
  }

  /// The model divides the gates' input, the shares' input and the sum of the streams by their
  /// number. All three come from the norm, so its weights do that.
  void read(ActivationId streams, const std::string& stem, const Projection& down) {
    RmsNorm divided = norm(stem + "norm");
    for (float& weight : divided.weight) {
      weight /= static_cast<float>(count_);
    }
    add_norm(streams, std::move(divided), normed_);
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
  // An Index op shares no cache, so the MTP head sees every token. That can change only drafts.
  const int span = layer == reader.layers()   ? 0
                   : reader.is_list(span_key) ? reader.in_layer(span_key, layer)
                                              : reader.count_or_zero(span_key);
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
  if (reader.has_draft_head()) {
    decoder.wire_head(streams.wire_head());
  }
  const auto add_layer = [&](int layer) {
    if (layer == ngram_layer) {
      streams.take_ngrams(layer, ngrams);
    }
    streams.add_block(in_block(layer, "hc_attn_"), [&] { add_mixer(decoder, layer); });
    streams.add_block(in_block(layer, "hc_ffn_"), [&] { add_qwen_experts(decoder, layer); });
  };
  Program program = decoder.build(
      add_layer, [&] { return streams.begin(); }, [&] { streams.finish(); });
  return with_interleaved_axes(reader, std::move(program));
}

}  // namespace kamerton
