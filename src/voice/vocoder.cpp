#include "voice/vocoder.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "base/error.h"
#include "formats/diagnosis.h"
#include "models/model_reader.h"
#include "models/program_builder.h"
#include "speech/fourier.h"

namespace kamerton::voice {
namespace {

constexpr ActivationId residual = ProgramBuilder::residual;

/// The vocoder's keys have no prefix.
int count_of(const Metadata& metadata, std::string_view key, std::optional<int> fallback = {}) {
  const auto value =
      fallback ? metadata.get<std::int64_t>(key, *fallback) : metadata.get<std::int64_t>(key);
  if (value < 1 || value > ModelReader::max_count) {
    throw_inconsistent(metadata.source(), "{} is {}, and must be positive", key, value);
  }
  return static_cast<int>(value);
}

/// Files state only the depthformer's width and depth. The rest is the same in every model.
class DepthformerBuilder {
 public:
  DepthformerBuilder(ModelReader& reader, RmsNorm state_norm)
      : reader_(reader),
        state_norm_(std::move(state_norm)),
        width_(count_of(reader.metadata(), "depthformer_n_embd")),
        head_width_(width_ / query_heads) {
    if (width_ % (2 * query_heads) != 0) {
      throw_inconsistent(reader.metadata().source(),
                         "depthformer_n_embd is {}, and must be a multiple of {}", width_,
                         2 * query_heads);
    }
    program().activations = {{"residual", width_},
                             {"state", static_cast<int>(state_norm_.weight.size())},
                             {"projected", (query_heads + 2 * kv_heads) * head_width_},
                             {"attended", width_},
                             {"logits", code_count, true}};
  }

  DepthformerProgram build() && {
    const Projection split = reader_.projection("depth_linear", std::int64_t{codebooks} * width_,
                                                std::ssize(state_norm_.weight));
    for (int book = 0; book < codebooks; ++book) {
      made_.inputs.at(book) = added_by([&] { add_input(split, book); });
    }
    const int layers = count_of(reader_.metadata(), "depthformer_n_layer");
    made_.layers = added_by([&] {
      for (int layer = 0; layer < layers; ++layer) {
        program().layers.push_back(
            added_by([&] { add_layer(fmt::format("depthformer.layers.{}.", layer)); }));
      }
    });
    for (int book = 0; book < codebooks; ++book) {
      made_.heads.at(book) = added_by([&] { add_head(book); });
      program().entry_points.push_back({fmt::format("code {}", book), made_.heads.at(book)});
    }
    program().validate();
    return std::move(made_);
  }

 private:
  static constexpr int query_heads = 32;
  static constexpr int kv_heads = 8;
  static constexpr ActivationId projected = 2;
  static constexpr ActivationId attended = 3;
  static constexpr ActivationId logits = 4;

  Program& program() { return made_.program; }
  void add(Op op) { program().ops.push_back(std::move(op)); }

  OpRange added_by(const std::function<void()>& add_ops) {
    const int begin = program().all().end;
    add_ops();
    return {begin, program().all().end};
  }

  RmsNorm norm(const std::string& stem, int length) {
    return {reader_.vector(stem + ".weight", length), 1e-5F};
  }

  Tensor codebook(int book, std::string_view part) {
    return reader_.matrix(fmt::format("depth_embeddings.{}.{}.weight", book, part), code_count,
                          width_);
  }

  void add_input(const Projection& split, int book) {
    add(LinearOp{.input = DepthformerProgram::state,
                 .norm = state_norm_,
                 .projections = {rows_of(split, std::int64_t{book} * width_, width_)},
                 .output = residual});
    if (book > 0) {
      add(EmbedOp{
          .table = codebook(book - 1, "embedding"), .output = residual, .accumulates = true});
    }
  }

  void add_to_residual(ActivationId input, const std::string& stem) {
    add(LinearOp{
        .input = input,
        .projections = {reader_.projection(stem, width_, program().activations[input].width)},
        .epilogue = Epilogue::add,
        .output = residual});
  }

  void add_layer(const std::string& block) {
    const auto expand = [&](const char* stem, std::int64_t rows) {
      return reader_.projection(block + stem, rows, width_);
    };
    add(LinearOp{
        .input = residual,
        .norm = norm(block + "operator_norm", width_),
        .projections = {expand("operator.qkv_proj", program().activations[projected].width)},
        .output = projected});
    Heads heads{.queries = query_heads,
                .kv = kv_heads,
                .width = head_width_,
                .query_norm = norm(block + "operator.attention.q_layernorm", head_width_),
                .key_norm = norm(block + "operator.attention.k_layernorm", head_width_),
                .scale = 1 / std::sqrt(static_cast<float>(head_width_))};
    for (int pair = 0; pair < head_width_ / 2; ++pair) {
      heads.rope.frequencies.push_back(
          static_cast<float>(std::pow(1e6, -2.0 * pair / head_width_)));
    }
    add(AttentionOp{.input = projected, .heads = std::move(heads), .output = attended});
    add_to_residual(attended, block + "operator.out_proj");

    constexpr ActivationId gated = logits + 1;
    if (std::ssize(program().activations) == gated) {
      const Tensor first = reader_.table(block + "feed_forward.w1.weight", width_);
      program().activations.push_back({"gated", static_cast<int>(first.rows())});
    }
    const int hidden = program().activations[gated].width;
    add(LinearOp{
        .input = residual,
        .norm = norm(block + "ffn_norm", width_),
        .projections = {expand("feed_forward.w1", hidden), expand("feed_forward.w3", hidden)},
        .epilogue = Epilogue::gate,
        .output = gated});
    add_to_residual(gated, block + "feed_forward.w2");
  }

