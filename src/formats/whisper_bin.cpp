#include "formats/whisper_bin.h"

#include <array>
#include <fstream>
#include <utility>

#include "base/storage.h"
#include "formats/bin_reader.h"
#include "formats/diagnosis.h"

namespace kamerton {
namespace {

/// The header's file type is this times the revision of the block layouts, plus the type.
constexpr std::int32_t revision_factor = 1000;

/// The header's sizes, in order.
constexpr std::array size_keys{
    "whisper.vocab_size",       "whisper.audio.context_length", "whisper.audio.embedding_length",
    "whisper.audio.head_count", "whisper.audio.block_count",    "whisper.context_length",
    "whisper.embedding_length", "whisper.attention.head_count", "whisper.block_count",
    "whisper.audio.mel_bands"};

class Parser {
 public:
  explicit Parser(const std::filesystem::path& path)
      : reader_(path), file_{Metadata(reader_.source())} {}

  WhisperBin parse() {
    if (reader_.integer() != BinReader::magic) {
      throw FileError("{} is not a whisper.cpp model; download one, such as ggml-base.bin",
                      reader_.source());
    }
    read_header();
    skip_filters();
    read_tokens();
    while (!reader_.at_end()) {
      Tensor tensor = reader_.tensor(revision_);
      if (tensor.name == "decoder.token_embedding.weight") {
        tensor.name = "token_embd.weight";
      }
      file_.tensors.add(std::move(tensor), reader_.source());
    }
    return std::move(file_);
  }

 private:
  void read_header() {
    file_.metadata.set("general.architecture", "whisper");
    for (const char* key : size_keys) {
      file_.metadata.set(key, reader_.size(key));
    }
    const std::int32_t file_type = reader_.size("the file type", 0);
    revision_ = file_type / revision_factor;
    // The numbers part ways with GGUF's at Q4_K, Q5_K and Q6_K.
    const std::int32_t type = file_type % revision_factor;
    file_.metadata.set("general.file_type", type >= 12 && type <= 14 ? 2 * type - 10 : type);
  }

  /// Every model stores the same mel filters, which follow from their number.
  void skip_filters() {
    const auto bands = file_.metadata.get<std::int32_t>("whisper.audio.mel_bands");
    const std::size_t rows = reader_.size("the number of mel filters", bands, bands);
    reader_.take(rows * reader_.size("a mel filter's length") * sizeof(float));
  }

  void read_tokens() {
    std::vector<std::string_view> tokens(reader_.size("the number of tokens"));
    for (std::string_view& token : tokens) {
      token = as_text(reader_.take(reader_.size("a token's length", 0)));
    }
    file_.metadata.set("tokenizer.ggml.model", raw_tokens);
    file_.metadata.set_array("tokenizer.ggml.tokens", tokens);
  }

  BinReader reader_;
  std::int32_t revision_ = 0;
  WhisperBin file_;
};

}  // namespace

bool WhisperBin::recognizes(const std::filesystem::path& path) {
  // Opening a pipe would wait for its writer.
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) {
    return false;
  }
  // Language models once had the same magic number, and a size of vocabulary after it.
  std::array<std::int32_t, 2> start{};
  std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(start.data()), sizeof(start));
  return start[0] == BinReader::magic && is_whisper_vocabulary(start[1]);
}

WhisperBin WhisperBin::open(const std::filesystem::path& path) {
  return Parser(path).parse();
}

}  // namespace kamerton
