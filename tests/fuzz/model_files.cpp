// GGUF models, projectors and vocoders, whisper.cpp's container and safetensors.

#include <algorithm>
#include <array>
#include <fstream>

#include "base/storage.h"
#include "formats/diagnosis.h"
#include "formats/gguf/ollama_tower.h"
#include "formats/gguf/reader.h"
#include "formats/gguf/writer.h"
#include "formats/safetensors.h"
#include "formats/whisper_bin.h"
#include "fuzz/target.h"
#include "media/image.h"
#include "media/projector.h"
#include "models/model_reader.h"
#include "models/tiny_model.h"
#include "models/tiny_projector.h"
#include "models/whisper.h"
#include "support/files.h"
#include "voice/vocoder.h"

namespace kamerton::fuzz {
namespace {

namespace fs = std::filesystem;

// A model is mostly weights, which no parser reads and which would draw nearly every mutation. So
// in an input, this mark and three bytes stand for that many zeros.
constexpr std::string_view gap_mark = "\xFEgap";
constexpr std::size_t gap_digits = 3;
constexpr std::size_t absent = std::string_view::npos;

std::string little_endian(std::uint64_t number, std::size_t bytes) {
  return {reinterpret_cast<const char*>(&number), bytes};
}

std::string gap(std::size_t zeros) {
  return std::string(gap_mark) + little_endian(zeros, gap_digits);
}

fs::path write_with_gaps(std::string_view input) {
  fs::path path = scratch_folder() / "model";
  fs::remove(path);
  std::ofstream file(path, std::ios::binary);
  for (std::size_t at = 0; (at = input.find(gap_mark)) != absent;) {
    file << input.substr(0, at);
    input.remove_prefix(at + gap_mark.size());
    std::uint32_t zeros = 0;
    input.remove_prefix(input.copy(reinterpret_cast<char*>(&zeros), gap_digits));
    file.seekp(zeros, std::ios::cur);
  }
  file << input << std::flush;
  fs::resize_file(path, file.tellp());
  return path;
}

/// AddressSanitizer does not watch mapped files, so their bounds are checked here.
void check_tensors(std::span<const Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    const auto file = tensor.storage->bytes();
    const std::size_t offset = tensor.bytes.data() - file.data();
    require(offset <= file.size() && tensor.bytes.size() <= file.size() - offset,
            "a tensor lies within its file", tensor.name);
    require(tensor.bytes.size() == packed_bytes(tensor.format, tensor.elements()),
            "a tensor has the bytes that its shape needs", tensor.name);
  }
}

void check_rewriting(const GgufFile& file) {
  const fs::path path = scratch_folder() / "copy.gguf";
  write_gguf(path, file.metadata(), file.tensors());
  const GgufFile copy = GgufFile::open(path);
  const auto same_entry = [](const MetadataEntry& left, const MetadataEntry& right) {
    return left.key == right.key && left.type == right.type && left.summary() == right.summary() &&
           as_text(left.bytes) == as_text(right.bytes);
  };
  const auto same_tensor = [](const Tensor& left, const Tensor& right) {
    return left.name == right.name && left.format == right.format && left.shape == right.shape &&
           as_text(left.bytes) == as_text(right.bytes);
  };
  require(std::ranges::equal(file.metadata().entries(), copy.metadata().entries(), same_entry) &&
              std::ranges::equal(file.tensors(), copy.tensors(), same_tensor),
          "a file that is written again reads the same");
}

/// Whatever its keys say, a projector that opens cuts a file to what its tower takes.
void check_projector(const Metadata& metadata, std::span<const Tensor> tensors) {
  using namespace std::string_view_literals;
  constexpr std::string_view one_pixel =
      "GIF89a\1\0\1\0\x80\0\0\0\0\0\xFF\xFF\xFF,\0\0\0\0\1\0\1\0\0\2\2\x44\1\0;"sv;
  constexpr std::string_view four_samples =
      "RIFF\x28\0\0\0WAVEfmt \x10\0\0\0\1\0\1\0\x80\x3E\0\0\x80\x3E\0\0\1\0\x08\0data\4\0\0\0wave"sv;
  constexpr int most_values = 1 << 22;
  const auto projector = open_projector(metadata, tensors, metadata, {});
  const Projector::Description& description = projector->description();
  const Program& program = description.tower.program;
  const std::vector<ActivationId>& ids = description.tower.text().inputs;
  if (program.activations[ids.front()].width > most_values / description.most_rows) {
    return;
  }
  const std::string_view file = description.kind == MediaKind::image ? one_pixel : four_samples;
  const auto prepared = projector->prepare(std::as_bytes(std::span(file)), "the file");
  const int tokens = prepared->layout().pieces.at(0).tokens;
  TowerInput input;
  prepared->fill(0, input);
  require(tokens > 0 && tokens <= description.most_tokens &&
              input.rows == description.most_rows / description.most_tokens * tokens,
          "a view is within the projector's limits");
  for (std::size_t index = 0; index < ids.size(); ++index) {
    require(std::ssize(input.inputs.at(index)) ==
                std::int64_t{input.rows} * program.activations[ids[index]].width,
            "a view fills the tower's inputs");
  }
}

void check_ollama_tower(const GgufFile& file) {
  if (gguf::holds_ollama_tower(file.metadata())) {
    const GgufFile tower = GgufFile::open_projector(file.paths().front());
    check_tensors(tower.tensors());
    open_projector(tower.metadata(), tower.tensors(), file.metadata(), {});
  }
}

bool check_gguf(std::string_view input) {
  constexpr std::size_t most_rewritten_bytes = 1 << 14;
  const fs::path path = write_with_gaps(input);
  std::optional<GgufFile> file;
  if (!accepts<FileError>([&] { file = GgufFile::open(path); })) {
    return false;
  }
  check_tensors(file->tensors());
  if (fs::file_size(path) <= most_rewritten_bytes) {
    check_rewriting(*file);
  }
  // Program::validate throws an ArgumentError, so that would be a fault that a family let through.
  accepts<FileError>([&] { build_model(file->metadata(), file->tensors()); });
  accepts<FileError>([&] { check_projector(file->metadata(), file->tensors()); });
  accepts<FileError>([&] { check_ollama_tower(*file); });
  return true;
}

std::string gguf_seed(const Metadata& metadata, std::span<const Tensor> tensors) {
  const fs::path path = scratch_folder() / "seed.gguf";
  write_gguf(path, metadata, tensors);
  const std::string bytes = test::read_file(path);
  const Tensor first = GgufFile::open(path).tensors().front();
  const std::size_t header = first.bytes.data() - first.storage->bytes().data();
  return bytes.substr(0, header) + gap(bytes.size() - header);
}

/// Only as much of a tower as Ollama's form has to be turned from.
std::string ollama_tower_seed() {
  test::TinyModel model("qwen3vl");
  model.metadata.set("qwen3vl.vision.block_count", 1);
  model.metadata.set("qwen3vl.vision.shortest_edge", 64);
  model.metadata.set_array<std::int32_t>("qwen3vl.vision.deepstack_visual_indexes", {0});
  model.set_tensor("v.patch_embed.weight", {2, 2, 2, 6});
  model.set_tensor("v.deepstack_merger.0.linear_fc1.weight", {8, 8});
  return gguf_seed(model.metadata, model.tensors);
}

Inputs gguf_seeds() {
  Inputs seeds{ollama_tower_seed()};
  for (const std::string family : {"bert", "gemma3", "lfm2", "lfm2moe", "llama", "qwen2", "qwen3",
                                   "qwen3moe", "qwen35", "qwen35moe"}) {
    test::TinyModel model(family);
    for (const std::string key : {"tokens", "token_type", "scores"}) {
      model.metadata.erase("tokenizer.ggml." + key);
    }
    model.metadata.set(family + ".rope.freq_base", 1e4F);
    model.metadata.set(family + ".attention.key_length", test::TinyModel::head_width);
    if (family == "gemma3") {
      model.metadata.set("gemma3.attention.sliding_window", 16);
    } else if (family == "qwen3") {
      model.metadata.set("qwen3.rope.scaling.type", "yarn");
      model.metadata.set("qwen3.rope.scaling.factor", 2.0F);
      model.metadata.set("qwen3.rope.scaling.original_context_length", 256);
      model.metadata.set("qwen3.pooling_type", 3);
    } else if (family == "llama") {
      model.metadata.set("llama.rope.dimension_count", 16);
    }
    require(model.build().family == family, "a seed makes a model", family);
    seeds.push_back(gguf_seed(model.metadata, model.tensors));
  }
  for (const std::string type :
       {"gemma3", "gemma4uv", "gemma4v", "idefics3", "lfm2", "lfm2a", "qwen3vl_merger"}) {
    const test::TinyProjector projector(type);
    if (const bool has_decoders = accepts<FileError>(load_image_decoders); has_decoders) {
      check_projector(projector.metadata, projector.tensors);
    }
    seeds.push_back(gguf_seed(projector.metadata, projector.tensors));
  }

  Metadata values;
  values.set<std::uint32_t>("general.alignment", 64);
  values.set("flag", true);
  values.set("real", 0.5);
  values.set_array<std::string>("texts", {"a", "", "é"});
  values.set_array<std::int64_t>("numbers", {-1, 2});
  const std::vector<std::byte> zeros(1024);
  std::vector<Tensor> tensors;
  for (const WeightFormat format : {WeightFormat::f16, WeightFormat::q4_0, WeightFormat::q6_k}) {
    tensors.push_back({std::string(format_info(format).name),
                       format,
                       {256, 1, 2},
                       std::span(zeros).first(packed_bytes(format, 512))});
  }
  seeds.push_back(gguf_seed(values, tensors));
  return seeds;
}

/// The files with which a model speaks.
enum class VoiceFile { vocoder, detokenizer, count };

test::TinyModel tiny_detokenizer() {
  test::TinyModel model("lfm2");
  model.metadata.set("lfm2.attention.sliding_window", 30);
  model.set_tensor("dense_2.weight", {test::TinyModel::width, 2L * voice::spectrum_bins});
  return model;
}

struct TinyVocoder {
  TinyVocoder() {
    constexpr std::int64_t width = test::TinyModel::width;
    metadata.set("depthformer_n_embd", width);
    metadata.set("depthformer_n_layer", 1);
    metadata.set("interleaved_n_text", 6);
    metadata.set("interleaved_n_audio", 12);
    add("depth_linear", {width, voice::codebooks * width});
    add("audio_embedding.embedding", {width, std::int64_t{voice::codebooks} * voice::code_count});
    add("emb.emb", {width, std::int64_t{voice::codebooks} * voice::end_code});
    for (int book = 0; book < voice::codebooks; ++book) {
      add(fmt::format("depth_embeddings.{}.embedding", book), {width, voice::code_count});
      add(fmt::format("depth_embeddings.{}.embedding_norm", book), {width});
    }
    const std::string block = "depthformer.layers.0.";
    add(block + "operator_norm", {width});
    add(block + "ffn_norm", {width});
    add(block + "operator.attention.q_layernorm", {width / 32});
    add(block + "operator.attention.k_layernorm", {width / 32});
    add(block + "operator.qkv_proj", {width, width + width / 2});
    for (const char* matrix :
         {"operator.out_proj", "feed_forward.w1", "feed_forward.w2", "feed_forward.w3"}) {
      add(block + matrix, {width, width});
    }
  }

