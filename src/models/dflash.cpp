// DFlash: a few Qwen3 layers that guess a whole block of tokens in one pass.
//
// They never see the text. The model's own pass mixes the states that enter some of its layers, and
// stores each of the drafter's layers' keys and values from that mix, for every row. A draft runs
// the last token and some mask tokens through the layers, and each mask's row yields a guess.
//
// DFlash2 puts a convolution over the block before and after each attention and feed-forward block,
// and has a selector, which the host applies to each row's best candidates.

#include "models/dflash.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "formats/diagnosis.h"
#include "models/attention.h"
#include "models/drafter_builder.h"
#include "models/hadamard.h"
#include "models/keys.h"
#include "program/batch.h"

namespace kamerton {
namespace {

constexpr std::string_view dflash_family = "dflash";
constexpr int usual_block_size = 16;

constexpr auto dflash_keys = std::to_array<std::string_view>(
    {"block_size", "conv_group_size", "conv_kernel_size", "embedding_scale", "sample_from_anchor",
     "selector_rank", "selector_top_k", "target_layers"});

class DFlashBuilder : DrafterBuilder {
 public:
  DFlashBuilder(ModelReader& reader, const Model& model)
      : DrafterBuilder(reader, model),
        vocabulary_(model.vocabulary),
        second_version_(reader.has_tensor("selector_hidden.weight")) {}

  Program build() {
    mix_states();
    const std::vector<LayerHeads> layers = store_context();
    copy_rest();
    const int begin = op_count();
    add_block_pass(layers);
    return finish(begin);
  }

  BlockDrafting read_drafting() {
    ModelReader& file = reader();
    const auto mask = file.metadata().get<std::int64_t>("tokenizer.ggml.mask_token_id");
    if (mask < 0 || mask >= vocabulary_) {
      throw ArgumentError(
          "the DFlash drafter {} has the mask token {}, and the model a vocabulary of {}; use the "
          "drafter of this model",
          file.metadata().source(), mask, vocabulary_);
    }
    const int block = file.count("block_size", usual_block_size);
    file.require(block > 1, "block_size", "at least 2");
    BlockDrafting drafting{.mask = static_cast<Token>(mask),
                           .most_drafts = std::min(block, max_decode_rows) - 1};
    if (second_version_) {
      const int rank = file.count("selector_rank");
      drafting.selector = {file.matrix("selector_predecessor.weight", vocabulary_, rank),
                           file.matrix("selector_successor.weight", vocabulary_, rank),
                           file.count("selector_top_k")};
      file.require_supported(drafting.selector->candidates <= max_candidates, "selector_top_k");
    }
    return drafting;
  }

 private:
  /// A layer's queries, keys and values, and its attention to them.
  struct LayerHeads {
    LinearOp projection;
    AttentionOp attention;
  };

  /// The numbers of the layers whose inputs are mixed. One past the last means its output.
  std::vector<std::int64_t> read_taps() {
    const Metadata& metadata = reader().metadata();
    auto taps = metadata.get_array<std::int64_t>(reader().key("target_layers"));
    reader().require(!taps.empty() && std::ranges::min(taps) >= 0, "target_layers",
                     "a list of layers");
    if (const std::int64_t last = std::ranges::max(taps); last > std::ssize(source_.layers)) {
      throw ArgumentError(
          "the DFlash drafter {} reads the state after {} layers, and the model has {}; use the "
          "drafter of this model",
          metadata.source(), last, source_.layers.size());
    }
    return taps;
  }

  /// Each state is multiplied by its share of `fc` as it passes, so none has to be kept.
  void mix_states() {
    const std::vector<std::int64_t> taps = read_taps();
    const std::vector<Tensor> shares =
        reader().column_parts("fc.weight", width(), width(), std::ssize(taps));
    mixed_ = activation("mixed states", width());
    Epilogue epilogue = Epilogue::store;
    const auto tap = [&](std::int64_t layer) {
      for (std::size_t index = 0; index < taps.size(); ++index) {
        if (taps[index] == layer) {
          add(LinearOp{.input = residual,
                       .projections = {{shares[index]}},
                       .epilogue = std::exchange(epilogue, Epilogue::add),
                       .output = mixed_});
        }
      }
    };
    copy_layers(tap);
  }

