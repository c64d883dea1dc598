#include "models/whisper.h"

#include <algorithm>
#include <cmath>

#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/whisper_bin.h"
#include "models/program_builder.h"

namespace kamerton {
namespace {

constexpr ActivationId residual = ProgramBuilder::residual;
constexpr int taps = 3;
constexpr float epsilon = 1e-5F;

class WhisperBuilder {
 public:
  WhisperBuilder(ModelReader& reader, WhisperModel& model)
      : reader_(reader), model_(model), builder_(reader), width_(builder_.width()) {}

  void add_encoder() {
    const ActivationId features = add_stem();
    builder_.add_layers(model_.encoder_layers, [&](int layer) {
      const std::string block = fmt::format("encoder.blocks.{}.", layer);
      // Keys and values matter only within their layer, so all borrow the first decoder layer's
      // cache before that is filled.
      add_attention(block + "attn", {.cache = {0}, .mask = BidirectionalMask{}});
      add_feed_forward(block + "mlp");
    });
    const ActivationId audio = add_norm("encoder.ln_post");
    for (int layer = 0; layer < model_.decoder_layers; ++layer) {
      const std::string stem = fmt::format("decoder.blocks.{}.cross_attn", layer);
      builder_.add(AttentionOp{.input = project(audio, stem, {".key", ".value"}),
                               .heads = {.kv = model_.heads, .width = width_ / model_.heads},
                               .cache = {layer}});
    }
    builder_.end_encoder(features);
  }

  /// A layer's memory and its text lie in different pages of one cache.
  Program finish_with_decoder() {
    const Tensor table = reader_.matrix("token_embd.weight", model_.vocabulary, width_);
    builder_.add(EmbedOp{
        .table = table,
        .positions = reader_.matrix("decoder.positional_embedding", model_.text_context, width_),
        .output = residual});
    for (int layer = 0; layer < model_.decoder_layers; ++layer) {
      const std::string block = fmt::format("decoder.blocks.{}.", layer);
      add_attention(block + "attn", {.cache = {layer}});
      add_attention(block + "cross_attn", {.cache = {layer}, .mask = MemoryMask{}});
      add_feed_forward(block + "mlp");
    }
    builder_.add(KeepOutputsOp{{residual}});
    return builder_.finish_with_logits(
        builder_.add({.input = add_norm("decoder.ln"), .projections = {{table}}}, "logits"));
  }

 private:
  /// The convolution `stem`, as a matrix from consecutive frames to `outputs` consecutive ones.
  Projection convolution(const std::string& stem, int channels, int outputs) {
    const Tensor kernel = reader_.tensor(stem + ".weight", {taps, channels, width_});
    const std::size_t size = format_info(kernel.format).block_bytes;
    const std::int64_t columns = std::int64_t{channels} * (taps + outputs - 1);
    std::vector<std::byte> bytes(size * columns * width_ * outputs);
    const std::vector<float> bias = reader_.vector(stem + ".bias", width_);
    Projection result{{kernel.name, kernel.format, {columns, std::int64_t{width_} * outputs}}};
    for (std::int64_t frame = 0; frame < outputs; ++frame) {
      const std::byte* weight = kernel.bytes.data();
      for (std::int64_t row = frame * width_; row < (frame + 1) * width_; ++row) {
        for (int channel = 0; channel < channels; ++channel) {
          for (int tap = 0; tap < taps; ++tap, weight += size) {
            std::copy_n(weight, size,
                        &bytes[size * (row * columns + (frame + tap) * channels + channel)]);
          }
        }
      }
      result.bias.insert(result.bias.end(), bias.begin(), bias.end());
    }
    result.weights.storage = Storage::adopt(std::move(bytes));
    result.weights.bytes = result.weights.storage->bytes();
    return result;
  }

  /// A row holds two frames. The first convolution keeps both, and the second has a stride of two.
  /// Returns the input.
  ActivationId add_stem() {
    const int bands = model_.mel_bands;
    const ActivationId features = builder_.activation("features", std::int64_t{2} * bands);
    const ActivationId frames = builder_.activation("frames", std::int64_t{4} * bands);
    builder_.add(UnfoldOp{.input = features, .before = bands, .after = bands, .output = frames});
    const ActivationId pairs =
        builder_.add(with_gelu(frames, convolution("encoder.conv1", bands, 2)), "pairs");
    const ActivationId triples = builder_.activation("heads", std::int64_t{taps} * width_);
    builder_.add(UnfoldOp{.input = pairs, .before = width_, .output = triples});
    builder_.add(with_gelu(triples, convolution("encoder.conv2", width_, 1)), "residual");
    builder_.add(EmbedOp{.table = reader_.matrix("encoder.positional_embedding",
                                                 WhisperModel::audio_context, width_),
                         .output = residual,
                         .accumulates = true});
    return features;
  }

  static LinearOp with_gelu(ActivationId input, Projection projection) {
    return {.input = input,
            .projections = {std::move(projection)},
            .epilogue = Epilogue::activate,
            .nonlinearity = Nonlinearity::gelu_erf};
  }

  /// Only the keys go without a bias, so any other that is missing has been lost.
  Projection projection(const std::string& stem, std::int64_t rows, std::int64_t columns) {
    Projection result = reader_.projection(stem, rows, columns);
    if (!stem.ends_with(".key")) {
      reader_.require_tensor(stem + ".bias");
    }
    return result;
  }