  void add(const std::string& stem, std::vector<std::int64_t> shape) {
    Tensor& tensor =
        tensors.emplace_back(Tensor{stem + ".weight", WeightFormat::f16, std::move(shape)});
    adopt_bytes(tensor, std::vector<std::byte>(tensor.size_bytes()));
  }

  Metadata metadata{"vocoder.gguf"};
  std::vector<Tensor> tensors;
};

/// The input is one of the two files, and the other is sound.
bool check_voice(std::string_view input) {
  static const Model backbone = test::TinyModel("lfm2").build();
  static const TinyVocoder vocoder;
  static const test::TinyModel detokenizer = tiny_detokenizer();
  const bool is_vocoder = static_cast<VoiceFile>(take_choice(
                              input, static_cast<int>(VoiceFile::count))) == VoiceFile::vocoder;
  return accepts<FileError>([&] {
    const GgufFile file = GgufFile::open(write_with_gaps(input));
    const voice::FileContents given{file.metadata(), file.tensors()};
    const voice::Vocoder made(
        is_vocoder ? given : voice::FileContents{vocoder.metadata, vocoder.tensors},
        is_vocoder ? voice::FileContents{detokenizer.metadata, detokenizer.tensors} : given,
        backbone);
    made.detokenizer().validate();
    voice::Frame last_codes;
    last_codes.fill(voice::end_code - 1);
    require(std::ssize(made.embed_for_backbone(last_codes)) == test::TinyModel::width &&
                std::ssize(made.embed_for_detokenizer(last_codes)) ==
                    made.detokenizer().activations.front().width,
            "a frame's rows are as wide as what takes them");
  });
}

Inputs voice_seeds() {
  const TinyVocoder vocoder;
  const test::TinyModel detokenizer = tiny_detokenizer();
  return {with_choice(static_cast<int>(VoiceFile::vocoder),
                      gguf_seed(vocoder.metadata, vocoder.tensors)),
          with_choice(static_cast<int>(VoiceFile::detokenizer),
                      gguf_seed(detokenizer.metadata, detokenizer.tensors))};
}

bool check_whisper_bin(std::string_view input) {
  return accepts<FileError>([&] {
    const WhisperBin file = WhisperBin::open(write_with_gaps(input));
    check_tensors(file.tensors.all());
    const WhisperModel model = build_whisper(file.metadata, file.tensors.all());
    require(model.encoder().ops.end > 0 && model.text().ops.end > model.text().ops.begin,
            "a model has an encoder and a decoder");
  });
}

Inputs whisper_bin_seeds() {
  constexpr int vocabulary = 51864;
  constexpr int width = 32;
  constexpr int bands = 80;
  constexpr int context = 16;
  std::string file;
  const auto add_numbers = [&](const std::vector<int>& numbers) {
    for (const int number : numbers) {
      file += little_endian(number, sizeof number);
    }
  };
  const auto add_tensor = [&](const std::string& name, const std::vector<int>& shape) {
    add_numbers({static_cast<int>(shape.size()), static_cast<int>(name.size()), 0});
    add_numbers(shape);
    std::size_t bytes = sizeof(float);
    for (const int length : shape) {
      bytes *= length;
    }
    file += name + gap(bytes);
  };
  const auto add_layer = [&](const std::string& stem, const std::vector<int>& shape) {
    add_tensor(stem + ".weight", shape);
    if (!stem.ends_with("key")) {
      add_tensor(stem + ".bias", {width});
    }
  };

  file += "lmgg";
  add_numbers(
      {vocabulary, WhisperModel::audio_context, width, 1, 1, context, width, 1, 1, bands, 0});
  add_numbers({bands, 201});
  file += gap(sizeof(float) * bands * 201);
  add_numbers({1, 2});
  file += "hi";
  add_layer("encoder.conv1", {3, bands, width});
  add_layer("encoder.conv2", {3, width, width});
  add_layer("encoder.ln_post", {width});
  add_layer("decoder.ln", {width});
  add_tensor("encoder.positional_embedding", {width, WhisperModel::audio_context});
  add_tensor("decoder.positional_embedding", {width, context});
  add_tensor("decoder.token_embedding.weight", {width, vocabulary});
  for (const std::string stem :
       {"encoder.blocks.0.attn", "decoder.blocks.0.attn", "decoder.blocks.0.cross_attn"}) {
    add_layer(stem + "_ln", {width});
    for (const char* part : {".query", ".key", ".value", ".out"}) {
      add_layer(stem + part, {width, width});
    }
  }
  for (const std::string stem : {"encoder.blocks.0.mlp", "decoder.blocks.0.mlp"}) {
    add_layer(stem + "_ln", {width});
    add_layer(stem + ".0", {width, width});
    add_layer(stem + ".2", {width, width});
  }
  return {file};
}

/// What a safetensors input is. A header alone is given its length, which mutations would spoil.
enum class Part { file, header, index, count };

constexpr std::string_view safetensors_header =
    R"({"__metadata__":{"format":"pt"},"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},)"
    R"("b":{"dtype":"BF16","shape":[4],"data_offsets":[24,32]},)"
    R"("c":{"dtype":"F16","shape":[],"data_offsets":[32,34]}})";

