#include "hub/convert/lfm2_audio.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "formats/diagnosis.h"
#include "hub/convert/families.h"
#include "hub/names.h"

namespace kamerton::hub {
namespace {

namespace fs = std::filesystem;
using Renaming = std::pair<std::string_view, std::string_view>;

constexpr float conformer_epsilon = 1e-5F;

/// Kamerton's features and conformer have these settings built in, as GGUF has no keys for them.
void check_encoder_settings(const JsonView& config) {
  const JsonView assumed = JsonView::parse("the published settings", R"({
    "preprocessor": {
      "sample_rate": 16000, "normalize": "per_feature", "window_size": 0.025, "window": "hann",
      "window_stride": 0.01, "n_fft": 512, "frame_splicing": 1, "pad_to": 0, "pad_value": 0},
    "encoder": {
      "feat_out": -1, "subsampling": "dw_striding", "subsampling_factor": 8,
      "self_attention_model": "rel_pos", "conv_norm_type": "batch_norm"}})");
  for (const auto& [group, settings] : assumed.members()) {
    for (const auto& [name, wanted] : settings.members()) {
      const JsonView given = config[group][name].or_else(wanted);
      require_supported(
          wanted.is_text() ? given.text() == wanted.text() : given.number() == wanted.number(),
          given);
    }
  }
  const JsonView encoder = config["encoder"];
  require_supported(config["preprocessor"]["log"].flag_or(true), config["preprocessor"]["log"]);
  for (const char* name : {"causal_downsampling", "xscaling"}) {
    require_supported(!encoder[name].flag_or(false), encoder[name]);
  }
  for (const char* name : {"reduction", "conv_context_size"}) {
    require_supported(!encoder[name], encoder[name]);
  }
  for (const JsonView& item : encoder["att_context_size"].items()) {
    for (const JsonView& reach : item.is_list() ? item.items() : std::vector{item}) {
      require_supported(reach.number() == -1, reach);
    }
  }
}

void add_conformer_layer(TensorMapper& tensors, const JsonView& encoder, std::uint32_t layer) {
  const std::int64_t width = size_of(encoder["d_model"]);
  const std::int64_t hidden = width * size_of(encoder["ff_expansion_factor"]);
  const std::int64_t heads = size_of(encoder["n_heads"]);
  const std::string from = fmt::format("conformer.layers.{}.", layer);
  const std::string to = fmt::format("a.blk.{}.", layer);
  const auto add = [&](const Shape& shape, std::initializer_list<Renaming> stems) {
    for (const auto& [source, target] : stems) {
      tensors.add_linear(from + std::string(source), to + std::string(target), shape, true);
    }
  };
  add({width}, {{"norm_feed_forward1", "ffn_norm"},
                {"norm_self_att", "ln1"},
                {"norm_conv", "norm_conv"},
                {"norm_feed_forward2", "ffn_norm_1"},
                {"norm_out", "ln2"}});
  add({width, hidden},
      {{"feed_forward1.linear1", "ffn_up"}, {"feed_forward2.linear1", "ffn_up_1"}});
  add({hidden, width},
      {{"feed_forward1.linear2", "ffn_down"}, {"feed_forward2.linear2", "ffn_down_1"}});
  add({width, width}, {{"self_attn.linear_q", "attn_q"},
                       {"self_attn.linear_k", "attn_k"},
                       {"self_attn.linear_v", "attn_v"},
                       {"self_attn.linear_out", "attn_out"},
                       {"conv.pointwise_conv2", "conv_pw2"}});
  add({width, 2 * width}, {{"conv.pointwise_conv1", "conv_pw1"}});
  add({size_of(encoder["conv_kernel_size"]), width}, {{"conv.depthwise_conv", "conv_dw"}});
  tensors.add_linear(from + "self_attn.linear_pos", to + "linear_pos", {width, width});
  for (const char* name : {"pos_bias_u", "pos_bias_v"}) {
    tensors.add(from + "self_attn." + name, to + name, {width / heads, heads});
  }

  // A batch norm becomes a factor and a bias.
  const auto statistic = [&](const char* name) {
    return tensors.take_floats(from + "conv.batch_norm." + name, {width});
  };
  std::vector<float> factors = statistic("weight");
  std::vector<float> shifts = statistic("bias");
  const std::vector<float> means = statistic("running_mean");
  const std::vector<float> variances = statistic("running_var");
  for (std::size_t channel = 0; channel < factors.size(); ++channel) {
    factors[channel] /= std::sqrt(variances[channel] + conformer_epsilon);
    shifts[channel] -= means[channel] * factors[channel];
  }
  tensors.add_values(to + "conv_norm.weight", factors);
  tensors.add_values(to + "conv_norm.bias", shifts);
}

void add_subsampler(TensorMapper& tensors, const JsonView& encoder) {
  const std::int64_t channels = size_of(encoder["subsampling_conv_channels"]);
  for (const int index : {0, 2, 3, 5, 6}) {
    const std::string from = fmt::format("conformer.pre_encode.conv.{}.", index);
    const std::string to = fmt::format("a.conv1d.{}.", index);
    const bool mixes = index == 3 || index == 6;
    tensors.add(from + "weight", to + "weight",
                mixes ? Shape{1, 1, channels, channels} : Shape{3, 3, 1, channels});
    tensors.add(from + "bias", to + "bias", {1, 1, channels});
  }
  tensors.add_linear("conformer.pre_encode.out", "a.pre_encode.out",
                     {channels * size_of(encoder["feat_in"]) / 8, size_of(encoder["d_model"])},
                     true);
}

}  // namespace