  void add_to_residual(ActivationId input, const std::string& stem) {
    builder_.add_to_residual(input, stem);
    reader_.require_tensor(stem + ".bias");
  }

  ActivationId add_norm(const std::string& stem) {
    const ActivationId output = builder_.activation("normalized", width_);
    const RmsNorm norm{reader_.vector(stem + ".weight", width_), epsilon};
    builder_.add(NormOp{.input = residual,
                        .norm = norm,
                        .centered = true,
                        .bias = reader_.vector(stem + ".bias", width_),
                        .output = output});
    return output;
  }

  ActivationId project(ActivationId input, const std::string& stem,
                       std::initializer_list<const char*> parts) {
    LinearOp op{.input = input};
    for (const char* part : parts) {
      op.projections.push_back(projection(stem + part, width_, width_));
    }
    return builder_.add(std::move(op), "heads");
  }

  void add_attention(const std::string& stem, AttentionOp op) {
    const ActivationId normalized = add_norm(stem + "_ln");
    op.input = op.cross() ? project(normalized, stem, {".query"})
                          : project(normalized, stem, {".query", ".key", ".value"});
    const int head_width = width_ / model_.heads;
    op.heads = {.queries = model_.heads,
                .kv = model_.heads,
                .width = head_width,
                .scale = 1 / std::sqrt(static_cast<float>(head_width))};
    op.output = builder_.activation("attended", width_);
    builder_.add(op);
    add_to_residual(op.output, stem + ".out");
  }

  void add_feed_forward(const std::string& stem) {
    const ActivationId normalized = add_norm(stem + "_ln");
    const std::int64_t hidden = reader_.table(stem + ".0.weight", width_).rows();
    add_to_residual(
        builder_.add(with_gelu(normalized, projection(stem + ".0", hidden, width_)), "hidden"),
        stem + ".2");
  }

  ModelReader& reader_;
  WhisperModel& model_;
  ProgramBuilder builder_;
  int width_;
};

WhisperModel read_shape(const ModelReader& reader) {
  WhisperModel model;
  model.family = "whisper";
  model.mel_bands = reader.count("audio.mel_bands");
  model.width = reader.count("embedding_length");
  model.heads = reader.count("attention.head_count");
  model.encoder_layers = reader.count("audio.block_count");
  model.decoder_layers = reader.count("block_count");
  model.text_context = reader.count("context_length");
  model.vocabulary = reader.count("vocab_size");
  const auto require_count = [&](std::string_view name, int value) {
    reader.require(reader.count(name) == value, name, std::to_string(value));
  };
  require_count("audio.context_length", WhisperModel::audio_context);
  require_count("audio.embedding_length", model.width);
  require_count("audio.head_count", model.heads);
  reader.require(model.width % model.heads == 0, "attention.head_count", "a divisor of the width");
  reader.require(model.text_context >= 16 && model.text_context <= WhisperModel::audio_context,
                 "context_length", "from 16 to 1500");
  reader.require(is_whisper_vocabulary(model.vocabulary), "vocab_size", "from 51864 to 51866");
  return model;
}

std::vector<AlignmentHead> read_alignment_heads(const ModelReader& reader,
                                                const WhisperModel& model) {
  constexpr std::string_view key = "whisper.alignment_heads";
  if (!reader.metadata().contains(key)) {
    return {};
  }
  const auto pairs = reader.metadata().get_array<std::int32_t>(key);
  std::vector<AlignmentHead> heads;
  for (std::size_t index = 0; index + 1 < pairs.size(); index += 2) {
    heads.push_back({pairs[index], pairs[index + 1]});
  }
  const auto exists = [&](AlignmentHead own) {
    return own.layer >= 0 && own.layer < model.decoder_layers && own.head >= 0 &&
           own.head < model.heads;
  };
  reader.require(pairs.size() % 2 == 0 && std::ranges::all_of(heads, exists) &&
                     std::ssize(heads) <= std::int64_t{model.decoder_layers} * model.heads,
                 "alignment_heads", "pairs of a layer and a head of the decoder");
  return heads;
}

std::vector<int> find_cross_attention(const Program& program) {
  std::vector<int> ops;
  for (int index = 0; index < program.all().end; ++index) {
    if (const auto* op = std::get_if<AttentionOp>(&program.ops[index]);
        op != nullptr && op->cross()) {
      ops.push_back(index);
    }
  }
  return ops;
}

}  // namespace

WhisperModel build_whisper(const Metadata& metadata, std::span<const Tensor> tensors) {
  if (const auto family = metadata.get<std::string_view>("general.architecture");
      family != "whisper") {
    throw UnsupportedError("{} is a {} model, which cannot transcribe; use a Whisper model",
                           metadata.source(), quote(family));
  }
  ModelReader reader(metadata, tensors, "whisper", {});
  WhisperModel model = read_shape(reader);
  WhisperBuilder builder(reader, model);
  builder.add_encoder();
  model.program = builder.finish_with_decoder();
  model.cross_attention = find_cross_attention(model.program);
  model.alignment_heads = read_alignment_heads(reader, model);
  reader.check_all_used();
  model.program.validate();
  for (const Tensor& tensor : tensors) {
    model.parameters += tensor.elements();
    model.weight_bytes += tensor.bytes.size();
  }
  return model;
}

}  // namespace kamerton