std::string with_header(std::string_view header) {
  return little_endian(header.size(), 8).append(header).append(34, '\0');
}

bool check_safetensors(std::string_view input) {
  const auto part = static_cast<Part>(take_choice(input, static_cast<int>(Part::count)));
  const fs::path folder = scratch_folder() / (part == Part::index ? "sharded" : "whole");
  fs::create_directory(folder);
  if (part == Part::index) {
    write_file(folder / safetensors_index_name, input);
    write_file(folder / "one.safetensors", with_header(safetensors_header));
  } else {
    write_file(folder / safetensors_name, part == Part::file ? input : with_header(input));
  }
  return accepts<FileError>([&] {
    if (part == Part::index) {
      for (const std::string& name : safetensors_shard_names(folder / safetensors_index_name)) {
        require((folder / name).lexically_normal().parent_path() == folder,
                "a shard is in its index's folder", name);
      }
    }
    check_tensors(read_safetensors(folder).all());
  });
}

Inputs safetensors_seeds() {
  return {with_choice(static_cast<int>(Part::file), with_header(safetensors_header)),
          with_choice(static_cast<int>(Part::header), safetensors_header),
          with_choice(static_cast<int>(Part::index),
                      R"({"metadata":{"total_size":34},"weight_map":{"a":"one.safetensors",)"
                      R"("b":"one.safetensors","c":"one.safetensors"}})")};
}

}  // namespace

const Target gguf_target{"gguf", check_gguf, gguf_seeds};
const Target voice_target{"voice", check_voice, voice_seeds};
const Target whisper_bin_target{"whisper_bin", check_whisper_bin, whisper_bin_seeds};
const Target safetensors_target{"safetensors", check_safetensors, safetensors_seeds};

}  // namespace kamerton::fuzz