  void add_head(int book) {
    const std::string stem = fmt::format("depth_embeddings.{}.", book);
    const Tensor table = codebook(book, "embedding");
    const bool tied = !reader_.has_tensor(stem + "to_logits.weight");
    add(KeepOutputsOp{{residual}});
    add(LinearOp{.input = residual,
                 .norm = norm(stem + "embedding_norm", width_),
                 .projections = {{tied ? table : codebook(book, "to_logits")}},
                 .output = logits});
    add(SelectOp{logits});
  }

  ModelReader& reader_;
  RmsNorm state_norm_;
  int width_;
  int head_width_;
  DepthformerProgram made_;
};

/// An LFM2 that embeds, less its table of tokens.
Program build_detokenizer(const FileContents& file) {
  Metadata metadata = file.metadata;
  const bool projects = std::ranges::count(file.tensors, "dense_2.weight", &Tensor::name) > 0;
  if (metadata.get<std::string_view>("general.architecture", "") != "lfm2" || !projects) {
    throw UnsupportedError("{} is no detokenizer; give the model's tokenizer-*.gguf",
                           metadata.source());
  }
  metadata.set("lfm2.pooling_type", std::uint32_t{1});
  Program program = build_model(metadata, file.tensors).program;
  const int outputs = program.activations[program.entry_points.front().output].width;
  if (outputs != 2 * spectrum_bins) {
    throw UnsupportedError("{} has {} outputs, and a spectrum has {}", metadata.source(), outputs,
                           2 * spectrum_bins);
  }
  for (const Op& op : program.ops) {
    const OpTraits traits = traits_of(op);
    if (traits.whole_sequences || (traits.kv && traits.kv->window == 0)) {
      throw UnsupportedError("{} must be causal, with lfm2.attention.sliding_window in every layer",
                             metadata.source());
    }
  }
  program.ops.erase(program.ops.begin());
  for (OpRange& layer : program.layers) {
    layer = {layer.begin - 1, layer.end - 1};
  }
  program.entry_points.front().ops = program.all();
  program.entry_points.front().inputs = {residual};
  return program;
}

/// The norm that the backbone's output matrix reads through.
RmsNorm find_state_norm(const Model& backbone, const FileContents& vocoder) {
  if (!vocoder.metadata.contains("depthformer_n_embd")) {
    throw UnsupportedError("{} is no vocoder of LFM2.5-Audio's; give the model's vocoder-*.gguf",
                           vocoder.metadata.source());
  }
  if (backbone.family != "lfm2" || backbone.embeds() || backbone.vocabulary <= text_end_token) {
    throw UnsupportedError("{} is for LFM2.5-Audio's backbone, and this {} model is none",
                           vocoder.metadata.source(), backbone.family);
  }
  const int width = backbone.program.activations[residual].width;
  const auto split = std::ranges::find(vocoder.tensors, "depth_linear.weight", &Tensor::name);
  if (split != vocoder.tensors.end() && split->columns() != width) {
    throw UnsupportedError("{} is for a model {} wide, and this one is {} wide",
                           vocoder.metadata.source(), split->columns(), width);
  }
  return std::get<LinearOp>(backbone.program.ops[backbone.text().ops.end - 2]).norm.value();
}

/// The table has each codebook's rows in turn.
std::vector<float> sum_of_codes(const Tensor& table, const Frame& frame, float factor) {
  std::vector<float> sums(table.columns());
  std::vector<float> row(table.columns());
  for (int book = 0; book < codebooks; ++book) {
    table.decode_row(book * (table.rows() / codebooks) + frame.at(book), row);
    std::ranges::transform(sums, row, sums.begin(),
                           [&](float sum, float value) { return sum + factor * value; });
  }
  return sums;
}

}  // namespace

Vocoder::Vocoder(const FileContents& vocoder, const FileContents& detokenizer,
                 const Model& backbone) {
  ModelReader reader(vocoder.metadata, vocoder.tensors, "vocoder", {});
  depthformer_ = DepthformerBuilder(reader, find_state_norm(backbone, vocoder)).build();
  detokenizer_ = build_detokenizer(detokenizer);
  backbone_table_ =
      reader.matrix("audio_embedding.embedding.weight", std::int64_t{codebooks} * code_count,
                    backbone.program.activations[residual].width);
  detokenizer_table_ = reader.matrix("emb.emb.weight", std::int64_t{codebooks} * end_code,
                                     detokenizer_.activations[residual].width);
  window_ = reader.has_tensor("istft.window") ? reader.vector("istft.window", window_samples)
                                              : speech::hann_window(window_samples);
  interleaving_ = {count_of(vocoder.metadata, "interleaved_n_text", 6),
                   count_of(vocoder.metadata, "interleaved_n_audio", 12)};
  // The model never runs these.
  reader.leave_out("audio_embedding.embedding_norm.");
  reader.leave_out("audio_embedding.to_logits.");
  reader.check_all_used();
}

std::vector<float> Vocoder::embed_for_backbone(const Frame& frame) const {
  return sum_of_codes(backbone_table_, frame, 1);
}

std::vector<float> Vocoder::embed_for_detokenizer(const Frame& frame) const {
  return sum_of_codes(detokenizer_table_, frame, 1.0F / codebooks);
}

}  // namespace kamerton::voice