  LayerHeads read_heads(int layer) {
    constexpr std::string_view pattern = "attention.sliding_window_pattern";
    ModelReader& file = reader();
    AttentionOp op = project_attention(
        *this, layer, {.input = residual, .norm = norm(in_block(layer, "attn_norm"), width())});
    op.heads.rope = read_rope(file, op.heads.width, RopePairing::halves, 10000);
    op.heads.query_norm = norm(in_block(layer, "attn_q_norm"), op.heads.width);
    op.heads.key_norm = norm(in_block(layer, "attn_k_norm"), op.heads.width);
    op.cache.shared = 1 + layer;  // An MTP head has the first.
    const bool windowed = !file.is_list(pattern) || file.in_layer(pattern, layer) != 0;
    const int window = windowed ? read_window(file) : 0;
    op.mask = file.flag("attention.causal", false) ? Mask(CausalMask{window}) : BlockMask{window};
    return {std::get<LinearOp>(take_last()), std::move(op)};
  }

  std::vector<LayerHeads> store_context() {
    const RmsNorm mixed_norm = norm("enc.output_norm", width());
    std::vector<LayerHeads> layers;
    for (int layer = 0; layer < reader().layers(); ++layer) {
      LayerHeads heads = layers.emplace_back(read_heads(layer));
      heads.projection.input = mixed_;
      heads.projection.norm = mixed_norm;
      store_keys(*this, std::move(heads.projection), std::move(heads.attention));
    }
    return layers;
  }

  void add_block_pass(std::span<const LayerHeads> layers) {
    ModelReader& file = reader();
    const int begin = op_count();
    const float scale =
        file.number_or_zero("embedding_scale") != 0 ? file.number("embedding_scale") : 1;
    if (constexpr std::string_view table = "token_embd.weight"; file.has_tensor(table)) {
      add(EmbedOp{
          .table = file.matrix(table, vocabulary_, width()), .scale = scale, .output = residual});
    } else {
      add_model_embedding(scale, residual);
    }
    for (int layer = 0; const LayerHeads& heads : layers) {
      add_sublayer(in_block(layer, "attn_"), "output", heads.projection, &heads.attention);
      add_sublayer(in_block(layer, "ffn_"), "down", read_feed_forward(layer), nullptr);
      ++layer;
    }
    add(KeepOutputsOp{.activations = {residual}});
    const RmsNorm own_norm = norm("output_norm", width());
    EntryPoint entry{.name = "draft block", .yield = EntryPoint::Yield::block_drafts};
    if (second_version_) {
      const int rank = file.count("selector_rank");
      entry.output = add({.input = residual,
                          .norm = own_norm,
                          .projections = {file.projection("selector_hidden", rank, width())}},
                         "selector's gates");
    }
    const ActivationId logits = output_matrix().output;
    if (constexpr std::string_view matrix = "output.weight"; file.has_tensor(matrix)) {
      add(LinearOp{.input = residual,
                   .norm = own_norm,
                   .projections = {{file.matrix(matrix, vocabulary_, width())}},
                   .output = logits});
    } else {
      add_model_output(own_norm);
    }
    add(SelectOp{logits, file.number_or_zero("final_logit_softcapping")});
    entry.ops = {begin, op_count()};
    program().entry_points.push_back(std::move(entry));
  }

  LinearOp read_feed_forward(int layer) {
    const auto name = [&](std::string_view stem) { return in_block(layer, stem); };
    const int hidden = reader().count("feed_forward_length");
    return {.input = residual,
            .norm = norm(name("ffn_norm"), width()),
            .projections = {reader().projection(name("ffn_gate"), hidden, width()),
                            reader().projection(name("ffn_up"), hidden, width())},
            .epilogue = Epilogue::gate,
            .output = activation("gated", hidden)};
  }