bool has_audio_encoder(const fs::path& folder) {
  if (std::error_code ignored; !fs::is_directory(folder, ignored)) {
    return false;
  }
  const JsonView config = JsonView::read_optional(folder / "config.json");
  return config["lfm"] && config["encoder"] && config["depthformer"];
}

bool has_voice(const fs::path& folder) {
  return has_audio_encoder(folder) && !is_absent(folder / detokenizer_folder / "config.json");
}

SourceModel read_audio_encoder(const fs::path& folder) {
  const JsonView config = JsonView::read(folder / "config.json");
  const JsonView encoder = config["encoder"];
  check_encoder_settings(config);
  SourceModel model{Metadata(folder.string())};
  Metadata& keys = model.metadata;
  keys.set("general.architecture", "clip");
  keys.set("general.type", "mmproj");
  keys.set("clip.has_audio_encoder", true);
  keys.set("clip.projector_type", "lfm2a");
  keys.set("clip.audio.attention.layer_norm_epsilon", conformer_epsilon);
  const auto set_size = [&](std::string_view key, const JsonView& value) {
    keys.set(fmt::format("clip.audio.{}", key), size_of(value));
    return size_of(value);
  };
  const std::int64_t text_width = set_size("projection_dim", config["lfm"]["hidden_size"]);
  const std::int64_t width = set_size("embedding_length", encoder["d_model"]);
  set_size("feed_forward_length",
           encoder["d_model"]);  // As llama.cpp writes it. No reader uses it.
  set_size("attention.head_count", encoder["n_heads"]);
  set_size("num_mel_bins", encoder["feat_in"]);

  TensorMapper tensors(folder, std::nullopt);
  add_subsampler(tensors, encoder);
  for (std::uint32_t layer = 0, count = set_size("block_count", encoder["n_layers"]); layer < count;
       ++layer) {
    add_conformer_layer(tensors, encoder, layer);
  }
  tensors.add_linear("audio_adapter.model.0", "mm.a.mlp.0", {width}, true);
  tensors.add_linear("audio_adapter.model.1", "mm.a.mlp.1", {width, text_width}, true);
  tensors.add_linear("audio_adapter.model.3", "mm.a.mlp.3", {text_width, text_width}, true);
  tensors.leave_out_all_but(std::array<std::string, 2>{"conformer.", "audio_adapter."});
  tensors.finish("LFM2-Audio", false, model);
  keys.set("kamerton.converter_version", converter_version);
  return model;
}

/// The tensors keep their names, and their shapes are checked as the file is loaded.
SourceModel read_vocoder(const fs::path& folder) {
  const JsonView config = JsonView::read(folder / "config.json");
  SourceModel model{Metadata(folder.string())};
  Metadata& keys = model.metadata;
  keys.set("general.architecture", "lfm2-vocoder");
  keys.set("depthformer_n_layer", size_of(config["depthformer"]["layers"]));
  keys.set("depthformer_n_embd", size_of(config["depthformer"]["dim"]));
  for (const char* name : {"interleaved_n_text", "interleaved_n_audio"}) {
    keys.set(name, size_of(config[name]));
  }
  constexpr auto starts = std::to_array<std::string_view>(
      {"depthformer.", "depth_embeddings.", "depth_linear.", "audio_embedding.", "emb.", "istft."});
  IntegerLists unwanted;
  for (const fs::path& place : {folder, folder / detokenizer_folder}) {
    const TensorSet stored = read_safetensors(place, &unwanted);
    for (Tensor tensor : stored.all()) {
      if (std::ranges::any_of(starts, [&](auto start) { return tensor.name.starts_with(start); })) {
        // Its name would be too long for GGUF.
        tensor.name = replace_all(tensor.name, "bounded_attention", "attention");
        model.tensors.push_back({std::move(tensor)});
      }
    }
  }
  return model;
}

SourceModel read_detokenizer(const fs::path& folder) {
  const fs::path own = folder / detokenizer_folder;
  SourceModel model{Metadata(own.string())};
  ModelConfig config(JsonView::read(own / "config.json"), R"({
    "tie_word_embeddings": true, "norm_eps": 1e-5, "rope_theta": 1e6, "block_multiple_of": 256,
    "sliding_window": 30, "output_size": 1282})",
                     "lfm2", model);
  TensorMapper tensors(own, std::nullopt);
  convert_lfm2(config, tensors);
  config.set_size("attention.sliding_window", config["sliding_window"]);
  const std::int64_t outputs = config.set_size("embedding_length_out", config["output_size"]);
  tensors.add_head("lin", "dense_2", {config.width, outputs}, true);
  tensors.leave_out_all_but(std::array<std::string, 2>{"lfm.", "lin."});
  tensors.finish("lfm2", false, model);
  model.metadata.set("tokenizer.ggml.model", "none");
  return model;
}

}  // namespace kamerton::hub
