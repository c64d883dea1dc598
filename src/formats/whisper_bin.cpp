#include "formats/whisper_bin.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <utility>

#include "base/storage.h"
#include "formats/diagnosis.h"

namespace kamerton {
namespace {

constexpr std::int32_t magic = 0x67676D6C;
/// Beyond any real size, and small enough that a product of three cannot overflow.
constexpr std::int32_t largest_size = 1 << 20;
/// The header's file type is this times the revision of the block layouts, plus the type.
constexpr std::int32_t revision_factor = 1000;
constexpr std::int32_t layout_revision = 2;

/// The header's sizes, in order.
constexpr std::array size_keys{
    "whisper.vocab_size",       "whisper.audio.context_length", "whisper.audio.embedding_length",
    "whisper.audio.head_count", "whisper.audio.block_count",    "whisper.context_length",
    "whisper.embedding_length", "whisper.attention.head_count", "whisper.block_count",
    "whisper.audio.mel_bands"};

class Parser {
 public:
  explicit Parser(const std::filesystem::path& path)
      : source_(path.string()), storage_(Storage::map(path)), file_{Metadata(source_)} {}

  WhisperBin parse() {
    reject_failed_download(source_, storage_->bytes());
    if (integer() != magic) {
      throw FileError("{} is not a whisper.cpp model; download one, such as ggml-base.bin",
                      source_);
    }
    read_header();
    skip_filters();
    read_tokens();
    while (position_ < storage_->bytes().size()) {
      file_.tensors.add(read_tensor(), source_);
    }
    return std::move(file_);
  }

 private:
  std::span<const std::byte> take(std::size_t count) {
    const std::span<const std::byte> bytes = storage_->bytes();
    if (count > bytes.size() - position_) {
      throw FileError(
          "{} is truncated: it ends at byte {}, inside a part that runs to byte {}; download it "
          "again",
          source_, bytes.size(), position_ + count);
    }
    return bytes.subspan(std::exchange(position_, position_ + count), count);
  }

  std::int32_t integer() {
    std::int32_t value = 0;
    std::memcpy(&value, take(sizeof(value)).data(), sizeof(value));
    return value;
  }

  std::int32_t size(std::string_view what, std::int32_t lowest = 1,
                    std::int32_t highest = largest_size) {
    const std::int32_t value = integer();
    if (value < lowest || value > highest) {
      throw_corrupt(source_, "{} is {} at byte {}, but must be from {} to {}", what, value,
                    position_ - sizeof(value), lowest, highest);
    }
    return value;
  }

  void read_header() {
    file_.metadata.set("general.architecture", "whisper");
    for (const char* key : size_keys) {
      file_.metadata.set(key, size(key));
    }
    const std::int32_t file_type = size("the file type", 0);
    revision_ = file_type / revision_factor;
    // The numbers part ways with GGUF's at Q4_K, Q5_K and Q6_K.
    const std::int32_t type = file_type % revision_factor;
    file_.metadata.set("general.file_type", type >= 12 && type <= 14 ? 2 * type - 10 : type);
  }

  /// Every model stores the same mel filters, which follow from their number.
  void skip_filters() {
    const auto bands = file_.metadata.get<std::int32_t>("whisper.audio.mel_bands");
    const std::size_t rows = size("the number of mel filters", bands, bands);
    take(rows * size("a mel filter's length") * sizeof(float));
  }

  void read_tokens() {
    std::vector<std::string_view> tokens(size("the number of tokens"));
    for (std::string_view& token : tokens) {
      token = as_text(take(size("a token's length", 0)));
    }
    file_.metadata.set("tokenizer.ggml.model", raw_tokens);
    file_.metadata.set_array("tokenizer.ggml.tokens", tokens);
  }

  Tensor read_tensor() {
    Tensor tensor{.storage = storage_};
    tensor.shape.resize(size("a tensor's number of dimensions", 1, 3));
    const std::int32_t name_length = size("the length of a tensor's name", 1, 256);
    const std::int32_t type = integer();
    for (std::int64_t& length : tensor.shape) {
      length = size("a tensor's dimension");
    }
    tensor.name = as_text(take(name_length));
    tensor.format = format_of(tensor, type);
    tensor.bytes = take(packed_bytes(tensor.format, tensor.elements()));
    if (tensor.name == "decoder.token_embedding.weight") {
      tensor.name = "token_embd.weight";
    }
    return tensor;
  }

  [[nodiscard]] WeightFormat format_of(const Tensor& tensor, std::int32_t type) const {
    const std::span<const FormatInfo> formats = weight_formats();
    const auto info =
        std::ranges::find(formats, static_cast<WeightFormat>(type), &FormatInfo::format);
    if (info == formats.end()) {
      throw UnsupportedError(
          "{}: tensor {} has the type {}, which Kamerton does not run; use an F16, Q8_0 or Q5 file",
          source_, quote(tensor.name), type);
    }
    if (info->quantized && revision_ != layout_revision) {
      throw UnsupportedError(
          "{} is quantised in layout {}, and Kamerton reads layout {}; download or quantise it "
          "again",
          source_, revision_, layout_revision);
    }
    if (tensor.columns() % info->block_weights != 0) {
      throw_corrupt(source_, "tensor {} has rows of {}, which are not whole blocks of {}",
                    quote(tensor.name), tensor.columns(), info->name);
    }
    return info->format;
  }

  std::string source_;
  std::shared_ptr<const Storage> storage_;
  std::size_t position_ = 0;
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
  return start[0] == magic && is_whisper_vocabulary(start[1]);
}

WhisperBin WhisperBin::open(const std::filesystem::path& path) {
  return Parser(path).parse();
}

}  // namespace kamerton