  /// Adds `first`, any attention, and the matrix `last`, which leads back to the residual stream.
  /// The names of the tensors start with `stem`.
  void add_sublayer(const std::string& stem, const char* last, LinearOp first,
                    const AttentionOp* attention) {
    const ActivationId inner = attention != nullptr ? attention->output : first.output;
    const std::optional<BlockConvOp> closing =
        second_version_ ? std::optional(convolve_input(stem, first)) : std::nullopt;
    add(std::move(first));
    if (attention != nullptr) {
      add(*attention);
    }
    if (!closing) {
      add_to_residual(inner, stem + last);
      return;
    }
    add(LinearOp{.input = inner,
                 .projections = {contraction(inner, stem + last)},
                 .output = closing->input});
    add(*closing);
  }

  /// Adds a convolution between `first`'s norm and its matrices. Returns its twin, which takes the
  /// sublayer's result to the residual stream.
  BlockConvOp convolve_input(const std::string& stem, LinearOp& first) {
    ModelReader& file = reader();
    BlockConvOp op{.input = activation("unconvolved", width()),
                   .taps = file.count("conv_kernel_size"),
                   .group_width = file.count("conv_group_size"),
                   .output = activation("convolved", width())};
    file.require(width() % op.group_width == 0, "conv_group_size",
                 "a divisor of the embedding length");
    const std::vector<float> weights =
        file.tensor(stem + "conv_base", {width(), op.taps, 2}).to_floats();
    const auto middle = weights.begin() + std::ssize(weights) / 2;
    const std::int64_t corrections = std::int64_t{op.taps} * (width() / op.group_width);
    add(NormOp{.input = residual,
               .norm = std::exchange(first.norm, std::nullopt).value(),
               .output = op.input});
    op.corrections =
        add({.input = op.input,
             .projections = {file.projection(stem + "conv_proj", 2 * corrections, width())}},
            "corrections");
    op.weights.assign(weights.begin(), middle);
    add(op);
    first.input = op.output;

    op.weights.assign(middle, weights.end());
    op.first_correction = static_cast<int>(corrections);
    op.accumulates = true;
    op.output = residual;
    return op;
  }

  int vocabulary_;
  bool second_version_;
  ActivationId mixed_ = 0;
};

}  // namespace

bool is_dflash(const Metadata& metadata) {
  return metadata.get<std::string_view>("general.architecture", "") == dflash_family;
}

Model add_dflash(const Model& model, const Metadata& metadata, std::span<const Tensor> tensors) {
  ModelReader reader(metadata, tensors, dflash_family, {});
  if (reader.has_tensors("markov_w1.")) {
    throw UnsupportedError("{} is a DSpark drafter, which Kamerton does not run; use a DFlash one",
                           metadata.source());
  }
  if (std::ranges::any_of(model.program.ops,
                          [](const Op& op) { return std::holds_alternative<SpreadOp>(op); })) {
    throw UnsupportedError(
        "the DFlash drafter {} cannot read the several residual streams of a {} model; leave it "
        "out",
        metadata.source(), model.family);
  }
  const int width = model.program.activations[ProgramBuilder::residual].width;
  if (const int own = reader.count("embedding_length"); own != width) {
    throw ArgumentError(
        "the DFlash drafter {} is {} wide, and the model {}; use the drafter of this model",
        metadata.source(), own, width);
  }
  check_keys(reader, dflash_keys);
  check_activation(reader, Nonlinearity::silu);
  reader.require_supported(!reader.flag("sample_from_anchor", false), "sample_from_anchor");
  DFlashBuilder builder(reader, model);
  Model joined = model;
  joined.block_drafting = builder.read_drafting();
  joined.program = builder.build();
  reader.check_all_used();
  apply_hadamard_keys(reader, tensors, joined.program);
  joined.program.validate();
  return joined;
}

}  // namespace kamerton
