#include "hub/convert/whisper.h"

#include <fmt/format.h>

#include "base/log.h"
#include "hub/convert/model_config.h"

namespace kamerton::hub {
namespace {

/// Maps the tensors of the encoder or the decoder to the names that OpenAI's own code gives them.
class SideMapper {
 public:
  SideMapper(std::string side, std::int64_t width, TensorMapper& tensors)
      : side_(std::move(side)), width_(width), tensors_(tensors) {}

  void add_layers(std::uint32_t layers, std::int64_t hidden) {
    for (std::uint32_t layer = 0; layer < layers; ++layer) {
      from_ = fmt::format("{}.layers.{}.", side_, layer);
      to_ = fmt::format("{}.blocks.{}.", side_, layer);
      add_attention("self_attn", "attn");
      if (side_ == "decoder") {
        add_attention("encoder_attn", "cross_attn");
      }
      add("final_layer_norm", "mlp_ln", {width_});
      add("fc1", "mlp.0", {width_, hidden});
      add("fc2", "mlp.2", {hidden, width_});
    }
  }

  void add_ends(std::int64_t context, const std::string& last_norm) {
    from_ = to_ = side_ + ".";
    tensors_.add(from_ + "embed_positions.weight", to_ + "positional_embedding", {width_, context});
    add("layer_norm", last_norm, {width_});
  }

 private:
  void add(const std::string& from, const std::string& to, const Shape& shape,
           bool has_bias = true) {
    tensors_.add_linear(from_ + from, to_ + to, shape, has_bias);
  }

  void add_attention(const std::string& from, const std::string& to) {
    add(from + "_layer_norm", to + "_ln", {width_});
    add(from + ".q_proj", to + ".query", {width_, width_});
    add(from + ".k_proj", to + ".key", {width_, width_}, false);
    add(from + ".v_proj", to + ".value", {width_, width_});
    add(from + ".out_proj", to + ".out", {width_, width_});
  }

  std::string side_;
  std::int64_t width_;
  TensorMapper& tensors_;
  std::string from_;
  std::string to_;
};

}  // namespace

void convert_whisper(const JsonView& config, TensorMapper& tensors, Metadata& metadata) {
  require_supported(config["activation_function"].text_or("gelu") == "gelu",
                    config["activation_function"]);
  require_supported(!config["scale_embedding"].flag_or(false), config["scale_embedding"]);
  require_supported(config["tie_word_embeddings"].flag_or(true), config["tie_word_embeddings"]);
  metadata.set("general.architecture", "whisper");
  const auto set_size = [&](std::string_view key, std::string_view name) {
    const std::uint32_t size = size_of(config[name]);
    metadata.set(fmt::format("whisper.{}", key), size);
    return size;
  };
  const std::int64_t width = set_size("embedding_length", "d_model");
  set_size("audio.embedding_length", "d_model");
  set_size("audio.head_count", "encoder_attention_heads");
  set_size("attention.head_count", "decoder_attention_heads");

  tensors.add_token_table("decoder.embed_tokens.weight",
                          {width, set_size("vocab_size", "vocab_size")});
  tensors.add_linear("encoder.conv1", "encoder.conv1",
                     {3, set_size("audio.mel_bands", "num_mel_bins"), width}, true);
  tensors.add_linear("encoder.conv2", "encoder.conv2", {3, width, width}, true);
  SideMapper encoder("encoder", width, tensors);
  encoder.add_layers(set_size("audio.block_count", "encoder_layers"),
                     size_of(config["encoder_ffn_dim"]));
  encoder.add_ends(set_size("audio.context_length", "max_source_positions"), "ln_post");
  SideMapper decoder("decoder", width, tensors);
  decoder.add_layers(set_size("block_count", "decoder_layers"), size_of(config["decoder_ffn_dim"]));
  decoder.add_ends(set_size("context_length", "max_target_positions"), "ln");
  // Some checkpoints store the token table twice.
  tensors.leave_out("proj_out.");
}

void convert_alignment_heads(const JsonView& config, const JsonView& generation,
                             Metadata& metadata) {
  std::vector<std::int32_t> pairs;
  for (const JsonView& item : generation["alignment_heads"].items()) {
    const std::vector<JsonView> pair = item.items();
    if (pair.size() != 2) {
      item.reject("a layer and a head");
    }
    // A distilled model often comes with its teacher's settings.
    if (pair[0].integer() >= size_of(config["decoder_layers"]) ||
        pair[1].integer() >= size_of(config["decoder_attention_heads"])) {
      log::warning("{}, which the decoder lacks, so word times will go by the model's shape",
                   item.describe());
      return;
    }
    for (const JsonView& number : pair) {
      pairs.push_back(static_cast<std::int32_t>(number.integer()));
    }
  }
  if (!pairs.empty()) {
    metadata.set_array("whisper.alignment_heads", pairs);
  }
}

}  // namespace kamerton::hub
